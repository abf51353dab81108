"""`remat`: gradient checkpointing, for functions and for Modules."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.extend.mlir import ir

from lampjax.autodiff.passes import commit, continued, in_order, prepare_arguments, reopening
from lampjax.core import context
from lampjax.core.convert import is_inexact
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.marks import Tag, compiling, mark
from lampjax.core.tracing.visitor import replay
from lampjax.params import Module, Scope
from lampjax.params.globs import matches
from lampjax.params.module import transformed, walk

F = TypeVar("F", bound=Callable[..., Any] | Module)


def remat(f: F, **options: Any) -> F:
    """Applies gradient checkpointing: the backward pass computes `f` again, and so stores less.

    Only the inputs of `f` are kept for the backward pass. That saves most of a deep model's
    activation memory, for about a third more time. The results, the random keys and the gradients
    are the same as without it. Any argument of `f` may be a Scope, and arguments that are not
    arrays stay Python values.

    Args:
        f: A function or a Module. Of a Module, only `__call__` is checkpointed. For another method,
            pass the method itself, as in `lj.remat(model.encode)`. Of a model of `lj.models`, each
            block is checkpointed, whichever method runs it.
        **options: Options of `jax.checkpoint`, such as `policy`. `static_argnums` is not needed,
            and is ignored.

    Returns:
        A function that is called like `f`. Given a Module, it returns a Module with the same type
        and entries, so `model.replace("blocks.*", lj.remat)` needs no new weights.

    Examples:
        >>> lj.grad(lj.remat(lambda x: x * x))(3.0).item()
        6.0
        >>> list(lj.remat(nn.Linear(3, 2)).parameters())
        ['weight', 'bias']
    """
    # Not needed: arguments that are not arrays already stay Python values.
    options.pop("static_argnums", None)
    transform = _Remat(tuple(sorted(options.items())))
    if not isinstance(f, Module):
        return transform(f)
    pattern = getattr(f, "block_pattern", None)
    if pattern and any(matches(path, pattern) for path, x in walk(f) if isinstance(x, Module)):
        return f.replace(pattern, lambda block: transformed(block, transform))
    return transformed(f, transform)


@dataclasses.dataclass(frozen=True)
class _Remat:
    """The transform that `remat` applies. It is a dataclass so that Modules compare and pickle."""

    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        """The word that is printed before the type of a checkpointed Module."""
        return "checkpointed"

    def __call__(self, f: Callable[..., Any]) -> Any:
        @functools.wraps(f, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            given = in_order(args, kwargs)
            # The first Scope continues its sequence of keys, so that checkpointing changes no
            # random number. Any other Scope gets a new key.
            first = next((x for x in given if isinstance(x, Scope)), None)
            prepared, named = prepare_arguments(*_substituted(args, kwargs, first, _FIRST_SCOPE))

            def run(scope: Any) -> Any:
                positional, keywords = _substituted(prepared, named, _FIRST_SCOPE, scope)
                return reopening(f)(*positional, **keywords)

            if first is None:
                out, writes = self._checkpointed(lambda: run(None))
            else:
                rest = run, first.pass_state(own_keys=False), first.draws
                (out, writes), effects = self._checkpointed(lambda: continued(*rest))
                first.commit(effects.written, effects.draws)
            commit([x for x in given if x is not first], writes)
            return out

        return call

    def _checkpointed(self, f: Callable[[], Any]) -> Any:
        # `f` takes no arguments, so flags such as causal=True stay Python values. JAX finds the
        # arrays in its closure.
        options = dict(self.options)
        checkpointed = jax.checkpoint(f, **options)
        if not (options.get("prevent_cse", True) and compiling()) or context.current().portable:
            return checkpointed()
        return _with_backward_pass_apart(checkpointed)


#: Stands for the first Scope among a call's arguments.
_FIRST_SCOPE = object()


def _substituted(
    args: Any, kwargs: dict[str, Any], old: Any, new: Any
) -> tuple[Any, dict[str, Any]]:
    """The arguments with `new` in place of `old`. If `old` is None, they are unchanged."""

    def swapped(x: Any) -> Any:
        return new if x is old and old is not None else x

    return [*map(swapped, args)], {name: swapped(x) for name, x in kwargs.items()}


def _with_backward_pass_apart(f: Callable[[], Any]) -> Any:
    """Calls `f()` so that its backward pass is a call that XLA does not inline on a CPU.

    On a CPU, XLA removes the optimization barrier of `jax.checkpoint`. XLA then merges the
    recomputation with the forward pass, or schedules it early. Either way, no memory is saved.

    The backward call does not exist until JAX differentiates the program, so the call cannot be
    flagged as non-inlineable here. Instead, each input gets an `_Input` mark. The inputs' gradients
    are the results of the backward call, and get a `_FromBackwardCall` mark, which flags the call
    during lowering.
    """
    program, structure = jaxprs.trace(f)
    jaxpr, inputs = jaxprs.opened(program)

    @jax.jit
    def checkpointed(inputs: list[Any]) -> list[Any]:
        return replay(core.ClosedJaxpr(jaxpr, inputs), [])

    def marked(x: Any) -> Any:
        return mark(x, _Input()) if isinstance(x, jax.core.Tracer) and is_inexact(x.dtype) else x

    return jax.tree.unflatten(structure, checkpointed([*map(marked, inputs)]))


@dataclasses.dataclass(frozen=True)
class _Input(Tag):
    """Marks an input of a checkpointed call, so that its gradient is marked too."""

    is_outlined = False

    def on_gradient(self) -> Tag:
        return _FromBackwardCall()


@dataclasses.dataclass(frozen=True)
class _FromBackwardCall(_Input):
    """Marks a result of the backward call, and tells XLA not to inline that call."""

    def on_lowering_for_cpu(self, x: Any) -> None:
        if getattr(x.owner, "name", None) == "func.call":
            flags: Any = {"inlineable": ir.StringAttr.get("false")}
            x.owner.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(flags)
