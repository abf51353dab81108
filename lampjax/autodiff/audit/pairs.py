"""Finds a column of predictions that is broadcast against a vector of targets, or the reverse.

A *column* has shape `(..., N, 1)` and a *vector* has shape `(N,)`. Together they broadcast to
`(N, N)`, which has all their *pairs*. This loss compares every prediction with every target:

>>> params, x, y = lj.Registry({"w": np.ones((3, 1))}), np.ones((4, 3)), np.ones(4)
>>> lj.jit(lambda params, x, y: ((x @ params["w"] - y) ** 2).mean())(params, x, y)
Traceback (most recent call last):
lampjax.core.errors.ShapeError: ... shapes (4, 1) and (4,) would broadcast to all pairs. ...

Shapes alone cannot tell that mistake from a time embedding or a table of distances, where the two
lengths may be equal by chance. So the check asks two more questions.

1. Where do the column and the vector come from? A column that the program made on purpose, as in
   `a[:, None]`, is accepted. So is an operand that is computed from weights alone.
2. What happens to the pairs? A correct program goes on to treat the two axes differently, in a
   matrix product or an `argmin`, say. The mistake sums over both axes, or returns the pairs.

To answer them, it runs the program with a `_Provenance` in place of each array.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lampjax.autodiff.audit.plain import PlainVisitor
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, all_pairs_complaint, makes_all_pairs
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While, shape_of
from lampjax.core.tracing.lines import lines_of, users_line
from lampjax.core.tracing.marks import mark_p

_RESHAPES = ("broadcast_in_dim", "reshape", "transpose")
_PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(eq=False)
class _Pairs:
    """An equation that broadcasts a column against a vector, and so may be the mistake."""

    eqn: Equation
    shapes: tuple[Shape, Shape]
    #: Whether one operand is a model's output and the other is plain data. In that case, returning
    #: the pairs from the program is a mistake, just as summing them is.
    compares_with_data: bool
    #: Whether the program has treated the two axes differently, which shows that it wants all
    #: pairs.
    is_intended: bool = False

    def refuse_unless_intended(self) -> None:
        if not self.is_intended:
            line = users_line(lines_of(self.eqn))
            place = f"{line}, `{line.text}`: " if line else ""
            raise ShapeError(place + all_pairs_complaint(*self.shapes))


class _Provenance(NamedTuple):
    """What the check knows about one array of the program.

    The program's inputs are its arguments and its constant arrays. A set of inputs is stored as an
    int bitmask, with one bit for each input.
    """

    #: The inputs that the array depends on.
    inputs: int = 0
    #: The inputs that the array depends on with no `stop_gradient` in between.
    attached: int = 0
    #: Whether a matrix product or a convolution went into the array.
    is_product: bool = False
    #: For a column, the inputs that its last axis of length 1 comes from. The set is empty if the
    #: program added that axis on purpose, as `a[:, None]` and `keepdims` do.
    column_from: int = 0
    #: If a broadcast made the array: the broadcast's traceback, and its operand's shape.
    broadcast: tuple[object, Shape] | None = None
    #: The pairs that the array holds, perhaps after elementwise ops or a sum along one axis.
    pairs: _Pairs | None = None
    #: Whether one of the two axes of `pairs` has been summed.
    is_half_summed: bool = False


def check_pairs(program: Program, data: Collection[int]) -> None:
    """Raises ShapeError if the program broadcasts a column against a vector by mistake.

    The program's arguments count as data, and so do the closed-over tracers whose `id` is in
    `data`. Other closed-over tracers count as weights.
    """
    checker = _PairsChecker(data)
    arguments = [checker.new_input("data") for _ in jaxprs.opened(program)[0].invars]
    for result in checker.run(program, arguments):
        if result.pairs and result.pairs.compares_with_data:
            result.pairs.refuse_unless_intended()


def _union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)


def _computed_from(operands: Sequence[_Provenance]) -> _Provenance:
    inputs, attached = _union(x.inputs for x in operands), _union(x.attached for x in operands)
    return _Provenance(inputs, attached, any(x.is_product for x in operands))


class _Summary(NamedTuple):
    """The results of a called program that makes no pairs, in terms of placeholder operands.

    Each placeholder has bits of its own. To apply the summary to a call, those bits are replaced by
    the bits of the real operands, which is much quicker than reading the program again.
    """

    placeholders: list[_Provenance]
    results: list[_Provenance]

    def filled_in(self, result: _Provenance, operands: list[_Provenance]) -> _Provenance:
        """One of the results, with the real operands' bits in place of the placeholders' bits."""
        inputs, attached, is_product, column_from = result[:4]
        for placeholder, x in zip(self.placeholders, operands, strict=True):
            is_product |= x.is_product and bool(inputs & placeholder.inputs)
            inputs = _swapped(inputs, placeholder.inputs, x.inputs)
            attached = _swapped(attached, placeholder.attached, x.attached)
            column_from = _swapped(column_from, placeholder.inputs, x.inputs)
            column_from = _swapped(column_from, placeholder.column_from, x.column_from)
        return _Provenance(inputs, attached, is_product, column_from, result.broadcast)


def _swapped(bits: int, old: int, new: int) -> int:
    """The set `bits`, with the member `old` replaced by the members of `new`."""
    return bits & ~old | new if bits & old else bits


class _NeedsOperands(Exception):
    """Abandons a summary, since only the real operands can tell whether a broadcast is wrong."""


class _PairsChecker(PlainVisitor[_Provenance]):
    def __init__(self, data: Collection[int]) -> None:
        self._data_ids, self._count = data, 0
        #: The set of the inputs of each kind.
        self._bits = {"data": 0, "weight": 0, "constant": 0}
        self._called: set[Hashable] = set()
        self._summaries: dict[Hashable, _Summary | None] = {}
        self._is_summarising = False

    def new_input(self, kind: str) -> _Provenance:
        """Gives a bit to a new input of the program: "data", a "weight" or a "constant"."""
        bit = self._new_bit()
        self._bits[kind] |= bit
        return _Provenance(bit, bit, column_from=bit)

    def _new_bit(self) -> int:
        self._count += 1
        return 1 << self._count

    def constant(self, value: Any) -> _Provenance:
        if isinstance(value, jax.core.Tracer):
            return self.new_input("data" if id(value) in self._data_ids else "weight")
        return self.new_input("constant") if np.ndim(value) else _Provenance()

    def call(
        self, eqn: Equation, program: Program, operands: list[_Provenance]
    ) -> Sequence[_Provenance]:
        """Summarises a program on its second call, so that a repeated block is not read again."""
        key = program, *(x.broadcast for x in operands)
        if key in self._called and not any(x.pairs for x in operands):
            if key not in self._summaries:
                self._summaries[key] = self._summary(program, operands)
            if summary := self._summaries[key]:
                return [summary.filled_in(result, operands) for result in summary.results]
        self._called.add(key)
        return super().call(eqn, program, operands)

    def _summary(self, program: Program, operands: list[_Provenance]) -> _Summary | None:
        """Reads `program` on placeholders. Gives None if a column meets a vector inside it."""
        placeholders = [
            _Provenance(
                bit := self._new_bit(), bit, column_from=self._new_bit(), broadcast=x.broadcast
            )
            for x in operands
        ]
        outer, self._is_summarising = self._is_summarising, True
        try:
            return _Summary(placeholders, self.run(program, placeholders))
        except _NeedsOperands:
            return None
        finally:
            self._is_summarising = outer

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[_Provenance]:
        return self._merged(loop.operands, [self.run(loop.body, self._accept(loop.operands))])

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[_Provenance]:
        results = self.run(loop.body, self._accept([*loop.body_consts, *loop.carry]))
        return self._merged(loop.operands, [results])

    def cond(
        self,
        eqn: Equation,
        branches: Sequence[Program],
        index: _Provenance,
        args: list[_Provenance],
    ) -> Sequence[_Provenance]:
        return self._merged([index], [self.run(branch, args) for branch in branches])

    def _merged(
        self, operands: list[_Provenance], outcomes: list[list[_Provenance]]
    ) -> list[_Provenance]:
        """The results of a loop or a branch. `outcomes` has the results of each inner program."""
        return [
            _computed_from([*operands, *xs])._replace(
                column_from=_union(x.column_from for x in xs),
                pairs=next((x.pairs for x in xs if not x.is_half_summed), None),
            )
            for xs in zip(*outcomes, strict=True)
        ]

    def _accept(self, operands: list[_Provenance]) -> list[_Provenance]:
        """Marks the pairs among `operands` as intended, and returns `operands`.

        Call this for an equation that treats the two axes of the pairs differently, which shows
        that the user wants all pairs.
        """
        for x in operands:
            if x.pairs:
                x.pairs.is_intended = True
        return operands

    def primitive(self, eqn: Equation, operands: list[_Provenance]) -> Sequence[_Provenance]:
        name, facts = eqn.primitive.name, _computed_from(operands)
        shapes = [*map(shape_of, eqn.invars)]
        pairs, is_half_summed = self._pairs(eqn, operands)
        facts = facts._replace(
            attached=0 if name == "stop_gradient" else facts.attached,
            is_product=facts.is_product or name in _PRODUCTS,
            column_from=_column_from(name, shapes, operands),
            broadcast=(eqn.source_info.traceback, shapes[0]) if name == _RESHAPES[0] else None,
            pairs=pairs,
            is_half_summed=is_half_summed,
        )
        return [facts] * len(eqn.outvars)

    def _pairs(self, eqn: Equation, operands: list[_Provenance]) -> tuple[_Pairs | None, bool]:
        """The pairs that the equation's result holds, and whether one of their axes is summed.

        Raises if both axes have been summed after this equation, unless the pairs are intended.
        """
        name = eqn.primitive.name
        is_elementwise = name in jaxprs.ELEMENTWISE or name == mark_p.name
        source = next((x for x in operands if x.pairs and not x.pairs.is_intended), None)
        if source is None or source.pairs is None:
            return self._new_pairs(eqn, operands) if is_elementwise else None, False
        if name == "reduce_sum":
            rank = len(shape_of(eqn.invars[0]))
            unsummed = {*range(rank)[-1 if source.is_half_summed else -2 :]}
            if unsummed <= set(eqn.params["axes"]):
                source.pairs.refuse_unless_intended()
            return source.pairs, source.is_half_summed or not unsummed.isdisjoint(
                eqn.params["axes"]
            )
        others = [(x, atom) for x, atom in zip(operands, eqn.invars, strict=True) if not x.pairs]
        meets_matrix = any(_is_matrix(_shape_before_broadcast(*other)) for other in others)
        is_flattened = name == "reshape" and len(shape_of(eqn.outvars[0])) == 1
        if source.is_half_summed:  # After one sum, only the division that makes a mean may follow.
            if name == "div" and not any(shape_of(atom) for _, atom in others):
                return source.pairs, True
        elif is_flattened or (is_elementwise and not meets_matrix):
            return source.pairs, False
        # Any other use of the pairs tells their two axes apart.
        self._accept(operands)
        return None, False

    def _new_pairs(self, eqn: Equation, operands: list[_Provenance]) -> _Pairs | None:
        """The pairs that this elementwise equation makes, if they may be a mistake."""
        if not any(_is_matrix(shape_of(result)) for result in eqn.outvars):
            # A result that is not a matrix holds no pairs. This happens under `vmap`, which
            # broadcasts a batch of scalars to a column in order to match another column.
            return None
        for vector in operands:
            if vector.broadcast is None:
                continue
            for column, atom in zip(operands, eqn.invars, strict=True):
                shapes = _shape_before_broadcast(column, atom), vector.broadcast[1]
                if (
                    makes_all_pairs(*shapes)
                    and _is_implicit(vector.broadcast[0], eqn)
                    and self._may_be_mistake(column, vector)
                ):
                    return _Pairs(eqn, shapes, self._compares_with_data(eqn, column, vector))
        return None

    def _compares_with_data(self, eqn: Equation, a: _Provenance, b: _Provenance) -> bool:
        """Whether one of `a` and `b` is a model's output on data, and the other is plain data."""
        # Weights that are passed in a plain dict look like data, and multiplying them by a column
        # may be correct. So if no input is known to be a weight, only a subtraction counts as a
        # comparison.
        if not self._bits["weight"] and eqn.primitive.name != "sub":
            return False
        both_read_data = all(x.inputs & self._bits["data"] for x in (a, b))
        return both_read_data and self._is_output(a) != self._is_output(b)

    def _is_output(self, x: _Provenance) -> bool:
        """Whether `x` looks like a model's output: a weight or a matrix product went into it."""
        return x.is_product or bool(x.inputs & self._bits["weight"])

    def _may_be_mistake(self, column: _Provenance, vector: _Provenance) -> bool:
        """Whether the operands could be predictions and targets, judging by their inputs."""
        if self._is_summarising:
            raise _NeedsOperands
        # Accept a column that was made on purpose, or whose inputs the vector depends on too, as
        # when both are scores of one model.
        if not column.column_from & ~vector.attached:
            return False
        data, weights, constants = self._bits.values()
        # An operand that is computed only from weights, or from an `arange`, has one entry per
        # feature and not per example. So it is not a prediction or a target.
        if any(x.inputs & weights == x.inputs for x in (column, vector)):
            return False
        if column.inputs & data and vector.inputs & data:
            return True
        # The function may close over its data, which then looks like a constant.
        return any(
            self._is_output(output) and not self._is_output(other)
            for output, other in ((column, vector), (vector, column))
            if output.inputs & (data | constants)
        )


def _is_implicit(broadcast: Any, eqn: Equation) -> bool:
    """Whether JAX made a broadcast implicitly for `eqn`, and the user did not write `b[None]`.

    `broadcast` is the traceback of the equation that made the broadcast.
    """
    # The broadcast for an operator shares the operator's traceback. `where` always broadcasts its
    # operands to the full shape.
    if broadcast is eqn.source_info.traceback or eqn.primitive.name == "select_n":
        return True
    return bool(broadcast) and any(x.function_name == "promote_shapes" for x in broadcast.frames)


def _shape_before_broadcast(x: _Provenance, atom: Any) -> Shape:
    """The shape that an operand had before JAX broadcast it."""
    return x.broadcast[1] if x.broadcast else shape_of(atom)


def _is_matrix(shape: Shape) -> bool:
    return len(shape) > 1 and 1 not in shape[-2:]


def _column_from(name: str, shapes: list[Shape], operands: list[_Provenance]) -> int:
    """The `column_from` of the result of the primitive `name`, whose operands have `shapes`."""
    if name in _RESHAPES:
        return operands[0].column_from if shapes[0][-1:] == (1,) else 0
    count = 1 if name in ("slice", "dynamic_slice", "gather", "split") else None
    columns = [
        x.column_from
        for x, shape in zip(operands[:count], shapes, strict=False)
        if shape[-1:] == (1,) and shape[-2:-1] not in ((), (1,))
    ]
    return _union(columns or (x.inputs for x in operands))
