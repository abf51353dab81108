"""Making sequences, images and volumes larger."""

import math
from collections.abc import Sequence

import numpy as np

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable
from lampjax.ops.resizing import MODES, resize
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable


class Upsample(Module):
    """Resizes sequences, images or volumes by a factor, with [`lj.resize`][lj.resize].

    The layer has no parameters.

    Args:
        scale: The factor by which each spatial axis grows. With one number, the input must be
            `(batch, *spatial, channels)`. With a sequence that has a factor for each spatial axis,
            the input may have any number of batch axes, such as none under `vmap`.
        mode: How to interpolate: `"nearest"`, `"linear"` or `"cubic"`.
        align_corners: Whether the first and last samples of the output lie on those of the input.

    Raises:
        ValueError: If a factor is not positive, or if `mode` is unknown.

    Examples:
        >>> layer = nn.Upsample(2)
        >>> layer(layer.init(jax.random.key(0)), np.ones((8, 5, 7, 3))).shape
        (8, 10, 14, 3)
    """

    def __init__(
        self, scale: float | Sequence[float], mode: str = "nearest", *, align_corners: bool = False
    ) -> None:
        if not all(0 < factor < math.inf for factor in np.ravel(scale)) or not np.size(scale):
            raise ValueError(f"Upsample: scale must be above 0 but is {scale}.")
        if mode not in MODES:
            raise ValueError(f"Upsample: mode is one of {', '.join(MODES)}, but got {mode!r}.")
        self.scale, self.mode, self.align_corners = np.asarray(scale).tolist(), mode, align_corners

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Resizes the spatial axes of `x`.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(batch, *spatial, channels)`, or `(..., *spatial, channels)` if
                `scale` is a sequence.

        Returns:
            The resized input. A spatial axis of length `n` gets the length `floor(n * factor)`.

        Raises:
            ShapeError: If `x` has too few axes.
        """
        x = as_variable(x)
        factors = self.scale if np.ndim(self.scale) else [self.scale] * (x.ndim - 2)
        if not 0 < len(factors) < x.ndim:
            raise ShapeError(
                f"{describe(self)} takes (batch, *spatial, channels) but got {x.shape}."
            )
        lengths = zip(x.shape[-1 - len(factors) : -1], factors, strict=True)
        size = [math.floor(length * factor) for length, factor in lengths]
        return resize(x, size, self.mode, align_corners=self.align_corners)
