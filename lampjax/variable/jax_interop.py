"""How JAX, NumPy and einops come to take a Variable, without taking over its operators."""

import contextlib
import functools
import opcode
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core.refusals import NEEDS_AN_ARRAY
from lampjax.core.storage import Storage, unwrap

_ARITHMETIC = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
#: For each binary operator, the method that Python tries on its right operand.
_REFLECTED = {f"__{name}__": f"__r{name}__" for name in _ARITHMETIC.split()} | {
    f"__{name}__": f"__{mirror}__" for name, mirror in _MIRRORED.items()
}
_UFUNCS = """
    add subtract multiply divide floor_divide remainder divmod power matmul bitwise_and bitwise_or
    bitwise_xor left_shift right_shift equal not_equal less less_equal greater greater_equal
"""
_BY_UFUNC = {
    getattr(np, name): method
    for name, method in zip(_UFUNCS.split(), _REFLECTED.values(), strict=True)
}


def jax_array(x: Storage) -> Callable[[], jax.Array]:
    """The property `__jax_array__`, which JAX's functions find and its operators do not.

    Both look it up in the same way, and an operator that found it would compute `array - variable`
    itself, without our checks. So this goes by who is asking.
    """
    operators, asker = operators_of_jax(), sys._getframe(1).f_code
    if operators is None or asker in operators:
        raise AttributeError("__jax_array__")
    if asker is jax.typeof.__code__:  # It asks only to raise an error, which names no repair.
        error = ValueError(f"JAX cannot take a {type(x).__name__} here.")
        error.add_note(NEEDS_AN_ARRAY)
        raise error
    return lambda: x.value


class _Probe:
    """Stands to the right of an array, and notes who asks it for `__jax_array__`."""

    def __init__(self) -> None:
        self.askers: set[CodeType] = set()

    @property
    def __jax_array__(self) -> Any:
        self.askers.add(sys._getframe(1).f_code)
        raise AttributeError("__jax_array__")


@functools.cache
def operators_of_jax() -> frozenset[CodeType] | None:
    """The code of JAX's operators, or None if that cannot be told from its functions'.

    Then `jax.numpy` refuses Variables, which is loud, and the operators stay ours.
    """
    probe, by_functions = _Probe(), _Probe()

    def ask(x: jax.Array) -> None:
        for name in _REFLECTED:
            with contextlib.suppress(TypeError):
                getattr(x, name)(probe)

    jax.eval_shape(ask, np.zeros(1, np.int32))
    with jax.ensure_compile_time_eval():
        ask(jax.device_put(np.zeros(1, np.int32)))
    for function in (jnp.asarray, jnp.shape, jnp.zeros_like):
        with contextlib.suppress(Exception):
            function(by_functions)  # type: ignore[arg-type]
    # An operator that is not written in Python shows as its caller.
    is_clear = probe.askers.isdisjoint({ask.__code__, *by_functions.askers})
    return frozenset(probe.askers) if is_clear else None


def _is_library(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(("jax.", "optax.", "numpyro.")))


def is_library_operator(frame: FrameType) -> bool:
    """Whether it is at an operator in the code of JAX, optax or NumPyro, which gets a bare array.

    A rule of `custom_jvp`, such as that of softmax, must return what its function returned.
    """
    if not _is_library(frame):
        return False
    # It may only be calling a function for the user, as in jax.vmap(operator.add).
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]] in ("BINARY_OP", "COMPARE_OP")


def let_primitives_take(cls: type[Storage]) -> None:
    """`jax.nn.sigmoid` and others hand their argument straight to a primitive."""
    with contextlib.suppress(ImportError):
        from jax.interpreters.xla import canonicalize_dtype_handlers

        canonicalize_dtype_handlers[cls] = lambda x: x.value


def array_ufunc(x: Storage, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """`array - variable` is ours. Any other ufunc is NumPy's, on the values."""
    is_plain = method == "__call__" and not kwargs
    if is_plain and ufunc in _BY_UFUNC and not isinstance(inputs[0], Storage):
        return getattr(x, _BY_UFUNC[ufunc])(inputs[0])
    # NumPyro picks NumPy for whatever is not a jax.Array, also while it is traced.
    if is_plain and _is_library(sys._getframe(1)) and hasattr(jnp, ufunc.__name__):
        return getattr(jnp, ufunc.__name__)(*map(unwrap, inputs))
    if any(isinstance(y, Storage) for y in (*kwargs.get("out", ()), *inputs[: method == "at"])):
        raise TypeError(f"a Variable is immutable, so np.{ufunc.__name__} cannot write to it.")
    inputs, kwargs = jax.tree.map(_values, (inputs, kwargs), is_leaf=_is_storage)
    return getattr(ufunc, method)(*inputs, **kwargs)


def array_function(x: Storage, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """`np.mean(x)` and the like, on NumPy copies. Otherwise they would call our methods."""
    reads_values = func not in (np.shape, np.ndim, np.size, np.result_type)
    bare = _values if reads_values else lambda y: y._value if _is_storage(y) else y
    args, kwargs = jax.tree.map(bare, (args, kwargs), is_leaf=_is_storage)
    return func(*args, **kwargs)


def _is_storage(x: Any) -> bool:
    return isinstance(x, Storage)


def _values(x: Any) -> Any:
    return np.asarray(x._value) if _is_storage(x) else x


# einops finds a backend among the subclasses of its own, so ours must exist before its first call.
with contextlib.suppress(ImportError):
    from einops._backends import JaxBackend

    class _EinopsBackend(JaxBackend):
        framework_name = "lampjax"

        def is_appropriate_type(self, tensor: Any) -> bool:
            return _is_storage(tensor)

        def reshape(self, x: Any, shape: Any) -> Any:
            return super().reshape(unwrap(x), shape)

        def transpose(self, x: Any, axes: Any) -> Any:
            return super().transpose(unwrap(x), axes)

        def reduce(self, x: Any, operation: str, axes: Any) -> Any:
            return super().reduce(unwrap(x), operation, axes)
