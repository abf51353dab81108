"""Random augmentations of images, which run on the device.

Images have shape `(..., height, width, channels)`, and each gets its own random draw. In a loss
function, apply these only if `params.training`, with `key=params.next_key()`.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.errors import ShapeError
from lampjax.core.keys import check_key
from lampjax.core.op import Floats, Index, Tensor, op
from lampjax.core.storage import TensorLike
from lampjax.core.types import KeyArray
from lampjax.nn.inputs import as_variable
from lampjax.ops import one_hot
from lampjax.ops.checks import check_range
from lampjax.ops.windows import Sizes, per_axis
from lampjax.variable import Variable

__all__ = ["cutmix", "mixup", "random_crop", "random_flip"]


@op
def random_crop(images: Tensor, size: Sizes, *, key: KeyArray, padding: Sizes = 0) -> Array:
    """Cuts a window from a random place in each image.

    Args:
        images: Images of any dtype, of shape `(..., height, width, channels)`.
        size: The size of the window, as one int or a pair `(height, width)`.
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        padding: The number of zeros to add on each side before cutting, as one int or a pair.

    Returns:
        The windows, with the shape of `images` except for the height and the width.

    Raises:
        ShapeError: If the window does not fit in the padded image.

    Examples:
        >>> images = np.ones((8, 32, 32, 3))
        >>> lj.augment.random_crop(images, 32, padding=4, key=jax.random.key(0)).shape
        (8, 32, 32, 3)
    """
    batch, size = _batch_shape(images), per_axis("size", size, 2)
    border = [(0, 0), *((n, n) for n in per_axis("padding", padding, 2, 0)), (0, 0)]
    padded = jnp.pad(images.reshape(math.prod(batch), *images.shape[-3:]), border)
    starts = [length - wanted + 1 for length, wanted in zip(padded.shape[1:3], size, strict=True)]
    if min(starts) < 1:
        raise ShapeError(f"a crop of {size} does not fit in {padded.shape[1:3]}. Channels go last.")
    corners = jax.random.randint(check_key(key), (len(padded), 2), 0, jnp.array(starts)[None])
    shape = (*size, images.shape[-1])
    crop = jax.vmap(lambda x, at: lax.dynamic_slice(x, (*at, jnp.zeros_like(at[0])), shape))
    return crop(padded, corners).reshape(batch + shape)


@op
def random_flip(
    images: Tensor, *, key: KeyArray, rate: float = 0.5, vertical: bool = False
) -> Array:
    """Mirrors each image with probability `rate`.

    Args:
        images: Images of any dtype, of shape `(..., height, width, channels)`.
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        rate: The probability that an image is mirrored, from 0 to 1.
        vertical: Whether to mirror top to bottom. The default is left to right.

    Returns:
        A tensor with the shape and dtype of `images`.

    Examples:
        >>> lj.augment.random_flip([[[1], [2]]], rate=1, key=jax.random.key(0)).tolist()
        [[[2], [1]]]
    """
    draws = jax.random.uniform(check_key(key), (*_batch_shape(images), 1, 1, 1))
    mirrored = jnp.flip(images, -3 if vertical else -2)
    return jnp.where(draws < check_range("rate", rate, 0, 1), mirrored, images)


def mixup(
    x: TensorLike,
    labels: TensorLike,
    *,
    key: KeyArray,
    alpha: float = 0.2,
    classes: int | None = None,
) -> tuple[Variable, Variable]:
    """Blends each example, and its label, with another example of the batch.

    Args:
        x: A batch, of shape `(batch, ...)`.
        labels: Floats of shape `(batch, ...)`, or class numbers if `classes` is given.
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        alpha: Each example keeps a share of itself that is drawn from `Beta(alpha, alpha)`. It is
            above 0, and a larger value blends more evenly.
        classes: The number of classes. With it, class numbers become soft labels for
            [`lj.softmax_cross_entropy`][lj.softmax_cross_entropy].

    Returns:
        The blended examples and the blended labels, both as floats. With `classes`, the labels have
        a new last axis of that length.

    Raises:
        ShapeError: If `labels` does not have a row for each example.
        TypeError: If `labels` holds integers and `classes` is not given.

    Examples:
        >>> x, y = lj.augment.mixup(np.ones((4, 9)), [0, 1, 2, 0], classes=3, key=jax.random.key(0))
        >>> y.shape
        (4, 3)
    """
    x, labels = _examples_and_labels(x, labels, classes)
    partners, shares = _partners_and_shares(key, alpha, len(x))
    return _blended(x, partners, shares), _blended(labels, partners, shares)


def cutmix(
    images: TensorLike,
    labels: TensorLike,
    *,
    key: KeyArray,
    alpha: float = 1.0,
    classes: int | None = None,
) -> tuple[Variable, Variable]:
    """Pastes a box from another image of the batch into each image, and blends labels by area.

    Args:
        images: Images of any dtype, of shape `(batch, height, width, channels)`.
        labels: Floats of shape `(batch, ...)`, or class numbers if `classes` is given.
        key: A random key, such as `jax.random.key(0)`. Equal keys give equal results.
        alpha: The share of the area that a box covers is drawn from `Beta(alpha, alpha)`, before
            the box is cut off at the image's edges. It is above 0.
        classes: The number of classes. With it, class numbers become soft labels for
            [`lj.softmax_cross_entropy`][lj.softmax_cross_entropy].

    Returns:
        The new images and the blended labels. With `classes`, the labels have a new last axis of
        that length.

    Raises:
        ShapeError: If `images` does not have four axes, or `labels` does not have a row for each
            image.
        TypeError: If `labels` holds integers and `classes` is not given.

    Examples:
        >>> x, y = lj.augment.cutmix(np.ones((2, 8, 8, 3)), np.eye(2), key=jax.random.key(0))
        >>> y.sum(-1).round(3).tolist()
        [1.0, 1.0]
    """
    images, labels = _examples_and_labels(images, labels, classes)
    if images.ndim != 4:
        raise ShapeError(f"cutmix takes (batch, height, width, channels) but got {images.shape}.")
    box_key, key = jax.random.split(check_key(key))
    partners, shares = _partners_and_shares(key, alpha, len(images))
    inside = jnp.ones((len(images), 1, 1, 1), bool)
    for axis, centres in enumerate(jax.random.uniform(box_key, (2, len(images), 1, 1, 1)), 1):
        length = images.shape[axis]
        places = (lax.broadcasted_iota("f4", (1, *images.shape[1:3], 1), axis) + 0.5) / length
        inside &= abs(places - centres) < jnp.sqrt(1 - shares).reshape(-1, 1, 1, 1) / 2
    pasted = _pasted(images, partners, inside)
    return pasted, _blended(labels, partners, 1 - inside.mean((1, 2, 3)))


def _batch_shape(images: Array) -> tuple[int, ...]:
    if images.ndim < 3:
        raise ShapeError("images must be (..., height, width, channels).")
    return images.shape[:-3]


def _examples_and_labels(
    x: TensorLike, labels: TensorLike, classes: int | None
) -> tuple[Variable, Variable]:
    """Checks that each example has a label, and with `classes` makes the labels one-hot."""
    x, labels = as_variable(x), as_variable(labels)
    if not x.ndim or labels.shape[:1] != x.shape[:1]:
        raise ShapeError(f"labels {labels.shape} need a row for each example of {x.shape}.")
    if classes is None and labels.dtype.kind in "iu":
        raise TypeError(
            "class numbers cannot be blended. Pass classes= to make soft labels of them, or "
            "convert targets that are quantities to floats."
        )
    return x, labels if classes is None else one_hot(labels, classes)


def _partners_and_shares(key: KeyArray, alpha: float, count: int) -> tuple[Array, Array]:
    """Draws a partner for each of `count` examples, and the share of itself that each keeps."""
    if not isinstance(alpha, jax.Array) and not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be above 0 but is {alpha}.")
    order_key, share_key = jax.random.split(check_key(key))
    # Each example takes its neighbour in a shuffled ring, so that none is paired with itself.
    order = jax.random.permutation(order_key, count)
    partners = jnp.zeros_like(order).at[order].set(jnp.roll(order, 1))
    return partners, jax.random.beta(share_key, alpha, alpha, (count,), "float32")


@op(name="mix")
def _blended(x: Floats, partners: Index, shares: Tensor) -> Array:
    shares = jnp.expand_dims(shares, range(1, x.ndim))
    return (shares * x + (1 - shares) * x[partners]).astype(x.dtype)


@op(name="cutmix")
def _pasted(images: Tensor, partners: Index, inside: Tensor) -> Array:
    return jnp.where(inside, images[partners], images)
