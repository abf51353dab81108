"""`predict`: a function over more data than fits in one call."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from lampjax import autodiff
from lampjax.core.errors import ShapeError
from lampjax.core.keys import check_key
from lampjax.core.shapes import at_least
from lampjax.core.storage import unwrap
from lampjax.data import Batches
from lampjax.params import Module, Registry
from lampjax.train.placement import Placement


def predict(
    f: Callable[..., Any],
    params: Registry,
    x: Any,
    *,
    batch_size: int = 256,
    key: jax.Array | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """`f(params, x)` in inference mode, compiled and a batch at a time, as NumPy in `x`'s order.

    A tuple `x` gives `f` several arguments. Batches are split over `mesh`, which defaults to the
    one that the params are on.

    >>> layer = nn.Linear(3, 2)
    >>> lj.predict(layer, layer.init(jax.random.key(0)), np.ones((10, 3)), batch_size=4).shape
    (10, 2)
    """
    check_registry(params, "lj.predict")
    key = None if key is None else check_key(key)
    batches = Batches(x if isinstance(x, tuple) else (x,), at_least("batch_size", batch_size, 1))
    own = _mesh_of(params)
    placement = Placement(own if mesh is None else mesh)
    if placement.mesh != own:
        params = placement.put(params)
    placement.agree("the length of x", f"{batches.examples} examples")

    # A plain function is traced afresh, since a global that it reads may have changed.
    is_model = isinstance(getattr(f, "__self__", f), Module)
    run = _run_model if is_model else autodiff.jit(lambda *args: _run(*args), static_argnums=0)
    results: Any = None
    start = 0
    for i, batch in enumerate(batches):
        size = len(jax.tree.leaves(batch)[0])
        out = run(f, params, jax.tree.map(placement.batch, batch), placement.put(key), np.int32(i))
        out = jax.tree.map(placement.local, out)
        if results is None:
            results = jax.tree.map(
                lambda y: np.empty((batches.examples, *y.shape[1:]), y.dtype), out
            )
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(out), strict=True):
            if part.shape != (size, *whole.shape[1:]):
                raise ShapeError(
                    f"lj.predict needs one row of one shape for each example, but a batch of "
                    f"{size} gave shape {part.shape}."
                )
            whole[start : start + size] = part
        start += size
    return results


def _run(f: Callable[..., Any], params: Registry, batch: Any, key: Any, index: Any) -> Any:
    key = None if key is None else jax.random.fold_in(key, index)
    return unwrap(autodiff.apply(f, params, *batch, key=key, training=False)[0])


_run_model = autodiff.jit(_run, static_argnums=0)


def _mesh_of(params: Registry) -> Any:
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(params))
    return next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)


def check_registry(params: object, caller: str) -> None:
    if not isinstance(params, Registry):
        repair = "state.params" if hasattr(params, "params") else "model.init(key)"
        raise TypeError(f"{caller} takes a Registry ({repair}), but got {type(params).__name__}.")
