"""`capture`: the outputs of a model's layers, without editing the model."""

import collections
import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from lampjax.autodiff.passes import commit, reopening, with_states
from lampjax.core.bounds import raising
from lampjax.core.tracing.marks import Tag, collect, mark
from lampjax.core.types import PyTree
from lampjax.debug.tracing import TraceObserver
from lampjax.params import Module
from lampjax.params.globs import matching
from lampjax.params.module import path_of

Out = TypeVar("Out")


@dataclasses.dataclass(frozen=True)
class _Output(Tag):
    """Marks one leaf of the output of one call of a layer."""

    call: int
    leaf: int
    while_error = (
        "lj.capture cannot collect a layer's outputs from a while loop, whose number of steps is "
        "not known. Use lj.scan, or capture inside the loop's body."
    )


class _OutputMarker(TraceObserver):
    """Marks the outputs of the matching layers during tracing, so that they can be collected."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs = globs
        self.seen: set[str] = set()
        #: For each marked call: the layer's name, the output's leaves with every array replaced by
        #: None, and the output's tree structure.
        self.calls: list[tuple[str, list[Any], Any]] = []

    def layer(self, module: Module, run: Callable[[], PyTree]) -> PyTree:
        out = run()
        if not (name := path_of(module)):
            return out
        self.seen.add(name)
        if not any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self.globs):
            return out
        leaves, structure = jax.tree.flatten(out)
        marked = [
            mark(x, _Output(len(self.calls), i)) if isinstance(x, jax.Array) else x
            for i, x in enumerate(leaves)
        ]
        others = [None if isinstance(x, jax.Array) else x for x in leaves]
        self.calls.append((name, others, structure))
        return jax.tree.unflatten(structure, marked)

    def outputs(self, found: Sequence[tuple[_Output, jax.Array]]) -> dict[str, PyTree]:
        """Rebuilds each layer's outputs from the marked arrays that were collected."""
        by_name = collections.defaultdict(list)
        pending: dict[int, list[Any]] = {}
        for tag, value in found:
            name, others, structure = self.calls[tag.call]
            leaves = pending.setdefault(tag.call, list(others))
            leaves[tag.leaf] = value
            if all(leaf is not None for leaf in leaves):
                by_name[name].append(jax.tree.unflatten(structure, pending.pop(tag.call)))
        if lost := matching(self.globs, self.seen, "called layer") - set(by_name):
            raise ValueError(
                f"the output of {min(lost)} is out of reach: it holds no array, or a transform "
                "dropped it. Call lj.capture inside lj.grad or shard_map, not around it."
            )
        return {name: outs[0] if len(outs) == 1 else outs for name, outs in by_name.items()}


def capture(f: Callable[..., Out], *globs: str) -> Callable[..., tuple[Out, dict[str, PyTree]]]:
    """Makes a function that returns the outputs of chosen layers along with its result.

    The model needs no change. The new function can be jitted and differentiated, and takes a Scope
    in a training pass. To take a gradient too, call `lj.capture` inside `lj.grad`, not around it.
    Only calls such as `layer(params, x)` are captured, and not a layer's other methods.

    Args:
        f: A Module, or any function that calls layers. It is traced, as under `jit`.
        *globs: One or more patterns for the layers' dotted names. `*` also matches dots, so
            `"blocks.*"` matches the blocks and every layer inside them, while `"blocks.?"` matches
            only the first ten blocks.

    Returns:
        A function with `f`'s arguments that returns `(result, outputs)`, where `outputs` is a dict
        by layer name. A layer that is called several times gives a list, in the order of the calls.
        Each enclosing `nn.Repeat`, `lj.scan` or `lj.vmap` adds a leading axis. A layer in a branch
        of `lj.cond` that is not taken gives zeros.

    Raises:
        TypeError: If no pattern is given.
        KeyError: From the new function, if a pattern matches no layer that was called.
        ValueError: From the new function, if a matching layer is inside a while loop, or inside
            `lj.grad` or `shard_map`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 8), lj.relu, nn.Linear(8, 2))
        >>> out, seen = lj.capture(model, "0")(model.init(jax.random.key(0)), np.ones((5, 3)))
        >>> seen["0"].shape
        (5, 8)
    """
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"lj.capture takes patterns such as 'blocks.*' or '*', but got {globs}.")

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> tuple[Out, dict[str, PyTree]]:
        marker, states = _OutputMarker(globs), with_states(args)

        def collecting(run: Callable[[], PyTree]) -> PyTree:
            def with_outputs() -> Any:
                result, found = collect(run, _Output)
                return result, marker.outputs(found)

            return raising(with_outputs)

        (out, writes), outputs = marker.watch(collecting, lambda: reopening(f)(*states, **kwargs))
        commit(args, writes)
        return out, outputs

    return call
