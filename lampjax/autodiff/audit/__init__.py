"""The checks that need a whole traced program, as `lj.jit` and the Trainer have it."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from lampjax.autodiff.audit.padding import check_padding
from lampjax.autodiff.audit.pairs import check_pairs
from lampjax.autodiff.audit.scores import check_scores
from lampjax.autodiff.audit.values import with_value_checks
from lampjax.core import context
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Program
from lampjax.core.tracing.visitor import replay
from lampjax.params import Registry
from lampjax.params.scope import PassState


def audited(program: Program, data: Collection[int] = ()) -> Program:
    """`program` with checks of its subscripts and small integers, unless it is refused outright.

    Its arguments are data, and so are the constants with those ids. Other tracers are weights.
    """
    check_pairs(program, data)
    check_scores(program)
    check_padding(program)
    return with_value_checks(program)


def auditing(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` with those checks, for a `checked_jit` to compile."""

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs), lambda x: isinstance(x, Registry | PassState))
        with context.changed(audited=True):
            program, structure = jaxprs.trace(lambda: f(*args, **kwargs))
        return jax.tree.unflatten(structure, replay(audited(program, {*map(id, leaves)}), []))

    return call
