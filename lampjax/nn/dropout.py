"""Dropout, of elements or of whole examples."""

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_rate, as_variable, is_zero, positive
from lampjax.ops.noising import dropout, dropout_dim
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable


class Dropout(Module):
    """In training, zeroes each element with probability `rate` and scales the rest to make up.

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
        x = as_variable(x)
        if is_zero(self.rate) or not params.training:
            return x
        return dropout(x, self.rate, key=params.next_key())


class DropPath(Module):
    """Dropout of whole examples, for a residual branch ("stochastic depth").

    The first axis is the batch and the rest are one example. For any other number of batch axes,
    such as none under `vmap`, give `example_axes`: 2 for (time, dim), 3 for images.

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
        x = as_variable(x)
        batch_axes = 1 if self.example_axes is None else x.ndim - self.example_axes
        if not 0 <= batch_axes <= x.ndim:
            raise ShapeError(f"{describe(self)} got shape {x.shape}, which has too few axes.")
        if is_zero(self.rate) or not params.training:
            return x
        return dropout_dim(x, tuple(range(batch_axes, x.ndim)), self.rate, key=params.next_key())
