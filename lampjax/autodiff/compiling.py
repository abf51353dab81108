"""`lj.jit`: `jax.jit` that also takes Scopes, runs the audit and raises for a bad index.

The compiled function returns `((result, writes), faults)`: the user's result, the Buffers that its
Scopes wrote, and the outcome of its index checks. The wrappers here hide all but the result.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax

from lampjax.autodiff.audit import auditing
from lampjax.autodiff.passes import are_prepared, commit, in_order, prepare_arguments, reopening
from lampjax.core.bounds import checked_jit
from lampjax.core.tracing.on_host import HostCheck

P = ParamSpec("P")
Rest = ParamSpec("Rest")
Out = TypeVar("Out", covariant=True)


class Jitted(Protocol[P, Out]):
    """The type of what `lj.jit` returns. As an attribute of a class, it binds like a method."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Out: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Rest], Out]", instance: object, owner: type, /
    ) -> "Jitted[Rest, Out]": ...

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced: ...

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered: ...

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any: ...

    def clear_cache(self) -> None: ...


@overload
def jit(f: Callable[P, Out], /, **options: Any) -> Jitted[P, Out]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, Out]], Jitted[P, Out]]: ...
def jit(f: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles a function as `jax.jit` does, and raises for mistakes that `jax.jit` lets through.

    The compiled function raises for an index out of range, where `jax.jit` would give NaN or read
    the nearest entry. It also checks the traced program for a column that is broadcast against a
    vector, for probabilities that are taken for logits, and for sums that count the padding of a
    graph. Any argument may be a Scope, whose random keys and Buffers then work inside `f`.

    Indices that come from the arguments are checked on the host, so the call does not wait for its
    result. It waits only if a check needs a value that the device computes.

    Args:
        f: The function or Module to compile. Leave it out to get a decorator, as in
            `@lj.jit(static_argnums=1)`.
        **options: Options of `jax.jit`, such as `static_argnums` or `donate_argnums`.

    Returns:
        A function that is called like `f`. It has the methods `trace`, `lower`, `eval_shape` and
        `clear_cache`, as the result of `jax.jit` does.

    Raises:
        IndexError: From a call, if an index, an id or a label is out of range.
        ValueError: From a call, if one of the other checks fails. A column that is broadcast
            against a vector raises the subclass [`lj.ShapeError`][lj.ShapeError].

    Examples:
        >>> lj.jit(lj.lookup)(np.eye(4), 4)
        Traceback (most recent call last):
        IndexError: lookup: id 4 is out of range for size 4. It must be from 0 to 3.
    """
    if f is None:
        return functools.partial(jit, **options)
    for name in options.keys() & _ARGUMENT_OPTIONS:
        if not isinstance(chosen := options[name], int | str | None):
            options[name] = tuple(chosen)
    is_hashable = _is_hashable((f, *options.values()))
    jitted, static = (_shared_jit if is_hashable else _new_jit)(f, **options)
    last_check: HostCheck | None = None

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal last_check
        prepared: Sequence[Any] = args
        named = kwargs
        if not are_prepared(args) or (kwargs and not are_prepared(kwargs.values())):
            prepared, named = prepare_arguments(args, kwargs, static(len(args)))
        # Run the previous call's host check before dispatch, since the same check most likely
        # applies again. After dispatch, the check would compete with the compiled function for a
        # CPU core, and take several times as long.
        try:
            passed = last_check if last_check and last_check.passes(prepared, named) else None
        # The previous check does not apply, because the arguments' structure has changed.
        except (LookupError, TypeError, ValueError):
            passed = None
        (out, writes), faults = jitted.choose()(*prepared, **named)
        if faults is not None and (passed is None or faults.on_host is not passed):
            last_check = faults.on_host
            faults.raise_for_call(prepared, named)
        if writes:
            commit(in_order(args, kwargs), writes)
        return out

    def staged(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "_Stage":
        prepared, named = prepare_arguments(args, kwargs, static(len(args)))
        positions = [i for i in range(len(args)) if i in static(len(args))]
        return _Stage(method(*prepared, **named), positions)

    def eval_shape(*args: Any, **kwargs: Any) -> Any:
        prepared, named = prepare_arguments(args, kwargs, static(len(args)))
        return _users_part(jitted.eval_shape(*prepared, **named))

    vars(call).update(
        trace=functools.partial(staged, jitted.trace),
        lower=functools.partial(staged, jitted.lower),
        eval_shape=eval_shape,
        clear_cache=jitted.clear_cache,
    )
    return call


_ARGUMENT_OPTIONS = {"static_argnums", "static_argnames", "donate_argnums", "donate_argnames"}


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _new_jit(
    f: Callable[..., Any], **options: Any
) -> tuple[Any, Callable[[int], Collection[int | str]]]:
    """Returns the jitted `f`, and a function that tells which of its arguments are static.

    That function maps the number of positional arguments in a call to the static positions and
    names.
    """
    if "out_shardings" in options:
        options["out_shardings"] = (options["out_shardings"], None)
    jitted = checked_jit(auditing(reopening(f)), **options).deferred
    return jitted, functools.cache(functools.partial(_static_arguments, f, options))


# As with jax.jit, wrapping the same function or an equal model again compiles nothing new.
_shared_jit = functools.lru_cache(maxsize=64)(_new_jit)


def _static_arguments(
    f: Callable[..., Any], options: Mapping[str, Any], count: int
) -> set[int | str]:
    """The positions and names that are static in a call with `count` positional arguments."""
    numbers, names = options.get("static_argnums"), options.get("static_argnames")
    chosen: set[Any] = set()
    for given in (numbers, names):
        chosen.update([given] if isinstance(given, int | str) else given or ())
    # Given only one of `static_argnums` and `static_argnames`, JAX infers the other from the
    # signature. Do the same here.
    if chosen and (numbers is None or names is None):
        try:
            parameters = list(inspect.signature(f).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        for i, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and chosen & {i, parameter.name}:
                chosen |= {i, parameter.name}
    return {x + count if isinstance(x, int) and x < 0 else x for x in chosen}


def _users_part(outputs: Any) -> Any:
    """The user's result, out of anything with the structure `((result, writes), faults)`."""
    (result, _), _ = outputs
    return result


class _Stage:
    """Wraps JAX's Traced, Lowered or Compiled, so that it shows only the user's result."""

    def __init__(self, stage: Any, static_positions: list[int]) -> None:
        self._stage, self._static_positions = stage, static_positions

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, jax.stages.Lowered)` holds."""
        return type(self._stage)

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_stage"), name)
        if name in ("lower", "compile"):
            return lambda *args, **kwargs: _Stage(found(*args, **kwargs), self._static_positions)
        if name in ("out_info", "output_shardings", "output_formats"):
            return _users_part(found)
        return self._users_tree(found) if name == "out_tree" else found

    @staticmethod
    def _users_tree(tree: Any) -> Any:
        """The tree structure of the user's result. Raises if the program has other outputs too.

        `jax.export` and similar tools would put all the outputs into this structure, unchecked.
        """
        users = tree.children()[0].children()[0]
        if users.num_leaves < tree.num_leaves:
            raise TypeError(
                "this program also gives the outcome of its index checks, which only lj.jit reads. "
                "To export or serialize it, use jax.jit(f). For its result's form, see out_info."
            )
        return users

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        prepared, named = prepare_arguments(args, kwargs)
        (out, writes), faults = self._stage(*prepared, **named)
        if faults is not None:
            # A compiled function is called without its static arguments, but the host check finds
            # arguments by their original positions. So insert a placeholder for each static
            # argument.
            for position in self._static_positions:
                prepared.insert(position, None)
            faults.raise_for_call(prepared, named)
        if writes:
            commit(in_order(args, kwargs), writes)
        return out
