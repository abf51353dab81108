"""`apply`, which runs one pass, and the steps by which a transform takes a pass inside.

A Scope counts its random keys and collects its writes in a Python object, which a JAX transform
cannot see. So each of lampjax's transforms does three things:

1. Outside, `prepare_arguments` turns each Scope into a `PassState`, which is a plain pytree.
2. Inside, `reopening` opens each PassState as a new Scope, and returns what that Scope wrote.
3. Outside again, `commit` hands those writes to the original Scopes.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from lampjax.core import context
from lampjax.core.convert import is_plainly_safe, narrow_leaves
from lampjax.core.keys import check_key
from lampjax.core.padded import Padded
from lampjax.core.refusals import explaining_refusals
from lampjax.core.storage import Storage
from lampjax.core.types import KeyArray, PyTree
from lampjax.params import Module, Registry, Scope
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
    key: KeyArray | None = None,
    training: bool = True,
    step: int | jax.Array | None = None,
    **kwargs: Any,
) -> tuple[Out, ParamsT]:
    """Runs `f` as one pass, in which layers can draw random keys and write Buffers.

    A model that is called with a plain Registry does inference. This calls
    `f(scope, *args, **kwargs)` with a [`Scope`][lj.Scope] in place of the Registry, so that dropout
    gets its keys and BatchNorm updates its running statistics. The call is pure: the same arguments
    give the same result, and the new Buffers are returned. The Trainer makes this call for you.

    Args:
        f: A model, a loss or any other function that takes the params first.
        params: A Registry. It may also be the Scope of a pass that is under way, which then
            continues in the mode that `training` asks for.
        *args: Further arguments of `f`.
        key: The random key that `params.next_key()` derives its keys from. With None, a Scope's own
            keys are used, and a pass on a Registry cannot draw any.
        training: What `params.training` gives inside `f`. False with a key is inference with
            randomness.
        step: What `params.step` gives inside `f`. None is a Scope's own step, or 0 for a Registry.
        **kwargs: Keyword arguments of `f`.

    Returns:
        The result of `f`, and `params` with the Buffers that `f` wrote. For a Scope, the writes go
        into its pass, and the same Scope is returned.

    Raises:
        TypeError: If `params` is not a Registry or a Scope, or `key` is not one random key.
        ValueError: If `f` draws a key and the pass has none.

    Examples:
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
    """Opens `state` as a Scope and calls `f` on it. Returns the result and the Buffers written."""
    in_training = state.mode.training or context.current().in_training_pass
    if real_rows := _real_rows((args, kwargs)):
        state = dataclasses.replace(state, real_rows=state.real_rows | real_rows)
    with (
        context.changed(in_training_pass=in_training),
        explaining_refusals(),
        state.open() as scope,
    ):
        return f(scope, *args, **kwargs), scope.written


def _real_rows(arguments: PyTree) -> dict[int, Any]:
    """The row masks of the padded batches among the arguments, for `PassState.real_rows`."""
    leaves = jax.tree.leaves(arguments, lambda x: isinstance(x, Padded | Registry | Scope))
    found: dict[int, Any] = {}
    for batch in {id(x): x for x in leaves if isinstance(x, Padded)}.values():
        for mask in batch.row_masks():
            found[len(mask)] = None if len(mask) in found else mask
    return found


def state_of(params: object, caller: str, own_keys: bool = True) -> PassState:
    """The PassState of a Scope, or for a Registry, that of an inference pass with no key."""
    if isinstance(params, Scope):
        return params.pass_state(own_keys)
    if isinstance(params, Registry):
        return PassState(params, None, 0, {}, Mode(training=False))
    raise TypeError(
        f"{caller} takes the params, a Registry or a Scope, after the function, but got "
        f"{type(params).__name__}. It passes them on as that function's first argument. If the "
        "function reads no weights, use JAX's own form, or pass lj.Registry({})."
    )


def with_states(args: Sequence[Any]) -> list[Any]:
    """The arguments with each Scope as a PassState, which can cross into a JAX transform."""
    return [arg.pass_state() if isinstance(arg, Scope) else arg for arg in args]


#: Caches of the types that need no preparing, and of the types that are tuples or lists. A lookup
#: in a set is quicker than `isinstance`.
_prepared_types: set[type] = {int, float, bool, str, type(None), Registry, PassState}
_sequence_types: set[type] = set()
#: Common dtypes that JAX keeps unchanged, and the 64-bit dtypes that JAX narrows to 32 bits.
_KEPT_DTYPES = {np.dtype(name) for name in ("float32", "int32", "uint8")}
_NARROWED_DTYPES = {np.dtype(name) for name in ("float64", "int64")}


def are_prepared(values: Iterable[Any]) -> bool:
    """Whether `prepare_arguments` has nothing to do. Every call of `lj.jit` runs this test."""
    waiting = [*values]
    for x in waiting:
        kind = type(x)
        if kind in _prepared_types:
            continue
        if kind in _sequence_types:
            waiting += x
        elif kind is np.ndarray:
            if x.dtype not in _KEPT_DTYPES and not (
                x.dtype in _NARROWED_DTYPES and is_plainly_safe(x)
            ):
                return False
        elif kind is dict:
            waiting += x.values()
        elif isinstance(x, tuple | list):
            _sequence_types.add(kind)
            waiting += x
        elif isinstance(x, jax.Array | Storage | Module):
            _prepared_types.add(kind)
        elif kind is Scope or hasattr(x, "__array__"):
            return False
        else:  # Any other pytree, such as a dataclass.
            waiting += [leaf for leaf in jax.tree.leaves(x) if leaf is not x]
    return True


def prepare_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], static: Container[int | str] = ()
) -> tuple[list[Any], dict[str, Any]]:
    """Prepares arguments for a JAX transform, except at the positions and names in `static`.

    A Scope becomes a PassState. 64-bit data is narrowed to 32 bits here, with a check that the
    values fit, because JAX would narrow the data silently.
    """

    def prepared(place: int | str, x: Any) -> Any:
        if place in static or are_prepared([x]):
            return x
        return x.pass_state() if isinstance(x, Scope) else narrow_leaves(x)

    positional = [prepared(i, x) for i, x in enumerate(args)]
    return positional, {name: prepared(name, kwargs[name]) for name in sorted(kwargs)}


def in_order(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """A call's arguments in the order in which `reopening` lists their writes."""
    return [*args, *(kwargs[name] for name in sorted(kwargs))]


def reopening(f: Callable[..., Out]) -> Callable[..., tuple[Out, Writes]]:
    """Wraps `f` for use inside a transform.

    The wrapper opens each PassState among its arguments as a Scope. It returns the result of `f`,
    and the Buffers that each of those Scopes wrote.
    """

    @functools.wraps(f, updated=())
    def reopened(*args: Any, **kwargs: Any) -> tuple[Out, Writes]:
        writes: Writes = []
        with explaining_refusals(), contextlib.ExitStack() as stack:

            def opened(arg: Any) -> Any:
                if not isinstance(arg, PassState):
                    return arg
                scope = stack.enter_context(arg.open())
                writes.append(scope.written)
                return scope

            args = tuple(map(opened, args))
            return f(*args, **{name: opened(kwargs[name]) for name in sorted(kwargs)}), writes

    return reopened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Effects:
    """The side effects of a part of a pass: the Buffers it wrote, and how many keys it drew."""

    written: dict[str, jax.Array]
    draws: int = dataclasses.field(metadata={"static": True})


def continued(
    f: Callable[[Any], Out], state: PassState, earlier_draws: int | jax.Array
) -> tuple[Out, Effects]:
    """Calls `f(scope)` inside a transform, with the same keys that it would get outside.

    This is for a transform that runs `f` once, such as `remat`. `state` comes from
    `scope.pass_state(own_keys=False)`, and `earlier_draws` from `scope.draws`. Pass the Effects on
    to `scope.commit`.
    """
    with state.open(earlier_draws) as scope:
        return f(scope), Effects(scope.written, scope.own_draws)


def commit(args: Sequence[Any], writes: Writes) -> None:
    """Hands the Buffers written inside a transform to the Scopes among the original arguments."""
    scopes = [arg for arg in args if isinstance(arg, Scope)]
    for scope, written in zip(scopes, writes, strict=True):
        scope.commit(written)
