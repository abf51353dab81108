"""`apply`: one pure pass with randomness and state, and how transforms carry a pass along."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax

from lampjax.core import context
from lampjax.core.keys import check_key
from lampjax.params import Registry, Scope
from lampjax.params.scope import Mode, Ticket

Out = TypeVar("Out")
ParamsT = TypeVar("ParamsT")
#: The Buffers that each Scope among a call's arguments wrote, in the arguments' order.
Writes: TypeAlias = list[dict[str, jax.Array]]


def apply(
    f: Callable[..., Out],
    params: ParamsT,
    /,
    *args: Any,
    key: jax.Array | None = None,
    training: bool = True,
    step: Any = None,
    **kwargs: Any,
) -> tuple[Out, ParamsT]:
    """Calls `f(scope, *args)`. Returns its result, and `params` with the Buffers that it wrote.

    Given a Scope, it carries on that pass in the mode asked for: the key and the step default to
    that pass's, and what is written goes into it. Otherwise the step defaults to 0.

    >>> norm = nn.BatchNorm(1)
    >>> params = norm.init(jax.random.key(0))
    >>> y, params = lj.apply(norm, params, np.array([[1.0], [3.0]]), training=True)
    >>> params["running_mean"]
    Constant([0.2], dtype=float32)
    """
    ticket = ticket_of(params, "lj.apply")
    ticket = dataclasses.replace(
        ticket,
        key=ticket.key if key is None else check_key(key),
        step=ticket.step if step is None else step,
        mode=ticket.mode._replace(training=training, sealed=ticket.mode.sealed and key is None),
    )
    out, written = run_pass(f, ticket, *args, **kwargs)
    if isinstance(params, Scope):
        params.commit(written)
        return out, params
    result: Any = ticket.registry.with_arrays(written)
    return out, result


def run_pass(
    f: Callable[..., Out], ticket: Ticket, /, *args: Any, **kwargs: Any
) -> tuple[Out, dict[str, jax.Array]]:
    """`f` on the opened ticket: its result, and the Buffers that it wrote."""
    in_training = ticket.mode.training or context.current().in_training_pass
    with context.changed(in_training_pass=in_training), ticket.open() as scope:
        return f(scope, *args, **kwargs), scope.written


def ticket_of(params: object, caller: str) -> Ticket:
    """A Scope's ticket, or a ticket for inference on a Registry."""
    if isinstance(params, Scope):
        return params.ticket()
    if isinstance(params, Registry):
        return Ticket(params, None, 0, {}, Mode(training=False))
    raise TypeError(
        f"{caller} takes the params, a Registry or a Scope, after the function, but got "
        f"{type(params).__name__}."
    )


def with_tickets(args: Sequence[Any]) -> list[Any]:
    """The arguments with each Scope as a ticket, which can cross into a JAX transform."""
    return [arg.ticket() if isinstance(arg, Scope) else arg for arg in args]


def reopening(f: Callable[..., Out]) -> Callable[..., tuple[Out, Writes]]:
    """`f` for the far side of a transform: it takes tickets, and also returns what was written."""

    @functools.wraps(f, updated=())
    def reopened(*args: Any, **kwargs: Any) -> tuple[Out, Writes]:
        writes: Writes = []
        with contextlib.ExitStack() as stack:

            def opened(arg: Any) -> Any:
                if not isinstance(arg, Ticket):
                    return arg
                scope = stack.enter_context(arg.open())
                writes.append(scope.written)
                return scope

            args = tuple(map(opened, args))
            return f(*args, **{name: opened(kwargs[name]) for name in sorted(kwargs)}), writes

    return reopened


def commit(args: Sequence[Any], writes: Writes) -> None:
    """Hands what a transform wrote to the Scopes that its tickets came from."""
    scopes = [arg for arg in args if isinstance(arg, Scope)]
    for scope, written in zip(scopes, writes, strict=True):
        scope.commit(written)
