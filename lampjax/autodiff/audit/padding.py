"""Finds a sum or a mean over a batch's nodes or edges that counts the rows of padding.

A batch of graphs or trees is padded to a fixed number of nodes and edges. For such a batch `g`:

    (g.nodes**2).sum(-1).mean()  # Raises: the mean includes the padding.
    lj.mean((g.nodes**2).sum(-1), where=g.node_mask)  # Accepted.

The batch puts a `PaddedRows` mark on its arrays. The check runs the program with an `_Axes` in
place of each array, and so follows the padded axis from those marks through transposes, reshapes,
gathers and products. It never recognises an axis by its length, which another axis may share.

A false alarm would stop a correct program. So wherever a mask may have been applied, the check
assumes that one was.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lampjax.autodiff.audit.plain import PlainVisitor
from lampjax.core.padded import LayerNodes, PaddedRows
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan
from lampjax.core.tracing.lines import lines_of, users_line
from lampjax.core.tracing.marks import is_mark, tags_in

#: Name prefixes of the primitives through which axes cannot be tracked. A result may have the same
#: rank as an operand even though its axes mean something else.
_OPAQUE = ("while", "ffi_call", "conv_", "shard_map", "random", "pure_callback", "io_callback")


class _Axes(NamedTuple):
    """What the check knows about the axes of one array."""

    #: The axes that have rows of padding, and that nothing has masked.
    padded: frozenset[int] = frozenset()
    #: The axes along which the array may be a mask, or may have been masked. Every input of the
    #: program is assumed to be a possible mask, since the user may have computed it beforehand.
    masking: frozenset[int] = frozenset()
    #: Whether the array depends on the features of nodes or edges, and not only on the structure.
    has_values: bool = False

    def moved(self, places: Mapping[int, int]) -> "_Axes":
        """The same facts after each axis `i` has moved to `places[i]`. Other axes are dropped."""
        padded, masking = (frozenset(places[i] for i in axes if i in places) for axes in self[:2])
        return _Axes(padded, masking, self.has_values)


def check_padding(program: Program) -> None:
    """Raises ValueError if the program sums over rows of padding that nothing has masked."""
    if tags_in(program, PaddedRows):
        inputs = jaxprs.opened(program)[0].invars
        _PaddingChecker().run(program, [_unknown(var.aval) for var in inputs])


def _shape(x: Any) -> tuple[int, ...]:
    return getattr(getattr(x, "aval", x), "shape", ())


def _unknown(x: Any, has_values: bool = False) -> _Axes:
    """The `_Axes` of an unknown array, which is assumed to be a possible mask along any axis."""
    varying = frozenset(i for i, length in enumerate(_shape(x)) if length != 1)
    return _Axes(masking=varying, has_values=has_values)


def _combined(parts: Iterable[_Axes]) -> _Axes:
    """The axes of an elementwise result. A mask in any operand masks that axis of the result."""
    padded, masking, has_values = zip(_Axes(), *parts, strict=True)
    masked = frozenset().union(*masking)
    return _Axes(frozenset().union(*padded) - masked, masked, any(has_values))


def _axis_map(old: Iterable[int], new: Iterable[int]) -> dict[int, int]:
    return dict(zip(old, new, strict=False))


def _other_axes(x: Any, *axes: int) -> list[int]:
    """The axes of `x` that are not among `axes`."""
    return [i for i in range(len(_shape(x))) if i not in axes]


class _PaddingChecker(PlainVisitor[_Axes]):
    #: The axes and the rank of the nodes that the latest graph layer took as its input.
    _layer_input, _layer_rank = _Axes(), 0

    def constant(self, value: Any) -> _Axes:
        return _unknown(value)

    def visit(self, eqn: Equation, operands: list[_Axes]) -> Sequence[_Axes]:
        # A backward pass rightly sums over all rows, since the padding's gradient is zero.
        if jaxprs.is_backward(eqn):
            return [*map(_unknown, eqn.outvars)]
        return super().visit(eqn, operands)

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[_Axes]:
        def shifted(x: _Axes, by: int) -> _Axes:
            return x.moved({i: i + by for i in x.padded | x.masking if i + by >= 0})

        steps = [shifted(x, -1) for x in loop.xs]
        results = self.run_inside(eqn, loop.body, [*loop.consts, *loop.carry, *steps])
        carry, ys = results[: len(loop.carry)], results[len(loop.carry) :]
        return [*carry, *(_combined([shifted(y, 1), _Axes(masking=frozenset([0]))]) for y in ys)]

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _Axes, args: list[_Axes]
    ) -> Sequence[_Axes]:
        each = (self.run_inside(eqn, branch, args) for branch in branches)
        return [*map(_combined, zip(*each, strict=True))]

    def primitive(self, eqn: Equation, operands: list[_Axes]) -> Sequence[_Axes]:
        name, options = eqn.primitive.name, eqn.params
        if is_mark(eqn, PaddedRows) and not operands[0].has_values:
            tag = options["tag"]
            axis = len(_shape(eqn.invars[0])) - tag.ndim  # vmap adds axes in front.
            return [_Axes(frozenset([axis]), has_values=tag.are_values)]
        if is_mark(eqn, LayerNodes):
            if options["tag"].is_result:
                # The number of leading axes that vmap has added since the layer's input was marked.
                added = len(_shape(eqn.invars[0])) - self._layer_rank
                places = {i: i + added for i in self._layer_input.padded}
                return [self._layer_input.moved(places)]
            self._layer_input, self._layer_rank = operands[0], len(_shape(eqn.invars[0]))
        if name == "reduce_sum" and operands[0].padded & {*options["axes"]}:
            raise self._refusal(eqn)
        if name == "dot_general" and not _shape(eqn.outvars[0]):
            pairs = zip(operands, options["dimension_numbers"][0], strict=True)
            if _combined(x.moved(_axis_map(axes, itertools.count())) for x, axes in pairs).padded:
                raise self._refusal(eqn)
        return [_result_axes(eqn, operands, result) for result in eqn.outvars]

    def _refusal(self, eqn: Equation) -> ValueError:
        line = users_line(lines_of(self.path[0][0] if self.path else eqn))
        place = f"{line}: `{line.text}` has " if line else "the program has "
        return ValueError(
            f"{place}a sum or a mean over a batch's nodes or edges that counts the rows of padding "
            "too. Leave those out with the batch's node_mask or edge_mask: for class labels, "
            "lj.where(g.node_mask, labels, -100); for other losses, take one for each row "
            '(reduction="none") and then losses.mean(where=g.node_mask). For a result for each '
            "example, use g.pool."
        )


def _result_axes(eqn: Equation, operands: list[_Axes], result: Any) -> _Axes:
    """The axes of one result of an equation, given those of its operands."""
    name, options, inputs = eqn.primitive.name, eqn.params, eqn.invars
    has_values = any(x.has_values for x in operands)
    match name:
        case "iota":
            return _Axes(masking=frozenset([options["dimension"]]))
        case "broadcast_in_dim":
            return operands[0].moved(dict(enumerate(options["broadcast_dimensions"])))
        case "transpose":
            return operands[0].moved(_axis_map(options["permutation"], itertools.count()))
        case "reshape" if options.get("dimensions") is None:
            return _reshaped(operands[0], _shape(inputs[0]), _shape(result))
        case "dot_general":
            return _product(eqn, operands)
        case "gather":
            return _gathered(eqn, *operands)
        case _ if name.startswith("scatter"):
            return _scattered(eqn, *operands)
        case _ if name == "squeeze" or (name.startswith(("reduce_", "argm")) and "axes" in options):
            kept = _other_axes(inputs[0], *options["dimensions" if name == "squeeze" else "axes"])
            return operands[0].moved(_axis_map(kept, itertools.count()))
        case "eq" | "ne" if not has_values and any(x.padded for x in operands):
            # A comparison of node indices is a mask, such as `senders != receivers` or a one-hot.
            return _unknown(result)
        case "div" | "rsqrt":  # A divisor, such as a node's degree, does not mask any row.
            operands = [*operands[:-1], operands[-1]._replace(masking=frozenset())]
    shape = _shape(result)
    if name.startswith(_OPAQUE) or any(len(_shape(x)) not in (0, len(shape)) for x in inputs):
        return _unknown(result, has_values)
    # The remaining primitives keep their axes in place. An axis whose length has changed is
    # dropped, because a slice of it may hold only the real rows.
    return _combined(
        x.moved({i: i for i, n in enumerate(_shape(var)) if n == shape[i] or name == "concatenate"})
        for x, var in zip(operands, inputs, strict=True)
    )


def _reshaped(x: _Axes, old: Sequence[int], new: Sequence[int]) -> _Axes:
    """The axes after a reshape. A new axis inherits the flags of each old axis that it overlaps."""
    if not all(isinstance(length, int) for length in (*old, *new)):
        return _Axes(masking=frozenset(range(len(new))), has_values=x.has_values)
    before, after = ([1, *itertools.accumulate(shape, operator.mul)] for shape in (old, new))

    def overlapping(axes: frozenset[int]) -> frozenset[int]:
        pairs = itertools.product(axes, range(len(new)))
        return frozenset(
            j for i, j in pairs if max(before[i], after[j]) < min(before[i + 1], after[j + 1])
        )

    return _Axes(
        overlapping(x.padded), overlapping(x.masking) - overlapping(x.padded), x.has_values
    )


def _product(eqn: Equation, operands: list[_Axes]) -> _Axes:
    """The axes of a `dot_general`: the batch axes, and then the free axes of each operand."""
    parts, start = [], len(eqn.params["dimension_numbers"][1][0])
    for x, var, summed, batch in zip(
        operands, eqn.invars, *eqn.params["dimension_numbers"], strict=True
    ):
        free = _other_axes(var, *summed, *batch)
        own = x.moved(_axis_map(free, itertools.count(start)))
        # A product with features, as in a Linear layer, does not count as masked, even if its input
        # was masked (by a BatchNorm, for example).
        parts.append(own._replace(masking=frozenset()) if x.has_values else own)
        parts.append(x.moved(_axis_map(batch, itertools.count())))
        start += len(free)
    return _combined(parts)


def _gathered(eqn: Equation, table: _Axes, index: _Axes) -> _Axes:
    """The axes of `table[index]`: the index's axes, and the table's axes that are kept whole."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    rows = _other_axes(eqn.outvars[0], *numbers.offset_dims)
    sliced = _other_axes(
        eqn.invars[0], *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    )
    places = _axis_map(sliced, numbers.offset_dims)
    places = {i: j for i, j in places.items() if sizes[i] == _shape(eqn.invars[0])[i]}
    batches = [rows[i] for i in numbers.start_indices_batching_dims]
    parts = [
        table.moved(places | _axis_map(numbers.operand_batching_dims, batches)),
        index.moved(dict(enumerate(rows))),
    ]
    # Rows that are gathered from a mask, as in `node_mask[senders]`, are a mask too.
    if not index.has_values and table.masking & {*numbers.start_index_map}:
        parts.append(_Axes(masking=frozenset(rows)))
    return _combined(parts)


def _scattered(eqn: Equation, table: _Axes, index: _Axes, updates: _Axes) -> _Axes:
    """The axes of the result of `table.at[index].add(updates)`, or of another scatter."""
    numbers = eqn.params["dimension_numbers"]
    has_values = table.has_values or updates.has_values
    targets = frozenset(numbers.scatter_dims_to_operand_dims)
    if not index.padded or index.has_values or len(targets) > 1:
        return _unknown(eqn.outvars[0], has_values)
    # The updates are messages along edges. Padding edges lead to padding nodes, so the result has
    # padded rows, unless the messages were masked.
    if updates.masking.isdisjoint(_other_axes(eqn.invars[2], *numbers.update_window_dims)):
        return _combined([table, _Axes(targets, has_values=has_values)])
    return _combined([table, _Axes(has_values=True) if has_values else _Axes(masking=targets)])
