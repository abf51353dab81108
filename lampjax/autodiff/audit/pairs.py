"""Finds a column of predictions that is broadcast against a vector of targets, or the reverse.

Shapes cannot tell that from a time embedding or a table of distances, where the two lengths may
agree by chance. So this asks where the column and the vector come from, and what becomes of their
pairs: a correct program goes on to treat the two axes differently, and the mistake adds up both.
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
    """An equation that broadcasts a column against a vector, and may be the mistake."""

    eqn: Equation
    shapes: tuple[Shape, Shape]
    #: Whether one side is a model's output and the other plain data. Then the pairs are also
    #: refused as the program's result.
    compares_with_data: bool
    #: Whether the program has used the result as the table that it is.
    is_meant: bool = False

    def refuse_unless_meant(self) -> None:
        if not self.is_meant:
            line = users_line(lines_of(self.eqn))
            place = f"{line}, `{line.text}`: " if line else ""
            raise ShapeError(place + all_pairs_complaint(*self.shapes))


class _Facts(NamedTuple):
    #: A bit for each argument or constant array that the value depends on.
    inputs: int = 0
    #: Those of them that it depends on with no `stop_gradient` in between.
    attached: int = 0
    #: Whether a product of matrices went into it.
    is_product: bool = False
    #: For a column, the inputs that gave it a last axis of length 1. None did if the program put
    #: that axis there on purpose, as `a[:, None]` and `keepdims` do.
    column_from: int = 0
    #: If it is a broadcast, its source position and the shape before.
    broadcast: tuple[object, Shape] | None = None
    #: The pairs of which it is an elementwise function, or a sum along one of their two axes.
    pairs: _Pairs | None = None
    is_half_summed: bool = False


def check_pairs(program: Program, data: Collection[int]) -> None:
    """Its arguments are data, and so are the constants with those ids. The rest are weights."""
    checker = _Checker(data)
    arguments = [checker.new_input("data") for _ in jaxprs.opened(program)[0].invars]
    for result in checker.run(program, arguments):
        if result.pairs and result.pairs.compares_with_data:
            result.pairs.refuse_unless_meant()


def _union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)


def _computed_from(operands: Sequence[_Facts]) -> _Facts:
    inputs, attached = _union(x.inputs for x in operands), _union(x.attached for x in operands)
    return _Facts(inputs, attached, any(x.is_product for x in operands))


class _Summary(NamedTuple):
    """The results of a program that makes no pairs, for stand-ins with bits of their own."""

    stand_ins: list[_Facts]
    results: list[_Facts]

    def filled_in(self, result: _Facts, operands: list[_Facts]) -> _Facts:
        """One of the results, with the bits of the real operands in place of the stand-ins'."""
        inputs, attached, is_product, column_from = result[:4]
        for stand_in, x in zip(self.stand_ins, operands, strict=True):
            is_product |= x.is_product and bool(inputs & stand_in.inputs)
            inputs = _swapped(inputs, stand_in.inputs, x.inputs)
            attached = _swapped(attached, stand_in.attached, x.attached)
            column_from = _swapped(column_from, stand_in.inputs, x.inputs)
            column_from = _swapped(column_from, stand_in.column_from, x.column_from)
        return _Facts(inputs, attached, is_product, column_from, result.broadcast)


def _swapped(bits: int, old: int, new: int) -> int:
    return bits & ~old | new if bits & old else bits


class _NeedsOperands(Exception):
    """A column meets a vector, and only the real operands can tell whether that is a mistake."""


class _Checker(PlainVisitor[_Facts]):
    def __init__(self, data: Collection[int]) -> None:
        self._data_ids, self._count = data, 0
        self._bits = {"data": 0, "weight": 0, "constant": 0}
        self._called: set[Hashable] = set()
        self._summaries: dict[Hashable, _Summary | None] = {}
        self._is_summarising = False

    def new_input(self, kind: str) -> _Facts:
        bit = self._new_bit()
        self._bits[kind] |= bit
        return _Facts(bit, bit, column_from=bit)

    def _new_bit(self) -> int:
        self._count += 1
        return 1 << self._count

    def constant(self, value: Any) -> _Facts:
        if isinstance(value, jax.core.Tracer):
            return self.new_input("data" if id(value) in self._data_ids else "weight")
        return self.new_input("constant") if np.ndim(value) else _Facts()

    def call(self, eqn: Equation, program: Program, operands: list[_Facts]) -> Sequence[_Facts]:
        """A program that is called again, as a model's block is, gets a summary for all calls."""
        key = program, *(x.broadcast for x in operands)
        if key in self._called and not any(x.pairs for x in operands):
            if key not in self._summaries:
                self._summaries[key] = self._summary(program, operands)
            if summary := self._summaries[key]:
                return [summary.filled_in(result, operands) for result in summary.results]
        self._called.add(key)
        return super().call(eqn, program, operands)

    def _summary(self, program: Program, operands: list[_Facts]) -> _Summary | None:
        stand_ins = [
            _Facts(bit := self._new_bit(), bit, column_from=self._new_bit(), broadcast=x.broadcast)
            for x in operands
        ]
        outer, self._is_summarising = self._is_summarising, True
        try:
            return _Summary(stand_ins, self.run(program, stand_ins))
        except _NeedsOperands:
            return None
        finally:
            self._is_summarising = outer

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[_Facts]:
        return self._merged(loop.operands, [self.run(loop.body, self._table(loop.operands))])

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[_Facts]:
        results = self.run(loop.body, self._table([*loop.body_consts, *loop.carry]))
        return self._merged(loop.operands, [results])

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: _Facts, args: list[_Facts]
    ) -> Sequence[_Facts]:
        return self._merged([index], [self.run(branch, args) for branch in branches])

    def _merged(self, operands: list[_Facts], outcomes: list[list[_Facts]]) -> list[_Facts]:
        return [
            _computed_from([*operands, *xs])._replace(
                column_from=_union(x.column_from for x in xs),
                pairs=next((x.pairs for x in xs if not x.is_half_summed), None),
            )
            for xs in zip(*outcomes, strict=True)
        ]

    def _table(self, operands: list[_Facts]) -> list[_Facts]:
        """Notes that `operands` are used in a way that tells their axes apart."""
        for x in operands:
            if x.pairs:
                x.pairs.is_meant = True
        return operands

    def primitive(self, eqn: Equation, operands: list[_Facts]) -> Sequence[_Facts]:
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

    def _pairs(self, eqn: Equation, operands: list[_Facts]) -> tuple[_Pairs | None, bool]:
        name = eqn.primitive.name
        is_elementwise = name in jaxprs.ELEMENTWISE or name == mark_p.name
        source = next((x for x in operands if x.pairs and not x.pairs.is_meant), None)
        if source is None or source.pairs is None:
            return self._new_pairs(eqn, operands) if is_elementwise else None, False
        if name == "reduce_sum":
            rank = len(shape_of(eqn.invars[0]))
            left = {*range(rank)[-1 if source.is_half_summed else -2 :]}
            if left <= set(eqn.params["axes"]):
                source.pairs.refuse_unless_meant()
            return source.pairs, source.is_half_summed or not left.isdisjoint(eqn.params["axes"])
        others = [(x, atom) for x, atom in zip(operands, eqn.invars, strict=True) if not x.pairs]
        meets_matrix = any(_is_matrix(_own_shape(*other)) for other in others)
        is_flattened = name == "reshape" and len(shape_of(eqn.outvars[0])) == 1
        if source.is_half_summed:  # Only the division that makes a mean of the sum may follow.
            if name == "div" and not any(shape_of(atom) for _, atom in others):
                return source.pairs, True
        elif is_flattened or (is_elementwise and not meets_matrix):
            return source.pairs, False
        self._table(operands)
        return None, False

    def _new_pairs(self, eqn: Equation, operands: list[_Facts]) -> _Pairs | None:
        if not any(_is_matrix(shape_of(result)) for result in eqn.outvars):
            return None  # `vmap` stands a vector of scalars upright, to pair it with a column.
        for vector in operands:
            if vector.broadcast is None:
                continue
            for column, atom in zip(operands, eqn.invars, strict=True):
                shapes = _own_shape(column, atom), vector.broadcast[1]
                if (
                    makes_all_pairs(*shapes)
                    and _is_implicit(vector.broadcast[0], eqn)
                    and self._may_be_mistake(column, vector)
                ):
                    return _Pairs(eqn, shapes, self._compares_with_data(eqn, column, vector))
        return None

    def _compares_with_data(self, eqn: Equation, a: _Facts, b: _Facts) -> bool:
        # Weights in a plain dict count as data, and a column may well scale those.
        if not self._bits["weight"] and eqn.primitive.name != "sub":
            return False
        both_read_data = all(x.inputs & self._bits["data"] for x in (a, b))
        return both_read_data and self._is_output(a) != self._is_output(b)

    def _is_output(self, x: _Facts) -> bool:
        return x.is_product or bool(x.inputs & self._bits["weight"])

    def _may_be_mistake(self, column: _Facts, vector: _Facts) -> bool:
        if self._is_summarising:
            raise _NeedsOperands
        if not column.column_from & ~vector.attached:
            return False  # The column is made on purpose, or the vector has its own values.
        data, weights, constants = self._bits.values()
        if any(x.inputs & weights == x.inputs for x in (column, vector)):
            return False  # Weights alone, or an `arange`, have features rather than examples.
        if column.inputs & data and vector.inputs & data:
            return True
        # A function may also close over its data.
        return any(
            self._is_output(output) and not self._is_output(other)
            for output, other in ((column, vector), (vector, column))
            if output.inputs & (data | constants)
        )


def _is_implicit(broadcast: Any, eqn: Equation) -> bool:
    """Whether JAX made the broadcast with that source position for `eqn`, rather than `b[None]`."""
    # An operator's broadcast has its position, and `where` stretches its operands in full.
    if broadcast is eqn.source_info.traceback or eqn.primitive.name == "select_n":
        return True
    return bool(broadcast) and any(x.function_name == "promote_shapes" for x in broadcast.frames)


def _own_shape(x: _Facts, atom: Any) -> Shape:
    return x.broadcast[1] if x.broadcast else shape_of(atom)


def _is_matrix(shape: Shape) -> bool:
    return len(shape) > 1 and 1 not in shape[-2:]


def _column_from(name: str, shapes: list[Shape], operands: list[_Facts]) -> int:
    if name in _RESHAPES:
        return operands[0].column_from if shapes[0][-1:] == (1,) else 0
    count = 1 if name in ("slice", "dynamic_slice", "gather", "split") else None
    columns = [
        x.column_from
        for x, shape in zip(operands[:count], shapes, strict=False)
        if shape[-1:] == (1,) and shape[-2:-1] not in ((), (1,))
    ]
    return _union(columns or (x.inputs for x in operands))
