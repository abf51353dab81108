"""Normalisation layers. Statistics are taken in float32 or better, whatever the weights' dtype."""

import copy
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import (
    as_rate,
    as_variable,
    in_dtype_of,
    optional,
    positive,
    with_features,
    with_one_batch_axis,
)
from lampjax.ops.arithmetic import where
from lampjax.ops.batch_norm import batch_moments, batch_norm, running_average, unbiased_variance
from lampjax.ops.normalization import group_norm, layer_norm, rms_norm
from lampjax.params import Buffer, Module, Parameter, Params, init
from lampjax.params.module import describe
from lampjax.params.scope import in_fold_step
from lampjax.variable import Variable

#: A norm's class, a function of the number of features that builds one, or a built one to copy.
NormLike: TypeAlias = Callable[..., Any]


def new_norm(owner: Module, norm: NormLike, features: int, eps: float | None = None) -> Any:
    """Builds a norm with its own Parameters, for a layer that has a `norm=` option."""
    if isinstance(norm, Module):
        if eps is not None:
            raise ValueError(f"{describe(owner)} got eps and a built norm. Give eps to the norm.")
        return copy.deepcopy(norm)
    settings = {} if eps is None else {"eps": eps}
    built = norm(features, **settings) if callable(norm) else norm
    if not isinstance(built, Module):
        raise TypeError(f"{describe(owner)} takes a norm such as nn.RMSNorm, but got {norm!r}.")
    return built


class _Norm(Module):
    """The base of the norms, which declares a scale and a shift for each feature."""

    def __init__(self, features: int, eps: float, affine: bool, bias: bool) -> None:
        self.features = positive(self, "features", features)
        self.eps = as_rate(self, "eps", eps)
        self.weight = Parameter((features,), init=init.ones) if affine else None
        self.bias = Parameter((features,), init=init.zeros) if affine and bias else None

    def _affine(self, params: Params) -> tuple[Variable | None, Variable | None]:
        return optional(params, self.weight), optional(params, self.bias)


def _in_weight_dtype(y: Variable, weight: Variable | None) -> Variable:
    # Only the output is converted to half precision. Converting the input could round away the
    # small differences between its values, which are what a norm magnifies.
    return y if weight is None else in_dtype_of(weight, y)


class LayerNorm(_Norm):
    """Normalises each vector on the last axis to mean 0 and variance 1, then scales and shifts it.

    Args:
        features: The length of the last axis.
        eps: A small number that is added to the variance, to avoid a division by zero.
        affine: Whether to learn the scale and the shift.
        bias: Whether to learn the shift. It matters only with `affine`.

    Attributes:
        weight: The scale, of shape `(features,)`. It starts at 1, and is None without `affine`.
        bias: The shift, of shape `(features,)`. It starts at 0, and is None if the layer has no
            shift.

    Examples:
        >>> layer = nn.LayerNorm(4)
        >>> layer(layer.init(jax.random.key(0)), [10000, 10001, 10002, 10003]).numpy().round(3)
        array([-1.342, -0.447,  0.447,  1.342], dtype=float32)
    """

    def __init__(
        self, features: int, eps: float = 1e-5, *, affine: bool = True, bias: bool = True
    ) -> None:
        super().__init__(features, eps, affine, bias)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Normalises `x` along its last axis.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., features)`.

        Returns:
            An array of the shape of `x`.

        Raises:
            ShapeError: If the last axis of `x` does not have length `features`.
        """
        x, (weight, bias) = with_features(self, x, self.features), self._affine(params)
        return _in_weight_dtype(layer_norm(x, weight, bias, eps=self.eps), weight)


class RMSNorm(_Norm):
    """Divides each vector along the last axis by its root mean square, then scales it.

    Args:
        features: The length of the last axis.
        eps: A small number that is added to the mean square. As in PyTorch, the default is the
            machine epsilon of the dtype in which the layer computes: float64 for an input of that
            dtype, and otherwise float32.
        affine: Whether to learn the scale.
        zero_centered: Whether to scale by `1 + weight`, as Gemma does.

    Attributes:
        weight: The scale, of shape `(features,)`. It starts at 1, or at 0 if `zero_centered`, and
            is None without `affine`.

    Examples:
        >>> layer = nn.RMSNorm(2)
        >>> layer(layer.init(jax.random.key(0)), [1.0, 7.0]).numpy().round(3)
        array([0.2, 1.4], dtype=float32)
    """

    def __init__(
        self,
        features: int,
        eps: float | None = None,
        *,
        affine: bool = True,
        zero_centered: bool = False,
    ) -> None:
        super().__init__(features, 2.0**-23 if eps is None else eps, affine, bias=False)
        self.eps_in_float64 = 2.0**-52 if eps is None else self.eps
        self.zero_centered = zero_centered
        if zero_centered and affine:
            self.weight = Parameter((features,), init=init.zeros)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Normalises `x` along its last axis.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., features)`.

        Returns:
            An array of the shape of `x`.

        Raises:
            ShapeError: If the last axis of `x` does not have length `features`.
        """
        x, weight = with_features(self, x, self.features), optional(params, self.weight)
        eps = self.eps_in_float64 if x.dtype == jnp.float64 else self.eps
        gain = weight
        # In half precision, adding 1 would round away most of a small weight.
        if self.zero_centered and weight is not None:
            gain = 1 + weight.astype(jnp.promote_types(weight.dtype, "float32"))
        return _in_weight_dtype(rms_norm(x, gain, eps=eps), weight)


class GroupNorm(_Norm):
    """Normalises groups of features within each example, then scales and shifts each feature.

    The mean and the variance are taken over all positions of one example and all features of one
    group.

    Args:
        groups: The number of groups. Each is a block of neighbouring features.
        features: The length of the last axis.
        eps: A small number that is added to the variance, to avoid a division by zero.
        affine: Whether to learn the scale and the shift.
        spatial_axes: The number of axes between the batch axes and the features: 2 for images, 1
            for sequences. The input may then have any number of batch axes, such as none under
            `vmap`. By default the first axis is the batch and all the others form one example.

    Attributes:
        weight: The scale, of shape `(features,)`. It starts at 1, and is None without `affine`.
        bias: The shift, of shape `(features,)`. It starts at 0, and is None if the layer has no
            shift.

    Raises:
        ValueError: If `groups` does not divide `features`.

    Examples:
        >>> layer = nn.GroupNorm(2, 4)
        >>> layer(layer.init(jax.random.key(0)), [[1.0, 3.0, 10.0, 30.0]]).numpy().round(3)
        array([[-1.,  1., -1.,  1.]], dtype=float32)
    """

    def __init__(
        self,
        groups: int,
        features: int,
        eps: float = 1e-5,
        *,
        affine: bool = True,
        spatial_axes: int | None = None,
    ) -> None:
        super().__init__(features, eps, affine, bias=True)
        self.groups = positive(self, "groups", groups)
        if features % groups:
            raise ValueError(
                f"GroupNorm(groups, features): {features} features do not divide into {groups} "
                "groups."
            )
        self.spatial_axes = spatial_axes and positive(self, "spatial_axes", spatial_axes)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Normalises each group of each example.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(batch, ..., features)`, or with `spatial_axes`, of shape
                `(..., *spatial, features)`.

        Returns:
            An array of the shape of `x`.

        Raises:
            ShapeError: If `x` has too few axes, or if the last does not have length `features`.
        """
        x, (weight, bias) = with_features(self, x, self.features), self._affine(params)
        rank = max(x.ndim - 1, 1) if self.spatial_axes is None else self.spatial_axes + 1
        if x.ndim < rank:
            raise ShapeError(
                f"{describe(self)} takes {self.spatial_axes} spatial axes and {self.features} "
                f"features but got shape {x.shape}."
            )
        y = with_one_batch_axis(
            lambda x: group_norm(x, self.groups, weight, bias, eps=self.eps), x, rank
        )
        return _in_weight_dtype(y, weight)


class BatchNorm(_Norm):
    """Normalises each feature over all other axes, then scales and shifts it.

    In training, the layer uses the statistics of the batch, and moves its running statistics
    towards them. In inference it uses the running statistics. Once both of those Buffers are
    frozen, as by `params.freeze("backbone.*")`, it uses them in training too, and writes nothing.

    Args:
        features: The length of the last axis.
        eps: A small number that is added to the variance, to avoid a division by zero.
        momentum: The weight of a new batch in the running statistics, from 0 to 1, as in PyTorch.
        affine: Whether to learn the scale and the shift.

    Attributes:
        weight: The scale, of shape `(features,)`. It starts at 1, and is None without `affine`.
        bias: The shift, of shape `(features,)`. It starts at 0, and is None if the layer has no
            shift.
        running_mean: A Buffer of shape `(features,)`, which starts at 0.
        running_var: A Buffer of shape `(features,)` for the unbiased variance, which starts at 1.

    Examples:
        >>> layer = nn.BatchNorm(1)
        >>> params = layer.init(jax.random.key(0))
        >>> y, params = lj.apply(layer, params, [[1.0], [3.0]], training=True)
        >>> y.numpy().round(3).ravel(), params["running_mean"]
        (array([-1.,  1.], dtype=float32), Constant([0.2], dtype=float32))
    """

    def __init__(
        self, features: int, eps: float = 1e-5, momentum: float = 0.1, *, affine: bool = True
    ) -> None:
        super().__init__(features, eps, affine, bias=True)
        self.momentum = as_rate(self, "momentum", momentum)
        self.running_mean = Buffer((features,), init=init.zeros)
        self.running_var = Buffer((features,), init=init.ones)

    def __call__(self, params: Params, x: TensorLike, mask: TensorLike | None = None) -> Variable:
        """Normalises `x`, and in training updates the running statistics.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., features)`.
            mask: Booleans with the shape of one or more leading axes of `x`, false for padding.
                Padding is left out of the statistics, and its outputs are 0. For the nodes or edges
                of a padded graph or forest, a training pass supplies the mask itself.

        Returns:
            An array of the shape of `x`.

        Raises:
            ShapeError: If `x` or `mask` has the wrong shape, or if the layer would train on only
                one value for each feature.
            TypeError: If `mask` is not boolean.
            ValueError: If the layer would train in the `node` function of `lj.fold`.
        """
        x, (weight, bias) = with_features(self, x, self.features), self._affine(params)
        frozen = params.is_frozen(self.running_mean) and params.is_frozen(self.running_var)
        uses_batch = not frozen and params.training
        if uses_batch and mask is None and x.ndim > 1:
            mask = params.real_rows(x)
        real = None if mask is None else self._expanded_mask(as_variable(mask), x)
        x = x if real is None else where(real, x, 0)
        if uses_batch:
            mean, var = self._batch_statistics(params, x, real)
        else:
            mean, var = params[self.running_mean], params[self.running_var]
        y = batch_norm(x, mean, var, weight, bias, self.eps)
        return y if real is None else where(real, y, 0)

    def _expanded_mask(self, mask: Variable, x: Variable) -> Variable:
        """Checks the mask, and expands it to the shape `(*x.shape[:-1], 1)`."""
        if mask.dtype != bool:
            raise TypeError(
                f"{describe(self)}: the mask must be boolean, true for real data, but has dtype "
                f"{mask.dtype}. Make one with a comparison."
            )
        if not 0 < mask.ndim < x.ndim or mask.shape != x.shape[: mask.ndim]:
            raise ShapeError(
                f"{describe(self)} takes a mask with the leading axes of x, up to {x.shape[:-1]}, "
                f"but got shape {mask.shape}."
            )
        return mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)).expand((*x.shape[:-1], 1))

    def _batch_statistics(
        self, params: Params, x: Variable, real: Variable | None
    ) -> tuple[Variable, Variable]:
        """Returns the mean and the variance of the batch, and updates the running statistics."""
        if in_fold_step(params):
            raise ValueError(
                f"{describe(self)} cannot train in the node function of lj.fold, whose steps hold "
                "whichever nodes are ready, perhaps one. Use LayerNorm, or normalise the states."
            )
        count = math.prod(x.shape[:-1])
        if count < 2:
            raise ShapeError(
                f"{describe(self)} needs more than one value per feature to train but got shape "
                f"{x.shape}. Use a larger batch, freeze its Buffers, or use LayerNorm."
            )
        mean, var = batch_moments(x, real)
        spread = (var, count / (count - 1)) if real is None else (unbiased_variance(var, real), 1.0)
        for buffer, value, scale in ((self.running_mean, mean, 1.0), (self.running_var, *spread)):
            params.update(
                buffer, running_average(params[buffer], value.detached(), self.momentum, scale)
            )
        return mean, var
