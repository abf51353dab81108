"""Convolution as a JAX primitive whose gradients are fast on a CPU.

A convolution relates three arrays: the input x, the weight w and the output y. Any two give the
third (or its gradient), linearly in each. The primitive's `role` says which of the three it
computes, so the same primitive is its own derivative and transpose. A bias may follow the two
operands, so that a native kernel can add it in the same pass.

When the primitive is lowered, it calls `native/convolution.py` if it can, and otherwise
`correlation.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lampjax.core.convert import widened
from lampjax.core.sharding import mesh_of
from lampjax.core.types import PyTree
from lampjax.kernels.cpu import correlation
from lampjax.kernels.cpu.correlation import OPERANDS, Geometry
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.native import convolution as native
from lampjax.kernels.native import library
from lampjax.kernels.reference.convolution import ConvOptions, span
from lampjax.kernels.reference.products import add_bias


def _convolve(
    sliding: ConvOptions, x: Array, w: Array, bias: Array | None, *, is_native: bool = False
) -> Array:
    stride, pads, dilation, groups = sliding
    fitted = []
    for axis, (before, after) in enumerate(pads):
        room = before + x.shape[1 + axis] + after - span(w.shape[axis], dilation[axis])
        fitted.append((before, after - room % stride[axis]))
    geometry = Geometry(x.shape[1:-1], w.shape[:-2], stride, tuple(fitted), dilation, groups)
    if groups == x.shape[-1] and 1 < groups < w.shape[-1] < 8 * groups:
        # Repeating each input channel makes the convolution depthwise, which vectorises better.
        x = jnp.repeat(x, w.shape[-1] // groups, -1)
        geometry = geometry._replace(groups=w.shape[-1])
    return _bind(x, w, bias, "y", geometry._replace(is_native=is_native))


def _convolve_transposed(
    sliding: ConvOptions, x: Array, w: Array, bias: Array | None, *, is_native: bool = False
) -> Array:
    stride, trims, dilation, _ = sliding
    spans = list(map(span, w.shape, dilation))
    image = tuple((x.shape[1 + i] - 1) * stride[i] + spans[i] - sum(trims[i]) for i in (0, 1))
    geometry = Geometry(
        image, w.shape[:2], stride, trims, dilation, is_native=is_native, swapped=True
    )
    return _bind(x, w, bias, "x", geometry)


def _native(name: str, form: Callable[..., Array]) -> Implementation:
    def supports(sliding: ConvOptions, x: Array, w: Array, bias: Array | None) -> bool:
        return max(x.dtype.itemsize, w.dtype.itemsize) <= 4

    return Implementation(
        name, "cpu", functools.partial(form, is_native=True), None, supports, library.available
    )


CONVOLUTION = Implementation("convolution in one layout", "cpu", _convolve)
TRANSPOSED_CONVOLUTION = Implementation("convolution by phases", "cpu", _convolve_transposed)
NATIVE_CONVOLUTION = _native("native convolution", _convolve)
NATIVE_TRANSPOSED_CONVOLUTION = _native("native transposed convolution", _convolve_transposed)


def _bind(a: Array, b: Array, bias: Array | None, role: str, geometry: Geometry) -> Array:
    geometry = geometry._replace(sharded=mesh_of((a, b)) is not None)
    is_readable = geometry.is_native and a.dtype == b.dtype == jnp.bfloat16
    operands = (a, b) if is_readable else (widened(a), widened(b))
    bind = functools.partial(_convolution_p.bind, *operands, role=role, geometry=geometry)
    if bias is not None and bias.dtype == a.dtype:
        return bind(widened(bias)).astype(a.dtype)
    return add_bias(bind().astype(a.dtype), bias)


def _compute(
    a: Array, b: Array, bias: Array | None = None, *, role: str, geometry: Geometry
) -> Array:
    shape = _result_type(jax.typeof(a), b, role=role, geometry=geometry).shape
    if 0 in (a.size, b.size):  # Under a vmap over an axis of length 0.
        return jnp.zeros(shape, a.dtype)
    if geometry.is_native and not geometry.sharded:
        return native.compute(role, geometry, a, b, bias, shape)
    result = correlation.compute(role, geometry, widened(a), widened(b))
    return add_bias(result, bias).astype(a.dtype)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, role: str, geometry: Geometry) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # An export cannot call our C++.
        geometry = geometry._replace(is_native=False)
    return mlir.lower_fun(_compute, multiple_results=False)(
        ctx, *operands, role=role, geometry=geometry
    )


def _result_type(a: Any, b: Any, *_: Any, role: str, geometry: Geometry) -> Any:
    image, kernel, stride, pads, dilation, groups = geometry[:6]
    reads, writes = (-1, -2) if geometry.swapped else (-2, -1)
    if role == "y":
        axes = zip(image, pads, map(span, kernel, dilation), stride, strict=True)
        cells = [(size + sum(pad) - reach) // step + 1 for size, pad, reach, step in axes]
        shape = (a.shape[0], *cells, b.shape[writes])
    elif role == "x":
        shape = (a.shape[0], *image, b.shape[reads] * groups)
    else:
        channels = a.shape[-1] // groups, b.shape[-1]
        shape = (*kernel, channels[reads], channels[writes])
    return a.update(shape=shape, weak_type=False)


def _transpose(
    cotangent: PyTree, a: Any, b: Any, *bias: Any, role: str, geometry: Geometry
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * (2 + len(bias))
    arrays = dict(zip(OPERANDS[role], (a, b), strict=True)) | {role: cotangent}

    def gradient(of: str) -> Array | None:
        if not ad.is_undefined_primal(arrays[of]):
            return None
        return _convolution_p.bind(*(arrays[r] for r in OPERANDS[of]), role=of, geometry=geometry)

    cells = range(cotangent.ndim - 1)
    of_bias = [widened(cotangent).sum(cells) if ad.is_undefined_primal(x) else None for x in bias]
    return [*map(gradient, OPERANDS[role]), *of_bias]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    bind = functools.partial(_convolution_p.bind, **params)
    (a, b, *_), (da, db, *of_bias), result = primals, tangents, bind(*primals)
    terms = [bind(*pair) for pair in ((da, b), (a, db)) if ad.Zero not in map(type, pair)]
    terms += [
        jnp.broadcast_to(x, result.shape).astype(result.dtype)
        for x in of_bias
        if not isinstance(x, ad.Zero)
    ]
    return result, sum(terms[1:], terms[0])


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, role: str, geometry: Geometry
) -> tuple[Array, int]:
    bind = functools.partial(_convolution_p.bind, role=role, geometry=geometry)
    pairs = list(zip(operands, axes, strict=True))
    a, *others = arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    mapped = {i: arrays[i] for i, axis in enumerate(axes) if axis is not None}
    if list(mapped) == [0] and role != "w":
        result = bind(lax.collapse(a, 0, 2), *others)
        return result.reshape(*a.shape[:2], *result.shape[1:]), 0
    return lax.map(lambda own: bind(*(own.get(i, x) for i, x in enumerate(arrays))), mapped), 0


_convolution_p = core.Primitive("lampjax_convolution")
_convolution_p.def_impl(jax.jit(_compute, static_argnames=("role", "geometry")))
_convolution_p.def_abstract_eval(_result_type)
mlir.register_lowering(_convolution_p, _lower)
ad.primitive_jvps[_convolution_p] = _jvp
ad.primitive_transposes[_convolution_p] = _transpose
batching.primitive_batchers[_convolution_p] = _batch
