"""Checks a compiled call's indices on the host, with NumPy, so that the call need not wait.

The compiled program reports bad indices itself, but that report arrives only when the whole step
has run. Yet labels and token ids usually reach their checks from the arguments through a few
reshapes, slices, casts and comparisons. In

    lj.lookup(table, tokens[:, :-1].reshape(-1))

the ids are all in range if `tokens` is, which NumPy can tell in microseconds.

`_NumpyTranslator` reads the program once, and expresses each marked value as a graph of NumPy
functions of the arguments. `HostCheck` evaluates that graph for each call. If the check passes, the
caller skips the wait. Otherwise the caller reads the device's report, and only that report raises.
So the check may be too strict, but must never pass an index that is out of range.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While, shape_of
from lampjax.core.tracing.marks import Tag, is_mark, mark_p, tags_in
from lampjax.core.tracing.visitor import Visitor

#: Where to find an array among a call's arguments: the argument's position or keyword; the index of
#: the leaf in it, or None if the argument is the array itself; and whether the array is small
#: enough to fetch from a device.
_ArgumentPath: TypeAlias = tuple[int | str, int | None, bool]
#: The most elements to fetch from a device. Fetching a larger array may take longer than waiting
#: for the step.
_MAX_FETCHED_SIZE = 2**17

_NUMPY_NUMBERS = (np.bool_, np.integer, np.floating)
_IDENTITIES = {"copy", "stop_gradient", "device_put", "sharding_constraint", "reshard", "name"}
_IDENTITIES |= {mark_p.name}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
# These are for integers and booleans only, since NumPy and XLA may round floats differently.
_ARITHMETIC: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_ARITHMETIC |= {"neg": np.negative, "min": np.minimum, "max": np.maximum, "abs": np.abs}
_ARITHMETIC |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_REDUCTIONS = {f"reduce_{name}": _ARITHMETIC[name] for name in ("or", "and", "max", "min")}
_REDUCTIONS |= {"reduce_sum": np.add}


@dataclasses.dataclass(eq=False)
class _Node:
    """A node of the NumPy graph, which stands for one array of the program.

    It is `compute(*inputs)`, or the argument at `place`, or else a `selection` from its one input.
    """

    compute: Callable[..., Any] | None
    inputs: Sequence["_Node"] = ()
    place: _ArgumentPath | None = None
    dtype: Any = None
    #: If this node only moves or selects elements, the input nodes that supply them. This node is
    #: then in range whenever all of those input nodes are.
    picks_from: Sequence["_Node"] = ()
    #: If every element is the same scalar, as after a broadcast, that scalar.
    fill: "_Node | None" = None
    #: Set if the program's array holds only some of this node's elements, and the host cannot tell
    #: which, as after a gather or in one step's slice of a scan's input. Checking all of the node's
    #: elements then covers the program's array. Nodes with equal selections line up element by
    #: element, so an elementwise function can still combine them.
    selection: Hashable = None


def _elementwise(eqn: Equation) -> Callable[..., Any] | None:
    """The NumPy function for an elementwise equation, if one gives exactly XLA's result."""
    name, (given, result) = eqn.primitive.name, _dtypes(eqn)
    if name in _COMPARISONS:
        return _COMPARISONS[name]
    if name == "select_n" and given.kind == "b":
        return lambda which, false, true: np.where(which, true, false)
    if name == "convert_element_type" and given.kind == "f" and result.kind in "iu":
        limits = np.iinfo(result)  # XLA saturates where NumPy wraps round.
        low, high = float(limits.min), np.nextafter(limits.max + 1.0, 0)
        return lambda x: np.where(x == x, x.astype(float), 0).clip(low, high).astype(result)
    if given.kind == "f":
        is_exact = name == "convert_element_type" and np.can_cast(given, result)
        return (lambda x: x.astype(result)) if is_exact else None
    if name == "convert_element_type" and result != np.float16:
        return lambda x: x.astype(result)
    if name == "bitcast_convert_type" and given.itemsize == result.itemsize:
        return lambda x: x.view(result)
    if name == "clamp":
        return lambda low, x, high: np.minimum(np.maximum(x, low), high)
    return _ARITHMETIC.get(name)


def _movement(eqn: Equation, output: int) -> Callable[..., Any] | None:
    """The NumPy function for one result of an equation that only moves its operand's elements."""
    params, shape = eqn.params, shape_of(eqn.outvars[output])
    match eqn.primitive.name:
        case "reshape" | "squeeze" if params.get("dimensions") is None or "new_sizes" not in params:
            return lambda x: x.reshape(shape)
        case "transpose":
            return lambda x: x.transpose(params["permutation"])
        case "rev":
            return lambda x: np.flip(x, params["dimensions"])
        case "slice":
            steps = params["strides"] or (1,) * len(shape)
            index = tuple(map(slice, params["start_indices"], params["limit_indices"], steps))
            return lambda x: x[index]
        case "split":
            ends = np.cumsum(params["sizes"])[:-1]
            return lambda x: np.split(x, ends, params["axis"])[output]
        case "unstack":
            return lambda x: x.take(output, params["axis"])
        case "broadcast_in_dim" if len(eqn.invars) == 1:
            lengths = dict(
                zip(params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True)
            )
            padded = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
            if padded == shape:
                return lambda x: x.reshape(shape)
            return lambda x: np.broadcast_to(x.reshape(padded), shape)
    return None


def _combination(eqn: Equation) -> Callable[..., Any] | None:
    """The NumPy function for a join, a reduction or an iota. It cannot run on a `selection`."""
    name, params, (given, result) = eqn.primitive.name, eqn.params, _dtypes(eqn)
    if name == "concatenate":
        return lambda *parts: np.concatenate(parts, params["dimension"])
    if name == "stack":
        return lambda *parts: np.stack(parts, params["axis"])
    if name == "pad" and all(min(a, b) >= 0 == gap for a, b, gap in params["padding_config"]):
        widths = [(before, after) for before, after, _ in params["padding_config"]]
        return lambda x, fill: np.pad(x, widths, constant_values=fill)
    if given.kind == "f":
        return None
    if name == "iota":
        shape = params["shape"]
        return lambda: np.indices(shape, result)[params["dimension"]]
    if name == "cumsum" and not params["reverse"]:
        return lambda x: x.cumsum(params["axis"], result)
    if name in _REDUCTIONS and all(shape_of(eqn.invars[0])):
        return functools.partial(_REDUCTIONS[name].reduce, axis=params["axes"], dtype=result)
    return None


def in_numpy(eqn: Equation) -> Callable[..., Any] | None:
    """The equation as a function of NumPy arrays, or None if its bits might differ from XLA's."""
    atoms = *eqn.invars, *eqn.outvars
    dtypes = [getattr(atom.aval, "dtype", None) for atom in atoms]
    if len(eqn.outvars) != 1 or not all(isinstance(x, np.dtype) for x in dtypes):
        return None
    if move := _movement(eqn, 0):
        return move
    # XLA treats subnormal floats as 0, even in comparisons, while NumPy does not.
    if not all(map(_is_plain, atoms)) or _dtypes(eqn)[0].kind == "f":
        return None
    return _elementwise(eqn) or _combination(eqn)


def _dtypes(eqn: Any) -> tuple[Any, Any]:
    """The dtypes of the equation's first operand and of its first result."""
    return (eqn.invars or eqn.outvars)[0].aval.dtype, eqn.outvars[0].aval.dtype


def _is_plain(atom: Any) -> bool:
    """Whether an operand or a result has one of NumPy's own dtypes, and no symbolic length."""
    dtype = getattr(atom.aval, "dtype", None)
    is_number = isinstance(dtype, np.dtype) and issubclass(dtype.type, _NUMPY_NUMBERS)
    return is_number and all(isinstance(length, int) for length in shape_of(atom))


def _with_scalar_fill(x: _Node, shape: tuple[int, ...]) -> _Node:
    """Returns `x`, after setting `x.fill = x` if it is a scalar with no unknown selection."""
    if not shape and x.selection is None:
        x.fill = x
    return x


def _selected(x: _Node, how: Hashable) -> _Node:
    """A node for an unknown subset of the elements of `x`. `how` identifies that subset."""
    if x.fill is x:
        return x
    return _Node(None, [x], picks_from=[x], fill=x.fill, selection=(x.selection, how))


def _picked(eqn: Equation, inputs: Sequence[_Node]) -> Sequence[_Node]:
    """The inputs that the result's elements are copied from, or none if it computes new numbers."""
    name, (given, result) = eqn.primitive.name, _dtypes(eqn)
    if name == "convert_element_type":
        return inputs if np.can_cast(given, result) else ()
    if name == "select_n":
        return inputs[1:]
    return inputs if name in ("concatenate", "stack", "pad", "min", "max") else ()


class _NotComputable(Exception):
    """Raised when a marked value cannot be computed from the arguments with NumPy."""


class _NumpyTranslator(Visitor[_Node | None]):
    """Builds the NumPy graph of each marked value. None stands for an array that has no graph."""

    def __init__(self, kind: type[Tag], places: Mapping[int, _ArgumentPath]) -> None:
        self._kind, self._places = kind, places
        self.marked: list[tuple[Any, _Node]] = []
        self._irrelevant_calls: set[Hashable] = set()

    def constant(self, value: Any) -> _Node | None:
        if not isinstance(value, jax.core.Tracer):
            known = _Node(lambda: np.array(value, jax.typeof(value).dtype))
            return _with_scalar_fill(known, np.shape(value))
        if id(value) not in self._places:
            return None
        return _with_scalar_fill(
            _Node(None, place=self._places[id(value)], dtype=value.dtype), value.shape
        )

    def call(self, eqn: Equation, program: Program, operands: list[Any]) -> Sequence[_Node | None]:
        """Visits a call, unless an earlier visit found no marks and no NumPy result in its program.

        This avoids translating a model's repeated block again and again.
        """
        if (key := (program, *(x is None for x in operands))) in self._irrelevant_calls:
            return [None] * len(eqn.outvars)
        results = super().call(eqn, program, operands)
        if not any(results) and not tags_in(program, self._kind):
            self._irrelevant_calls.add(key)
        return results

    def primitive(self, eqn: Equation, operands: list[Any]) -> Sequence[_Node | None]:
        if is_mark(eqn, self._kind):
            if operands[0] is None:
                raise _NotComputable
            self.marked.append((eqn.params["tag"], operands[0]))
        if eqn.primitive.name in _IDENTITIES:
            return operands
        if None in operands[:1] or not all(map(_is_plain, (*eqn.invars, *eqn.outvars))):
            return [None] * len(eqn.outvars)
        results = [self._result(eqn, operands, i) for i in range(len(eqn.outvars))]
        return [
            x and _with_scalar_fill(x, shape_of(atom))
            for x, atom in zip(results, eqn.outvars, strict=True)
        ]

    def _result(self, eqn: Equation, operands: list[Any], output: int) -> _Node | None:
        name = eqn.primitive.name
        if name == "dynamic_slice" or (name == "gather" and "FILL" not in eqn.params["mode"].name):
            return _selected(operands[0], object())
        if None in operands:
            return None
        selections = {x.selection for x in operands if x.fill is None}
        is_exact = all(x.selection is None for x in operands)
        if move := _movement(eqn, output):
            (x,) = operands
            how = name, output, str(eqn.params)
            return _Node(move, [x], picks_from=[x], fill=x.fill) if is_exact else _selected(x, how)
        lines_up = is_exact or (len(selections) <= 1 and None not in selections)
        if lines_up and (compute := _elementwise(eqn)):
            inputs = operands if is_exact else [x.fill or x for x in operands]
            selection = None if is_exact else next(iter(selections), object())
            return _Node(compute, inputs, picks_from=_picked(eqn, inputs), selection=selection)
        if is_exact and (compute := _combination(eqn)):
            return _Node(compute, operands, picks_from=_picked(eqn, operands))
        return None

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[None]:
        stacks = zip(loop.xs, eqn.invars[len(eqn.invars) - len(loop.xs) :], strict=True)
        steps = [x and _selected(x, (id(eqn), shape_of(atom))) for x, atom in stacks]
        self.run(loop.body, [*loop.consts, *[None] * len(loop.carry), *steps])
        return [None] * len(eqn.outvars)

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[None]:
        carry = [None] * len(loop.carry)
        self.run(loop.test, [*loop.test_consts, *carry])
        self.run(loop.body, [*loop.body_consts, *carry])
        return carry

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: Any, args: list[Any]
    ) -> Sequence[None]:
        for branch in branches:
            self.run(branch, args)
        return [None] * len(eqn.outvars)


class HostCheck:
    """Tests, from a call's arguments, that each marked value is from `tag.low` to `tag.size - 1`.

    It may test more values than the device does, such as those in a branch that is not taken. So a
    failure means only that the device must be asked.
    """

    def __init__(self, marked: Sequence[tuple[Any, _Node]]) -> None:
        self._slot_indices: dict[_Node, int] = {}
        #: A slot for each node's array. An array that depends on no argument is computed only once,
        #: in this constructor.
        self._slots: list[Any] = []
        #: The slots to fill from the arguments, each with its dtype and its argument's path.
        self._reads: list[tuple[int, Any, _ArgumentPath]] = []
        #: The slots to compute, in order, each with its function and its inputs' slots.
        self._steps: list[tuple[int, Callable[..., Any], list[int]]] = []
        self._ranges = {(self._slot(x), tag.low, tag.size) for tag, x in marked}
        self._shortcut = self._argument_ranges(marked)
        del self._slot_indices

    def _slot(self, value: _Node) -> int:
        """The index in `_slots` of `value`. On first use, it also plans how to fill that slot."""
        if value.place is None and value.compute is None:
            return self._slot(value.inputs[0])
        if value not in self._slot_indices:
            inputs = [*map(self._slot, value.inputs)]
            known = [self._slots[i] for i in inputs]
            slot = self._slot_indices[value] = len(self._slots)
            self._slots.append(None)
            if value.compute is None:
                self._reads.append((slot, value.dtype, value.place))  # type: ignore[arg-type]
            elif any(x is None for x in known):
                self._steps.append((slot, value.compute, inputs))
            else:
                self._slots[slot] = value.compute(*known)
        return self._slot_indices[value]

    def _argument_ranges(self, marked: Sequence[tuple[Any, _Node]]) -> list[Any] | None:
        """Range checks on whole arguments that imply all the marks' checks, or None.

        They let `passes` skip evaluating the graph. They exist only if every marked value just
        copies elements of arguments and of in-range constants. Each range comes with a dict that
        caches, by `id`, the device arrays already found to be in that range.
        """
        ranges, waiting = set(), [*marked]
        for tag, value in waiting:
            if (known := self._slots[self._slot(value)]) is not None:
                if not _is_within(known, tag.low, tag.size):
                    return None
            elif value.place is not None:
                ranges.add((value.place, tag.low, tag.size))
            elif value.picks_from:
                waiting += [(tag, x) for x in value.picks_from if (tag, x) not in waiting]
            else:
                return None
        return [(*each, {}) for each in ranges]

    def passes(self, args: Any, kwargs: Any) -> bool:
        """Whether all marked values are surely in range. False if an argument cannot be read."""
        if self._shortcut is None:
            return self._passes_in_full(args, kwargs)
        for (name, leaf, is_small), low, size, passed in self._shortcut:
            given = (kwargs if type(name) is str else args)[name]
            given = given if leaf is None else jax.tree.leaves(given)[leaf]
            if id(given) in passed:
                continue
            x = given if type(given) is np.ndarray else _fetched(given, is_small)
            if x is None or not _is_within(x, low, size):
                return self._passes_in_full(args, kwargs)
            # A JAX array is immutable, so remember that it passed, for as long as it lives.
            if x is not given and isinstance(given, jax.Array):
                passed[id(given)] = weakref.ref(given, functools.partial(passed.pop, id(given)))
        return True

    def _passes_in_full(self, args: Any, kwargs: Any) -> bool:
        """Like `passes`, by evaluating the whole graph."""
        slots = self._slots.copy()
        for slot, dtype, (name, leaf, is_small) in self._reads:
            given = (kwargs if type(name) is str else args)[name]
            x = _fetched(given if leaf is None else jax.tree.leaves(given)[leaf], is_small)
            if x is None:
                return False
            slots[slot] = x.astype(dtype, copy=False)
        for slot, compute, inputs in self._steps:
            slots[slot] = compute(*[slots[i] for i in inputs])
        return all(_is_within(slots[slot], low, size) for slot, low, size in self._ranges)


def _is_within(x: Any, low: int, size: int) -> bool:
    # On a small array, argmin takes a fifth of the time that min does.
    return not x.size or low <= x.item(x.argmin()) <= x.item(x.argmax()) < size


def _fetched(x: Any, is_small: bool) -> Any:
    """The argument `x` as a NumPy array, or None if it is traced, donated or too large to fetch."""
    if isinstance(x, jax.core.Tracer) or not (is_small or isinstance(x, np.ndarray)):
        return None
    try:
        return np.asarray(x)
    except RuntimeError:  # The array was donated, or part of it is in another process.
        return None


def host_check(
    program: Program, kind: type[Tag], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> HostCheck | None:
    """Builds the HostCheck for a program's marks of one kind, or None if NumPy cannot get them all.

    `args` and `kwargs` are the traced arguments of the call, which `program` closes over.
    """
    named: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    places = {
        id(leaf): (name, None if leaf is arg else i, leaf.size <= _MAX_FETCHED_SIZE)
        for name, arg in named
        for i, leaf in enumerate(jax.tree.leaves(arg))
        if isinstance(leaf, jax.core.Tracer) and _is_plain(leaf)
    }
    translator = _NumpyTranslator(kind, places)
    try:
        translator.run(program, [])
        has_all = len(translator.marked) == len(tags_in(program, kind))
        return HostCheck(translator.marked) if has_all else None
    except _NotComputable:
        return None
    # The graph is too deep for Python's recursion, or a constant is in another process.
    except RuntimeError:
        return None
