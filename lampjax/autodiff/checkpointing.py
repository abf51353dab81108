"""`remat`: gradient checkpointing, for functions and for Modules."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.extend.mlir import ir

from lampjax.autodiff.passes import commit, continued, crossing, in_order, reopening
from lampjax.core import context
from lampjax.core.convert import is_inexact
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.marks import Tag, compiling, mark
from lampjax.core.tracing.visitor import replay
from lampjax.params import Module, Scope
from lampjax.params.module import transformed

F = TypeVar("F", bound=Callable[..., Any])


def remat(f: F, **options: Any) -> F:
    """Gradient checkpointing: the backward pass computes `f` again, and so stores less.

    The results, the random keys and the gradients are those of `f`. Given a Module, it returns a
    Module with the same type and entries, so `model.replace("blocks.*", lj.remat)` needs no new
    weights. The `options`, such as `policy`, are those of `jax.checkpoint`.

    >>> lj.grad(lj.remat(lambda x: x * x))(3.0).item()
    6.0
    >>> list(lj.remat(nn.Linear(3, 2)).parameters())
    ['weight', 'bias']
    """
    options.pop("static_argnums", None)  # Every argument that is not an array stays as it is.
    transform = _Remat(tuple(sorted(options.items())))
    return transformed(f, transform) if isinstance(f, Module) else transform(f)


@dataclasses.dataclass(frozen=True)
class _Remat:
    """A value, so that Modules which hold one still compare and pickle."""

    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        """What goes before the type of a Module that is printed."""
        return "checkpointed"

    def __call__(self, f: Callable[..., Any]) -> Any:
        @functools.wraps(f, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            given = in_order(args, kwargs)
            # The first Scope goes on with its keys. Any others get keys of their own.
            first = next((x for x in given if isinstance(x, Scope)), None)
            crossed, named = crossing(*_with(args, kwargs, first, _FIRST))

            def run(scope: Any) -> Any:
                positional, keywords = _with(crossed, named, _FIRST, scope)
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
        # Flags such as causal=True stay Python values, and JAX finds the arrays in the closure.
        options = dict(self.options)
        checkpointed = jax.checkpoint(f, **options)
        if not (options.get("prevent_cse", True) and compiling()) or context.current().portable:
            return checkpointed()
        return _with_backward_pass_apart(checkpointed)


#: Stands for the first Scope among a call's arguments.
_FIRST = object()


def _with(args: Any, kwargs: dict[str, Any], old: Any, new: Any) -> tuple[Any, dict[str, Any]]:
    """The arguments, with `new` in place of `old`, unless that is None."""

    def swapped(x: Any) -> Any:
        return new if x is old and old is not None else x

    return [*map(swapped, args)], {name: swapped(x) for name, x in kwargs.items()}


def _with_backward_pass_apart(f: Callable[[], Any]) -> Any:
    """`f()`, whose backward pass is a call that XLA does not inline on a CPU.

    There, XLA removes the barrier of `jax.checkpoint`. It then finds that the second computation
    equals the first, or runs it early, and in either case stores as much as before.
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
    is_outlined = False

    def on_gradient(self) -> Tag:
        return _FromBackwardCall()


@dataclasses.dataclass(frozen=True)
class _FromBackwardCall(_Input):
    def on_lowering_for_cpu(self, x: Any) -> None:
        if getattr(x.owner, "name", None) == "func.call":
            flags: Any = {"inlineable": ir.StringAttr.get("false")}
            x.owner.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(flags)
