"""The only ambient state. It selects checks and recording, never values.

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


class Context(NamedTuple):
    observer: Observer | None = None
    #: The layouts of the Registries that an enclosing `lj.grad` differentiates.
    differentiated: frozenset[str] = frozenset()
    in_training_pass: bool = False
    #: Ops keep to ordinary primitives, with no form per platform, so that converters can read them.
    portable: bool = False


_context = jax.make_user_context(Context())


def current() -> Context:
    return _context.value


def changed(**settings: Any) -> AbstractContextManager[None]:
    """A `with` block in which those fields of the context have new values."""
    return _context(current()._replace(**settings))
