"""Names for the types that JAX and NumPy leave unnamed."""

from typing import Any, TypeAlias

import jax
import numpy.typing as npt

#: Arrays in any nesting of tuples, lists, dicts and registered classes. No static type says that.
PyTree: TypeAlias = Any
#: A random key, such as `jax.random.key(0)`.
KeyArray: TypeAlias = jax.Array
#: An array on the host, of any dtype.
NumpyArray: TypeAlias = npt.NDArray[Any]
