"""Convolution as a primitive with fast gradients.

A convolution relates three arrays: the input x, the kernel w and the output y. Any two give the
third, linearly in each, so one primitive with three roles is its own derivative and transpose.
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
from lampjax.kernels.cpu import correlation
from lampjax.kernels.cpu.correlation import Geometry
from lampjax.kernels.entry import Entry
from lampjax.kernels.native import convolution as native
from lampjax.kernels.native import library
from lampjax.kernels.reference.convolution import Sliding, span

#: For each role that the primitive can compute, the roles of its operands.
_OPERANDS = {"y": "xw", "x": "yw", "w": "xy"}
_FORMS = {
    "y": correlation.output,
    "x": correlation.input_gradient,
    "w": correlation.kernel_gradient,
}


def _convolve(sliding: Sliding, x: Array, w: Array, *, is_native: bool = False) -> Array:
    stride, pads, dilation, groups = sliding
    fitted = []
    for axis, (before, after) in enumerate(pads):
        room = before + x.shape[1 + axis] + after - span(w.shape[axis], dilation[axis])
        fitted.append((before, after - room % stride[axis]))
    geometry = Geometry(x.shape[1:3], w.shape[:2], stride, tuple(fitted), dilation, groups)
    return _in_float32(x, w, "y", geometry._replace(is_native=is_native))


def _convolve_transposed(sliding: Sliding, x: Array, w: Array, *, is_native: bool = False) -> Array:
    stride, trims, dilation, _ = sliding
    spans = list(map(span, w.shape, dilation))
    image = tuple((x.shape[1 + i] - 1) * stride[i] + spans[i] - sum(trims[i]) for i in (0, 1))
    geometry = Geometry(image, w.shape[:2], stride, trims, dilation, is_native=is_native)
    return _in_float32(x, w.mT, "x", geometry)


def _native(name: str, form: Callable[..., Array]) -> Entry:
    def supports(sliding: Sliding, x: Array, w: Array) -> bool:
        return sliding.groups == 1 and max(x.dtype.itemsize, w.dtype.itemsize) <= 4

    return Entry(
        name, "cpu", functools.partial(form, is_native=True), None, supports, library.available
    )


CONVOLUTION = Entry("convolution in one layout", "cpu", _convolve)
TRANSPOSED_CONVOLUTION = Entry("convolution by phases", "cpu", _convolve_transposed)
NATIVE_CONVOLUTION = _native("native convolution", _convolve)
NATIVE_TRANSPOSED_CONVOLUTION = _native("native transposed convolution", _convolve_transposed)


def _in_float32(a: Array, b: Array, role: str, geometry: Geometry) -> Array:
    geometry = geometry._replace(sharded=mesh_of((a, b)) is not None)
    return _convolution_p.bind(widened(a), widened(b), role=role, geometry=geometry).astype(a.dtype)


def _compute(a: Array, b: Array, *, role: str, geometry: Geometry) -> Array:
    shape = _result_type(jax.typeof(a), b, role=role, geometry=geometry).shape
    if 0 in (a.size, b.size):  # Under a vmap over nothing.
        return jnp.zeros(shape, a.dtype)
    if geometry.is_native and native.takes(role, geometry, shape):
        return native.compute(role, geometry, a, b, shape)
    return _FORMS[role](a, b, geometry)


def _lower(ctx: Any, *operands: Any, role: str, geometry: Geometry) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # It must run without our library.
        geometry = geometry._replace(is_native=False)
    return mlir.lower_fun(_compute, multiple_results=False)(
        ctx, *operands, role=role, geometry=geometry
    )


def _result_type(a: Any, b: Any, *, role: str, geometry: Geometry) -> Any:
    image, kernel, stride, pads, dilation, groups, *_ = geometry
    shape: tuple[int, ...]
    if role == "y":
        room = [image[i] + sum(pads[i]) - span(kernel[i], dilation[i]) for i in (0, 1)]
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
mlir.register_lowering(_convolution_p, _lower)
ad.defjvp(
    _convolution_p,
    lambda tangent, a, b, **params: _convolution_p.bind(tangent, b, **params),
    lambda tangent, a, b, **params: _convolution_p.bind(a, tangent, **params),
)
ad.primitive_transposes[_convolution_p] = _transpose
batching.primitive_batchers[_convolution_p] = _batch
