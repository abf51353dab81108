"""The only ambient state. It selects checks, recording and forms, never values.

It is a JAX user context, and so part of every cache key: a body that `jit` or `scan` traced under
one setting is never reused under another.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import jax


class Observer(Protocol):
    """Sees each op and each layer call while a function is traced."""

    def op(self, name: str, run: Callable[[], Any], operands: Any) -> Any:
        """Returns `run()`, the bare result of the op `name` on `operands`."""

    def layer(self, module: Any, run: Callable[[], Any]) -> Any:
        """Returns `run()`, which calls `module`."""


class Gpu(NamedTuple):
    """An NVIDIA GPU."""

    #: Its major compute capability: 8 for an A100, and 9 for an H100.
    generation: int
    #: False for a card that a program is only compiled for.
    is_present: bool = True


class Context(NamedTuple):
    observer: Observer | None = None
    in_training_pass: bool = False
    #: Whether a gradient of a bare Registry asks for a mode. That of `lj.explain` trains nothing.
    asks_for_mode: bool = True
    #: Ops keep to ordinary primitives, with no form per platform, so that converters can read them.
    portable: bool = False
    #: The GPU that the program is certain to run on, so that ops need no form for other platforms.
    gpu: Gpu | None = None
    #: The same for a CPU.
    on_cpu: bool = False
    #: The Trainer runs the step again, without this, if any check in it fails. So code may assume
    #: the usual case and check that, where a branch would make a GPU wait for the host.
    optimistic: bool = False
    #: The axes of the mesh that split weights and not batches, as in tensor parallelism.
    model_axes: tuple[str, ...] = ()
    #: The audit will read the whole program, so an op need not judge a broadcast by itself.
    audited: bool = False


_context = jax.make_user_context(Context())


def current() -> Context:
    return _context.value


def changed(**settings: Any) -> AbstractContextManager[None]:
    """A `with` block in which those fields of the context have new values."""
    return _context(current()._replace(**settings))
