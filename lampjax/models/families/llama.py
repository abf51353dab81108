"""`Llama`, the configurable decoder, and the tables of the llama family.

The tables of the other families that use this class are in `decoders.py`.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.models.blocks import through_blocks
from lampjax.models.families import decoder_options as rows
from lampjax.models.families import rope
from lampjax.models.heads import Labels
from lampjax.models.hub import options
from lampjax.models.hub.family import Architecture, Family, Names, projections, register, under
from lampjax.models.language import Batch, CausalModel
from lampjax.models.long_rope import advance_and_reread, with_ids
from lampjax.models.model import with_normal_init
from lampjax.models.stack import Caches
from lampjax.models.text import as_ids, real_tokens
from lampjax.nn.containers import Stage
from lampjax.nn.experts import Routing
from lampjax.nn.inputs import as_factor, as_segments, is_zero, positive
from lampjax.ops import silu
from lampjax.ops.checks import check_soft_cap
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable


class NoPositions(Module):
    """The `rotary` of a layer without positions. It accepts the positions that all blocks get."""

    def __call__(self, params: Params, x: Variable, positions: TensorLike | None) -> Variable:
        return x


class Llama(CausalModel):
    """A causal language model with rotary positions, RMSNorm, and gated MLPs or experts.

    Call it as `model(params, ids, mask=None)`. The default sizes are those of Llama 7B. The other
    arguments turn it into any of twelve families, and `save` finds the family of a model that you
    build:

    | `model_type` | arguments that it uses |
    |---|---|
    | `llama` | `key_heads`, `head_dim`, `rotary`, `bias`, `mlp_bias` |
    | `mistral` | one `window` for all layers |
    | `qwen2` | `bias=("query", "key", "value")`, a `window` for each layer |
    | `qwen3` | `qk_norm=True`, a `window` for each layer |
    | `gemma2` | Gemma's arguments (see below), `attention_cap` |
    | `gemma3_text` | Gemma's arguments, `qk_norm=True`, a `rotary` for each layer |
    | `phi3` | a `rotary` on part of each head, with `nn.LongRopeScaling`; `dropout` |
    | `olmo2` | `norms="after"`, `qk_norm="across heads"` |
    | `granite` | `embedding_scale`, `attention_scale`, `residual_scale`, `logit_divisor` |
    | `smollm3` | a `rotary` of None in some layers |
    | `mixtral` | `experts`, `top_k`, `router_jitter`, `balance` |
    | `qwen3_moe` | `experts`, `top_k`, `expert_hidden`, `normalize_top_k`, `balance` |

    Gemma's arguments are `norms="both"`, `zero_centered_norms`, `embedding_scale`,
    `attention_scale`, `logit_cap` and a `window` for each layer.

    transformers has no class for some tasks of some families, so those cannot be loaded or saved.
    `gemma2` and `phi3` lack `"answer"`, `gemma3_text` and `olmo2` also lack `"tag"`, and `granite`
    also lacks `"classify"`.

    `rotary`, `window` and `experts` each take one value for all layers, or a list with an item for
    each layer, in which None means that the layer goes without.

    Args:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens in one text. A scaling of the `rotary` positions
            may extend it, and `nn.DynamicScaling` removes the limit.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of query heads in each block.
        hidden: The width of each MLP's hidden layer.
        key_heads: The number of key and value heads, which must divide `heads`. By default it is
            `heads`.
        head_dim: The width of each head, by default `dim // heads`.
        rotary: The rotary position embeddings, by default `nn.Rotary()`. When a text passes the
            original length of an `nn.LongRopeScaling` during decoding, the model reads the text
            again with the long frequencies.
        window: The number of most recent tokens that each token attends to, including itself. By
            default it attends to all earlier tokens.
        bias: Whether the attention's projections have biases, or the names of those that do, out of
            `"query"`, `"key"`, `"value"` and `"out"`.
        mlp_bias: Whether the MLPs have biases. Experts cannot have any.
        qk_norm: True to apply RMSNorm to each head's queries and keys, or `"across heads"` to
            normalise all heads as one vector.
        attention_scale: The factor on the attention scores, by default `head_dim ** -0.5`.
        attention_cap: A soft cap `c` that turns each attention score `z` into `c * tanh(z / c)`.
        attention_dropout: The dropout rate of the attention weights.
        activation: The activation function of the MLPs' gates.
        norms: Whether the norms come `"before"` the attention and the MLP, `"after"` them, or on
            `"both"` sides.
        zero_centered_norms: Whether each norm multiplies by `1 + weight` instead of `weight`.
        eps: The number that each norm adds to the mean square.
        dropout: The dropout rate of what the attention and the MLP add to the residual stream.
        residual_scale: The factor on what the attention and the MLP add to the residual stream.
        embedding_scale: The factor on the token embeddings.
        logit_divisor: The number that the logits are divided by, before `logit_cap`.
        logit_cap: A soft cap `c` that turns each logit `z` into `c * tanh(z / c)`.
        experts: The number of experts. A layer that has experts uses `nn.Experts` as its MLP.
        top_k: The number of experts that each token is sent to.
        expert_hidden: The width of each expert's hidden layer, by default `hidden`.
        normalize_top_k: Whether the chosen experts' probabilities are scaled to add up to 1.
        router_jitter: In training, the input of the experts is multiplied by noise from `1 -
            router_jitter` to `1 + router_jitter`.
        balance: The default weight of the experts' balancing loss in `loss`.
        tied: Whether the output layer shares its matrix with the token embeddings.
        init_std: The standard deviation of the normal distribution that new matrices are drawn
            from.
        task: One of `"generate"`, `"features"`, `"embed"`, `"classify"`, `"tag"` and `"answer"`.
            [`Model`][lj.models.Model] says what a call returns for each.
        labels: The number of classes, or their names. The tasks `"classify"` and `"tag"` need it,
            and the others refuse it.
        head_dropout: The dropout rate before the head of the task `"tag"`.
        pad_id: The padding token. Looking it up gives its embedding no gradient, and a classifier
            skips it when it looks for the last token.

    Raises:
        ValueError: If a list does not have an item for each layer, or if `balance` is set without
            experts.

    Examples:
        >>> model = lj.models.Llama(vocabulary=50, dim=8, layers=1, heads=2, hidden=8)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.array([[3, 1, 4]])).shape
        (1, 3, 50)
    """

    blocks_take_positions = True

    def __init__(
        self,
        vocabulary: int = 32000,
        max_length: int = 2048,
        dim: int = 4096,
        layers: int = 32,
        heads: int = 32,
        hidden: int = 11008,
        *,
        key_heads: int | None = None,
        head_dim: int | None = None,
        rotary: nn.Rotary | Sequence[nn.Rotary | None] | None = None,
        window: int | Sequence[int | None] | None = None,
        bias: bool | Collection[str] = False,
        mlp_bias: bool = False,
        qk_norm: bool | Literal["across heads"] = False,
        attention_scale: float | None = None,
        attention_cap: float | None = None,
        attention_dropout: float = 0.0,
        activation: Stage = silu,
        norms: Literal["before", "after", "both"] = "before",
        zero_centered_norms: bool = False,
        eps: float = 1e-6,
        dropout: float = 0.0,
        residual_scale: float = 1.0,
        embedding_scale: float = 1.0,
        logit_divisor: float = 1.0,
        logit_cap: float | None = None,
        experts: int | Sequence[int | None] | None = None,
        top_k: int = 2,
        expert_hidden: int | None = None,
        normalize_top_k: bool = True,
        router_jitter: float = 0.0,
        balance: float = 0.0,
        tied: bool = False,
        init_std: float = 0.02,
        task: str = "generate",
        labels: Labels | None = None,
        head_dropout: float = 0.0,
        pad_id: int | None = None,
    ) -> None:
        key_heads = heads if key_heads is None else key_heads
        layers = positive(self, "layers", layers)
        rotary = _for_each_layer(layers, "rotaries", nn.Rotary() if rotary is None else rotary)
        window = _for_each_layer(layers, "windows", window)
        experts = _for_each_layer(layers, "numbers of experts", experts)
        super().__init__(locals())
        _check_choice("qk_norm", qk_norm, False, True, "across heads")
        _check_choice("norms", norms, "before", "after", "both")
        if any(experts) and mlp_bias:
            raise ValueError("Llama got mlp_bias=True, but experts have no biases.")
        self.vocabulary, self.pad_id = positive(self, "vocabulary", vocabulary), pad_id
        positive(self, "max_length", max_length)
        scalings = [x.scaling for x in rotary if x is not None]
        longest = min((_scaled_length(max_length, x) for x in scalings), default=max_length)
        self.max_length = None if math.isinf(longest) else int(longest)
        self.reads_in_pieces = not any(x is not None and x.follows_length for x in scalings)
        long_ropes = [x for x in scalings if isinstance(x, nn.LongRopeScaling)]
        self._long_rope_lengths = tuple(sorted({x.original_length for x in long_ropes}))
        self.embedding_scale = as_factor(self, "embedding_scale", embedding_scale)
        self.output_scale = 1 / as_factor(self, "logit_divisor", logit_divisor)
        self.logit_cap, self.balance = (
            check_soft_cap(logit_cap),
            self._checked_balance(balance, experts),
        )
        self.tokens = with_normal_init(nn.Embedding(vocabulary, dim, pad_id=pad_id), init_std)
        norm = functools.partial(nn.RMSNorm, eps=eps, zero_centered=zero_centered_norms)
        no_positions: Any = NoPositions()
        # An explicit default scale is passed as None, so that equivalent models compare as equal.
        is_usual = attention_scale is None or attention_scale == (head_dim or dim // heads) ** -0.5

        def mlp(count: int | None) -> Stage:
            if count is None:
                return nn.GatedMLP(dim, hidden, activation, bias=mlp_bias)
            width = hidden if expert_hidden is None else expert_hidden
            return nn.Experts(
                dim,
                width,
                count,
                top_k,
                activation,
                normalize=normalize_top_k,
                jitter=router_jitter,
            )

        def block(rotary: Any, window: int | None, experts: int | None) -> nn.TransformerBlock:
            attention = nn.MultiHeadAttention(
                dim,
                heads,
                attention_dropout,
                bias=bias,
                key_heads=key_heads,
                head_dim=head_dim,
                rotary=no_positions if rotary is None else rotary,
                qk_norm=norm if qk_norm else None,
                norm_across_heads=qk_norm == "across heads",
                scale=None if is_usual else attention_scale,
                soft_cap=attention_cap,
                window=window,
            )
            return nn.TransformerBlock(
                dim,
                dropout=dropout,
                norm=None if norms == "after" else norm,
                output_norm=None if norms == "before" else norm,
                residual_scale=residual_scale,
                attention=attention,
                mlp=mlp(experts),
            )

        self.blocks = [with_normal_init(x, init_std) for x in map(block, rotary, window, experts)]
        self.norm = norm(dim)
        self.head = with_normal_init(self.new_head(dim, labels, tied, head_dropout), init_std)

    def embed(self, params: Params, ids: Variable, positions: TensorLike) -> Variable:
        x = self.tokens(params, ids)
        return x if self.embedding_scale == 1 else self.embedding_scale * x

    def routed(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> tuple[Variable, tuple[Routing, ...]]:
        """Computes `features`, and also reports which experts each token was sent to.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. By
                default every token is real.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.

        Returns:
            The last hidden states, of shape `(..., time, dim)`, and a tuple with the routing of
            each layer that has experts, as `nn.Experts.routed` returns it.
        """
        x, options = self._block_inputs(params, ids, mask, segments)

        def call(
            block: nn.TransformerBlock, params: Params, x: Variable
        ) -> tuple[Variable, Routing | None]:
            return block(params, x, None, with_routing=True, **options)

        x, routings = through_blocks(call, params, self.blocks, x)
        return self.norm(params, x), tuple(x for x in routings if x is not None)

    def loss(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
        scored: TensorLike | None = None,
        reduction: str = "mean",
        balance: float | None = None,
    ) -> Variable:
        """Computes the next-token cross-entropy, plus the balancing loss of any experts.

        The cross-entropy is that of [`CausalModel.loss`][lj.models.CausalModel.loss]. Pass the ids
        as they are, since this method shifts them.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. By
                default every token is real.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.
                The first token of each text does not count.
            scored: True or 1 for the tokens that count, such as those of a reply, in the shape of
                `ids`. By default every real token after the first counts.
            reduction: `"mean"` or `"sum"` over the tokens that count, or `"none"` for the loss of
                each token.
            balance: The weight of `nn.Experts.balancing_loss`, which covers all layers and all real
                tokens, scored or not. By default it is the model's own `balance` for the mean, and
                0 for the other reductions. A loaded model's own is its config's
                `router_aux_loss_coef` if `output_router_logits` is set, and otherwise 0.

        Returns:
            A scalar. With `reduction="none"`, the losses of `ids[..., 1:]`, of shape `(..., time -
            1)`, with 0 for the tokens that do not count.

        Raises:
            ShapeError: If a row has fewer than two tokens.
            ValueError: If `balance` is not 0 and either the model has no experts or `reduction` is
                not `"mean"`.
        """
        if balance is None:
            balance = self.balance if reduction == "mean" else 0.0
        balance = self._checked_balance(
            balance, [isinstance(x.mlp, nn.Experts) for x in self.blocks]
        )
        if is_zero(balance):
            given: dict[str, Any] = {"segments": segments, "scored": scored}
            return super().loss(params, ids, mask, reduction=reduction, **given)
        if reduction != "mean":
            raise ValueError(
                f"{describe(self)}: the balancing loss is one number for the whole batch, so it "
                f'goes with reduction="mean", and not {reduction!r}. Leave out balance.'
            )
        ids = self._ids_for_loss(ids)
        features, routings = self.routed(params, ids, mask, segments=segments)
        real = real_tokens(self, mask, ids)
        if segments is not None:
            in_text = as_segments(self, segments, ids.shape) != 0
            real = in_text if real is None else real & in_text
        loss = self._next_token_loss(params, features, ids, mask, segments, scored, reduction)
        return loss + balance * nn.Experts.balancing_loss(*routings, mask=real)

    def init_cache(self, batch: Batch, length: int, dtype: DTypeLike = "float32") -> Caches:
        cache = super().init_cache(batch, length, dtype)
        return (
            with_ids(cache, jnp.zeros_like(cache[0].real, "int32"))
            if self._long_rope_lengths
            else cache
        )

    def advance(
        self, params: Params, ids: TensorLike, cache: Caches, mask: TensorLike | None = None
    ) -> tuple[Variable, Caches]:
        if not self._long_rope_lengths:
            return super().advance(params, ids, cache, mask)
        ids = as_ids(self, ids, self.max_length)
        return advance_and_reread(self._advance, self._long_rope_lengths, params, ids, cache, mask)

    def _checked_balance(self, balance: float, experts: Sequence[int | None]) -> float:
        if not is_zero(balance) and not any(experts):
            raise ValueError(f"{describe(self)} got balance={balance}, but has no experts.")
        return 0.0 if is_zero(balance) else as_factor(self, "balance", balance)


def _for_each_layer(layers: int, what: str, given: Any) -> list[Any]:
    each = list(given) if isinstance(given, Sequence) else [given] * layers
    if len(each) != layers:
        raise ValueError(f"Llama has {layers} layers but got {len(each)} {what}.")
    return each


def _check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"Llama: {name} is one of {choices}, but got {value!r}.")


def _scaled_length(length: int, scaling: Any) -> float:
    """The longest text that a rotary `scaling` allows, for a config whose maximum is `length`.

    Some configs give the length before scaling and others the length after it, so take the larger.
    """
    if isinstance(scaling, nn.DynamicScaling):
        return math.inf
    original = getattr(scaling, "original_length", length)
    return length if scaling is None else max(length, original * scaling.factor)


def architectures(
    name: str, *tasks: str, answers_under: str | None = None
) -> dict[str, Architecture]:
    """The Architectures of a decoder family for "generate", "features" and the other `tasks`.

    `name` begins each class's name in transformers, as "Llama" does in "LlamaForCausalLM".
    `answers_under` is the base model's prefix for "answer", if it differs from the family's.
    """
    every = {
        "generate": Architecture(f"{name}ForCausalLM", {"head": "lm_head"}),
        "features": Architecture(f"{name}Model"),
        "classify": Architecture(f"{name}ForSequenceClassification", {"head.out": "score"}),
        "tag": Architecture(f"{name}ForTokenClassification", {"head.out": "score"}),
        "answer": Architecture(
            f"{name}ForQuestionAnswering", {"head.out": "qa_outputs"}, answers_under
        ),
    }
    return {task: every[task] for task in ("generate", "features", *tasks)}


def all_architectures(
    name: str, answers_under: str | None = "transformer."
) -> dict[str, Architecture]:
    return architectures(name, "classify", "tag", "answer", answers_under=answers_under)


def in_blocks(names: Names) -> dict[str, str]:
    """Extends a mapping of names inside one block to every block of a decoder."""
    return under("blocks.*", "layers.*", names)


_BLOCK = projections("attn", " ".join(f"self_attn.{x}_proj" for x in "qkvo")) | {
    "attn.query_norm": "self_attn.q_norm",
    "attn.key_norm": "self_attn.k_norm",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
FAMILY = register(
    Family(
        "llama",
        Llama,
        options=[
            *rows.sizes(32000, 4096, 32, 32, 11008),
            *rows.settings(),
            rope.rope(2048),
            rows.BIAS,
            rows.MLP_BIAS,
            options.fixed("sliding_window", None),
        ],
        names={"tokens": "embed_tokens", "norm": "norm"} | in_blocks(_BLOCK),
        architectures=all_architectures("Llama"),
        prefix="model.",
        harmless="is_decoder is_llama_config max_sequence_length pretraining_tp",
        # Older checkpoints store the rotary frequencies.
        spare=["*rotary_emb.inv_freq"],
        copies={"lm_head.weight": "embed_tokens.weight"},
    )
)
