"""`predict`: a function over more data than fits in one call."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lampjax import autodiff
from lampjax.autodiff.audit import auditing
from lampjax.core import context
from lampjax.core.bounds import Faults, checked_jit
from lampjax.core.errors import ShapeError
from lampjax.core.keys import check_key
from lampjax.core.padded import Padded, first_axes
from lampjax.core.shapes import at_least
from lampjax.core.storage import unwrap
from lampjax.core.tracing.outline import Outline, outline_of
from lampjax.core.tracing.visitor import Replayed
from lampjax.data import Batches, Graphs, Packed, Trees
from lampjax.data.epochs import Epochs, Rows
from lampjax.params import Registry
from lampjax.params.sharding import MeshLike, in_place_of_ambient, mesh_under
from lampjax.train.chunks import MOST_STEPS, Array, Chunk, Signature
from lampjax.train.loader import Loader
from lampjax.train.placement import Placement
from lampjax.train.programs import ProgramCache, ProgramsByShape, jit_for
from lampjax.train.state import check_not_donated
from lampjax.train.step.measures import Batch

_programs = ProgramCache()
#: The device works on so many further batches while the host takes in the results of one.
_BATCHES_AHEAD = 2


def predict(
    f: Callable[..., Any],
    params: Registry,
    x: Any,
    *,
    batch_size: int = 256,
    key: jax.Array | None = None,
    mesh: MeshLike | None = None,
) -> Any:
    """`f(params, x)` in inference mode, compiled and a batch at a time, as NumPy in `x`'s order.

    `x` is an array or a Mapping of them, or a tuple of those for several arguments. It may also be
    a list of trees or graphs, or batches as `fit` takes them; those of `lj.data` come back in the
    order of their examples.
    Batches are split over `mesh`, which defaults to the one that the params are on.

    >>> layer = nn.Linear(3, 2)
    >>> lj.predict(layer, layer.init(jax.random.key(0)), np.ones((10, 3)), batch_size=4).shape
    (10, 2)
    """
    check_registry(params, "lj.predict")
    key, size = None if key is None else check_key(key), at_least("batch_size", batch_size, 1)
    _check_not_arguments(f, x)
    if isinstance(x, Packed):
        raise TypeError(
            "lj.predict gives one result for each example, but a row of Packed holds several. Pass "
            "list(batches) to get one for each row, or use lj.data.Buckets."
        )
    batches = x if _is_batches(x) else _batched(x, size)
    placement = Placement.on(mesh_under(params) if mesh is None else mesh)
    with in_place_of_ambient(placement.mesh):
        placement = placement.of_entries(params)
        loader = Loader(batches, "x", placement, {}, sends_to_devices=False)
        with contextlib.closing(loader):
            return _joined(_results(f, *placement.put((params, key)), loader), loader)


def _check_not_arguments(f: Callable[..., Any], x: Any) -> None:
    """A list of arrays is one of examples, unless it could as well be `f`'s arguments."""
    if isinstance(x, list) and len(x) > 1 and all(getattr(item, "ndim", 0) for item in x):
        parameters = [*inspect.signature(f).parameters.values()][1:]
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if len(x) <= len(names):
            raise TypeError(
                f"x is a list of {len(x)} arrays, which could be examples or the arguments "
                f"{', '.join(names[: len(x)])}. Pass tuple(x) for arguments, or np.stack(x)."
            )


def _batched(x: Any, size: int) -> Batches:
    fields = x if isinstance(x, tuple) else (x,)
    return next((k for k in (Trees, Graphs) if any(map(k.holds, fields))), Batches)(fields, size)


def _is_batches(x: Any) -> bool:
    """Whether `x` is a source of batches. An array is not, nor are lists of numbers."""
    if isinstance(x, list):
        fields = [*x[0].values()] if x and isinstance(x[0], Mapping) else x[0] if x else ()
        is_tuple = bool(x) and isinstance(x[0], tuple | Mapping)
        return is_tuple and any(isinstance(f, Mapping | Padded) or np.ndim(f) for f in fields)
    is_data = isinstance(x, tuple | Mapping | range | str) or hasattr(x, "__array__")
    return isinstance(x, Iterable) and not is_data


class _Traced(NamedTuple):
    #: The function as a pass, which keeps its trace.
    run: Callable[..., Any]
    functions: list[object]
    outlines: list[Outline]
    exact: str
    key: Hashable


class _Sent(NamedTuple):
    """The first batch of a chunk, and its results, which the device may still be computing."""

    chunk: Chunk
    out: Any
    faults: Faults | None

    def on_host(self, placement: Placement) -> tuple[Any, Rows | None]:
        if self.faults is not None:
            self.faults.raise_first()
        sizes = {*first_axes(self.chunk.first_batch())}
        return _rows_of(jax.tree.map(placement.local, self.out), sizes), self.chunk.first_rows()


def _results(
    f: Callable[..., Any], params: Registry, key: Any, loader: Loader
) -> Iterator[tuple[Any, Rows | None]]:
    """For each batch, its results on the host, and which examples they are if that is known."""
    placement = loader.placement

    def trace(signature: Signature) -> _Traced:
        run, batch = Replayed(functools.partial(_run, f)), signature.whole_batch(placement)
        with context.changed(audited=True):  # By `build`.
            program, out = run.trace(params, batch, key, np.int32(0))
        outline, results = outline_of(program), jax.tree.structure(out)
        return _Traced(run, [f], [outline], outline.exact, (outline.key, results))

    def build(traced: _Traced) -> Any:
        jit = functools.partial(jit_for, traced, placement)
        return checked_jit(auditing(traced.run), jit).deferred

    programs = ProgramsByShape(_programs, (jax.tree.structure(params), placement), trace, build)
    index, waiting = 0, collections.deque[_Sent]()
    loader.seek(0)
    while loader.peek(MOST_STEPS):
        chunk = loader.take(MOST_STEPS)
        loader.prefetch(MOST_STEPS)
        while chunk.count:
            batch = jax.tree.map(placement.batch, chunk.first_batch())
            outcome = programs.program(chunk.signature)(params, batch, key, np.int32(index))
            waiting.append(_Sent(chunk, *outcome))
            chunk, index = chunk.split(1)[1], index + 1
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting.popleft().on_host(placement)
    while waiting:
        yield waiting.popleft().on_host(placement)


def _run(f: Callable[..., Any], params: Registry, batch: Batch, key: Any, index: Any) -> Any:
    key = None if key is None else jax.random.fold_in(key, index)
    return unwrap(autodiff.apply(f, params, *batch, key=key, training=False)[0])


def _rows_of(out: Any, sizes: set[int]) -> Any:
    for part in jax.tree.leaves(out):
        if not part.ndim or len(part) not in sizes:
            raise ShapeError(
                f"lj.predict needs one row for each example, but a batch of "
                f"{max(sizes, default=0)} gave shape {part.shape}. For a row for each node, pool "
                "them, or call the model on each batch and keep the rows of its node_mask."
            )
    return out


def _joined(results: Iterator[tuple[Any, Rows | None]], loader: Loader) -> Any:
    """One array for each of `f`'s results. That of known examples is filled as they come."""
    known = loader.batches.examples if isinstance(loader.batches, Epochs) else None
    first, parts = None, []
    for out, rows in results:
        if first is None:
            first = jax.tree.map(lambda y: np.empty((known or 0, *y.shape[1:]), y.dtype), out)
        jax.tree.map(functools.partial(_fill, rows), first, out)
        parts += [out] if rows is None else []
    if first is None:
        raise loader.empty_error(again=False)
    return jax.tree.map(lambda *each: np.concatenate(each), *parts) if parts else first


def _fill(rows: Rows | None, whole: Array, part: Array) -> None:
    if part.shape[1:] != whole.shape[1:]:
        raise ShapeError(
            f"lj.predict needs one shape for each example, but got {whole.shape[1:]} and then "
            f"{part.shape[1:]}. Pad the results to one shape in the function."
        )
    if rows is not None:
        whole[rows] = part


def check_registry(params: object, caller: str) -> None:
    if not isinstance(params, Registry):
        repair = "state.params" if hasattr(params, "params") else "model.init(key)"
        raise TypeError(f"{caller} takes a Registry ({repair}), but got {type(params).__name__}.")
    check_not_donated(params)
