"""ViT."""

from collections.abc import Sequence
from typing import Any

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.models.blocks import run_blocks
from lampjax.models.families.bert import has_pooler, identity_pooler
from lampjax.models.heads import Classifier, Labels
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Architecture, Family, projections, register, under
from lampjax.models.model import Model, with_normal_init
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import as_variable, positive
from lampjax.ops import concatenate, gelu
from lampjax.ops.windows import per_axis
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable


class Patches(Module):
    """Embeds images as (..., 1 + patches, dim): the class token, then the patches row by row."""

    def __init__(
        self,
        size: int | Sequence[int],
        patch: int | Sequence[int],
        channels: int,
        dim: int,
        std: float,
    ) -> None:
        self.size, patch = per_axis("image_size", size, 2, 1), per_axis("patch_size", patch, 2, 1)
        self.grid = (self.size[0] // patch[0], self.size[1] // patch[1])
        self.conv = with_normal_init(nn.Conv2d(channels, dim, patch, patch), std)
        self.class_token = Parameter((1, 1, dim), init=init.normal(std))
        count = positive(self, "the number of patches", self.grid[0] * self.grid[1])
        self.positions = Parameter((1, 1 + count, dim), init=init.normal(std))

    def __call__(self, params: Params, images: TensorLike) -> Variable:
        x = self.conv(params, images := as_variable(images))
        *batch, rows, columns, dim = x.shape
        first = params[self.class_token].reshape((dim,)).expand((*batch, 1, dim))
        x = concatenate([first, x.reshape((*batch, rows * columns, dim))], -2)
        positions = self.positions_for(params, images.shape[-3:-1], (rows, columns))
        return x + positions.reshape((1,) * len(batch) + x.shape[-2:])

    def positions_for(self, params: Params, size: Sequence[int], grid: Sequence[int]) -> Variable:
        if size != self.size:
            raise ShapeError(f"{describe(self)} takes images of size {self.size} but got {size}.")
        return params[self.positions]


class ImageTransformer(Model):
    """The base class of ViT and DINOv2: transformer blocks over a class token and patches."""

    tasks = ("classify", "features")
    reads_text = False
    patches: Patches
    dropout: nn.Dropout
    blocks: Sequence[Any]
    norm: nn.LayerNorm

    def __call__(self, params: Params, images: TensorLike) -> Variable:
        """Encodes a batch of images, and classifies them if that is the model's task.

        Args:
            params: The model's weights.
            images: Floats of shape `(..., height, width, channels)`, normalised as the checkpoint
                expects. For a processor of transformers, which puts the channels first, pass
                `np.moveaxis(x, 1, -1)`.

        Returns:
            Logits of shape `(..., classes)` for the task `"classify"`, and otherwise the last
            hidden states, of shape `(..., 1 + patches, dim)`.

        Raises:
            ShapeError: If a ViT gets images of another size than its `image_size`.
        """
        states = self.features(params, images)
        return states if self._task == "features" else self.head(params, self.summary(states))

    def features(self, params: Params, images: TensorLike) -> Variable:
        """Runs the model without its classifier.

        Args:
            params: The model's weights.
            images: Normalised floats of shape `(..., height, width, channels)`.

        Returns:
            The last hidden states, of shape `(..., 1 + patches, dim)`. The first, `[..., 0, :]`, is
            the class token's, and stands for the whole image. The patches follow row by row.
        """
        x = self.dropout(params, self.patches(params, images))
        return self.norm(params, run_blocks(params, self.blocks, x))

    def summary(self, states: Variable) -> Variable:
        """Selects the classifier's input, which is the class token's state.

        Args:
            states: The result of `features`, of shape `(..., 1 + patches, dim)`.

        Returns:
            One vector for each image, of shape `(..., dim)`.
        """
        return states[..., 0, :]


class ViT(ImageTransformer):
    """The Vision Transformer, for images of one fixed size.

    Call it as `model(params, images)`. The default sizes are those of ViT-B/16. `load` builds it
    for the model type `vit`.

    Args:
        image_size: The side of a square image in pixels, or `(height, width)`.
        patch_size: The side of a square patch in pixels, or `(height, width)`.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each MLP's hidden layer, by default `4 * dim`.
        dropout: The dropout rate of the embeddings and inside the blocks.
        channels: The number of channels of an image.
        attention_dropout: The dropout rate of the attention weights.
        activation: The activation function of the MLPs.
        eps: The number that each norm adds to the variance.
        bias: Whether the query, key and value projections have biases.
        pooler: Whether a model for the task `"features"` has the dense layer that `pool` applies.
        init_std: The standard deviation of the normal distribution that new matrices are drawn
            from.
        task: `"features"` for the hidden states, or `"classify"` for logits.
        labels: The number of classes, or their names. The task `"classify"` needs it, and the
            others refuse it.

    Examples:
        >>> model = lj.models.ViT(8, 4, dim=8, layers=1, heads=2, task="classify", labels=10)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.ones((2, 8, 8, 3))).shape
        (2, 10)
    """

    def __init__(
        self,
        image_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        dropout: float = 0.0,
        *,
        channels: int = 3,
        attention_dropout: float = 0.0,
        activation: Stage = gelu,
        eps: float = 1e-12,
        bias: bool = True,
        pooler: bool = False,
        init_std: float = 0.02,
        task: str = "features",
        labels: Labels | None = None,
    ) -> None:
        hidden = 4 * dim if hidden is None else hidden
        super().__init__(locals())
        self.patches = Patches(image_size, patch_size, channels, dim, init_std)
        self.dropout = nn.Dropout(dropout)

        def block() -> nn.TransformerBlock:
            attention = nn.MultiHeadAttention(dim, heads, attention_dropout, bias=bias or ["out"])
            return nn.TransformerBlock(
                dim, None, hidden, dropout, activation=activation, eps=eps, attention=attention
            )

        self.blocks = [
            with_normal_init(block(), init_std) for _ in range(positive(self, "layers", layers))
        ]
        self.norm = nn.LayerNorm(dim, eps)
        self.pooler = with_normal_init(
            nn.Linear(dim, dim) if pooler and labels is None else None, init_std
        )
        self.head = with_normal_init(None if labels is None else Classifier(dim, labels), init_std)

    def pool(self, params: Params, states: TensorLike) -> Variable:
        """Applies the pooler and then tanh to the class token's state.

        Args:
            params: The model's weights.
            states: The result of `features`, of shape `(..., 1 + patches, dim)`.

        Returns:
            One vector for each image, of shape `(..., dim)`.

        Raises:
            ValueError: If the model has no pooler.
        """
        if self.pooler is None:
            raise ValueError(f"{describe(self)} was built or saved without a pooler.")
        return self.pooler(params, as_variable(states)[..., 0, :]).tanh()


def size_or_pair(key: str, default: int) -> options.Option:
    """An option for a size that is either one integer or a list of height and width."""

    def read(config: Config) -> int | list[int]:
        is_pair = isinstance(config.options.get(key), list)
        return config.sizes(key, None) if is_pair else config.size(key, default)

    return options.plain(key, key, read)


def _read_pooler(config: Config) -> dict[str, Any]:
    config.choice("pooler_output_size", None, config.get("hidden_size", 768))
    config.choice("pooler_act", "tanh")
    return {}


OPTIONS = [
    size_or_pair("image_size", 224),
    options.size("hidden_size", "dim", 768),
    options.depth("num_hidden_layers", "layers", 12),
    options.size("num_attention_heads", "heads", 12),
    options.size("num_channels", "channels", 3),
    options.fraction("hidden_dropout_prob", "dropout", 0.0),
    options.fraction("attention_probs_dropout_prob", "attention_dropout", 0.0),
    options.activation("hidden_act", "activation", "gelu"),
    options.flag("qkv_bias", "bias", True),
    options.fraction("initializer_range", "init_std", 0.02),
    options.fixed("is_decoder", False),
]
NAMES = {
    "patches.conv": "embeddings.patch_embeddings.projection",
    "patches.class_token": "embeddings.cls_token",
    "patches.positions": "embeddings.position_embeddings",
    "norm": "layernorm",
}
#: The attention layer's tensor names in published checkpoints. ATTENTION_MODULES has the
#: corresponding module names in transformers 5.
ATTENTION = projections(
    "attn",
    " ".join(f"attention.attention.{x}" for x in ("query", "key", "value"))
    + " attention.output.dense",
)
ATTENTION_MODULES = projections("attn", " ".join(f"attention.{x}_proj" for x in "qkvo"))
_NORMS = {"norm1": "layernorm_before", "norm2": "layernorm_after"}
_BLOCK = ATTENTION | _NORMS | {"mlp.layers.0": "intermediate.dense", "mlp.layers.1": "output.dense"}
_MODULES = ATTENTION_MODULES | _NORMS | {"mlp.layers.0": "mlp.fc1", "mlp.layers.1": "mlp.fc2"}
FAMILY = Family(
    "vit",
    ViT,
    options=[
        *OPTIONS,
        size_or_pair("patch_size", 16),
        options.size("intermediate_size", "hidden", 3072),
        options.fraction("layer_norm_eps", "eps", 1e-12),
        options.Option(_read_pooler, lambda given: {}),
    ],
    names=NAMES | {"pooler": "pooler.dense"} | under("blocks.*", "encoder.layer.*", _BLOCK),
    architectures={
        "features": Architecture("ViTModel"),
        "classify": Architecture("ViTForImageClassification", {"head": "classifier"}),
    },
    prefix="vit.",
    harmless="encoder_stride tie_word_embeddings",
    spare=["pooler.*"],
    modules=under("blocks.*", "layers.*", _MODULES),
    inspect=has_pooler,
    fillers=lambda model: identity_pooler(model, model.norm.features),
)
register(FAMILY)
