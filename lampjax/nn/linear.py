"""Fully connected layers."""

from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import in_dtype_of, optional, positive, with_features
from lampjax.nn.integers import IntegerWeight
from lampjax.ops.linear import linear
from lampjax.ops.normalization import weight_norm
from lampjax.params import Module, Parameter, Params
from lampjax.params.init import InitMethod, constant, uniform
from lampjax.params.scope import in_compute_dtype
from lampjax.variable import Variable


class Linear(Module):
    """A fully connected layer, which computes `x @ weight + bias`.

    Args:
        in_features: The length of the input's last axis.
        out_features: The length of the output's last axis.
        bias: Whether to add a learned bias.
        init: The init method of `weight`. The default is uniform between `-b` and `b`, where
            `b = 1 / sqrt(in_features)`, as in PyTorch.
        bias_init: The init method of `bias`, with the same default.

    Attributes:
        weight: A Parameter of shape `(in_features, out_features)`, the transpose of PyTorch's.
        bias: A Parameter of shape `(out_features,)`, or None.

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> layer(layer.init(jax.random.key(0)), np.ones((5, 3))).shape
        (5, 2)
    """

    weight: Parameter | IntegerWeight

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        init: InitMethod | None = None,
        bias_init: InitMethod | None = None,
    ) -> None:
        self.in_features = positive(self, "in_features", in_features)
        self.out_features = positive(self, "out_features", out_features)
        start = uniform(-(in_features**-0.5), in_features**-0.5)
        self.weight = Parameter((in_features, out_features), init=init or start)
        self.bias = Parameter((out_features,), init=bias_init or start) if bias else None

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Multiplies `x` by the weight and adds the bias.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., in_features)`.

        Returns:
            The output, of shape `(..., out_features)`.

        Raises:
            ShapeError: If the last axis of `x` does not have length `in_features`.
        """
        x = with_features(self, x, self.in_features)
        if isinstance(self.weight, IntegerWeight):
            return self.weight.multiply(params, x, optional(params, self.bias))
        weight = params[self.weight]
        return linear(in_dtype_of(weight, x), weight, optional(params, self.bias))


class WeightNormLinear(Module):
    """A fully connected layer that learns the length and the direction of each column apart.

    Its matrix is `gain * weight / norm(weight)`, with one norm for each output.

    Args:
        in_features: The length of the input's last axis.
        out_features: The length of the output's last axis.
        bias: Whether to add a learned bias.

    Attributes:
        weight: The directions, of shape `(in_features, out_features)`.
        gain: The lengths, of shape `(out_features,)`. They start at `1 / sqrt(3)`, the typical
            length of a column of a new `Linear`.
        bias: A Parameter of shape `(out_features,)`, or None.

    Examples:
        >>> list(nn.WeightNormLinear(3, 2).parameters())
        ['weight', 'gain', 'bias']
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        base = Linear(in_features, out_features, bias)
        self.in_features, self.out_features = base.in_features, base.out_features
        self.weight = base.weight
        self.gain = Parameter((out_features,), init=constant(3**-0.5))
        self.bias = base.bias

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Multiplies `x` by the normalised weight and adds the bias.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., in_features)`.

        Returns:
            The output, of shape `(..., out_features)`.

        Raises:
            ShapeError: If the last axis of `x` does not have length `in_features`.
        """
        weight = weight_norm(
            params[self.weight], in_compute_dtype(params, params[self.gain]), axis=0
        )
        x = in_dtype_of(weight, with_features(self, x, self.in_features))
        return linear(x, weight, optional(params, self.bias))
