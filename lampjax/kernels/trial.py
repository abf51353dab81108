"""Compares a third-party implementation with the reference on this machine, before first use."""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core import context
from lampjax.core.convert import is_float, widened
from lampjax.core.tuning import TunedJit
from lampjax.core.types import PyTree
from lampjax.kernels.implementation import OpaqueImplementation


def passes(
    implementation: OpaqueImplementation,
    reference: Callable[..., Any],
    options: Hashable,
    arrays: tuple[PyTree, ...],
) -> bool:
    """Whether the implementation is correct on a small call like this one. If not, warns once."""
    gpu = context.current().gpu
    if implementation.trial is None or (gpu is not None and not gpu.is_present):
        return True
    return _passes(implementation, reference, *implementation.trial(options, *arrays))


@functools.cache
def _passes(
    implementation: OpaqueImplementation,
    reference: Callable[..., Any],
    options: Hashable,
    shapes: tuple[PyTree, ...],
) -> bool:
    # A new thread escapes the caller's trace, mesh and settings, which are thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = thread.submit(_compare, implementation, reference, options, shapes).exception()
    if error is not None:
        warnings.warn(
            f"lampjax will not use {implementation.name} for calls like {options}, since it "
            f"failed a check against the reference: {type(error).__name__}: {error}\nThe results "
            "stay right, and those calls are slower.",
            RuntimeWarning,
            stacklevel=2,
        )
    return error is None


def _compare(
    implementation: OpaqueImplementation,
    reference: Callable[..., Any],
    options: Hashable,
    shapes: tuple[PyTree, ...],
) -> None:
    rng = np.random.default_rng(0)

    def drawn(x: jax.ShapeDtypeStruct) -> Any:
        if is_float(x.dtype):
            return rng.standard_normal(x.shape).astype(x.dtype)
        if x.shape[-1] == 1:  # Each row's position in a cache.
            return rng.integers(128, size=x.shape).astype(x.dtype)
        lengths = rng.integers(x.shape[-1] // 4, x.shape[-1], (*x.shape[:-1], 1))
        real = np.arange(x.shape[-1]) < lengths  # A mask, with padding at the end of each row.
        if x.dtype == bool:
            return real
        # Segment ids of a packed row: a few texts of very different lengths, then padding (id 0).
        numbers = np.sort(rng.choice([1, 2, 3, 4], x.shape, p=[0.05, 0.1, 0.6, 0.25]))
        return (real * numbers).astype(x.dtype)

    # Some bugs show only in a program that makes the call twice.
    arrays = jax.tree.map(drawn, (shapes, shapes))
    floats = [x.dtype for x in jax.tree.leaves(arrays) if is_float(x.dtype)]
    tolerance = max(1e-4, *(4 * float(jnp.finfo(dtype).eps) for dtype in floats))
    with jax.default_device(jax.local_devices(backend=implementation.platform)[0]):
        got = _measured(implementation, options, arrays)
        with jax.default_matmul_precision("highest"):
            expected = _measured(reference, options, jax.tree.map(widened, arrays))
    for a, b in zip(got, expected, strict=True):
        if not (gap := np.abs(a - b).max()) <= tolerance * np.abs(b).max():
            raise ArithmeticError(
                f"it is off by {gap:.3g} in values of up to {np.abs(b).max():.3g}."
            )


def _measured(form: Callable[..., Any], options: Hashable, calls: tuple[PyTree, ...]) -> list[Any]:
    """Each call's result, and the gradients of the floats for a fixed cotangent."""

    def pattern(y: jax.Array) -> jax.Array:
        return (jnp.arange(y.size) % 7 - 3).reshape(y.shape).astype(y.dtype)

    @TunedJit
    def run(calls: PyTree) -> list[jax.Array]:
        result, pullback = jax.vjp(lambda calls: [form(options, *x) for x in calls], calls)
        found = jax.tree.leaves((result, pullback(jax.tree.map(pattern, result))))
        return [x for x in found if is_float(x.dtype)]

    return [np.asarray(x, np.float64) for x in run(calls)]
