"""Whisper."""

import math
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from lampjax import nn
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape
from lampjax.core.storage import TensorLike
from lampjax.core.types import KeyArray
from lampjax.models.hub import options
from lampjax.models.hub.family import Architecture, Family, projections, register, under
from lampjax.models.language import SequenceToSequence
from lampjax.models.model import with_normal_init
from lampjax.models.stack import BlockStack
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import as_variable, positive
from lampjax.ops import gelu
from lampjax.params import Module, Params, init
from lampjax.params.module import describe, map_parameters
from lampjax.variable import Variable


class Whisper(SequenceToSequence):
    """Whisper, an encoder-decoder that turns speech into text.

    Call it as `model(params, features, decoder_ids)`. The features are a log-mel spectrogram of
    shape `(..., 2 * source_length, mels)`, padded with silence. For a published model that is
    `(..., 3000, mels)`, or 30 seconds. The processor of transformers puts the mel bins first, so
    pass `np.moveaxis(x, 1, -1)`.

    The default sizes are those of Whisper-tiny. `load` builds it for the model type `whisper`.

    Args:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens that the decoder reads.
        dim: The width of the hidden states.
        layers: The number of blocks in the encoder.
        heads: The number of attention heads in each encoder block.
        hidden: The width of the hidden layer of each of the encoder's MLPs.
        dropout: The dropout rate of the embeddings and of what each layer adds to the residual
            stream.
        decoder_layers: The number of blocks in the decoder, by default `layers`.
        decoder_heads: The number of heads in each decoder block, by default `heads`.
        decoder_hidden: The hidden width of the decoder's MLPs, by default `hidden`.
        mels: The number of mel bins in each frame.
        source_length: The number of the encoder's positions, which is half the number of frames.
        attention_dropout: The dropout rate of the attention weights.
        activation_dropout: The dropout rate inside the MLPs.
        activation: The activation function of the MLPs.
        tied: Whether the output layer shares its matrix with the token embeddings.
        init_std: The standard deviation of the normal distribution that new matrices are drawn
            from.
        start_id: The token that the decoder's input begins with.
        pad_id: The padding token. By default it does not count in `loss`, and looking it up gives
            its embedding no gradient.
        task: `"generate"` for logits, or `"features"` for the decoder's hidden states.

    Examples:
        >>> sizes = {"dim": 8, "layers": 1, "heads": 2, "hidden": 8}
        >>> model = lj.models.Whisper(50, max_length=16, mels=3, source_length=5, **sizes)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.ones((10, 3)), np.array([0, 7])).shape
        (2, 50)
    """

    reads_text = False

    def __init__(
        self,
        vocabulary: int = 51865,
        max_length: int = 448,
        dim: int = 384,
        layers: int = 4,
        heads: int = 6,
        hidden: int = 1536,
        dropout: float = 0.0,
        *,
        decoder_layers: int | None = None,
        decoder_heads: int | None = None,
        decoder_hidden: int | None = None,
        mels: int = 80,
        source_length: int = 1500,
        attention_dropout: float = 0.0,
        activation_dropout: float = 0.0,
        activation: Stage = gelu,
        tied: bool = True,
        init_std: float = 0.02,
        start_id: int = 0,
        pad_id: int | None = None,
        task: str = "generate",
    ) -> None:
        decoder_layers, decoder_heads = decoder_layers or layers, decoder_heads or heads
        decoder_hidden = decoder_hidden or hidden
        super().__init__(locals())
        self.vocabulary = positive(self, "vocabulary", vocabulary)
        self.max_length = positive(self, "max_length", max_length)
        self.start_id, self.pad_id = start_id, pad_id
        self.source_shape = (2 * positive(self, "source_length", source_length), mels)

        def attention(heads: int) -> nn.MultiHeadAttention:
            return nn.MultiHeadAttention(
                dim, heads, attention_dropout, bias=("query", "value", "out")
            )

        def stack(
            layers: int, heads: int, hidden: int, positions: nn.Embedding, decodes: bool
        ) -> BlockStack:
            def block() -> Module:
                mlp = nn.MLP([dim, hidden, dim], activation, activation_dropout)
                parts: dict[str, Any] = {
                    "dropout": dropout,
                    "attention": attention(heads),
                    "mlp": mlp,
                }
                if decodes:
                    return nn.DecoderBlock(dim, cross_attention=attention(heads), **parts)
                return nn.TransformerBlock(dim, **parts)

            blocks = [
                with_normal_init(block(), init_std) for _ in range(positive(self, "layers", layers))
            ]
            return BlockStack(blocks, nn.LayerNorm(dim), dropout, positions=positions)

        self.convs = [
            with_normal_init(nn.Conv1d(channels, dim, 3, stride, padding=1), init_std)
            for channels, stride in ((mels, 1), (dim, 2))
        ]
        sinusoids = nn.Embedding(source_length, dim, init=_sinusoids)
        sinusoids = map_parameters(sinusoids, lambda table: table.changed(trainable=False))
        self.encoder = stack(layers, heads, hidden, sinusoids, decodes=False)
        self.tokens = with_normal_init(nn.Embedding(vocabulary, dim, pad_id=pad_id), init_std)
        learned_positions = nn.Embedding(max_length, dim, init=init.normal(init_std))
        self.decoder = stack(
            decoder_layers, decoder_heads, decoder_hidden, learned_positions, decodes=True
        )
        has_head = task == "generate" and not tied
        self.head = with_normal_init(
            nn.Linear(dim, vocabulary, False) if has_head else None, init_std
        )

    def encode(
        self,
        params: Params,
        source: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        if segments is not None:
            raise ValueError(f"{describe(self)} takes no segments: a row is one recording.")
        x = self._checked_source(source, mask)
        for conv in self.convs:
            x = gelu(conv(params, x))
        return self.encoder(params, x)

    def source_rows(
        self, source: TensorLike, mask: TensorLike | None
    ) -> tuple[jax.Array, None, Shape]:
        """Checks a batch of spectrograms, and flattens its batch axes into one.

        Only lampjax calls this method, during generation.

        Args:
            source: Spectrograms of shape `(..., 2 * source_length, mels)`.
            mask: It must be None.

        Returns:
            The spectrograms with one batch axis, None for their mask, and the shape of the original
            batch axes.
        """
        x = self._checked_source(source, mask)
        return x.value.reshape(math.prod(x.shape[:-2]), *self.source_shape), None, x.shape[:-2]

    def _checked_source(self, source: TensorLike, mask: TensorLike | None) -> Variable:
        if mask is not None:
            raise ValueError(
                f"{describe(self)} takes no mask: its features are padded with silence."
            )
        if (x := as_variable(source)).shape[-2:] != self.source_shape:
            is_swapped = x.shape[-2:] == self.source_shape[::-1]
            repair = (
                "Put the mel bins last: x.swapaxes(-1, -2)" if is_swapped else "Pad or split it"
            )
            raise ShapeError(
                f"{describe(self)} takes features of shape (..., {self.source_shape[0]}, "
                f"{self.source_shape[1]}) but got shape {x.shape}. {repair}."
            )
        return x


def _sinusoids(key: KeyArray, shape: Shape, dtype: DTypeLike) -> Any:
    angles = np.arange(shape[0])[:, None] * np.geomspace(1, 1e-4, shape[1] // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(dtype)


def _attention(ours: str, theirs: str, norm: str) -> dict[str, str]:
    layers = " ".join(f"{theirs}.{x}_proj" for x in ("q", "k", "v", "out"))
    return projections(ours, layers) | {norm: f"{theirs}_layer_norm"}


def _names(stack: str, block: dict[str, str]) -> dict[str, str]:
    block = block | _attention("attn", "self_attn", "norm1")
    block |= {"mlp.layers.0": "fc1", "mlp.layers.1": "fc2"}
    own = {"positions": "embed_positions", "norm": "layer_norm"}
    return under(stack, stack, own | under("blocks.*", "layers.*", block))


_CROSS = _attention("cross_attn", "encoder_attn", "norm2")
FAMILY = Family(
    "whisper",
    Whisper,
    options=[
        options.size("vocab_size", "vocabulary", 51865),
        options.size("max_target_positions", "max_length", 448),
        options.size("max_source_positions", "source_length", 1500),
        options.size("num_mel_bins", "mels", 80),
        options.size("d_model", "dim", 384),
        options.depth("encoder_layers", "layers", 4),
        options.size("encoder_attention_heads", "heads", 6),
        options.size("encoder_ffn_dim", "hidden", 1536),
        options.depth("decoder_layers", "decoder_layers", 4),
        options.size("decoder_attention_heads", "decoder_heads", 6),
        options.size("decoder_ffn_dim", "decoder_hidden", 1536),
        options.fraction("dropout", "dropout", 0.0),
        options.fraction("attention_dropout", "attention_dropout", 0.0),
        options.fraction("activation_dropout", "activation_dropout", 0.0),
        options.activation("activation_function", "activation", "gelu"),
        options.flag("tie_word_embeddings", "tied", True),
        options.fraction("init_std", "init_std", 0.02),
        options.token("decoder_start_token_id", "start_id", 50257),
        options.token("pad_token_id", "pad_id", 50256),
        *map(options.unused, ["encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment"]),
    ],
    names={"tokens": "decoder.embed_tokens", "convs.0": "encoder.conv1", "convs.1": "encoder.conv2"}
    | _names("encoder", {"norm2": "final_layer_norm"})
    | _names("decoder", _CROSS | {"norm3": "final_layer_norm"}),
    architectures={
        "generate": Architecture("WhisperForConditionalGeneration", {"head": "proj_out"}),
        "features": Architecture("WhisperModel"),
    },
    prefix="model.",
    # transformers never applies scale_embedding. The other keys are for training, timestamps and
    # other heads.
    harmless="""
        scale_embedding num_hidden_layers classifier_proj_size use_weighted_layer_sum is_decoder
        median_filter_width mask_time_prob mask_time_length mask_time_min_masks mask_feature_prob
        mask_feature_length mask_feature_min_masks
    """,
    copies={"proj_out.weight": "decoder.embed_tokens.weight"},
)
register(FAMILY)
