"""Runs an opaque implementation, which JAX cannot transform, under any transform and on a mesh.

Its forward pass and its backward pass are each one primitive, which also holds a *fallback* that
computes the same in plain JAX. Differentiating or exporting the primitive uses the fallback. So
does `vmap`, unless the implementation sets `maps_in_a_loop`.

A transform that replaces the forward pass also replaces the backward pass, since both take the same
arrays. So a fallback never needs the values that the opaque forward pass saved.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from lampjax.core import context
from lampjax.core.convert import is_float
from lampjax.core.sharding import mesh_of, meshes_of
from lampjax.core.tracing.visitor import replay
from lampjax.core.types import PyTree
from lampjax.kernels.backward import jvp_of_some, of_some, with_backward
from lampjax.kernels.implementation import OpaqueImplementation


def can_split(arrays: PyTree) -> bool:
    """False inside the caller's own `shard_map`, whose types an opaque call would ignore."""
    return not any(mesh.manual_axes for mesh in meshes_of(arrays))


def call(
    implementation: OpaqueImplementation,
    plain: Callable[..., Any],
    options: Hashable,
    *arrays: PyTree,
) -> PyTree:
    """`implementation(options, *arrays)`, where `plain` computes the same in plain JAX."""
    passes = (
        functools.partial(_forward, implementation, plain),
        functools.partial(_backward, implementation, plain),
    )

    def run(*arrays: PyTree) -> PyTree:
        return with_backward(*passes, options, arrays)

    mesh = mesh_of(arrays)
    if mesh is None:
        return run(*arrays)
    # XLA cannot partition an opaque call, and would gather the whole batch on every device.
    axes = _batch_and_head_axes(mesh, arrays)

    def layout(x: Array) -> PartitionSpec:
        return PartitionSpec(
            *(names if n > 1 else () for names, n in zip(axes, x.shape, strict=False))
        )

    layouts = {"in_specs": jax.tree.map(layout, arrays), "out_specs": PartitionSpec(*axes)}
    return jax.shard_map(run, mesh=mesh, check_vma=False, **layouts)(*arrays)


def _batch_and_head_axes(mesh: AbstractMesh, arrays: PyTree) -> list[tuple[str, ...]]:
    """The names of the mesh axes that split the batch, and of the mesh axes that split the heads.

    A model-parallel axis splits the heads if it can, and otherwise the batch. Any other axis
    prefers the batch. If an axis's size divides neither, its devices repeat each other's work.
    """
    shapes = [x.shape for x in jax.tree.leaves(arrays) if x.ndim > 1]
    left = [math.gcd(*(shape[i] for shape in shapes if shape[i] > 1)) or 1 for i in (0, 1)]
    chosen: list[tuple[str, ...]] = [(), ()]
    for name, size in mesh.shape.items():
        order = (1, 0) if name in context.current().model_axes else (0, 1)
        if (i := next((i for i in order if left[i] % size == 0), None)) is not None:
            chosen[i], left[i] = (*chosen[i], name), left[i] // size
    return chosen


def _forward(
    implementation: OpaqueImplementation,
    plain: Callable[..., Any],
    options: Hashable,
    *arrays: PyTree,
) -> PyTree:
    forms = functools.partial(implementation.forward, options), functools.partial(plain, options)
    return _either(*forms, arrays, implementation.maps_in_a_loop)


def _backward(
    implementation: OpaqueImplementation,
    plain: Callable[..., Any],
    options: Hashable,
    *operands: Any,
) -> Any:
    def fast(arrays: PyTree, saved: PyTree, cotangent: PyTree) -> PyTree:
        assert implementation.backward is not None
        return _where_floats(arrays, implementation.backward(options, arrays, saved, cotangent))

    def fallback(arrays: PyTree, saved: PyTree, cotangent: PyTree) -> PyTree:
        pullback = jax.vjp(functools.partial(plain, options), *arrays)[1]
        return _where_floats(arrays, pullback(cotangent))

    return _either(fast, fallback, operands, implementation.maps_in_a_loop)


def _where_floats(arrays: PyTree, gradients: PyTree) -> PyTree:
    return jax.tree.map(lambda x, g: g if is_float(x.dtype) else None, arrays, gradients)


def _either(
    fast: Callable[..., Any], fallback: Callable[..., Any], args: Sequence[Any], loops: bool
) -> Any:
    """Computes `fast(*args)` as one primitive, with `fallback` as its fallback.

    The fallback may return only the leading results. The rest, which are saved values, become
    zeros.
    """
    operands, structure = jax.tree.flatten(args)
    program, shapes = jax.make_jaxpr(fast, return_shape=True)(*args)

    def plain(*operands: Array) -> list[Array]:
        results = jax.tree.leaves(fallback(*jax.tree.unflatten(structure, operands)))
        others = program.out_avals[len(results) :]
        return results + [jnp.zeros(t.shape, t.dtype) for t in others]

    # `fast` is passed as a jaxpr because JAX searches jaxpr parameters for primitives that need to
    # know their devices.
    results = _opaque_p.bind(*operands, fast=program, plain=plain, loops=loops)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*operands: Array, fast: core.ClosedJaxpr, **_: object) -> list[Array]:
    return replay(fast, operands)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **forms: Any) -> Any:
    exporting = ctx.module_context.lowering_parameters.for_export
    form = forms["plain"] if exporting else functools.partial(_run, **forms)
    return mlir.lower_fun(form)(ctx, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **forms: Any) -> Any:
    return jvp_of_some(forms["plain"], primals, tangents)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **forms: Any) -> Any:
    if forms["loops"] and mesh_of(operands) is None:
        mapped = {i: axis for i, axis in enumerate(axes) if axis is not None}
        one, given = of_some(functools.partial(_opaque_p.bind, **forms), operands, [*mapped])
        stacks = [jnp.moveaxis(x, axis, 0) for x, axis in zip(given, mapped.values(), strict=True)]
        results = lax.map(lambda example: one(*example), stacks)
    else:
        results = jax.vmap(forms["plain"], tuple(axes))(*operands)
    return results, [0] * len(results)


_opaque_p = core.Primitive("lampjax_opaque")
_opaque_p.multiple_results = True
_opaque_p.def_impl(_run)
_opaque_p.def_abstract_eval(lambda *operands, fast, **_: fast.out_avals)
mlir.register_lowering(_opaque_p, _lower)
ad.primitive_jvps[_opaque_p] = _jvp
batching.primitive_batchers[_opaque_p] = _batch
