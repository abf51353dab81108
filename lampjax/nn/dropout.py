"""Dropout, of elements or of whole examples."""

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_rate, as_variable, is_zero, positive
from lampjax.ops.noising import dropout, dropout_dim
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable


class Dropout(Module):
    """Zeroes random elements in training, and does nothing in inference.

    The remaining elements are divided by `1 - rate`, which keeps the expected value. The layer has
    no parameters.

    Args:
        rate: The probability that an element is zeroed, from 0 to 1. It may be a traced scalar.

    Raises:
        ValueError: If `rate` is out of range.

    Examples:
        >>> layer = nn.Dropout(1.0)
        >>> params = layer.init(jax.random.key(0))
        >>> layer(params, [1.0, 2.0])
        Variable([1., 2.], dtype=float32)
        >>> lj.apply(layer, params, [1.0, 2.0], key=jax.random.key(1), training=True)[0]
        Variable([0., 0.], dtype=float32)
    """

    def __init__(self, rate: TensorLike = 0.5) -> None:
        self.rate = as_rate(self, "the dropout rate", rate)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Applies dropout, with a new mask at each call.

        Args:
            params: The Scope of a pass, which supplies the mode and the random key. With a
                Registry, the layer does inference.
            x: An input of any shape.

        Returns:
            An array of the shape of `x`. In inference it equals `x`.
        """
        x = as_variable(x)
        if is_zero(self.rate) or not params.training:
            return x
        return dropout(x, self.rate, key=params.next_key())


class DropPath(Module):
    """Zeroes whole examples in training, as "stochastic depth" does to a residual branch.

    The remaining examples are divided by `1 - rate`. The layer has no parameters.

    Args:
        rate: The probability that an example is zeroed, from 0 to 1. It may be a traced scalar.
        example_axes: How many trailing axes form one example: 2 for `(time, dim)`, 3 for images.
            The input may then have any number of batch axes, such as none under `vmap`. By default
            the first axis is the batch and all the others form one example.

    Raises:
        ValueError: If `rate` is out of range.

    Examples:
        >>> layer = nn.DropPath(0.5)
        >>> key = jax.random.key(0)
        >>> y = lj.apply(layer, layer.init(key), np.ones((8, 2)), key=key, training=True)[0]
        >>> sorted(set(map(tuple, y.tolist())))
        [(0.0, 0.0), (2.0, 2.0)]
    """

    def __init__(self, rate: TensorLike, *, example_axes: int | None = None) -> None:
        self.rate = as_rate(self, "the rate", rate)
        self.example_axes = example_axes and positive(self, "example_axes", example_axes)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Drops examples, with a new choice at each call.

        Args:
            params: The Scope of a pass, which supplies the mode and the random key. With a
                Registry, the layer does inference.
            x: An input of shape `(batch, ...)`, or with `example_axes` axes after any batch axes.

        Returns:
            An array of the shape of `x`. In inference it equals `x`.

        Raises:
            ShapeError: If `x` has too few axes.
        """
        x = as_variable(x)
        batch_axes = 1 if self.example_axes is None else x.ndim - self.example_axes
        if not 0 <= batch_axes <= x.ndim:
            raise ShapeError(f"{describe(self)} got shape {x.shape}, which has too few axes.")
        if is_zero(self.rate) or not params.training:
            return x
        return dropout_dim(x, tuple(range(batch_axes, x.ndim)), self.rate, key=params.next_key())
