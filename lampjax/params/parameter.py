"""Declarations: what a weight is and how it starts. Its trained value lives in a Registry."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.sharding import NamedSharding

from lampjax.core.convert import (
    as_dtype,
    check_keeps_imaginary,
    is_float,
    narrow,
    to_array,
    to_numpy,
    to_operand,
)
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, as_shape
from lampjax.core.storage import TensorLike, unwrap
from lampjax.params.init import Initializer, InitMethod, uniform, zeros
from lampjax.params.spec import Entry

_SMALL_UNIFORM = uniform(-0.05, 0.05)


class Parameter:
    """Declares a weight, by `shape` and `init` method or by its starting `value`.

    Without a `dtype` it takes the one given to `model.init`. If there is none either, a value keeps
    its 64 bits in x64 mode, and all else is float32. A complex start stays complex.

    >>> lj.Parameter((3, 2), init=lj.init.he_normal())
    Parameter((3, 2), init=he_normal())
    """

    kind: ClassVar[str] = "parameter"
    shape: Shape
    init: InitMethod
    value: npt.NDArray[Any] | None
    trainable: bool
    dtype: np.dtype[Any] | None
    #: The full dotted name, once a Module has taken this declaration.
    name: str | None = None
    #: The digest of the names and shapes of the whole model that it belongs to.
    layout: str | None = None
    #: Leading axes that the stored value has beyond `shape`, one for each enclosing `nn.Repeat`.
    stack: Shape = ()
    #: See `Entry.scale`.
    scale: float | None = None
    #: Shared by all copies of one declaration, which are therefore one entry.
    token: object

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        *,
        init: InitMethod = _SMALL_UNIFORM,
        value: TensorLike | None = None,
        trainable: bool = True,
        dtype: Any = None,
    ) -> None:
        what = type(self).__name__
        dtype = None if dtype is None else as_dtype(dtype)
        start = None if value is None else _starting_value(value, dtype)
        if start is None and shape is None:
            raise TypeError(f"a {what} needs a shape or a value.")
        shape = as_shape(shape if shape is not None else np.shape(start))  # type: ignore[arg-type]
        if any(length < 0 for length in shape):
            raise ShapeError(f"a {what} cannot have shape {shape}.")
        if start is not None and start.shape != shape:
            raise ShapeError(f"a {what} of shape {shape} got a value of shape {start.shape}.")
        if not callable(init):
            raise TypeError(f"init must be callable as (key, shape, dtype), but got {init!r}.")
        if dtype is not None and start is not None:
            check_keeps_imaginary(start.dtype, dtype)
        if dtype is None and start is not None and not is_float(start.dtype):
            keeps_dtype = not trainable or start.dtype.kind == "c"
            dtype = narrow(start).dtype if keeps_dtype else None
        if trainable and dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"a {what} of dtype {dtype} has no gradient. Use lj.Buffer.")
        vars(self).update(
            shape=shape, init=init, value=start, trainable=trainable, dtype=dtype, token=object()
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"a {type(self).__name__} is an immutable declaration. Values and flags change in the "
            "Registry: params.set(...), params.freeze(...)."
        )

    def changed(self, **fields: Any) -> Self:
        """A copy with other fields that is still the same entry."""
        new = copy.copy(self)
        vars(new).update(fields)
        return new

    @property
    def stored_shape(self) -> Shape:
        return self.stack + self.shape

    def entry(self, name: str, dtype: str) -> Entry:
        frozen = not self.trainable and self.kind != "buffer"
        return Entry(name, self.stored_shape, dtype, self.kind, frozen, self.scale)

    def _identity(self) -> tuple[Any, ...]:
        value = None if self.value is None else fingerprint(self.value)
        place = (self.name, self.layout, self.stack, self.scale)
        return (type(self), self.shape, self.init, value, self.trainable, str(self.dtype), place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.name, self.shape))

    def __repr__(self) -> str:
        start = "value=..." if self.value is not None else f"init={_method_name(self.init)}"
        frozen = "" if self.trainable or self.kind == "buffer" else ", trainable=False"
        dtype = "" if self.dtype is None else f", dtype={self.dtype}"
        return f"{type(self).__name__}({self.stored_shape}, {start}{frozen}{dtype})"

    def draw(
        self, key: jax.Array, name: str, dtype: Any, sharding: NamedSharding | None = None
    ) -> jax.Array:
        """A starting value. It depends on `key` and `name` alone, not on the other parameters."""
        dtype = dtype if self.dtype is None else self.dtype
        if dtype is None:
            is_wide = self.value is not None and self.value.dtype == np.float64
            dtype = as_dtype(float if is_wide else "float32")
        if self.value is not None:
            whole = np.broadcast_to(self.value, self.stored_shape)
            if sharding is None:
                return to_array(whole, dtype)
            return jax.make_array_from_callback(
                whole.shape, sharding, lambda part: whole[part].astype(dtype)
            )
        words = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4")
        try:
            compiles = sharding is not None or isinstance(self.init, Initializer)
            draw = _compiled_draw(sharding) if compiles else _draw
            return draw(key, words, self.init, self.stack, self.shape, dtype)
        except (TypeError, ValueError) as error:
            error.add_note(f"while initialising {name!r}, {self!r}")
            raise


class Buffer(Parameter):
    """Declares state that layers write with `params.update` and that no optimizer trains."""

    kind = "buffer"

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        *,
        init: InitMethod = zeros,
        value: TensorLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(shape, init=init, value=value, trainable=False, dtype=dtype)


class LookupParameter(Parameter):
    """Declares a table that the Trainer updates only in the rows that `params.rows` read."""

    kind = "lookup"


def fingerprint(array: npt.NDArray[Any]) -> tuple[Any, ...]:
    """Equal for arrays of the same dtype, shape and bits."""
    return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest()


def _starting_value(value: TensorLike, dtype: np.dtype[Any] | None) -> npt.NDArray[Any]:
    start = np.array(to_numpy(value))
    if dtype is None:
        narrow(start)  # Only the check: `model.init` may yet ask for float64.
    start.flags.writeable = False
    return start


def _method_name(init: InitMethod) -> str:
    return getattr(init, "__name__", None) or repr(init)


def _draw(
    key: jax.Array, words: Any, init: InitMethod, stack: Shape, shape: Shape, dtype: Any
) -> jax.Array:
    key = jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])

    def one(key: jax.Array) -> jax.Array:
        value = unwrap(init(key, shape, dtype))
        is_complex = jnp.iscomplexobj(value if hasattr(value, "dtype") else to_operand(value))
        value = to_array(value, jnp.promote_types(dtype, "complex64") if is_complex else dtype)
        if value.shape != shape:
            raise ShapeError(f"the init method gave shape {value.shape} instead of {shape}.")
        return value

    if not stack:
        return one(key)
    keys = jax.random.split(key, int(np.prod(stack)))
    each = jax.vmap(one)(keys) if isinstance(init, Initializer) else jnp.stack([*map(one, keys)])
    return each.reshape(stack + shape)


@functools.cache
def _compiled_draw(sharding: Any) -> Any:
    return jax.jit(_draw, static_argnums=(2, 3, 4, 5), out_shardings=sharding)
