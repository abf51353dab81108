"""A loop whose steps share a half-precision value sums that value's gradient in float32.

JAX would carry the sum in the value's own dtype, and in bfloat16 a sum of ones stops at 256.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from lampjax.core.convert import is_half, widened
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Scan
from lampjax.core.tracing.visitor import Visitor, replay


def with_wide_sums(loop: Callable[[], Any]) -> Any:
    """`loop()`, which calls `lax.scan`."""
    program, structure = jaxprs.trace(loop)
    return jax.tree.unflatten(structure, _WideSums().run(program, []))


class _WideSums(Visitor[Any]):
    def scan(self, eqn: Equation, loop: Scan) -> Sequence[Any]:
        pairs = {
            i: (lax.stop_gradient(x), widened(x))
            for i, x in enumerate(loop.consts)
            if isinstance(x, jax.core.Tracer) and is_half(x.dtype)
        }
        if not pairs:
            return super().scan(eqn, loop)

        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            read = [_read(*pairs[i]) if i in pairs else c for i, c in enumerate(loop.consts)]
            results = replay(loop.body, [*read, *carry, *x])
            return results[: len(carry)], results[len(carry) :]

        carry, ys = lax.scan(body, loop.carry, loop.xs, **loop.options)
        return [*carry, *ys]


@jax.custom_jvp
def _read(half: Array, wide: Array) -> Array:
    """The value is `half`, so that nothing computes `wide`, and the gradient goes to `wide`."""
    return half


@_read.defjvp
def _read_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _read(*primals), tangents[1].astype(primals[0].dtype)
