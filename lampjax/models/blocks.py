"""The loop over a model's blocks, which training and decoding share.

Blocks with the same architecture are traced and differentiated once, as one function that each
block calls with its own weights. XLA then inlines those calls. `lax.scan` would also trace once,
but would copy every weight at every step, and compiles more slowly while each block's weights are
entries of their own: every update then reads another slice of the gradients, and so needs
a kernel of its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from lampjax.autodiff.passes import Effects, continued, state_of
from lampjax.core import context
from lampjax.core.tracing.marks import compiling
from lampjax.params import Module, Params, Registry, Scope
from lampjax.params.module import architecture_of, path_of
from lampjax.params.spec import Entry
from lampjax.variable import Variable


def through_blocks(
    call: Callable[..., tuple[Variable, Any]],
    params: Params,
    blocks: Sequence[Any],
    x: Variable,
    *per_block: Sequence[Any],
) -> tuple[Variable, tuple[Any, ...]]:
    """Passes `x` through the blocks, with `call(block, params, x, *items) -> (x, output)`.

    `items` has the block's item from each sequence in `per_block`, such as its cache. Returns the
    last `x` and every block's output. `call` may run only once for all blocks with the same
    architecture, so it must be pure, and must read only the weights of the block that it is given.
    """
    settings, outputs = context.current(), []
    # Layer observers and exports must see each block under its own name, so they share no trace.
    shares_traces = compiling() and settings.observer is None and not settings.portable
    traced: dict[Hashable, _TracedBlock] = {}
    for block, *items in zip(blocks, *per_block, strict=True):
        if shares_traces and (entries := _entries_of(block, params)) is not None:
            kind = architecture_of(block), *(entry._replace(name="") for entry in entries)
            if kind not in traced:
                traced[kind] = _TracedBlock(functools.partial(call, block), params, entries)
            with jax.named_scope(path_of(block)):
                x, output = traced[kind](entries, x, *items)
        else:
            x, output = call(block, params, x, *items)
        outputs.append(output)
    return x, tuple(outputs)


def _entries_of(block: Any, params: Params) -> list[Entry] | None:
    """The block's entries, or None if the block cannot share a trace with other blocks."""
    is_known = isinstance(block, Module) and architecture_of(block) is not None
    if not (is_known and isinstance(params, Registry | Scope)):
        return None
    entries = [*map(params.entry, block.parameters().values())]
    return None if any(entry.kind == "lookup" for entry in entries) else entries


class _TracedBlock:
    """A block's `f(params, *args)` under `jit`, reused with each identical block's weights."""

    def __init__(self, f: Callable[..., Any], params: Any, entries: list[Entry]) -> None:
        self._params, self._names = params, [entry.name for entry in entries]
        state = state_of(params, "a block", own_keys=False)

        def block(arrays: list[Any], draws: Any, *args: Any) -> tuple[Any, Effects | None]:
            weights = state.registry.with_arrays(dict(zip(self._names, arrays, strict=True)))
            if not isinstance(params, Scope):
                return f(weights, *args), None
            with_weights = dataclasses.replace(state, registry=weights)
            return continued(lambda scope: f(scope, *args), with_weights, draws)

        self._run = jax.jit(block)

    def __call__(self, entries: list[Entry], *args: Any) -> Any:
        params, names = self._params, [entry.name for entry in entries]
        arrays = state_of(params, "a block", own_keys=False).registry.arrays()
        draws = params.draws if isinstance(params, Scope) else None
        result, effects = self._run([arrays[name] for name in names], draws, *args)
        if effects is not None:
            own_name = dict(zip(self._names, names, strict=True))
            written = {own_name.get(name, name): x for name, x in effects.written.items()}
            params.commit(written, effects.draws)
        return result


def run_blocks(
    params: Params, blocks: Sequence[Any], x: Variable, *args: Any, **kwargs: Any
) -> Variable:
    """Passes `x` through the blocks in turn. Every block also gets `args` and `kwargs`."""

    def call(block: Any, params: Params, x: Variable) -> tuple[Variable, None]:
        return block(params, x, *args, **kwargs), None

    return through_blocks(call, params, blocks, x)[0]


def decode_blocks(
    params: Params, blocks: Sequence[Any], x: Variable, *caches: Sequence[Any], **kwargs: Any
) -> tuple[Variable, tuple[Any, ...]]:
    """Passes `x` through each block's `decode`, with its caches. Returns `x` and the new caches."""

    def call(block: Any, params: Params, x: Variable, *items: Any) -> tuple[Variable, Any]:
        return block.decode(params, x, *items, **kwargs)

    return through_blocks(call, params, blocks, x, *caches)
