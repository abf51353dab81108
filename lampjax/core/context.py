"""lampjax's only ambient state. It chooses checks, recording and kernels, but never values.

It is a JAX user context, and so part of every cache key. A function that `jit` or `scan` traced
under one setting is never reused under another.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import jax


class Observer(Protocol):
    """A hook that sees each op and each layer call, as the debugging tools need to."""

    def op(self, name: str, run: Callable[[], Any], operands: Any) -> Any:
        """Must return `run()`, which computes the op `name` on `operands` as a plain array."""

    def layer(self, module: Any, run: Callable[[], Any]) -> Any:
        """Must return `run()`, which calls `module`."""


class Gpu(NamedTuple):
    """An NVIDIA GPU."""

    #: Its major compute capability: 8 for an A100, and 9 for an H100.
    generation: int
    #: False if this machine lacks the GPU, and the program is only being compiled for it.
    is_present: bool = True


class Context(NamedTuple):
    observer: Observer | None = None
    in_training_pass: bool = False
    #: Whether `Registry.training` raises when the weights are differentiated. `lj.explain` turns
    #: this off, because it takes a gradient only to check it, not to train.
    asks_for_mode: bool = True
    #: Whether ops must use only ordinary primitives, with no kernels for particular platforms, so
    #: that converters can translate the program.
    portable: bool = False
    #: The GPU that the program is certain to run on, so that ops can skip other platforms' kernels.
    gpu: Gpu | None = None
    #: Whether the program is certain to run on a CPU.
    on_cpu: bool = False
    #: Whether code may assume the common case and record a check of that assumption, instead of
    #: branching, which would make a GPU wait for the host. If a check fails, the Trainer reruns the
    #: step with `optimistic` off.
    optimistic: bool = False
    #: The axes of the mesh that split weights and not batches, as in tensor parallelism.
    model_axes: tuple[str, ...] = ()
    #: Whether the audit will read the whole program, so that ops need not check broadcasts
    #: themselves.
    audited: bool = False


_context = jax.make_user_context(Context())


def current() -> Context:
    return _context.value


def changed(**settings: Any) -> AbstractContextManager[None]:
    """A `with` block in which those fields of the context have new values."""
    return _context(current()._replace(**settings))
