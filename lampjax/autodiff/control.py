"""`scan` and `cond`: compiled control flow that carries a pass along."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lampjax.autodiff.passes import commit, reopening, state_of, with_states
from lampjax.autodiff.transforms import for_example
from lampjax.autodiff.wide_sums import summing_widely
from lampjax.core.bounds import raising
from lampjax.core.convert import is_float, narrow_leaves, to_operand
from lampjax.core.errors import ShapeError
from lampjax.core.storage import is_variable, unwrap, wrap
from lampjax.params import Params, Registry, Scope
from lampjax.params.scope import PassState


def scan(
    f: Callable[[Any, Any, Any], tuple[Any, Any]],
    params: Params,
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loops `carry, y = f(params, carry, x)` over the first axis of `xs`, compiled once.

    Returns the last carry and the stacked ys. Each step has its own keys, and sees the Buffers that
    the steps before it wrote.

    >>> params = lj.Registry({"rate": 0.5})
    >>> lj.scan(lambda p, h, x: (p["rate"] * h + x, h), params, 0.0, np.ones(3))[0]
    Variable(1.75, dtype=float32)
    """
    return scan_entries(f, params, (), init, xs, length, reverse)


def scan_entries(
    f: Callable[[Any, Any, Any], tuple[Any, Any]],
    params: Params,
    stacked: Collection[str],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`scan`, where step i sees slice i of the entries named in `stacked`."""
    state = state_of(params, "lj.scan")
    arrays = state.registry.arrays()
    slices = {name: arrays[state.registry.entry(name).name] for name in stacked}
    carried = {n: arrays[n] for n in _writable(state.registry) if n not in slices}
    init, xs = narrow_leaves((init, xs))
    last: dict[str, Any] = {}

    def body(so_far: Any, inputs: Any) -> tuple[Any, Any]:
        (i, carry, buffers), (x, sliced) = so_far, inputs
        registry = state.registry.with_arrays(buffers | sliced)
        here = for_example(dataclasses.replace(state, registry=registry), i)
        result, writes = reopening(f)(
            here if isinstance(params, Scope) else registry, rewrapped(carry, init), x
        )
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("lj.scan's function must return a pair: (carry, y). y may be None.")
        written = writes[0] if writes else {}
        last.update(carry=result[0], written=written)
        buffers = {name: written.get(name, old) for name, old in buffers.items()}
        sliced = {name: new for name, new in written.items() if name in slices}
        return (i + 1, _as_carry(unwrap(result[0]), carry), buffers), (result[1], sliced)

    def loop(start: Any) -> Any:
        state = (jnp.uint32(0), start, carried)
        plain = functools.partial(lax.scan, body, state, (xs, slices), length, reverse)
        return raising(lambda: summing_widely(plain))

    try:
        (_, carry, buffers), (ys, sliced) = loop(unwrap(init))
    except _WiderCarry as wider:
        (_, carry, buffers), (ys, sliced) = loop(_converted(unwrap(init), wider.dtypes))
    if isinstance(params, Scope):
        params.commit({name: (buffers | sliced)[name] for name in last["written"]})
    return rewrapped(carry, last["carry"]), ys


class _WiderCarry(TypeError):
    def __init__(self, dtypes: Any) -> None:
        super().__init__(f"the carry of lj.scan keeps widening; it is now {dtypes}.")
        self.dtypes = dtypes


def _as_carry(new: Any, old: Any) -> Any:
    """`new` in the dtypes of `old`, without rounding, so that one body serves in any precision."""
    structure: Any = jax.tree.structure(old)
    if structure != jax.tree.structure(new):
        return new  # JAX explains the difference.
    pairs = list(zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True))
    settled = [is_float(b.dtype) and not b.weak_type for _, b in pairs]  # JAX promotes the rest.
    dtypes = [jnp.result_type(*pair) if s else None for pair, s in zip(pairs, settled, strict=True)]
    if any(d is not None and d != b.dtype for d, (_, b) in zip(dtypes, pairs, strict=True)):
        raise _WiderCarry(dtypes)
    return _converted(new, dtypes)


def _converted(tree: Any, dtypes: list[Any]) -> Any:
    leaves = zip(jax.tree.leaves(tree), dtypes, strict=True)
    converted = [x if dtype is None else jnp.astype(x, dtype) for x, dtype in leaves]
    return jax.tree.unflatten(jax.tree.structure(tree), converted)


def cond(
    pred: Any, f: Callable[..., Any], g: Callable[..., Any], params: Params, *args: Any
) -> Any:
    """`f(params, *args)` if the scalar `pred` is true, otherwise `g(params, *args)`.

    >>> params = lj.Registry({"w": 2.0})
    >>> lj.cond(True, lambda p, x: p["w"] * x, lambda p, x: x, params, 3.0)
    Variable(6., dtype=float32)
    """
    pred = jnp.asarray(to_operand(pred))
    if pred.size != 1:
        raise ShapeError(f"lj.cond takes one truth value but got shape {pred.shape}; see lj.where.")
    if pred.dtype != bool:
        raise TypeError(f"lj.cond takes a boolean but got dtype {pred.dtype}. Use a comparison.")
    (first,) = with_states([params])
    registry = (
        first.registry if isinstance(first, PassState) else state_of(params, "lj.cond").registry
    )
    before = {name: registry[name].value for name in _writable(registry)}
    results: list[Any] = []
    changed: set[str] = set()

    def branch(fn: Callable[..., Any]) -> Callable[[], Any]:
        def run() -> Any:
            out, writes = reopening(fn)(first, *args)
            results.append(out)
            changed.update(*writes)
            return narrow_leaves(unwrap(out)), [before | written for written in writes]

        return run

    out, writes = raising(lambda: lax.cond(pred.reshape(()), branch(f), branch(g)))
    commit([params], [{name: written[name] for name in changed} for written in writes])
    return rewrapped(out, *results)


def _writable(registry: Registry) -> list[str]:
    return [entry.name for entry in registry.entries if entry.kind == "buffer" and not entry.frozen]


def rewrapped(bare: Any, *models: Any) -> Any:
    """`bare` with a Variable wherever one of `models` has a Variable or a Constant."""
    leaves, structure = jax.tree.flatten(bare)
    places = zip(*(jax.tree.leaves(model, is_leaf=is_variable) for model in models), strict=True)
    pairs = zip(leaves, places, strict=True)
    wrapped = [wrap(x) if any(map(is_variable, there)) else x for x, there in pairs]
    return jax.tree.unflatten(structure, wrapped)
