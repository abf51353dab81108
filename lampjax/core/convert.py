"""Converts the user's data to JAX arrays, and raises where that would silently change a number.

Without x64 mode, JAX *narrows* 64-bit data to 32 bits with no check. Ordinary rounding of floats is
fine, but a large id or a timestamp would become a different one.
"""

import numbers
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike

from lampjax.core.storage import Storage
from lampjax.core.types import NumpyArray, PyTree

_X64_REPAIR = 'call jax.config.update("jax_enable_x64", True) at start-up'
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_inexact(dtype: DTypeLike) -> bool:
    """Whether `dtype` has gradients: a float, or a complex number."""
    return jnp.issubdtype(dtype, jnp.inexact)


def is_half(dtype: Any) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits, which is too short to accumulate in."""
    return is_float(dtype) and dtype.itemsize < 4


def at_run_time(constant: Any) -> jax.Array:
    """Hides `constant` from XLA, so that what depends on it is computed at run time.

    XLA folds constants an element at a time, so compiling a window or a scatter over a constant
    image would take a minute.
    """
    return jax.lax.optimization_barrier(jnp.asarray(constant))


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 if it is in half precision, otherwise as it is."""
    return x.astype(jnp.float32) if is_half(x.dtype) else x


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype that `dtype` names. Raises where JAX would quietly use a narrower one."""
    if dtype is float or dtype is int or dtype is complex:
        return jax.dtypes.canonicalize_dtype(dtype)
    resolved = jnp.dtype(dtype)
    if jax.dtypes.canonicalize_dtype(resolved) != resolved:
        raise ValueError(f"dtype {resolved} needs JAX's x64 mode: {_X64_REPAIR}.")
    return resolved


def is_traced(x: object) -> bool:
    return isinstance(x.value if isinstance(x, Storage) else x, jax.core.Tracer)


def as_number(x: Any, name: str) -> Any:
    """Checks that the setting `name` is a real scalar, and returns it as a float.

    A traced setting, as in a sweep under `vmap`, stays an array.
    """
    x = x.value if isinstance(x, Storage) else x
    is_scalar = isinstance(x, jax.Array | np.ndarray | np.generic) and not x.ndim
    if isinstance(x, bool) or not (
        isinstance(x, numbers.Real) or (is_scalar and x.dtype.kind in "iufV")
    ):
        raise TypeError(f"{name} must be a number but is {x!r}.")
    return x.astype(jnp.result_type(x, float)) if is_traced(x) else float(x)


def to_numpy(data: Any) -> NumpyArray:
    """Numeric `data` as a NumPy array of its own dtype. A NumPy array is not copied."""
    try:
        array = np.asarray(_readable(data))
        if array.dtype == object:  # A table whose columns differ in type.
            array = np.array(_readable(array.tolist()))
    except ValueError as error:
        if "inhomogeneous" in str(error):
            raise ValueError(
                "the rows differ in length. Pad them to one length; lj.data.Buckets does that for "
                f"a data set. NumPy says: {error}"
            ) from None
        raise
    if array.dtype.kind in "mM" or not (
        array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.number)
    ):
        raise TypeError(_not_numbers(data, array))
    return array


def _not_numbers(data: Any, array: NumpyArray) -> str:
    """The error message for `data`, which NumPy converted to an `array` that is not numeric."""
    if hasattr(data, "columns") and hasattr(data, "items"):
        for name, column in data.items():
            try:
                to_numpy(column)
            except TypeError as error:
                return f"the column {name!r}: {error}"
    items = np.asarray(data, None if array.dtype.kind in "mM" else object).flat
    odd = next((x for x in items if not isinstance(x, int | float | np.floating)), None)
    if batcher := getattr(type(odd), "batched_by", None):
        return f"expected numbers but got {odd!r:.60}. Batch those with lj.data.{batcher}."
    if isinstance(data, Iterator):
        return f"expected numbers but got a {type(data).__name__} object. Make a list of it."
    return (
        f"expected numbers but got {type(data).__name__} of dtype {array.dtype}, with {odd!r:.60}. "
        "Encode strings and dates as numbers, and fill or drop missing values."
    )


def _readable(data: Any) -> Any:
    """`data` as something that NumPy converts without loss."""
    if isinstance(data, list | tuple):
        return data if {*map(type, data)} <= {bool, int, float} else [*map(_readable, data)]
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise TypeError("a masked array would lose its mask. Pass data.filled(value).")
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        if data.dtype == torch.bfloat16:
            return data.view(torch.int16).numpy(force=True).view(jnp.bfloat16)
        return data.numpy(force=True)
    return data


def check_keeps_imaginary(source: np.dtype[Any], target: np.dtype[Any]) -> None:
    if source.kind == "c" and target.kind != "c":
        raise TypeError(f"{target} would drop the imaginary part. Take the .real or abs() first.")


def narrow(array: NumpyArray) -> NumpyArray:
    """`array` in the dtype that JAX will hold it in. Raises if that would spoil its numbers."""
    # XLA needs each true to be the byte 1, but booleans from a file may be any non-zero byte.
    if array.dtype == bool:
        return np.asarray(array.view(np.uint8) != 0)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype.itemsize < array.dtype.itemsize and array.size and not is_plainly_safe(array):
        if dtype.kind in "iu":
            _check_fits(array, dtype)
        else:
            for part in (array.real, array.imag) if dtype.kind == "c" else (array,):
                check_survives_float32(part)
    return array.astype(dtype, copy=False)


def is_plainly_safe(array: NumpyArray) -> bool:
    """A quick test that a small array can be narrowed. False means that a full check is needed."""
    if not 0 < array.size <= 2**16 or array.dtype.kind not in "iuf":
        return False
    return array.item(array.argmin()) >= -(2**24) and array.item(array.argmax()) <= 2**24


def _check_fits(array: NumpyArray, dtype: np.dtype[Any]) -> None:
    limits = jnp.iinfo(dtype)
    for extreme in (array.min().item(), array.max().item()):
        if not limits.min - 1 < extreme < limits.max + 1:
            raise ValueError(
                f"{extreme} does not fit in {dtype}. Bring the data into range, or for 64-bit "
                f"integers {_X64_REPAIR}."
            )


def check_survives_float32(array: NumpyArray) -> None:
    """Raises if float32 would overflow, or change an id, a count or a timestamp.

    Float32 holds every integer up to 2**24. Rounding a larger number is harmless if it is a
    measurement, so heuristics tell the two cases apart. `array` must not be empty.
    """
    exact_below = 2.0**24
    if not max(np.fmax.reduce(array, None), -np.fmin.reduce(array, None)) > exact_below:
        return
    large = array[np.isfinite(array) & (np.abs(array) > exact_below)]
    with np.errstate(over="ignore"):
        spoiled = large[np.isinf(large.astype(np.float32))]
    # A number past 2**63 is not an id or a timestamp, so rounding it is harmless. An example is the
    # -1e30 of an attention mask.
    if not spoiled.size and (large := large[np.abs(large) < 2.0**63]).size:
        changed = large.astype(np.float32) != large
        spoiled = large[changed & (_are_counts(large, changed) | _are_offsets(large, array))]
    if spoiled.size:
        with np.errstate(over="ignore"):
            short = float(spoiled[0].astype(np.float32))
        raise ValueError(
            f"the float64 value {spoiled[0]} would become {short} in float32. Rescale the data, "
            'name the dtype to accept that (dtype="float32", or .astype("float32")), or '
            f"{_X64_REPAIR}."
        )


def _are_round(large: NumpyArray) -> npt.NDArray[np.bool_]:
    """A mask of the numbers with at most six significant digits, such as 2.5e11.

    Float32 preserves six digits, so rounding these numbers is harmless.
    """
    digits = large / 10.0 ** (np.floor(np.log10(np.abs(large))) - 5)
    # The tolerance allows for rounding error in computed powers, such as those of np.geomspace.
    return np.abs(digits - np.round(digits)) <= 1e-14 * np.abs(digits)


def _are_counts(large: NumpyArray, changed: npt.NDArray[np.bool_]) -> npt.NDArray[np.bool_]:
    """Which numbers look like ids or counts: whole, not round, and not whole by chance."""
    whole = large == np.floor(large)
    counts = whole & changed
    counts[counts] = ~_are_round(large[counts])
    # A large float64 has few bits left for its fraction, so some measurements are whole by chance.
    by_chance = np.minimum(np.spacing(np.abs(large)), 1).sum()
    return counts & (whole.all() or counts.sum() > by_chance + 10 * np.sqrt(by_chance))


def _are_offsets(large: NumpyArray, array: NumpyArray) -> bool:
    """Whether `large`, the large values of `array`, look like timestamps.

    For such values the small differences are what matters, and float32 would lose them.
    """
    sizes = np.abs(large)
    top = sizes.max()
    if not ((abs(array) > top / 64) & (abs(array) < top / 2)).any():
        # The large values form a cluster far above the rest, as timestamps do.
        highest = sizes[sizes >= top / 2]
        if 0 < np.ptp(highest) < top / 100 or not _are_round(highest).all():
            return True
    return np.unique(large.astype(np.float32)).size < 0.99 * np.unique(large).size


def to_operand(data: Any) -> Any:
    """Converts `data` to an argument for a jitted function. A Python number stays weakly typed."""
    if isinstance(data, Storage):
        return data.value
    if isinstance(data, jax.Array | int):
        return data
    if type(data) is complex:
        return data
    if isinstance(data, float):
        if _FLOAT32_MAX < abs(data) < np.inf:
            narrow(np.array(data))
        return float(data)
    if _holds_arrays(data):
        return _joined(data)
    return narrow(to_numpy(data))


def _holds_arrays(data: Any) -> bool:
    """Whether JAX must convert `data`: a list with arrays in it, or a symbolic length."""
    if not isinstance(data, list | tuple):
        return jax.export.is_symbolic_dim(data)
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(data))


def _joined(data: Any, dtype: Any = None) -> jax.Array:
    """Converts a nested list that holds JAX arrays to one array, and checks its other members."""

    def checked(part: Any) -> Any:
        if isinstance(part, list | tuple) and _holds_arrays(part):
            return [checked(item) for item in part]
        if jax.export.is_symbolic_dim(part):
            return part
        return to_operand(part) if dtype is None else to_array(part, dtype)

    return jnp.asarray(checked(data))


def to_array(data: Any, dtype: DTypeLike | None = None) -> jax.Array:
    """Converts `data` to a JAX array that shares no memory with the user's NumPy arrays.

    Naming a `dtype` allows floats to be rounded to it.
    """
    if _holds_arrays(data):
        data = _joined(data, dtype)
    if isinstance(data, Storage):
        data = data.value
    if isinstance(data, jax.Array):
        if dtype is not None:
            check_keeps_imaginary(data.dtype, dtype := as_dtype(dtype))
        return data if dtype is None else data.astype(dtype)
    array = to_numpy(data)
    if dtype is None:
        return jnp.array(narrow(array))
    check_keeps_imaginary(array.dtype, dtype := as_dtype(dtype))
    if dtype.kind in "iu" and array.size:
        _check_fits(array, dtype)
    with np.errstate(over="ignore"):
        return jnp.asarray(array.astype(dtype))


def narrow_leaves(tree: PyTree) -> PyTree:
    """Narrows each array of `tree` that is not a JAX array, before JAX does so without a check."""

    def is_foreign(x: Any) -> bool:
        # Classes such as np.float32 have `__array__` too.
        return hasattr(x, "__array__") and not isinstance(x, jax.Array | type)

    return jax.tree.map(lambda x: narrow(to_numpy(x)) if is_foreign(x) else x, tree)
