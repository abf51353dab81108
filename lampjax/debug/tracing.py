"""Tracing a user's function while an observer sees its ops and layers."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from lampjax.core import context
from lampjax.core.convert import to_operand
from lampjax.core.storage import Storage
from lampjax.core.types import PyTree
from lampjax.params import Module, Registry
from lampjax.params.spec import Entry

T = TypeVar("T")


class Input(NamedTuple):
    """One array among a function's arguments."""

    #: A Registry entry's name, or a path such as `batch['x']`.
    name: str
    array: Any
    argnum: int
    #: The Variable, Constant or Registry entry that holds the array; None for a bare array.
    holder: Storage | Entry | None


def inputs_of(
    f: Callable[..., PyTree], args: Sequence[PyTree]
) -> tuple[list[Input], Callable[..., PyTree]]:
    """The arrays in `args`, and a function that calls `f` with other arrays in their places.

    Booleans and integers stay Python values. Floats do too, if one of the arguments is a Registry.
    """
    holders = jax.tree.leaves_with_path(
        tuple(args), is_leaf=lambda x: isinstance(x, Storage | Registry)
    )
    kinds: tuple[type, ...] = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
    if not any(isinstance(x, Registry) for _, x in holders):
        kinds += (float,)
    names = argument_names(f, len(args))
    described: list[tuple[str, int, Storage | Entry | None]] = []
    for (first, *rest), x in holders:
        if isinstance(x, Registry):
            described += [(entry.name, first.idx, entry) for entry in x.entries]
        else:
            name = names[first.idx] + jax.tree_util.keystr(tuple(rest))
            described.append((name, first.idx, x if isinstance(x, Storage) else None))
    leaves, structure = jax.tree.flatten(tuple(args))
    found = {
        i: Input(name, x if isinstance(x, jax.ShapeDtypeStruct) else to_operand(x), argnum, holder)
        for i, (x, (name, argnum, holder)) in enumerate(zip(leaves, described, strict=True))
        if isinstance(x, kinds)
    }

    def call(*arrays: Any) -> Any:
        given = dict(zip(found, arrays, strict=True))
        return f(*jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)]))

    return list(found.values()), call


def argument_names(f: Callable[..., object], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:  # A built-in function may have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{i}]" for i in range(len(names), count))]


class TraceObserver:
    """Sees each op and layer while a function is traced. Override `layer` or `run_op`."""

    _decisions: list[jax.Array]
    _replayed: Iterator[jax.Array] | None
    _trace_state: object

    def layer(self, module: Module, run: Callable[[], PyTree]) -> PyTree:
        return run()

    def run_op(self, name: str, run: Callable[[], PyTree], operands: PyTree) -> PyTree:
        return run()

    def op(self, name: str, run: Callable[[], PyTree], operands: PyTree) -> PyTree:
        """Runs an op. A result that Python could branch on is recorded, or replayed for `watch`."""
        result = self.run_op(name, run, operands)
        if not _is_decision(result) or core.get_opaque_trace_state() != self._trace_state:
            return result
        if self._replayed is not None:
            return next(self._replayed)
        self._decisions.append(result)
        return result

    def watch(
        self, transform: Callable[..., T], f: Callable[..., Any], arrays: Sequence[Any] = ()
    ) -> T:
        """Returns `transform(f, *arrays)`, which traces `f`, with this observer installed.

        Tracing fails if `f` branches in Python on an op's result. `f` is then run eagerly once to
        record those results, and traced again with them, so that it takes the same branches.
        """

        def watched(replayed: Iterator[jax.Array] | None) -> Callable[..., Any]:
            def call(*arrays: Any) -> Any:
                self._decisions, self._replayed = [], replayed
                self._trace_state = core.get_opaque_trace_state()
                with context.changed(observer=self):
                    return f(*arrays)

            return call

        try:
            return transform(watched(None), *arrays)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
                raise
        watched(None)(*map(jnp.asarray, arrays))
        return transform(watched(iter(self._decisions)), *arrays)


def _is_decision(result: object) -> bool:
    """Whether the result is a boolean or integer array, which Python code could branch on."""
    return isinstance(result, jax.Array) and any(
        jnp.issubdtype(result.dtype, kind) for kind in (jnp.bool_, jnp.integer)
    )


def program_of(f: Callable[..., Any], *arrays: Any) -> tuple[core.ClosedJaxpr, PyTree]:
    """The program that `f` runs, and its result with shapes for arrays."""
    return jax.make_jaxpr(f, return_shape=True)(*arrays)
