"""Dropout."""

from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_rate, as_variable
from lampjax.ops.noising import dropout
from lampjax.params import Module, Params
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

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = as_rate(self, "the dropout rate", rate)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        x = as_variable(x)
        if self.rate == 0 or not params.training:
            return x
        return dropout(x, self.rate, key=params.next_key())
