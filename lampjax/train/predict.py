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
from lampjax.core.types import KeyArray, NumpyArray, PyTree
from lampjax.data import Batches, Graphs, Packed, Trees
from lampjax.data.epochs import Epochs, Rows
from lampjax.params import Registry
from lampjax.params.sharding import MeshLike, in_place_of_ambient, mesh_under
from lampjax.train.chunks import MOST_STEPS, BatchSignature, Chunk
from lampjax.train.loader import Loader
from lampjax.train.placement import Placement
from lampjax.train.programs import ProgramCache, ProgramsByShape, jit_for
from lampjax.train.state import check_not_donated
from lampjax.train.step.measures import Batch

_programs = ProgramCache()
#: How many later batches the device works on while the host reads the results of one batch.
_BATCHES_AHEAD = 2


def predict(
    f: Callable[..., PyTree],
    params: Registry,
    x: PyTree,
    *,
    batch_size: int = 256,
    key: KeyArray | None = None,
    mesh: MeshLike | None = None,
) -> PyTree:
    """Applies a model to a whole data set, compiled and one batch at a time, in inference mode.

    Args:
        f: A Module, or any function `f(params, *inputs)`. It returns an array, or a pytree of
            arrays, with one row for each example.
        params: The model's weights, such as `state.params`.
        x: The examples, along the first axis: an array, a Mapping of arrays, or a list of trees or
            of graphs. Give a tuple of those if `f` takes several inputs. `x` may also be batches of
            `f`'s inputs, in any form that `fit` takes, except `lj.data.Packed`.
        batch_size: The number of examples in each call of `f`. It is ignored if `x` is already
            batches.
        key: A random key, if `f` draws random numbers even in inference mode. Each batch gets a
            different key that derives from it.
        mesh: A mesh, or an `lj.Sharding`, to split each batch over. The default is the mesh that
            `params` is on, if any. With several processes, each gets the results for its own `x`.

    Returns:
        What `f` returns, with NumPy arrays of shape `(examples, ...)`. The rows are in the order of
        the examples, even if `lj.data` batches shuffle them or sort them by length.

    Raises:
        ShapeError: If `f` does not give one row for each example, or if the shape of a row differs
            between batches.
        TypeError: If `x` is a list of arrays that could be either examples or `f`'s inputs. Pass
            `np.stack(x)` or `tuple(x)`.
        IndexError: If `f` uses an index that is out of range.

    Examples:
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
        placement = placement.for_params(params)
        loader = Loader(batches, "x", placement, {}, sends_to_devices=False)
        with contextlib.closing(loader):
            return _joined(_results(f, *placement.put((params, key)), loader), loader)


def _check_not_arguments(f: Callable[..., PyTree], x: object) -> None:
    """Raises for a list of arrays that could be either examples or the arguments of `f`."""
    if isinstance(x, list) and len(x) > 1 and all(getattr(item, "ndim", 0) for item in x):
        parameters = [*inspect.signature(f).parameters.values()][1:]
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if len(x) <= len(names):
            raise TypeError(
                f"x is a list of {len(x)} arrays, which could be examples or the arguments "
                f"{', '.join(names[: len(x)])}. Pass tuple(x) for arguments, or np.stack(x)."
            )


def _batched(x: PyTree, size: int) -> Batches:
    fields = x if isinstance(x, tuple) else (x,)
    return next((k for k in (Trees, Graphs) if any(map(k.holds, fields))), Batches)(fields, size)


def _is_batches(x: Any) -> bool:
    """Whether `x` is an iterable of batches, as opposed to the examples themselves."""
    if isinstance(x, list):
        fields = [*x[0].values()] if x and isinstance(x[0], Mapping) else x[0] if x else ()
        is_tuple = bool(x) and isinstance(x[0], tuple | Mapping)
        return is_tuple and any(isinstance(f, Mapping | Padded) or np.ndim(f) for f in fields)
    is_data = isinstance(x, tuple | Mapping | range | str) or hasattr(x, "__array__")
    return isinstance(x, Iterable) and not is_data


class _Traced(NamedTuple):
    #: Runs the user's function as an inference pass, and caches its trace.
    run: Callable[..., Any]
    functions: list[object]
    outlines: list[Outline]
    exact: str
    key: Hashable


class _BatchInFlight(NamedTuple):
    """A chunk's first batch, and its results, which the device may still be computing."""

    chunk: Chunk
    out: PyTree
    faults: Faults | None

    def on_host(self, placement: Placement) -> tuple[PyTree, Rows | None]:
        if self.faults is not None:
            self.faults.raise_first()
        sizes = {*first_axes(self.chunk.first_batch())}
        return _rows_of(jax.tree.map(placement.local, self.out), sizes), self.chunk.first_rows()


def _results(
    f: Callable[..., PyTree], params: Registry, key: KeyArray | None, loader: Loader
) -> Iterator[tuple[PyTree, Rows | None]]:
    """Yields each batch's results as NumPy arrays, with its examples' indices if they are known."""
    placement = loader.placement

    def trace(signature: BatchSignature) -> _Traced:
        run, batch = Replayed(functools.partial(_run, f)), signature.global_batch(placement)
        with context.changed(audited=True):  # `build` audits the program.
            program, out = run.trace(params, batch, key, np.int32(0))
        outline, results = outline_of(program), jax.tree.structure(out)
        return _Traced(run, [f], [outline], outline.exact, (outline.key, results))

    def build(traced: _Traced) -> Any:
        jit = functools.partial(jit_for, traced, placement)
        return checked_jit(auditing(traced.run), jit).deferred

    programs = ProgramsByShape(_programs, (jax.tree.structure(params), placement), trace, build)
    index, waiting = 0, collections.deque[_BatchInFlight]()
    loader.seek(0)
    while loader.peek(MOST_STEPS):
        chunk = loader.take(MOST_STEPS)
        loader.prefetch(MOST_STEPS)
        while chunk.count:
            batch = jax.tree.map(placement.put_batch, chunk.first_batch())
            outcome = programs.program(chunk.signature)(params, batch, key, np.int32(index))
            waiting.append(_BatchInFlight(chunk, *outcome))
            chunk, index = chunk.split(1)[1], index + 1
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting.popleft().on_host(placement)
    while waiting:
        yield waiting.popleft().on_host(placement)


def _run(
    f: Callable[..., PyTree], params: Registry, batch: Batch, key: KeyArray | None, index: jax.Array
) -> PyTree:
    key = None if key is None else jax.random.fold_in(key, index)
    return unwrap(autodiff.apply(f, params, *batch, key=key, training=False)[0])


def _rows_of(out: PyTree, sizes: set[int]) -> PyTree:
    for part in jax.tree.leaves(out):
        if not part.ndim or len(part) not in sizes:
            raise ShapeError(
                f"lj.predict needs one row for each example, but a batch of "
                f"{max(sizes, default=0)} gave shape {part.shape}. For a row for each node, pool "
                "them, or call the model on each batch and keep the rows of its node_mask."
            )
    return out


def _joined(results: Iterator[tuple[PyTree, Rows | None]], loader: Loader) -> PyTree:
    """Joins the batches' results into one array for each output of `f`.

    If the examples' indices are known, each batch is written straight to its rows of the result.
    """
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


def _fill(rows: Rows | None, whole: NumpyArray, part: NumpyArray) -> None:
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
