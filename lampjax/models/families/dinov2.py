"""DINOv2."""

from collections.abc import Sequence

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.models.families import vit
from lampjax.models.heads import Classifier, Labels
from lampjax.models.hub import options
from lampjax.models.hub.family import Architecture, Family, register, under
from lampjax.models.model import with_normal_init
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import positive, with_rank_of
from lampjax.ops import concatenate, gelu, resize
from lampjax.params import Buffer, Module, Parameter, Params, init
from lampjax.params.scope import in_compute_dtype
from lampjax.variable import Variable


class ResizingPatches(vit.Patches):
    """Embeds images of any size, by interpolating the position embeddings to their grid."""

    def positions_for(self, params: Params, size: Sequence[int], grid: Sequence[int]) -> Variable:
        table = params[self.positions]
        if grid == self.grid:
            return table
        patches = resize(table[0, 1:].reshape((*self.grid, -1)), grid, "cubic")
        return concatenate([table[0, :1], patches.flatten(0, 1)])


class DINOv2Block(Module):
    """A transformer block that scales the attention's and the MLP's output by learned vectors."""

    def __init__(self, given: options.Arguments) -> None:
        dim, start = given["dim"], init.constant(given["layer_scale"])
        self.norm1, self.norm2 = (nn.LayerNorm(dim, given["eps"]) for _ in range(2))
        self.scale1, self.scale2 = (Parameter((dim,), init=start) for _ in range(2))
        rate, bias = given["attention_dropout"], given["bias"] or ["out"]
        self.attn = nn.MultiHeadAttention(dim, given["heads"], rate, bias=bias)
        hidden = int(dim * given["mlp_ratio"])
        self.mlp: nn.MLP | nn.GatedMLP = nn.MLP([dim, hidden, dim], given["activation"])
        if given["gated"]:
            self.mlp = nn.GatedMLP(dim, -(-int(hidden * 2 / 3) // 8) * 8, bias=True)
        self.dropout = nn.Dropout(given["dropout"])
        self.drop_path = nn.DropPath(given["drop_path"], example_axes=2)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        y = self.dropout(params, self.attn(params, self.norm1(params, x)))
        x = self._scaled(params, y, self.scale1) + x
        return self._scaled(params, self.mlp(params, self.norm2(params, x)), self.scale2) + x

    def _scaled(self, params: Params, y: Variable, scale: Parameter) -> Variable:
        return self.drop_path(params, y * with_rank_of(y, in_compute_dtype(params, params[scale])))


class DINOv2(vit.ImageTransformer):
    """DINOv2, a Vision Transformer for images of any size.

    Call it as `model(params, images)`. The default sizes are those of DINOv2-base. `load` builds it
    for the model type `dinov2`.

    Args:
        image_size: The image size that the position embeddings are stored for, as one side or
            `(height, width)`. They are interpolated for any other size.
        patch_size: The side of a square patch in pixels, or `(height, width)`.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        mlp_ratio: The width of each MLP's hidden layer, as a multiple of `dim`.
        dropout: The dropout rate of the embeddings and of the attention's output.
        channels: The number of channels of an image.
        attention_dropout: The dropout rate of the attention weights.
        drop_path: The probability that training skips an attention or an MLP for an image
            (stochastic depth).
        layer_scale: The initial value of the learned factors on the output of each attention and
            MLP.
        activation: The activation function of the MLPs, unless they are `gated`.
        gated: Whether the MLPs are SwiGLU. Their hidden layer then has two thirds of the usual
            width, rounded up to a multiple of 8.
        eps: The number that each norm adds to the variance.
        bias: Whether the query, key and value projections have biases.
        mask_token: Whether to keep the mask token of pretraining. Nothing reads it, but a
            checkpoint that has one needs it back when it is saved.
        init_std: The standard deviation of the normal distribution that new matrices are drawn
            from.
        task: `"features"` for the hidden states, or `"classify"` for logits.
        labels: The number of classes, or their names. The task `"classify"` needs it, and the
            others refuse it.

    Examples:
        >>> model = lj.models.DINOv2(8, 4, dim=8, layers=1, heads=2)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.ones((2, 12, 8, 3))).shape
        (2, 7, 8)
    """

    def __init__(
        self,
        image_size: int | Sequence[int] = 518,
        patch_size: int | Sequence[int] = 14,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        mlp_ratio: float = 4,
        dropout: float = 0.0,
        *,
        channels: int = 3,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
        layer_scale: float = 1.0,
        activation: Stage = gelu,
        gated: bool = False,
        eps: float = 1e-6,
        bias: bool = True,
        mask_token: bool = False,
        init_std: float = 0.02,
        task: str = "features",
        labels: Labels | None = None,
    ) -> None:
        mlp_ratio = int(mlp_ratio) if mlp_ratio % 1 == 0 else mlp_ratio
        super().__init__(given := dict(locals()))
        self.patches = ResizingPatches(image_size, patch_size, channels, dim, init_std)
        #: Only pretraining reads the mask token. It is kept so that a saved checkpoint is complete.
        self.mask_token = Buffer((1, dim)) if mask_token else None
        self.dropout = nn.Dropout(dropout)
        count = positive(self, "layers", layers)
        self.blocks = [with_normal_init(DINOv2Block(given), init_std) for _ in range(count)]
        self.norm = nn.LayerNorm(dim, eps)
        self.head = with_normal_init(
            None if labels is None else Classifier(2 * dim, labels), init_std
        )

    def summary(self, states: Variable) -> Variable:
        """Joins the class token's state with the mean of the patches' states, for the classifier.

        Args:
            states: The result of `features`, of shape `(..., 1 + patches, dim)`.

        Returns:
            One vector for each image, of shape `(..., 2 * dim)`.
        """
        return concatenate([states[..., 0, :], states[..., 1:, :].mean(-2)], -1)


_BLOCK = vit.ATTENTION | {
    "norm1": "norm1",
    "norm2": "norm2",
    "scale1": "layer_scale1.lambda1",
    "scale2": "layer_scale2.lambda1",
    "mlp.layers.0": "mlp.fc1",
    "mlp.layers.1": "mlp.fc2",
    "mlp.gate": "mlp.weights_in",
    "mlp.up": "mlp.weights_in",
    "mlp.down": "mlp.weights_out",
}
_MODULES = vit.ATTENTION_MODULES | {f"mlp.{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
FAMILY = Family(
    "dinov2",
    DINOv2,
    options=[
        *vit.OPTIONS,
        vit.size_or_pair("patch_size", 14),
        options.number("mlp_ratio", "mlp_ratio", 4),
        options.fraction("layer_norm_eps", "eps", 1e-6),
        options.fraction("drop_path_rate", "drop_path", 0.0),
        options.number("layerscale_value", "layer_scale", 1.0),
        options.flag("use_swiglu_ffn", "gated", False),
        options.flag("use_mask_token", "mask_token", True),
    ],
    names=vit.NAMES
    | {"mask_token": "embeddings.mask_token"}
    | under("blocks.*", "encoder.layer.*", _BLOCK),
    architectures={
        "features": Architecture("Dinov2Model"),
        "classify": Architecture("Dinov2ForImageClassification", {"head": "classifier"}),
    },
    prefix="dinov2.",
    # transformers reads these keys only when it uses DINOv2 as a backbone.
    harmless="""
        apply_layernorm out_features out_indices reshape_hidden_states stage_names
        tie_word_embeddings
    """,
    modules=under("blocks.*", "encoder.layer.*", _MODULES),
)
register(FAMILY)
