"""A lampjax model as a Flax Linen module."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from lampjax.autodiff import apply
from lampjax.core.storage import unwrap
from lampjax.interop.bridge import MODE_FLAGS
from lampjax.params import Module, Parameter, Registry, Scope


class Lampjax(linen.Module):
    """What `lj.interop.to_flax` returns."""

    model: Module
    #: The Registry's entries, for their flags and dtypes.
    entries: tuple[Any, ...]
    #: A function that returns the starting arrays by name. If None, the init methods draw them.
    start: Callable[[], dict[str, Any]] | None = None

    @linen.compact
    def __call__(self, *args: Any, train: bool = False, **kwargs: Any) -> Any:
        for flag in MODE_FLAGS.keys() & kwargs.keys():
            train = kwargs.pop(flag) == MODE_FLAGS[flag]
        declared = self.model.parameters()
        pairs = [(entry, self._variable(entry, declared[entry.name])) for entry in self.entries]
        params = Registry.from_entries(pairs, next((x.layout for x in declared.values()), None))

        def run(scope: Scope) -> Any:
            return self.model(scope, *args, **kwargs), scope.written  # type: ignore[operator]

        has_key = self.has_rng("dropout") or self.has_rng("params")
        try:
            key = self.make_rng("dropout") if has_key else None
            output, written = apply(run, params, key=key, training=train)[0]
        except ValueError as error:
            if "needs a random key" in str(error):
                self.make_rng("dropout")  # Raises Flax's familiar error for a missing stream.
            raise
        if not self.is_initializing():
            for name, value in written.items():
                self.put_variable("batch_stats", name, value)
        return unwrap(output)

    def _variable(self, entry: Any, declared: Parameter) -> jax.Array:
        def start(key: Callable[[], jax.Array]) -> jax.Array:
            if self.start is not None:
                return self.start()[entry.name]
            return declared.draw(key(), entry.name, entry.dtype)

        if not entry.trainable:
            collection = "batch_stats" if entry.kind == "buffer" else "frozen"
            key = functools.partial(self.make_rng, "params")
            return self.variable(collection, entry.name, start, key).value
        if self.has_variable("params", entry.name):  # Flax uses this init only to check the shape.
            return self.param(entry.name, lambda _: jnp.zeros(entry.shape))
        return self.param(entry.name, lambda key: start(lambda: key))
