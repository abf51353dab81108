"""GPT-2."""

import math

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.models.heads import Labels
from lampjax.models.hub import options
from lampjax.models.hub.family import Architecture, Family, projections, register, under
from lampjax.models.language import CausalModel
from lampjax.models.model import with_normal_init
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import positive, with_rank_of
from lampjax.params import Params
from lampjax.variable import Variable


class GPT2(CausalModel):
    """GPT-2, a causal language model with learned position embeddings.

    Call it as `model(params, ids, mask=None)`. The default sizes are those of the smallest
    published GPT-2. `load` builds it for the model type `gpt2`.

    Args:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens in one text.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each MLP's hidden layer, by default `4 * dim`.
        dropout: The dropout rate inside the blocks.
        embedding_dropout: The dropout rate of the embeddings, by default `dropout`.
        attention_dropout: The dropout rate of the attention weights, by default `dropout`.
        activation: The activation function of the MLPs, by default GELU's tanh approximation.
        eps: The number that each norm adds to the variance.
        tied: Whether the output layer shares its matrix with the token embeddings.
        init_std: The standard deviation that new matrices are drawn with. For the two output
            projections of each block, it is divided by `sqrt(2 * layers)`.
        task: One of `"generate"`, `"features"`, `"embed"`, `"classify"`, `"tag"` and `"answer"`.
            [`Model`][lj.models.Model] says what a call returns for each.
        labels: The number of classes, or their names. The tasks `"classify"` and `"tag"` need it,
            and the others refuse it.
        head_dropout: The dropout rate before the head of the task `"tag"`.
        pad_id: The padding token, which a classifier skips when it looks for the last token.

    Examples:
        >>> model = lj.models.GPT2(vocabulary=50, max_length=16, dim=8, layers=1, heads=2)
        >>> params = model.init(jax.random.key(0))
        >>> model.generate(params, [[3, 1, 4]], 5).shape
        (1, 8)
    """

    def __init__(
        self,
        vocabulary: int = 50257,
        max_length: int = 1024,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        dropout: float = 0.0,
        *,
        embedding_dropout: float | None = None,
        attention_dropout: float | None = None,
        activation: Stage = options.tanh_gelu,
        eps: float = 1e-5,
        tied: bool = True,
        init_std: float = 0.02,
        task: str = "generate",
        labels: Labels | None = None,
        head_dropout: float = 0.0,
        pad_id: int | None = None,
    ) -> None:
        embedding_dropout = dropout if embedding_dropout is None else embedding_dropout
        attention_dropout = dropout if attention_dropout is None else attention_dropout
        super().__init__(locals())
        self.vocabulary, self.pad_id = positive(self, "vocabulary", vocabulary), pad_id
        self.max_length = positive(self, "max_length", max_length)
        self.tokens = with_normal_init(nn.Embedding(vocabulary, dim), init_std)
        self.positions = with_normal_init(nn.Embedding(max_length, dim), init_std)
        self.dropout = nn.Dropout(embedding_dropout)
        residual_std = init_std / math.sqrt(2 * positive(self, "layers", layers))

        def block() -> nn.TransformerBlock:
            rate = attention_dropout
            return nn.TransformerBlock(
                dim, heads, hidden, dropout, activation=activation, eps=eps, attention_dropout=rate
            )

        self.blocks = [with_normal_init(block(), init_std, residual_std) for _ in range(layers)]
        self.norm = nn.LayerNorm(dim, eps)
        self.head = with_normal_init(self.new_head(dim, labels, tied, head_dropout), init_std)

    def embed(self, params: Params, ids: Variable, positions: TensorLike) -> Variable:
        x = self.tokens(params, ids)
        return self.dropout(params, x + with_rank_of(x, self.positions(params, positions)))


_BLOCK = projections("attn", "attn.c_attn attn.c_attn attn.c_attn attn.c_proj") | {
    "norm1": "ln_1",
    "norm2": "ln_2",
    "mlp.layers.0": "mlp.c_fc",
    "mlp.layers.1": "mlp.c_proj",
}
FAMILY = Family(
    "gpt2",
    GPT2,
    options=[
        options.size("vocab_size", "vocabulary", 50257),
        options.size("n_positions", "max_length", 1024),
        options.size("n_embd", "dim", 768),
        options.depth("n_layer", "layers", 12),
        options.size("n_head", "heads", 12),
        options.size("n_inner", "hidden", None),
        options.fraction("resid_pdrop", "dropout", 0.1),
        options.fraction("embd_pdrop", "embedding_dropout", 0.1),
        options.fraction("attn_pdrop", "attention_dropout", 0.1),
        options.fraction("classifier_dropout", "head_dropout", 0.1),
        options.activation("activation_function", "activation", "gelu_new"),
        options.fraction("layer_norm_epsilon", "eps", 1e-5),
        options.flag("tie_word_embeddings", "tied", True),
        options.fraction("initializer_range", "init_std", 0.02),
        options.token("pad_token_id", "pad_id", None),
        options.fixed("scale_attn_weights", True),
        options.fixed("scale_attn_by_inverse_layer_idx", False),
        options.fixed("n_special", 0),
    ],
    names={"tokens": "wte", "positions": "wpe", "norm": "ln_f"} | under("blocks.*", "h.*", _BLOCK),
    architectures={
        "generate": Architecture("GPT2LMHeadModel GPT2DoubleHeadsModel", {"head": "lm_head"}),
        "features": Architecture("GPT2Model"),
        "classify": Architecture("GPT2ForSequenceClassification", {"head.out": "score"}),
        "tag": Architecture("GPT2ForTokenClassification", {"head.out": "classifier"}),
        "answer": Architecture("GPT2ForQuestionAnswering", {"head.out": "qa_outputs"}),
    },
    prefix="transformer.",
    # reorder_and_upcast_attn only asks for attention scores in float32, which lampjax always uses.
    harmless="""
        is_decoder n_ctx predict_special_tokens reorder_and_upcast_attn summary_activation
        summary_first_dropout summary_proj_to_labels summary_type summary_use_proj
    """,
    # Older checkpoints store the causal mask and its fill value.
    spare=["h.*.attn.bias", "h.*.attn.masked_bias"],
    other_heads={"DoubleHeads": "multiple_choice_head.summary.*"},
    copies={"lm_head.weight": "wte.weight"},
    untransposed=["blocks.*"],
)
register(FAMILY)
