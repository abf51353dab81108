"""`apply`: one pure pass with randomness and state, and how transforms carry a pass along."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax

from lampjax.core import context
from lampjax.core.keys import check_key
from lampjax.core.padded import Padded
from lampjax.params import Registry, Scope
from lampjax.params.scope import Mode, PassState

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
    state = state_of(params, "lj.apply")
    state = dataclasses.replace(
        state,
        key=state.key if key is None else check_key(key),
        step=state.step if step is None else step,
        mode=state.mode._replace(training=training, sealed=state.mode.sealed and key is None),
    )
    out, written = run_pass(f, state, *args, **kwargs)
    if isinstance(params, Scope):
        params.commit(written)
        return out, params
    result: Any = state.registry.with_arrays(written)
    return out, result


def run_pass(
    f: Callable[..., Out], state: PassState, /, *args: Any, **kwargs: Any
) -> tuple[Out, dict[str, jax.Array]]:
    """`f` on the opened pass: its result, and the Buffers that it wrote."""
    in_training = state.mode.training or context.current().in_training_pass
    if real_rows := _real_rows((args, kwargs)):
        state = dataclasses.replace(state, real_rows=state.real_rows | real_rows)
    with context.changed(in_training_pass=in_training), state.open() as scope:
        return f(scope, *args, **kwargs), scope.written


def _real_rows(arguments: Any) -> dict[int, Any]:
    leaves = jax.tree.leaves(arguments, lambda x: isinstance(x, Padded | Registry | Scope))
    found: dict[int, Any] = {}
    for batch in {id(x): x for x in leaves if isinstance(x, Padded)}.values():
        for mask in batch.row_masks():
            found[len(mask)] = None if len(mask) in found else mask
    return found


def state_of(params: object, caller: str) -> PassState:
    """A Scope's PassState, or one for inference on a Registry."""
    if isinstance(params, Scope):
        return params.pass_state()
    if isinstance(params, Registry):
        return PassState(params, None, 0, {}, Mode(training=False))
    raise TypeError(
        f"{caller} takes the params, a Registry or a Scope, after the function, but got "
        f"{type(params).__name__}."
    )


def with_states(args: Sequence[Any]) -> list[Any]:
    """The arguments with each Scope as a PassState, which can cross into a JAX transform."""
    return [arg.pass_state() if isinstance(arg, Scope) else arg for arg in args]


def reopening(f: Callable[..., Out]) -> Callable[..., tuple[Out, Writes]]:
    """`f` for the far side of a transform: it takes PassStates, and also returns the writes."""

    @functools.wraps(f, updated=())
    def reopened(*args: Any, **kwargs: Any) -> tuple[Out, Writes]:
        writes: Writes = []
        with contextlib.ExitStack() as stack:

            def opened(arg: Any) -> Any:
                if not isinstance(arg, PassState):
                    return arg
                scope = stack.enter_context(arg.open())
                writes.append(scope.written)
                return scope

            args = tuple(map(opened, args))
            return f(*args, **{name: opened(kwargs[name]) for name in sorted(kwargs)}), writes

    return reopened


def commit(args: Sequence[Any], writes: Writes) -> None:
    """Hands what a transform wrote to the Scopes that its PassStates came from."""
    scopes = [arg for arg in args if isinstance(arg, Scope)]
    for scope, written in zip(scopes, writes, strict=True):
        scope.commit(written)
