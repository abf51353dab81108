"""A sparse mixture of experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Mask, Tensor, op
from lampjax.core.storage import TensorLike
from lampjax.nn.containers import checked_stage
from lampjax.nn.inputs import as_rate, as_variable, is_zero, positive, with_features
from lampjax.nn.integers import IntegerWeight, as_input_of
from lampjax.nn.lora import LowRank
from lampjax.ops.activations import silu
from lampjax.ops.experts import chosen_shares, mix_experts, router_probabilities, top_choices
from lampjax.ops.joining import stack
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe, with_fields
from lampjax.variable import Variable


class Routing(NamedTuple):
    """Where a layer of experts sent each token.

    Attributes:
        chances: The router's softmax, of shape `(..., experts)`, in float32 or wider.
        chosen: The indices of each token's experts, of shape `(..., top_k)`, the likeliest first.
    """

    chances: Variable
    chosen: Variable


class Matrices(Module):
    """One weight of an Experts layer: a matrix, or a stack of matrices, of shape (..., in, out).

    Each matrix is initialised like the weight of a Linear.
    """

    weight: Any

    def __init__(self, *shape: int) -> None:
        bound = shape[-2] ** -0.5
        self.weight = Parameter(shape, init=init.uniform(-bound, bound))

    def __call__(self, params: Params) -> list[Variable]:
        """Returns the weight, or its parts if it is quantized. A LoRA appends its two factors."""
        if isinstance(self.weight, IntegerWeight):
            return self.weight.read_parts(params)
        return [params[self.weight]]


class MatricesLoRA(LowRank, Matrices):
    """Matrices with a separate LoRA for each matrix of the stack."""

    def __init__(self, base: Matrices, rank: int, alpha: float | None = None) -> None:
        if type(base) is not Matrices:
            raise TypeError(f"{describe(base)} already has a LoRA.")
        self.weight, bound = base.weight, base.weight.shape[-2] ** -0.5
        self._declare(self.weight.shape, rank, alpha, 0.0, init.uniform(-bound, bound), init.zeros)

    def __call__(self, params: Params) -> list[Variable]:
        return [*super().__call__(params), params[self.lora_a], params[self.lora_b] * self.scale]

    def unadapted(self) -> Matrices:
        return with_fields(Matrices(*self.weight.shape), weight=self.weight)


class Experts(Module):
    """A sparse mixture of experts: gated MLPs, of which a router picks `top_k` for each token.

    The output is the sum of the chosen experts' outputs, each weighted by its probability under
    `softmax(x @ router)`. The router's logits are float32 even in a bfloat16 model. No token is
    dropped, however many choose one expert, and no shape depends on the choices.

    Args:
        dim: The number of features of the input and of the output.
        hidden: The number of hidden features of each expert.
        experts: The number of experts. Each is like a `GatedMLP(dim, hidden, activation)`.
        top_k: How many experts each token goes to.
        activation: The function for the experts' gates. The default is SiLU.
        normalize: Whether the probabilities of the chosen experts are scaled to add up to 1.
        jitter: In training, the input is multiplied by uniform noise from `1 - jitter` to
            `1 + jitter`.

    Attributes:
        router: Holds the entry `router.weight`, of shape `(dim, experts)`.
        gates: Holds the entry `gates.weight`, of shape `(experts, dim, hidden)`.
        ups: Holds the entry `ups.weight`, of shape `(experts, dim, hidden)`.
        downs: Holds the entry `downs.weight`, of shape `(experts, hidden, dim)`.

    Raises:
        ValueError: If `top_k` is more than `experts`.
        TypeError: If `activation` is a Module.

    Examples:
        >>> layer = nn.Experts(8, 16, experts=4, top_k=2)
        >>> params = layer.init(jax.random.key(0))
        >>> layer(params, np.ones((3, 5, 8))).shape
        (3, 5, 8)
        >>> y, routing = layer.routed(params, np.ones((3, 5, 8)))
        >>> routing.chosen.shape, nn.Experts.balancing_loss(routing).shape
        ((3, 5, 2), ())
    """

    def __init__(
        self,
        dim: int,
        hidden: int,
        experts: int,
        top_k: int,
        activation: Callable[[Any], Any] = silu,
        *,
        normalize: bool = True,
        jitter: float = 0.0,
    ) -> None:
        self.dim, hidden = positive(self, "dim", dim), positive(self, "hidden", hidden)
        self.experts = positive(self, "experts", experts)
        self.top_k = positive(self, "top_k", top_k)
        if top_k > experts:
            raise ValueError(f"{describe(self)} cannot choose {top_k} out of {experts} experts.")
        if isinstance(checked_stage(self, activation), Module):
            raise TypeError(f"{describe(self)}: activation is a function, such as lj.gelu.")
        self.activation, self.normalize = activation, bool(normalize)
        self.jitter = as_rate(self, "jitter", jitter)
        self.router = Matrices(dim, experts)
        self.gates, self.ups = Matrices(experts, dim, hidden), Matrices(experts, dim, hidden)
        self.downs = Matrices(experts, hidden, dim)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Sends each token through its experts.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Tokens of shape `(..., dim)`.

        Returns:
            The output, of shape `(..., dim)`.
        """
        return self.routed(params, x)[0]

    def routed(self, params: Params, x: TensorLike) -> tuple[Variable, Routing]:
        """Runs the layer, and also reports which experts each token went to.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Tokens of shape `(..., dim)`.

        Returns:
            A pair `(output, routing)`. The output has the shape `(..., dim)`. `routing.chances` is
            the router's softmax, of shape `(..., experts)`. `routing.chosen` has the indices of
            each token's experts, the likeliest first, in the shape `(..., top_k)`.
        """
        x = as_input_of(params, self.gates.weight, with_features(self, x, self.dim))
        if not is_zero(self.jitter) and params.training:
            x = _jittered(x, self.jitter, params.next_key())
        chances = router_probabilities(x, self.router(params))
        chosen = top_choices(chances, self.top_k)
        shares = chosen_shares(chances, chosen, self.normalize)
        gate, up, down = (part(params) for part in (self.gates, self.ups, self.downs))
        y = mix_experts(x, chosen, shares, gate, up, down, self.activation)
        return y, Routing(chances, chosen)

    @staticmethod
    def balancing_loss(*routings: Routing, mask: TensorLike | None = None) -> Variable:
        """Computes the auxiliary loss that spreads the tokens evenly over the experts.

        As in transformers, it is `experts * sum(load * chance)`. An expert's load is the fraction
        of the tokens that chose it, and its chance is the mean probability that the router gave it.
        Both are taken over all the layers together.

        Args:
            *routings: The routing of each layer, from `routed`, or from a TransformerBlock that is
                called with `with_routing=True`.
            mask: One value for each token, in the shape `x.shape[:-1]`, which is false or 0 for
                padding. By default all tokens count.

        Returns:
            A scalar, which is `top_k` if the spread is even.

        Raises:
            TypeError: If no routing is given, or if the routings are passed as one list.
            ShapeError: If `mask` does not have one value for each token.
        """
        if not routings or not all(isinstance(x, Routing) for x in routings):
            raise TypeError(
                "balancing_loss takes the routing of each layer, as in y, routing = "
                "layer.routed(params, x). Unpack a list with *, and pass the mask as mask=."
            )
        chances, chosen = (stack(list(parts)) for parts in zip(*routings, strict=True))
        real = None if mask is None else as_variable(mask) != 0
        return _balancing_loss(chances, chosen, real)


@op(name="experts", widen=True)
def _jittered(x: Floats, amount: float, key: Array) -> Array:
    return x * jax.random.uniform(key, x.shape, x.dtype, 1 - amount, 1 + amount)


@op(name="balancing_loss")
def _balancing_loss(chances: Floats, chosen: Tensor, mask: Mask | None) -> Array:
    layers, *tokens, experts = chances.shape
    real = jnp.ones(tokens, bool) if mask is None else mask
    if real.shape != tuple(tokens):
        raise ShapeError(f"mask must have shape {tuple(tokens)}, one entry for each token.")
    is_chosen = (chosen[..., None] == jnp.arange(experts)).any(-2)
    # Use `** -1.0` instead of dividing. The Trainer looks for a division by a count to learn how
    # much to weight each batch in a mean. This penalty applies to the batch as a whole, so only the
    # main loss should determine that weight.
    share = (layers * jnp.maximum(real.sum(dtype=chances.dtype), 1)) ** -1.0
    load, chance = (
        jnp.where(real[..., None], x, 0).sum(range(x.ndim - 1), dtype=chances.dtype) * share
        for x in (is_chosen, chances)
    )
    return experts * (load * chance).sum()
