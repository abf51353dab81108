"""`summary`: a table of a model's layers, output shapes and sizes, with nothing computed."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lampjax.autodiff import apply
from lampjax.core.shapes import Shape
from lampjax.core.types import PyTree
from lampjax.debug.tracing import TraceObserver, inputs_of
from lampjax.display import markup
from lampjax.params import Module, Parameter, Registry
from lampjax.params.module import children, path_of, walk
from lampjax.params.spec import Entry

_HEADER = ("layer", "type", "output", "parameters", "size")
_MOST_BYTES = 180_000


class Row(NamedTuple):
    """One layer of a Summary."""

    #: The layer's dotted name; empty for the model itself.
    name: str
    type: str
    depth: int
    #: The shapes of the arrays that the layer's first call returned. None if it was never called.
    output: tuple[tuple[int, ...], ...] | None
    calls: int
    #: The parameter count and the size in bytes of this layer and its sublayers. Tied weights
    #: already counted in an earlier layer are left out.
    parameters: int
    bytes: int
    #: Whether the layer uses tied weights that are counted in an earlier layer.
    tied: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summary`, which shows as a table."""

    rows: tuple[Row, ...]
    #: The total parameter count, as in `params.count`. `trainable` is the trainable parameter
    #: count, and `bytes` is the size of all the parameters.
    count: int
    trainable: int
    bytes: int

    def _totals(self) -> list[str]:
        size = markup.size_in_bytes(self.bytes)
        return [markup.counted(self.count, "parameter"), f"{self.trainable:,} trainable", size]

    def __repr__(self) -> str:
        table = markup.text_table(_HEADER, [*map(_cells, self.rows)], limit=200)
        return f"{table}\n{', '.join(self._totals())}"

    def _repr_html_(self) -> str:
        rows = [markup.row(map(markup.text, _cells(row))) for row in self.rows]
        table = markup.table(_HEADER, markup.within_size(rows, _MOST_BYTES))
        return markup.frame(f"{self.rows[0].type} summary", self._totals(), table)


def _cells(row: Row) -> tuple[str, ...]:
    output = ", ".join(map(str, row.output or ())) + (f" ×{row.calls}" if row.calls > 1 else "")
    count = (f"{row.parameters:,} " if row.parameters else "") + ("(tied)" if row.tied else "")
    size = markup.size_in_bytes(row.bytes) if row.bytes else ""
    return "  " * row.depth + (row.name or "(model)"), row.type, output, count.strip(), size


class _ShapeRecorder(TraceObserver):
    def __init__(self) -> None:
        self.outputs: dict[Module, list[tuple[Shape, ...]]] = collections.defaultdict(list)

    def layer(self, module: Module, run: Callable[[], PyTree]) -> PyTree:
        out = run()
        self.outputs[module].append(tuple(jnp.shape(x) for x in jax.tree.leaves(out)))
        return out


def summary(model: Module, /, *example_inputs: PyTree, **kwargs: Any) -> Summary:
    """Lists a model's layers, with their output shapes, parameter counts and sizes in bytes.

    No weights are made and nothing is computed, so this suits a model that is too large for the
    machine. Each row includes the layers inside it, and their Buffers. A tied weight is counted
    only where it first occurs.

    Args:
        model: The Module to describe.
        *example_inputs: The model's inputs after `params`, as arrays or `jax.ShapeDtypeStruct`s.
            Without any, the table has no output shapes. Put a Registry first to use its dtypes and
            frozen flags.
        **kwargs: Keyword arguments for the call of the model.

    Returns:
        A summary that shows as a table, in text or in a notebook. Its `.count` is the number of
        scalars in the model, `.trainable` the number that train, and `.bytes` their total size.
        Each of its `.rows` has `name`, `type`, `depth`, `output` (the shapes that the layer's first
        call gave), `calls`, `parameters`, `bytes` and `tied`.

    Raises:
        TypeError: If `model` is not a Module.

    Examples:
        >>> lj.summary(nn.Sequential(nn.Linear(3, 8), lj.relu, nn.Linear(8, 2)), np.ones((5, 3)))
        layer    type        output  parameters  size
        (model)  Sequential  (5, 2)  50          200 B
          0      Linear      (5, 8)  32          128 B
          2      Linear      (5, 2)  18          72 B
        50 parameters, 50 trainable, 200 B
    """
    if not isinstance(model, Module):
        raise TypeError(f"lj.summary takes a Module but got {type(model).__name__}.")
    given = bool(example_inputs) and isinstance(example_inputs[0], Registry)
    params, *examples = example_inputs if given else (_abstract(model), *example_inputs)
    shapes = _ShapeRecorder()
    if examples or kwargs:

        def run(params: Registry, *args: PyTree) -> None:
            layer: Any = model
            apply(layer, params, *args, key=jax.random.key(0), training=False, **kwargs)

        inputs, call = inputs_of(run, (params, *examples))
        shapes.watch(jax.eval_shape, call, [x.array for x in inputs])
    rows = tuple(_rows(model, 0, params, shapes.outputs, set()))
    entries = map(params.entry, model.parameters().values())
    trainable = sum(math.prod(entry.shape) for entry in entries if entry.trainable)
    return Summary(rows, rows[0].parameters, trainable, rows[0].bytes)


def _abstract(model: Module) -> Registry:
    """The model's Registry, with a `jax.ShapeDtypeStruct` in place of each array."""
    pairs, layout = [], None
    for name, x in model.parameters().items():
        dtype, layout = jnp.dtype("float32" if x.dtype is None else x.dtype), x.layout
        entry = Entry(name, x.stored_shape, dtype.name, x.kind, not x.trainable)
        pairs.append((entry, jax.ShapeDtypeStruct(entry.shape, dtype)))
    return Registry.from_entries(pairs, layout)


def _rows(
    module: Module,
    depth: int,
    params: Registry,
    outputs: dict[Module, list[tuple[Shape, ...]]],
    counted: set[str],
) -> Iterator[Row]:
    """The rows of `module` and its layers. `counted` collects the entries already counted."""
    used = {params.entry(x) for _, x in walk(module) if isinstance(x, Parameter)}
    own = [entry for entry in used if entry.name not in counted]
    calls = outputs.get(module, [])
    yield Row(
        name=path_of(module),
        type=type(module).__name__,
        depth=depth,
        output=calls[0] if calls else None,
        calls=len(calls),
        parameters=sum(math.prod(entry.shape) for entry in own),
        bytes=sum(math.prod(entry.shape) * jnp.dtype(entry.dtype).itemsize for entry in own),
        tied=len(own) < len(used),
    )
    for _, child in children(module):
        if isinstance(child, Module):
            yield from _rows(child, depth + 1, params, outputs, counted)
        else:
            counted.add(params.entry(child).name)
