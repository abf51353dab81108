"""What the Linen and NNX layers share: declaring Flax's variables, and passing on the mode."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from lampjax.ops.lifting import lift
from lampjax.params import Buffer, Module, Parameter, Params, Scope

#: The arguments and fields that tell Flax code whether it is training, with their training values.
MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class FlaxLayer(Module):
    """A Flax module as a layer. `lj.interop.from_flax` builds it."""

    _unnamed_field = "entries"
    entries: dict[str, Parameter]

    def _run(self, params: Params, kind: type, run: Callable[..., Any], *args: Any) -> Any:
        """Calls `run(values, *args) -> (output, written)` on bare arrays, and writes Buffers."""

        def call(*args: Any) -> Any:
            return run(*args)

        call.__name__ = kind.__name__  # The name that `lj.wengert` and `lj.explain` show.
        values = {name: params[declared] for name, declared in self.entries.items()}
        output, written = lift(call)(values, *args)
        for name, value in written.items():
            params.update(self.entries[name], value)
        return output

    def _statistics_frozen(self, params: Params, path: tuple[Any, ...]) -> bool:
        """Whether the BatchNorm at `path` is to use its running statistics even in training."""
        mean = self.entries.get(".".join(map(str, (*path, "mean"))))
        return mean is not None and params.is_frozen(mean)


def writes_state(params: Params) -> bool:
    return isinstance(params, Scope) and params.training


def dotted(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def declare(like: Any, trained: bool, **start: Any) -> Parameter:
    """The declaration for one of Flax's arrays. Float32 weights follow `model.init`'s dtype."""
    if trained and jnp.issubdtype(like.dtype, jnp.inexact):
        return Parameter(like.shape, dtype=None if like.dtype == "float32" else like.dtype, **start)
    return Buffer(like.shape, dtype=like.dtype, **start)


def never_drops(module: Any) -> bool:
    """Whether this is one of Flax's own dropout or attention layers with a rate of 0."""
    rate = getattr(module, "rate", getattr(module, "dropout_rate", None))
    return type(module).__module__.startswith("flax.") and rate == 0


def with_arguments(
    method: Callable[..., Any], args: Any, kwargs: Any, offered: Mapping[str, Callable[[], Any]]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Adds to the arguments each of `offered` that the bound `method` takes and was not given."""
    signature = inspect.signature(method)
    given = signature.bind_partial(*args, **kwargs).arguments
    missing = [name for name in signature.parameters if name in offered and name not in given]
    # Pass the missing arguments by position where possible, because `static_argnums` in Flax's
    # remat and jit applies only to positional arguments.
    positional = [
        p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    while len(args) < len(positional) and positional[len(args)] in missing:
        missing.remove(name := positional[len(args)])
        args = (*args, offered[name]())
    return tuple(args), kwargs | {name: offered[name]() for name in missing}


def mode_arguments(training: Callable[[], bool]) -> dict[str, Callable[[], Any]]:
    """Returns a function for the value of each mode flag.

    The values are computed only if they are needed, because asking a Registry for its mode can
    raise.
    """
    return {
        name: training if in_training else lambda: not training()
        for name, in_training in MODE_FLAGS.items()
    }
