"""The audit: checks for mistakes that show only in a whole traced program.

An op sees only its own arguments. `lj.jit` and the Trainer have the jaxpr of the user's whole
function, so they can also see where a value came from and what happens to it afterwards. Each check
is a `Visitor` of that jaxpr, and its module begins with an example.

- `pairs.py` finds predictions of shape `(N, 1)` that are broadcast against targets of shape `(N,)`.
- `scores.py` finds probabilities that are passed to a loss on logits.
- `padding.py` finds sums and means that count the padding of a graph or a forest.
- `values.py` finds the use of a number that JAX silently got wrong, as at an index out of range.

The first three raise while tracing, and add nothing to the compiled program. The last depends on
the data, so it adds run-time checks to the program.
"""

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
    """Runs the static checks on `program`, and returns it with the run-time checks added.

    The check of broadcasts must tell data from weights. The program's arguments count as data, and
    so do the closed-over tracers whose `id` is in `data`. Other closed-over tracers count as
    weights.
    """
    check_pairs(program, data)
    check_scores(program)
    check_padding(program)
    return with_value_checks(program)


def auditing(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `f` so that tracing it runs the audit. The result is meant for `checked_jit`."""

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs), lambda x: isinstance(x, Registry | PassState))
        with context.changed(audited=True):
            program, structure = jaxprs.trace(lambda: f(*args, **kwargs))
        return jax.tree.unflatten(structure, replay(audited(program, {*map(id, leaves)}), []))

    return call
