"""Resizing sequences, images and volumes, channels last, with the results of PyTorch."""

from collections.abc import Sequence

from jax import Array

from lampjax.core.convert import is_inexact
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor, op
from lampjax.core.shapes import as_shape
from lampjax.kernels import resample
from lampjax.kernels.reference.resampling import Resampling
from lampjax.ops.checks import check_count

MODES = {"nearest": "nearest", "cubic": "cubic", "bicubic": "cubic"} | dict.fromkeys(
    ("linear", "bilinear", "trilinear"), "linear"
)


@op
def resize(
    x: Tensor,
    size: int | Sequence[int],
    mode: str = "linear",
    *,
    align_corners: bool = False,
    antialias: bool = False,
) -> Array:
    """Resizes sequences, images or volumes, with the results of PyTorch's `interpolate`.

    Args:
        x: A tensor of shape `(..., *spatial, channels)`.
        size: The new length of each spatial axis, such as `(height, width)`. The number of lengths
            says how many axes are spatial. One int is allowed only for sequences, of rank 2 or 3.
        mode: `"nearest"`, `"linear"` or `"cubic"`. PyTorch's names `"bilinear"`, `"trilinear"` and
            `"bicubic"` also work.
        align_corners: Whether the first and last samples of the result lie exactly on those of `x`.
        antialias: Whether to widen the filter when shrinking, so that every input sample counts.

    Returns:
        A tensor of shape `(..., *size, channels)`. `"nearest"` keeps the dtype, as a map of labels
        needs, and the other modes turn integers into float32.

    Raises:
        ShapeError: If `size` does not fit the rank of `x`.
        ValueError: If `align_corners` and `antialias` are used together, or either with
            `"nearest"`.

    Examples:
        >>> lj.resize([[0.0], [4.0]], [4]).numpy().ravel()
        array([0., 1., 3., 4.], dtype=float32)
    """
    if mode not in MODES:
        raise ValueError(f"mode is one of {', '.join(MODES)}, but got {mode!r}.")
    lengths, kind = [check_count("a size", n, 1) for n in as_shape(size)], MODES[mode]
    if len(lengths) >= x.ndim or (isinstance(size, int) and x.ndim > 3):
        raise ShapeError(
            "size has a length for each spatial axis, such as (height, width), and x must have "
            f"a channel axis after the spatial axes. Got {size}."
        )
    first = x.ndim - 1 - len(lengths)
    if 0 in x.shape[first:-1]:
        raise ShapeError("an empty axis has nothing to resize.")
    if kind == "nearest" and (align_corners or antialias):
        raise ValueError('align_corners and antialias are not for "nearest".')
    if antialias and align_corners:
        raise ValueError("antialias does not go with align_corners.")
    if kind != "nearest" and not is_inexact(x.dtype):
        x = x.astype("float32")
    return resample(Resampling(tuple(lengths), kind, align_corners, antialias), x)
