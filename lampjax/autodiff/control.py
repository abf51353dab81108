"""Compiled loops and branches that pass on a Scope, and take Variables and arrays alike."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.autodiff.passes import reopening, state_of
from lampjax.autodiff.transforms import for_example
from lampjax.autodiff.wide_sums import summing_widely
from lampjax.core.bounds import check_index, poison, raising
from lampjax.core.convert import is_float, narrow_leaves, to_operand
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike, is_variable, unwrap, wrap
from lampjax.core.types import PyTree
from lampjax.params import Params, Scope

_Buffers = dict[str, Array]


class _BodyRunner:
    """Calls a loop's or a branch's body with `params`, and collects the Buffers that it writes."""

    def __init__(self, params: Params, caller: str) -> None:
        self._params, self._state = params, state_of(params, caller)
        self.registry = self._state.registry
        arrays, entries = self.registry.arrays(), self.registry.entries
        writable = [e.name for e in entries if e.kind == "buffer" and not e.frozen]
        #: The values, before the loop or the branch, of the Buffers that a body may write.
        self.buffers = {name: arrays[name] for name in writable if isinstance(params, Scope)}
        self._written: set[str] = set()

    def call(
        self, f: Callable[..., Any], entries: _Buffers, step: Array | None, *args: Any
    ) -> tuple[Any, _Buffers]:
        """Calls `f(params, *args)`. Returns its result and the Buffers that it wrote.

        `entries` replaces some of the params' values. `step` is folded into the random key, so that
        each step of a loop has its own keys.
        """
        registry = self.registry.with_arrays(entries)
        state = dataclasses.replace(self._state, registry=registry)
        state = state if step is None else for_example(state, step)
        out, writes = reopening(f)(state if isinstance(self._params, Scope) else registry, *args)
        written = writes[0] if writes else {}
        self._written.update(written)
        return out, written

    def commit(self, buffers: _Buffers) -> None:
        """Commits `buffers` to the outer Scope, skipping any Buffer that no body wrote."""
        if isinstance(self._params, Scope):
            self._params.commit({n: x for n, x in buffers.items() if n in self._written})


class _LoopState(NamedTuple):
    """The carry of JAX's loop: a count of steps, the user's carry, and the writable Buffers."""

    step: Array
    carry: PyTree
    buffers: _Buffers


class _Loop(_BodyRunner):
    """Runs a loop's body, and converts its carry to and from the plain arrays that JAX sees."""

    def __init__(self, params: Params, caller: str, init: PyTree) -> None:
        super().__init__(params, caller)
        self._init = self._last = narrow_leaves(init)

    def carry_of(self, state: _LoopState) -> PyTree:
        """The carry as the body gets it, with Variables wherever the initial carry had them."""
        return rewrapped(state.carry, self._init)

    def after(self, state: _LoopState, carry: PyTree, written: _Buffers) -> _LoopState:
        """The state after a step that returned `carry` and wrote the Buffers in `written`."""
        self._last = carry
        buffers = {name: written.get(name, old) for name, old in state.buffers.items()}
        return _LoopState(state.step + 1, _as_carry(unwrap(carry), state.carry), buffers)

    def run(self, loop: Callable[[_LoopState], tuple[_LoopState, Any]]) -> tuple[Any, Any]:
        """Runs `loop`, which calls one of JAX's loops. Returns the last carry and any outputs.

        The outputs are the second result of `loop`, such as a scan's stacked `y`s. If the body
        widens a dtype of the carry, the loop is traced again from the wider dtype.
        """

        def starting_with(carry: PyTree) -> Any:
            start = _LoopState(jnp.uint32(0), carry, self.buffers)
            return raising(lambda: summing_widely(lambda: loop(start)))

        try:
            end, rest = starting_with(unwrap(self._init))
        except _WiderCarry as wider:
            end, rest = starting_with(_converted(unwrap(self._init), wider.dtypes))
        self.commit(end.buffers)
        return rewrapped(end.carry, self._last), rest


def scan(
    f: Callable[[Any, PyTree, PyTree], tuple[PyTree, PyTree]],
    params: Params,
    init: PyTree,
    xs: PyTree = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[PyTree, PyTree]:
    """Runs `carry, y = f(params, carry, x)` along the first axis of `xs`, as one compiled loop.

    This is `jax.lax.scan` for a function that takes the params. In a training pass, each step has
    its own random keys, and sees the Buffers that earlier steps wrote. Inside `f`, use the `params`
    that `f` is given, not the outer ones.

    The carry may go in as an array and come out as a Variable, and a Constant comes out as a
    Variable. If `f` changes the dtype of a float in the carry, the carry takes the wider of the two
    dtypes. Gradients of half-precision values are summed over the steps in float32.

    Args:
        f: The loop's body. It returns the pair `(carry, y)`, in which `y` is any pytree, or None.
        params: A Registry or a Scope, which is passed on to `f`.
        init: The first carry, which is any pytree. The carry keeps its structure and shapes.
        xs: A pytree of arrays of shape `(steps, ...)`. Each step gets one row of each as `x`. With
            None, `x` is None too.
        length: The number of steps. It is needed only if `xs` is None.
        reverse: Whether to go from the last row to the first. The `y`s stay in the order of `xs`.
        unroll: How many steps to put in each iteration of the compiled loop. True is all of them.

    Returns:
        The last carry, and the `y`s stacked along a new first axis.

    Raises:
        TypeError: If `params` is not a Registry or a Scope, if `f` does not return a pair, or if
            the carry changes its structure or shapes.

    Examples:
        >>> params = lj.Registry({"rate": 0.5})
        >>> lj.scan(lambda p, h, x: (p["rate"] * h + x, h), params, 0.0, np.ones(3))[0]
        Variable(1.75, dtype=float32)
    """
    return scan_entries(f, params, (), init, xs, length, reverse, unroll)


def scan_entries(
    f: Callable[[Any, PyTree, PyTree], tuple[PyTree, PyTree]],
    params: Params,
    stacked: Collection[str],
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[PyTree, PyTree]:
    """Like `scan`, but step `i` sees only slice `i` of the entries named in `stacked`."""
    loop = _Loop(params, "lj.scan", init)
    arrays = loop.registry.arrays()
    stacks = {name: arrays[loop.registry.entry(name).name] for name in stacked}
    loop.buffers = {name: x for name, x in loop.buffers.items() if name not in stacks}
    inputs = narrow_leaves(xs), stacks

    def body(state: _LoopState, inputs: Any) -> tuple[_LoopState, Any]:
        x, slices = inputs
        result, written = loop.call(f, state.buffers | slices, state.step, loop.carry_of(state), x)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("lj.scan's function must return a pair: (carry, y). y may be None.")
        slices = {name: new for name, new in written.items() if name in stacks}
        return loop.after(state, result[0], written), (result[1], slices)

    carry, (ys, stacks) = loop.run(lambda s: lax.scan(body, s, inputs, length, reverse, unroll))
    loop.commit(stacks)
    return carry, ys


def fori_loop(
    lower: TensorLike,
    upper: TensorLike,
    f: Callable[[Any, Array, PyTree], PyTree],
    params: Params,
    init: PyTree,
    *,
    unroll: int | bool | None = None,
) -> PyTree:
    """Runs `carry = f(params, i, carry)` for `i` from `lower` to `upper - 1`, as one compiled loop.

    Random keys, Buffers and the carry behave as in [`lj.scan`][lj.scan]. The loop has a gradient if
    the bounds are known while tracing, as Python ints are.

    Args:
        lower: The first value of `i`, an integer scalar.
        upper: The value of `i` at which the loop stops, an integer scalar.
        f: The loop's body, which returns the next carry.
        params: A Registry or a Scope, which is passed on to `f`.
        init: The first carry, which is any pytree. The carry keeps its structure and shapes.
        unroll: How many steps to put in each iteration of the compiled loop. True is all of them,
            and None is one. Unrolling needs bounds that are known while tracing.

    Returns:
        The last carry.

    Raises:
        TypeError: If a bound is not an integer, or `params` is not a Registry or a Scope.
        ShapeError: If a bound is not a scalar.

    Examples:
        >>> params = lj.Registry({"rate": 0.5})
        >>> lj.fori_loop(0, 3, lambda p, i, h: p["rate"] * h + i, params, 0.0)
        Variable(2.5, dtype=float32)
    """
    loop = _Loop(params, "lj.fori_loop", init)
    bounds = [_integer(bound, "lj.fori_loop", "bound") for bound in (lower, upper)]

    def body(i: Array, state: _LoopState) -> _LoopState:
        return loop.after(state, *loop.call(f, state.buffers, state.step, i, loop.carry_of(state)))

    return loop.run(lambda s: (lax.fori_loop(bounds[0], bounds[1], body, s, unroll=unroll), ()))[0]


def while_loop(
    cond: Callable[[Any, PyTree], TensorLike],
    f: Callable[[Any, PyTree], PyTree],
    params: Params,
    init: PyTree,
) -> PyTree:
    """Runs `carry = f(params, carry)` while `cond(params, carry)` is true, as one compiled loop.

    Random keys, Buffers and the carry behave as in [`lj.scan`][lj.scan]. As in JAX, only forward
    mode can differentiate the loop, so `lj.grad` cannot.

    Args:
        cond: The test, which returns one boolean. It may draw random keys, but not write Buffers.
        f: The loop's body, which returns the next carry.
        params: A Registry or a Scope, which is passed on to `cond` and `f`.
        init: The first carry, which is any pytree. The carry keeps its structure and shapes.

    Returns:
        The first carry for which `cond` is false.

    Raises:
        TypeError: If `cond` does not return a boolean, or `params` is not a Registry or a Scope.
        ShapeError: If `cond` returns more than one value.
        ValueError: If `cond` writes a Buffer.

    Examples:
        >>> params = lj.Registry({"rate": 0.5})
        >>> lj.while_loop(lambda p, h: h > 1, lambda p, h: p["rate"] * h, params, 6.0)
        Variable(0.75, dtype=float32)
    """
    loop = _Loop(params, "lj.while_loop", init)

    # The condition and the body use even and odd steps, so that they get different keys.
    def should_continue(state: _LoopState) -> Array:
        pred, written = loop.call(cond, state.buffers, 2 * state.step, loop.carry_of(state))
        if written:
            raise ValueError(
                f"the condition of lj.while_loop wrote the Buffer {next(iter(written))}, which "
                "would be lost. Compute the condition in the body, and put it in the carry."
            )
        return _truth(pred, "the condition of lj.while_loop")

    def body(state: _LoopState) -> _LoopState:
        step = 2 * state.step + 1
        return loop.after(state, *loop.call(f, state.buffers, step, loop.carry_of(state)))

    return loop.run(lambda start: (lax.while_loop(should_continue, body, start), ()))[0]


def cond(
    pred: TensorLike, f: Callable[..., PyTree], g: Callable[..., PyTree], params: Params, *args: Any
) -> PyTree:
    """Calls `f(params, *args)` if `pred` is true, and otherwise `g(params, *args)`.

    This is `jax.lax.cond` for functions that take the params, so `pred` may be traced. Both
    branches may draw random keys and write Buffers, and only the writes of the chosen branch are
    kept. Under `vmap`, JAX runs both branches, so the indices in both are checked.

    Args:
        pred: One boolean. To choose element by element, use [`lj.where`][lj.where].
        f: The branch for true.
        g: The branch for false. Its result has the same structure, shapes and dtypes as that of
            `f`.
        params: A Registry or a Scope, which is passed on to the branch.
        *args: The branch's other arguments.

    Returns:
        The chosen branch's result. It has a Variable wherever either branch gives a Variable or a
        Constant.

    Raises:
        TypeError: If `pred` is not boolean, if the branches' results differ in form, or if `params`
            is not a Registry or a Scope.
        ShapeError: If `pred` has more than one element.

    Examples:
        >>> params = lj.Registry({"w": 2.0})
        >>> lj.cond(True, lambda p, x: p["w"] * x, lambda p, x: x, params, 3.0)
        Variable(6., dtype=float32)
    """
    pred = _truth(pred, "the condition of lj.cond")
    return _branch(lambda runs: lax.cond(pred, *runs), (f, g), _BodyRunner(params, "lj.cond"), args)


def switch(
    index: TensorLike, branches: Sequence[Callable[..., PyTree]], params: Params, *args: Any
) -> PyTree:
    """Calls `branches[index](params, *args)`, where `index` may be traced.

    This is [`lj.cond`][lj.cond] for any number of branches, and treats random keys, Buffers and
    `vmap` in the same way.

    Args:
        index: An integer scalar from 0 to `len(branches) - 1`.
        branches: Functions whose results have the same structure, shapes and dtypes.
        params: A Registry or a Scope, which is passed on to the branch.
        *args: The branch's other arguments.

    Returns:
        The chosen branch's result. It has a Variable wherever any branch gives a Variable or a
        Constant.

    Raises:
        IndexError: If `index` is out of range, where `jax.lax.switch` would clamp it. Under plain
            `jax.jit` the result is NaN instead.
        TypeError: If `index` is not an integer, if the branches' results differ in form, or if
            `params` is not a Registry or a Scope.

    Examples:
        >>> params = lj.Registry({"w": 2.0})
        >>> lj.switch(1, [lambda p, x: x, lambda p, x: p["w"] * x], params, 3.0)
        Variable(6., dtype=float32)
    """
    branches, index = tuple(branches), jnp.asarray(_integer(index, "lj.switch", "index"))
    safe, valid = check_index(index, len(branches), "lj.switch")

    def choose(runs: list[Callable[[], Any]]) -> Any:
        return jax.tree.map(lambda x: poison(x, valid), lax.switch(safe, runs))

    return _branch(choose, branches, _BodyRunner(params, "lj.switch"), args)


def _branch(
    choose: Callable[[list[Callable[[], Any]]], Any],
    branches: Sequence[Callable[..., Any]],
    runner: _BodyRunner,
    args: Sequence[Any],
) -> Any:
    """Runs one of `branches`, and commits the Buffers that it wrote.

    `choose` takes the branches as functions of no arguments, and calls `lax.cond` or `lax.switch`.
    """
    results: list[Any] = []

    def plain(f: Callable[..., Any]) -> Callable[[], Any]:
        def run() -> tuple[Any, _Buffers]:
            out, written = runner.call(f, {}, None, *args)
            results.append(out)
            return narrow_leaves(unwrap(out)), runner.buffers | written

        return run

    out, buffers = raising(lambda: choose([*map(plain, branches)]))
    runner.commit(buffers)
    return rewrapped(out, *results)


def _truth(pred: TensorLike, name: str) -> Array:
    """`pred` as a boolean scalar. `name` says what it is, for the error messages."""
    pred = jnp.asarray(to_operand(pred))
    if pred.size != 1:
        raise ShapeError(f"{name} is one truth value but has shape {pred.shape}; see lj.where.")
    if pred.dtype != bool:
        raise TypeError(f"{name} is a boolean but has dtype {pred.dtype}. Use a comparison.")
    return pred.reshape(())


def _integer(x: Any, caller: str, noun: str) -> Any:
    """`x` as a Python int if it is known, and otherwise as a traced scalar."""
    x = to_operand(x)
    if jnp.shape(x):
        raise ShapeError(f"{caller} takes one number as its {noun}, but got shape {jnp.shape(x)}.")
    if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.integer):
        raise TypeError(f"{caller} takes an integer as its {noun}, but got dtype {dtype}.")
    return x if isinstance(x, jax.core.Tracer) else int(x)


class _WiderCarry(TypeError):
    """Raised to abandon the trace of a loop whose carry needs wider dtypes.

    `dtypes` has the new dtype of each leaf of the carry, or None for a leaf to leave unconverted.
    """

    def __init__(self, dtypes: Any) -> None:
        super().__init__(f"the carry of the loop keeps widening; it is now {dtypes}.")
        self.dtypes = dtypes


def _as_carry(new: PyTree, old: PyTree) -> PyTree:
    """Casts the carry `new` to the dtypes of `old`, so that a loop's body works in any precision.

    Raises `_WiderCarry` if the cast would lose precision.
    """
    structure: Any = jax.tree.structure(old)
    if structure != jax.tree.structure(new):
        return new  # JAX will raise, and explain the difference.
    pairs = list(zip(jax.tree.leaves(new), map(jnp.asarray, jax.tree.leaves(old)), strict=True))
    # Convert only strongly typed floats. JAX promotes a weakly typed carry itself.
    is_fixed = [is_float(b.dtype) and not b.weak_type for _, b in pairs]
    dtypes = [
        jnp.result_type(*pair) if s else None for pair, s in zip(pairs, is_fixed, strict=True)
    ]
    if any(d is not None and d != b.dtype for d, (_, b) in zip(dtypes, pairs, strict=True)):
        raise _WiderCarry(dtypes)
    return _converted(new, dtypes)


def _converted(tree: PyTree, dtypes: list[Any]) -> PyTree:
    leaves = zip(jax.tree.leaves(tree), dtypes, strict=True)
    converted = [x if dtype is None else jnp.astype(x, dtype) for x, dtype in leaves]
    return jax.tree.unflatten(jax.tree.structure(tree), converted)


def rewrapped(bare: PyTree, *templates: PyTree) -> PyTree:
    """The arrays of `bare`, as Variables wherever a template has a Variable or a Constant."""
    leaves, structure = jax.tree.flatten(bare)
    places = zip(
        *(jax.tree.leaves(template, is_leaf=is_variable) for template in templates), strict=True
    )
    pairs = zip(leaves, places, strict=True)
    wrapped = [wrap(x) if any(map(is_variable, there)) else x for x, there in pairs]
    return jax.tree.unflatten(structure, wrapped)
