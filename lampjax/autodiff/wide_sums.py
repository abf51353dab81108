"""A loop whose steps share a half-precision value sums that value's gradient in float32.

JAX would carry the sum in the value's own dtype, and in bfloat16 a sum of ones stops at 256.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from lampjax.core import jaxprs
from lampjax.core.convert import is_half, widened


def with_wide_sums(loop: Callable[[], Any]) -> Any:
    """`loop()`, which calls `lax.scan`."""
    program, structure = jaxprs.trace(loop)
    return jax.tree.unflatten(structure, jaxprs.run(program, [], _rule))


def _rule(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if eqn.primitive.name != "scan":
        return jaxprs.bind(eqn, operands)
    shared, init, xs = jaxprs.split_scan(eqn, operands)
    pairs = {
        i: (lax.stop_gradient(x), widened(x))
        for i, x in enumerate(shared)
        if isinstance(x, jax.core.Tracer) and is_half(x.dtype)
    }
    if not pairs:
        return jaxprs.bind(eqn, operands)

    def body(carry: Any, x: Any) -> tuple[Any, Any]:
        read = [_read(*pairs[i]) if i in pairs else value for i, value in enumerate(shared)]
        results = jaxprs.run(eqn.params["jaxpr"], [*read, *carry, *x])
        return results[: len(init)], results[len(init) :]

    carry, ys = lax.scan(body, init, xs, **jaxprs.scan_options(eqn))
    return [*carry, *ys]


@jax.custom_jvp
def _read(half: Array, wide: Array) -> Array:
    """The value is `half`, so that nothing computes `wide`, and the gradient goes to `wide`."""
    return half


@_read.defjvp
def _read_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _read(*primals), tangents[1].astype(primals[0].dtype)
