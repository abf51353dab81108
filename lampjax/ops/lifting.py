"""Any JAX function as a function on Variables."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from lampjax.core import context
from lampjax.core.convert import narrow_leaves
from lampjax.core.storage import unwrap, wrap


def lift(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` on Variables: they are unwrapped going in, and every array coming out is wrapped.

    The results are never Constants, since `fn` may close over something differentiable.

    >>> lj.lift(jnp.flip)(lj.Variable([1.0, 2.0])).numpy()
    array([2., 1.], dtype=float32)
    """

    @functools.wraps(fn, updated=())
    def lifted(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = narrow_leaves(unwrap((args, kwargs)))

        def run() -> Any:
            return unwrap(fn(*args, **kwargs))

        observer = context.current().observer
        name = getattr(fn, "__name__", "lift")
        result = observer.op(name, run, (args, kwargs)) if observer else run()
        return jax.tree.map(lambda x: wrap(x) if isinstance(x, jax.Array) else x, result)

    return lifted
