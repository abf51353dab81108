"""A kernel: a reference form, and the choice among its entries for each call and platform."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax
from jax.sharding import auto_axes

from lampjax.core import context
from lampjax.core.sharding import meshes_of
from lampjax.kernels import opaque, trial
from lampjax.kernels.entry import Entry, OpaqueEntry


class Kernel:
    """Called as `kernel(options, *arrays)`. The options are static, and the arrays are pytrees."""

    def __init__(self, reference: Callable[..., Any], *entries: Entry) -> None:
        self.reference = reference
        #: A platform takes the first of its entries that applies, and otherwise the reference.
        self.entries = entries

    def __call__(self, options: Hashable, *arrays: Any) -> Any:
        # A setting such as eps may be traced, and only the reference takes it then.
        if not _suits_entries(arrays) or any(
            isinstance(x, jax.Array) for x in jax.tree.leaves(options)
        ):
            return self.reference(options, *arrays)
        run = functools.partial(self._by_platform, options)
        if any(mesh.explicit_axes for mesh in meshes_of(arrays)):
            # Entries do not follow a sharding in an array's type. The reference gives the result's.
            results = jax.eval_shape(functools.partial(self.reference, options), *arrays)
            run = auto_axes(run, out_sharding=jax.tree.map(lambda y: y.sharding, results))
        return run(*_varying_alike(arrays))

    def _by_platform(self, options: Hashable, *arrays: Any) -> Any:
        if context.current().gpu is not None:
            return self._form("cuda", options, arrays)(options, *arrays)
        if context.current().on_cpu:
            return self._form("cpu", options, arrays)(options, *arrays)
        platforms = dict.fromkeys(entry.platform for entry in self.entries)
        default = self._form(None, options, arrays)
        forms = {name: self._form(name, options, arrays) for name in platforms if name}
        branches = {
            name: functools.partial(form, options)
            for name, form in forms.items()
            if form != default
        }
        if not branches:
            return default(options, *arrays)
        return lax.platform_dependent(
            *arrays, default=functools.partial(default, options), **branches
        )

    def _form(
        self, platform: str | None, options: Hashable, arrays: tuple[Any, ...], first: int = 0
    ) -> Callable[..., Any]:
        """What computes this call on `platform`, out of the entries from `first` on."""
        for i, entry in enumerate(self.entries[first:], first):
            wanted = entry.platform in (platform, None) and entry.supports(options, *arrays)
            if not (wanted and entry.available()):
                continue
            if not isinstance(entry, OpaqueEntry):
                return entry
            if opaque.can_split(arrays) and trial.passes(entry, self.reference, options, arrays):
                return functools.partial(
                    opaque.call, entry, self._form(platform, options, arrays, i + 1)
                )
        return self.reference


def _suits_entries(arrays: Any) -> bool:
    """Whether any entry may take `arrays`. Entries plan by sizes, so they need concrete ones."""
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    return (
        not context.current().portable
        and all(isinstance(n, int) and n > 0 for t in types for n in t.shape)
        and not any(t.dtype.kind == "c" for t in types)
    )


def _varying_alike(arrays: Any) -> Any:
    """Inside `shard_map`, all vary over the devices that any does, as a loop's carry must."""

    def axes(x: Any) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves(arrays)))
    if not every:
        return arrays
    return jax.tree.map(lambda x: lax.pcast(x, tuple(every - axes(x)), to="varying"), arrays)
