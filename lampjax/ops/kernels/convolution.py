"""Convolution: JAX's own on accelerators, and on a CPU a primitive with fast gradients.

A convolution relates three arrays: the input x, the kernel w and the output y. Any two give the
third, linearly in each, so one primitive with three roles is its own derivative and transpose.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lampjax.core.convert import widened
from lampjax.ops.kernels import correlation
from lampjax.ops.kernels.choice import by_platform, on_several_devices
from lampjax.ops.kernels.correlation import LAYOUT, Geometry
from lampjax.ops.kernels.taps import Pads

#: For each role that the primitive can compute, the roles of its operands.
_OPERANDS = {"y": "xw", "x": "yw", "w": "xy"}
_FORMS = {
    "y": correlation.output,
    "x": correlation.input_gradient,
    "w": correlation.kernel_gradient,
}


def convolve(
    x: Array, w: Array, stride: tuple[int, ...], pads: Pads, dilation: tuple[int, ...], groups: int
) -> Array:
    """x (N, H, W, C) convolved with w (KH, KW, C / groups, O)."""

    def plain(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(x, w, stride, pads, None, dilation, LAYOUT, groups)

    def cpu(x: Array, w: Array) -> Array:
        fitted = []
        for axis, (before, after) in enumerate(pads):
            room = before + x.shape[1 + axis] + after - _span(w.shape[axis], dilation[axis])
            fitted.append((before, after - room % stride[axis]))
        geometry = Geometry(x.shape[1:3], w.shape[:2], stride, tuple(fitted), dilation, groups)
        return _in_float32(x, w, "y", geometry)

    return by_platform(x, w, cpu=cpu, plain=plain)


def convolve_transposed(
    x: Array, w: Array, stride: tuple[int, ...], trims: Pads, dilation: tuple[int, ...]
) -> Array:
    """x (N, H, W, C) spread through w (KH, KW, C, O), less `trims` cells at each edge."""
    spans = [_span(k, d) for k, d in zip(w.shape, dilation, strict=False)]

    def plain(x: Array, w: Array) -> Array:
        pads = [(k - 1 - a, k - 1 - b) for k, (a, b) in zip(spans, trims, strict=True)]
        return lax.conv_general_dilated(x, w[::-1, ::-1], (1, 1), pads, stride, dilation, LAYOUT)

    def cpu(x: Array, w: Array) -> Array:
        image = tuple((x.shape[1 + i] - 1) * stride[i] + spans[i] - sum(trims[i]) for i in (0, 1))
        return _in_float32(x, w.mT, "x", Geometry(image, w.shape[:2], stride, trims, dilation))

    return by_platform(x, w, cpu=cpu, plain=plain)


def _span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def _in_float32(a: Array, b: Array, role: str, geometry: Geometry) -> Array:
    geometry = geometry._replace(sharded=on_several_devices(a, b))
    return _convolution_p.bind(widened(a), widened(b), role=role, geometry=geometry).astype(a.dtype)


def _compute(a: Array, b: Array, *, role: str, geometry: Geometry) -> Array:
    return _FORMS[role](a, b, geometry)


def _result_type(a: Any, b: Any, *, role: str, geometry: Geometry) -> Any:
    image, kernel, stride, pads, dilation, groups, _ = geometry
    shape: tuple[int, ...]
    if role == "y":
        room = [image[i] + sum(pads[i]) - _span(kernel[i], dilation[i]) for i in (0, 1)]
        shape = (a.shape[0], room[0] // stride[0] + 1, room[1] // stride[1] + 1, b.shape[3])
    elif role == "x":
        shape = (a.shape[0], *image, b.shape[2] * groups)
    else:
        shape = (*kernel, a.shape[3] // groups, b.shape[3])
    return a.update(shape=shape, weak_type=False)


def _transpose(cotangent: Any, a: Any, b: Any, *, role: str, geometry: Geometry) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    arrays = dict(zip(_OPERANDS[role], (a, b), strict=True)) | {role: cotangent}

    def gradient(of: str) -> Array | None:
        if not ad.is_undefined_primal(arrays[of]):
            return None
        return _convolution_p.bind(*(arrays[r] for r in _OPERANDS[of]), role=of, geometry=geometry)

    return [gradient(of) for of in _OPERANDS[role]]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, role: str, geometry: Geometry
) -> tuple[Array, int]:
    bind = functools.partial(_convolution_p.bind, role=role, geometry=geometry)
    pairs = list(zip(operands, axes, strict=True))
    a, b = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    if axes[1] is None and role != "w":
        result = bind(lax.collapse(a, 0, 2), b)
        return result.reshape(*a.shape[:2], *result.shape[1:]), 0
    if axes[0] is None:
        return lax.map(lambda b: bind(a, b), b), 0
    if axes[1] is None:
        return lax.map(lambda a: bind(a, b), a), 0
    return lax.map(lambda pair: bind(*pair), (a, b)), 0


_convolution_p = core.Primitive("lampjax_convolution")
_convolution_p.def_impl(jax.jit(_compute, static_argnames=("role", "geometry")))
_convolution_p.def_abstract_eval(_result_type)
mlir.register_lowering(_convolution_p, mlir.lower_fun(_compute, multiple_results=False))
ad.defjvp(
    _convolution_p,
    lambda tangent, a, b, **params: _convolution_p.bind(tangent, b, **params),
    lambda tangent, a, b, **params: _convolution_p.bind(a, tangent, **params),
)
ad.primitive_transposes[_convolution_p] = _transpose
batching.primitive_batchers[_convolution_p] = _batch
