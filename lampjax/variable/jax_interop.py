"""Lets JAX, NumPy and einops accept a Variable, while operators still go to the Variable."""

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
    """The property `__jax_array__`, which exists for JAX's functions but not for its operators.

    JAX's functions and operators both look up this attribute. An operator that found the attribute
    would compute `array - variable` itself, and skip lampjax's checks. So the property inspects the
    caller's code object, and raises AttributeError if the caller is an operator.
    """
    operators, caller = operators_of_jax(), sys._getframe(1).f_code
    if operators is None or caller in operators:
        raise AttributeError("__jax_array__")
    # `jax.typeof` would raise its own error, which does not say how to fix the call.
    if caller is jax.typeof.__code__:
        error = ValueError(f"JAX cannot take a {type(x).__name__} here.")
        error.add_note(NEEDS_AN_ARRAY)
        raise error
    return lambda: x.value


class _Probe:
    """A right operand that records the code of each caller that looks up `__jax_array__`."""

    def __init__(self) -> None:
        self.callers: set[CodeType] = set()

    @property
    def __jax_array__(self) -> Any:
        self.callers.add(sys._getframe(1).f_code)
        raise AttributeError("__jax_array__")


@functools.cache
def operators_of_jax() -> frozenset[CodeType] | None:
    """The code objects of JAX's operators, or None if they cannot be told from JAX's functions.

    With None, `__jax_array__` is hidden from every caller. `jax.numpy` then refuses Variables with
    an error, which is better than operators that silently skip lampjax's checks.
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
    # An operator that is not written in Python has no frame, so the probe would record `ask` as the
    # caller. Such an operator cannot be recognised later.
    are_distinct = probe.callers.isdisjoint({ask.__code__, *by_functions.callers})
    return frozenset(probe.callers) if are_distinct else None


def _is_library(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(("jax.", "optax.", "numpyro.")))


def is_library_operator(frame: FrameType) -> bool:
    """Whether `frame` is running an operator in the code of JAX, optax or NumPyro.

    Such an operator must give a plain array and not a Variable. For instance, the `custom_jvp` rule
    of softmax has to return the same pytree structure as softmax itself.
    """
    if not _is_library(frame):
        return False
    # The library may just be calling the user's function, as in jax.vmap(operator.add).
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]] in ("BINARY_OP", "COMPARE_OP")


def register_with_primitives(cls: type[Storage]) -> None:
    """Lets JAX's primitives accept `cls`, since `jax.nn.sigmoid` and others call them directly."""
    with contextlib.suppress(ImportError):
        from jax.interpreters.xla import canonicalize_dtype_handlers

        canonicalize_dtype_handlers[cls] = lambda x: x.value


def array_ufunc(x: Storage, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """Sends `ndarray - variable` to the Variable's operator, and other ufuncs to NumPy."""
    is_plain = method == "__call__" and not kwargs
    if is_plain and ufunc in _BY_UFUNC and not isinstance(inputs[0], Storage):
        return getattr(x, _BY_UFUNC[ufunc])(inputs[0])
    # NumPyro calls NumPy on anything that is not a jax.Array, even on a traced Variable.
    if is_plain and _is_library(sys._getframe(1)) and hasattr(jnp, ufunc.__name__):
        return getattr(jnp, ufunc.__name__)(*map(unwrap, inputs))
    if any(isinstance(y, Storage) for y in (*kwargs.get("out", ()), *inputs[: method == "at"])):
        raise TypeError(f"a Variable is immutable, so np.{ufunc.__name__} cannot write to it.")
    inputs, kwargs = jax.tree.map(_values, (inputs, kwargs), is_leaf=_is_storage)
    return getattr(ufunc, method)(*inputs, **kwargs)


def array_function(x: Storage, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs a NumPy function such as `np.mean(x)` with each Variable converted to an array.

    Without the conversion, NumPy would call the Variable's method of the same name.
    """
    reads_values = func not in (np.shape, np.ndim, np.size, np.result_type)
    bare = _values if reads_values else lambda y: y._value if _is_storage(y) else y
    args, kwargs = jax.tree.map(bare, (args, kwargs), is_leaf=_is_storage)
    return func(*args, **kwargs)


def _is_storage(x: Any) -> bool:
    return isinstance(x, Storage)


def _values(x: Any) -> Any:
    return np.asarray(x._value) if _is_storage(x) else x


# einops finds backends by searching subclasses, so this class must exist before its first call.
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
