"""`Kernel`, which chooses an implementation for each call and platform."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax
from jax.sharding import auto_axes

from lampjax.core import context
from lampjax.core.sharding import meshes_of
from lampjax.core.types import PyTree
from lampjax.kernels import opaque, trial
from lampjax.kernels.implementation import Implementation, OpaqueImplementation


class Kernel:
    """A reference function and its faster implementations.

    Call it as `kernel(options, *arrays)`. The options are static, and each array may be a pytree.
    """

    def __init__(self, reference: Callable[..., Any], *implementations: Implementation) -> None:
        self.reference = reference
        #: Each platform uses the first implementation that applies, or else the reference.
        self.implementations = implementations

    def __call__(self, options: Hashable, *arrays: PyTree) -> PyTree:
        # An option such as eps may be traced, and only the reference accepts that.
        if not _suits_implementations(arrays) or any(
            isinstance(x, jax.Array) for x in jax.tree.leaves(options)
        ):
            return self.reference(options, *arrays)
        run = functools.partial(self._by_platform, options)
        if any(mesh.explicit_axes for mesh in meshes_of(arrays)):
            # Implementations do not propagate explicit shardings. So let the compiler choose the
            # shardings inside the call, and shard the result as the reference would.
            results = jax.eval_shape(functools.partial(self.reference, options), *arrays)
            run = auto_axes(run, out_sharding=jax.tree.map(lambda y: y.sharding, results))
        return run(*_varying_alike(arrays))

    def _by_platform(self, options: Hashable, *arrays: PyTree) -> PyTree:
        """Runs the call. If the platform is not known yet, JAX picks the branch when it lowers."""
        if context.current().gpu is not None:
            return self._form("cuda", options, arrays)(options, *arrays)
        if context.current().on_cpu:
            return self._form("cpu", options, arrays)(options, *arrays)
        platforms = dict.fromkeys(
            implementation.platform for implementation in self.implementations
        )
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
        self, platform: str | None, options: Hashable, arrays: tuple[PyTree, ...], first: int = 0
    ) -> Callable[..., Any]:
        """The function that computes this call on `platform`.

        The search begins at the implementation with the index `first`.
        """
        for i, implementation in enumerate(self.implementations[first:], first):
            wanted = implementation.platform in (platform, None) and implementation.supports(
                options, *arrays
            )
            if not (wanted and implementation.available()):
                continue
            if not isinstance(implementation, OpaqueImplementation):
                return implementation
            if opaque.can_split(arrays) and trial.passes(
                implementation, self.reference, options, arrays
            ):
                return functools.partial(
                    opaque.call, implementation, self._form(platform, options, arrays, i + 1)
                )
        return self.reference


def _suits_implementations(arrays: PyTree) -> bool:
    """Whether an implementation may be used at all, rather than the reference.

    Implementations need concrete, non-empty shapes and real numbers. An exported program always
    uses the reference.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    return (
        not context.current().portable
        and all(isinstance(n, int) and n > 0 for t in types for n in t.shape)
        and not any(t.dtype.kind == "c" for t in types)
    )


def _varying_alike(arrays: PyTree) -> PyTree:
    """Inside `shard_map`, marks every array as varying over each mesh axis that any array does.

    Otherwise the type of a loop's carry could change between iterations, which JAX refuses.
    """

    def axes(x: Any) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves(arrays)))
    if not every:
        return arrays
    return jax.tree.map(lambda x: lax.pcast(x, tuple(every - axes(x)), to="varying"), arrays)
