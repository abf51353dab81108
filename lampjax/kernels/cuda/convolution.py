"""Convolutions in the shapes and layouts that suit cuDNN."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.sharding import mesh_of
from lampjax.kernels.cuda.helpers import for_gpu
from lampjax.kernels.reference.convolution import ConvOptions, convolve
from lampjax.kernels.reference.taps import padded


def _supports(sliding: ConvOptions, x: Array, w: Array, bias: Array | None) -> bool:
    """Whether the convolution is strided and has few input channels, like a network's first layer.

    With so few channels, a direct convolution would leave the tensor cores idle.
    """
    is_plain = sliding.groups == 1 and sliding.dilation == (1, 1)
    is_covered = all(1 < s <= k for s, k in zip(sliding.stride, w.shape, strict=False))
    return is_plain and is_covered and x.shape[3] <= 4


def _as_cells(x: Array, cell: tuple[int, ...]) -> Array:
    """Space to depth: moves each block of `cell` (rows, columns) of an image into its channels."""
    n, height, width, _ = x.shape
    rows, columns = height // cell[0], width // cell[1]
    x = jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[3] % 4 if cell[0] * cell[1] % 8 else 0)])
    blocks = x.reshape(n, rows, cell[0], columns, cell[1], -1).swapaxes(2, 3)
    return blocks.reshape(n, rows, columns, -1)


def _over_cells(sliding: ConvOptions, x: Array, w: Array, bias: Array | None) -> Array:
    """Computes a strided convolution with stride 1, by moving blocks of pixels into the channels.

    Each block, or *cell*, is one stride in size. The weight is padded with zeros to whole cells, so
    a NaN in the image spreads a little further.
    """
    of_image, of_kernel, in_cells = [], [], []
    for axis, (stride, (before, after)) in enumerate(zip(*sliding[:2], strict=True)):
        size, kernel, lead = x.shape[1 + axis], w.shape[axis], -before % stride
        outputs = (before + size + after - kernel) // stride + 1
        cells, taps = -(-size // stride), -(-(lead + kernel) // stride)
        of_image.append((0, cells * stride - size))
        of_kernel.append((lead, taps * stride - lead - kernel))
        first = (before + lead) // stride
        in_cells.append((first, outputs + taps - 1 - first - cells))
    image = _as_cells(padded(x, tuple(of_image)), sliding.stride)
    kernels = _as_cells(padded(jnp.moveaxis(w, 3, 0), tuple(of_kernel)), sliding.stride)
    over_cells = ConvOptions((1, 1), tuple(in_cells), (1, 1))
    return convolve(over_cells, image, jnp.moveaxis(kernels, 0, 3), bias)


CONVOLUTION_OVER_CELLS = for_gpu("convolution over cells", forward=_over_cells, supports=_supports)


def _backward(
    sliding: ConvOptions, arrays: tuple[Array, Array, Array | None], _: None, g: Array
) -> tuple[Array, Array, Array | None]:
    of_x, of_w, of_bias = jax.vjp(functools.partial(convolve, sliding), *arrays)[1](g)
    # cuDNN returns the weight's gradient in another memory layout, which would keep the optimizer
    # from updating in place. Flattening it forces the usual layout.
    return of_x, lax.optimization_barrier(of_w.ravel()).reshape(of_w.shape), of_bias


GRADIENT_IN_THE_KERNELS_LAYOUT = for_gpu(
    "convolution with a reordered gradient",
    forward=lambda *arguments: (convolve(*arguments), None),
    backward=_backward,
    supports=lambda _, x, w, bias: x.ndim <= 4 and mesh_of((x, w, bias)) is None,
)
