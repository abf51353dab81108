"""Low-rank adaptation of Linear layers."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.convert import as_number, is_traced, widened
from lampjax.core.storage import TensorLike, wrap
from lampjax.nn.dropout import Dropout
from lampjax.nn.inputs import as_variable, is_zero, optional, positive, with_features, with_rank_of
from lampjax.nn.integers import IntegerWeight, as_input_of
from lampjax.nn.linear import Linear
from lampjax.ops.joining import concatenate
from lampjax.ops.linear import adapted_linear, add_low_rank, for_each_product, low_rank_input
from lampjax.params import Module, Parameter, Params, Registry, init
from lampjax.params.module import children, describe, walk, with_fields
from lampjax.variable import Variable

#: The entries that an adapter may add to a layer, by the last part of their names.
ADAPTER_ENTRIES = ("lora_a", "lora_b", "magnitude", "token_rows")


class Adapter(Module):
    """A layer that keeps its `weight` unchanged, and learns an update to it in further entries."""

    weight: Any

    def merged(self, params: Registry) -> Array:
        """Computes the weight with the adapter's update. lampjax calls this to fold an adapter.

        Args:
            params: The Registry of the adapted model.

        Returns:
            An array of the shape of `weight`, in float32 or wider.
        """
        raise NotImplementedError

    def unadapted(self: Any) -> Module:
        """Removes the adapter. lampjax calls this to merge or replace an adapter.

        Returns:
            The base layer, with the same `weight` and `bias`.
        """
        linear = Linear(self.in_features, self.out_features)
        return with_fields(linear, weight=self.weight, bias=self.bias)

    def starting_values(self, params: Params) -> dict[Parameter, Array]:
        """Computes the adapter's entries that start from the base weight. Only lampjax calls this.

        With these values, such as DoRA's `magnitude`, a new adapter leaves the output unchanged.

        Args:
            params: A Registry that has the base weight.

        Returns:
            The value of each such Parameter. For a plain LoRA there is none.
        """
        return {}

    def own_entries(self) -> list[Parameter]:
        """Lists the Parameters that the adapter adds to the base layer. Only lampjax calls this.

        Returns:
            Those of `lora_a`, `lora_b`, `magnitude` and `token_rows` that the layer has.
        """
        return [x for name in ADAPTER_ENTRIES if (x := getattr(self, name, None)) is not None]


class LowRank(Adapter):
    """An adapter whose matrix is `weight + scale * lora_a @ lora_b`."""

    #: For a DoRA, the learned length of each column of that matrix.
    magnitude: Parameter | None = None

    def _declare(
        self,
        shape: tuple[int, ...],
        rank: int,
        alpha: float | None,
        dropout: float,
        a_init: init.InitMethod,
        b_init: init.InitMethod,
    ) -> None:
        self.rank = positive(self, "rank", rank)
        self.scale = 1.0 if alpha is None else as_number(alpha, "LoRA: alpha") / self.rank
        if not is_traced(self.scale) and not math.isfinite(self.scale):
            raise ValueError(f"LoRA: alpha must be finite but is {alpha}.")
        self.lora_a = Parameter((*shape[:-1], rank), init=a_init)
        self.lora_b = Parameter((*shape[:-2], rank, shape[-1]), init=b_init).changed(
            scale=None if is_traced(self.scale) else self.scale
        )
        self.dropout = Dropout(dropout)

    def as_dora(self) -> Self:
        """Turns the adapter into a DoRA, which also learns the length of each column of the matrix.

        lampjax calls this when it adds or loads a DoRA, and then sets the lengths from
        `starting_values`.

        Returns:
            A copy of the layer with a further entry `magnitude`, of shape `(out_features,)`, which
            `init` fills with ones.
        """
        return with_fields(self, magnitude=Parameter(self.lora_b.shape[1:], init=init.ones))

    def merged(self, params: Registry) -> Array:
        # Read the Registry's raw arrays: inside nn.Repeat, `params[x]` lacks the leading layer
        # axis.
        def read(x: Any) -> Array:
            is_entry = isinstance(x, Parameter)
            return params.arrays()[params.entry(x).name] if is_entry else params[x].value

        matrix = self._summed(read)
        if self.magnitude is None:
            return matrix
        return matrix * (read(self.magnitude) / column_lengths(matrix))[..., None, :]

    def starting_values(self, params: Params) -> dict[Parameter, Array]:
        if self.magnitude is None:
            return {}
        return {self.magnitude: column_lengths(params[self.weight].value)}

    def _summed(self, read: Callable[[Any], Array]) -> Array:
        weight, a, b = (widened(read(x)) for x in (self.weight, self.lora_a, self.lora_b))
        return weight + self.scale * jnp.matmul(a, b, precision="highest")

    def _with_magnitude(self, params: Params, y: Variable) -> Variable:
        """Applies DoRA's scaling to `y`. As in the paper, no gradient goes through the norm."""
        if self.magnitude is None:
            return y
        lengths = column_lengths(self._summed(lambda x: lax.stop_gradient(params[x].value)))
        gains = params[self.magnitude] / lengths
        return (y * with_rank_of(y, gains)).astype(y.dtype)


def column_lengths(matrix: Any) -> Array:
    return jnp.linalg.norm(widened(matrix), axis=-2)


class LoRA(LowRank):
    """A Linear with a low-rank adapter, `linear(x) + alpha / rank * x @ lora_a @ lora_b`.

    The entries of the Linear keep their names, and `lora_b` starts at zero, so the adapted model
    starts equal to the base model. A Registry and its file remember `alpha / rank`, and a model
    with another value refuses them.

    Args:
        linear: The Linear to adapt.
        rank: The rank of the update.
        alpha: The update is multiplied by `alpha / rank`. The default is `rank`.
        dropout: The dropout rate for the input of the update. The Linear gets all of its input.

    Attributes:
        weight: The Linear's weight, of shape `(in_features, out_features)`.
        bias: The Linear's bias, of shape `(out_features,)`, or None.
        lora_a: A Parameter of shape `(in_features, rank)`.
        lora_b: A Parameter of shape `(rank, out_features)`.

    Raises:
        TypeError: If `linear` is not an `nn.Linear`.

    Examples:
        >>> base = nn.MLP([4, 8, 2])
        >>> pretrained = base.init(jax.random.key(0))
        >>> model = base.replace("layers.0", lambda linear: nn.LoRA(linear, rank=2))
        >>> params = model.init(jax.random.key(1)).merge(pretrained).freeze(*pretrained)
        >>> list(params.trainable)
        ['layers.0.lora_a', 'layers.0.lora_b']
        >>> list(nn.LoRA.fold(model, params)) == list(pretrained)
        True
    """

    def __init__(
        self, linear: Linear, rank: int, alpha: float | None = None, dropout: float = 0.0
    ) -> None:
        if not isinstance(linear, Linear) or type(linear).__call__ is not Linear.__call__:
            got = describe(linear) if isinstance(linear, Module) else type(linear).__name__
            raise TypeError(
                f"LoRA adapts an nn.Linear but got {got}. Use a pattern that matches only Linear "
                "layers, such as '*.attn.query'."
            )
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = linear.weight, linear.bias
        shape, bound = (self.in_features, self.out_features), self.in_features**-0.5
        self._declare(shape, rank, alpha, dropout, init.uniform(-bound, bound), init.zeros)

    def __call__(self, params: Params, x: TensorLike, *, low: Variable | None = None) -> Variable:
        """Applies the Linear, and adds the low-rank update.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., in_features)`.
            low: `x @ lora_a`, if the caller has computed it already. lampjax passes it where
                several adapters read the same input.

        Returns:
            The output, of shape `(..., out_features)`.
        """
        x = as_input_of(params, self.weight, with_features(self, x, self.in_features))
        kept = self.dropout(params, x) if low is None else x
        if low is None:
            low = low_rank_input(kept, params[self.lora_a])
        bias = optional(params, self.bias)
        if self.magnitude is None:
            return self._product(params, x, bias, low)
        y = self._with_magnitude(params, self._product(params, kept, None, low))
        if not is_zero(self.dropout.rate) and params.training:
            # Dropout applies only to DoRA's update, so add the base layer's product with the
            # dropped part of x.
            y = y + self._product(params, x - kept, None, low * 0)
        return y if bias is None else y + with_rank_of(y, bias).astype(y.dtype)

    def _product(
        self, params: Params, x: Variable, bias: Variable | None, low: Variable
    ) -> Variable:
        low, up = low * self.scale, params[self.lora_b]
        if isinstance(self.weight, IntegerWeight):
            return add_low_rank(self.weight.multiply(params, x, bias), low, up)
        return adapted_linear(x, params[self.weight], bias, low, up)

    @staticmethod
    def fold(model: Module, params: Registry) -> Registry:
        """Adds each adapter's update to its weight, so that the base model can use the result.

        Args:
            model: The adapted model.
            params: The Registry of the adapted model.

        Returns:
            A Registry for the base model, without the entries of the adapters.

        Raises:
            ValueError: If the model has no adapter, if an adapted weight is quantized, or if a
                layer without the same adapter shares that weight.
        """
        modules = [model, *(x for _, x in walk(model) if isinstance(x, Module))]
        adapters: dict[str | None, Adapter] = {}
        for layer in (x for x in modules if isinstance(x, Adapter)):
            if isinstance(layer.weight, IntegerWeight):
                raise ValueError(
                    f"{describe(layer)} cannot be folded: its weight is {layer.weight.bits}-bit "
                    "integers, which would round the update away. Keep the adapter apart, or put "
                    "it on the float model. lj.models.merge_adapter folds it into floats."
                )
            adapters[layer.weight.name] = layer
        if not adapters:
            raise ValueError(f"{describe(model)} has no LoRA layer. Pass the adapted model.")
        for module in modules:
            for path, x in children(module):
                adapter = adapters.get(x.name) if isinstance(x, Parameter) else None
                own = module.own_entries() if isinstance(module, Adapter) else None
                if adapter and own != adapter.own_entries():
                    raise ValueError(
                        f"{describe(adapter)} cannot be folded: its weight is also used, without "
                        f"that update, as {path}."
                    )
        arrays = params.arrays()
        for adapter in adapters.values():
            name = params.entry(adapter.weight).name
            arrays[name] = adapter.merged(params).astype(arrays[name].dtype)
            for declared in adapter.own_entries():
                del arrays[params.entry(declared).name]
        return Registry.from_entries((params.entry(name), x) for name, x in arrays.items())


def side_by_side(params: Params, x: TensorLike, *layers: Any) -> list[Variable]:
    """Applies each of the layers to the same `x`, and returns their outputs.

    The LoRAs among them compute `x @ lora_a` in one joint product, so that `x` is read only once.
    """
    x = as_variable(x)
    *inputs, last = (wrap(y, x.needs_grad) for y in for_each_product(x.value, len(layers) + 1))
    adapters = [layer for layer in layers if type(layer) is LoRA and is_zero(layer.dropout.rate)]
    lows: dict[int, dict[str, Variable]] = {}
    if len(adapters) > 1:
        first = adapters[0]
        last = as_input_of(params, first.weight, with_features(first, last, first.in_features))
        joined = low_rank_input(last, concatenate([params[lora.lora_a] for lora in adapters], 1))
        stops = itertools.accumulate(lora.rank for lora in adapters)
        for lora, stop in zip(adapters, stops, strict=True):
            lows[id(lora)] = {"low": joined[..., stop - lora.rank : stop]}
    pairs = zip(layers, inputs, strict=True)
    return [layer(params, given, **lows.get(id(layer), {})) for layer, given in pairs]
