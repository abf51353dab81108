"""SigLIP: a CLIP that scores each pair of an image and a text on its own."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.models.blocks import run_blocks
from lampjax.models.families import clip
from lampjax.models.heads import Labels
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Architecture, register, under
from lampjax.models.model import Model, with_normal_init
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import as_variable
from lampjax.ops import softplus
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable


class SigLIPText(clip.CLIPText):
    """SigLIP's text encoder, or text tower.

    Call it as `model(params, ids)`. A text's vector is read from the last position, even if that is
    padding. Published models were trained on texts padded to `max_length` with no mask, so tokenize
    with `padding="max_length"` and pass no mask. `load` builds it for the model type
    `siglip_text_model`.

    Args:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens in one text.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each MLP's hidden layer, by default `4 * dim`.
        projection: The length of a text's vector, by default `dim`.
        **more: The `task`, `attention_dropout`, `activation` and `eps` of
            [`CLIPText`][lj.models.CLIPText]. Here `activation` defaults to GELU's tanh
            approximation, and `eps` to 1e-6. `end_id` is accepted and has no effect.

    Examples:
        >>> model = lj.models.SigLIPText(50, dim=8, layers=1, heads=2, task="project")
        >>> params = jax.eval_shape(model.init, jax.random.key(0))
        >>> jax.eval_shape(model, params, np.array([[3, 1, 4]])).shape
        (1, 8)
    """

    is_causal = False

    def __init__(
        self,
        vocabulary: int = 32000,
        max_length: int = 64,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        *,
        projection: int | None = None,
        **more: Any,
    ) -> None:
        more = {"activation": options.tanh_gelu, "eps": 1e-6, **more}
        sizes = vocabulary, max_length, dim, layers, heads, hidden
        super().__init__(*sizes, projection=dim if projection is None else projection, **more)

    def pool(self, states: TensorLike, ids: TensorLike, mask: TensorLike | None = None) -> Variable:
        """Selects the state at the last position, even if that position is padding.

        Args:
            states: The result of `features`, of shape `(..., time, dim)`.
            ids: Not used. It is accepted so that the call matches CLIP's.
            mask: Not used either.

        Returns:
            One state for each text, of shape `(..., dim)`.
        """
        return as_variable(states)[..., -1, :]

    def new_head(self, dim: int, projection: int) -> Module:
        return nn.Linear(dim, projection)  # transformers has this layer for every task.


class AttentionPooling(Module):
    """Pools states (..., time, dim) by attention from one learned query, followed by an MLP."""

    def __init__(self, given: options.Arguments) -> None:
        dim = given["dim"]
        self.probe = Parameter((1, 1, dim), init=init.normal(clip.INIT_STD))
        self.attention = nn.MultiHeadAttention(dim, given["heads"])
        self.norm = nn.LayerNorm(dim, given["eps"])
        self.mlp = nn.MLP([dim, given["hidden"], dim], given["activation"])

    def __call__(self, params: Params, states: TensorLike) -> Variable:
        *batch, _, dim = as_variable(states).shape
        probe = params[self.probe].reshape((dim,)).expand((*batch, 1, dim))
        x = self.attention(params, probe, states)[..., 0, :]
        return x + self.mlp(params, self.norm(params, x))


class SigLIPVision(Model):
    """SigLIP's image encoder, or image tower, for square images of one size.

    Call it as `model(params, images)`. `load` builds it for the model type `siglip_vision_model`,
    and a [`SigLIP`][lj.models.SigLIP] has one as `model.image`.

    Args:
        image_size: The side of an image in pixels.
        patch_size: The side of a patch in pixels.
        dim: The width of the hidden states, and the length of an image's vector.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each MLP's hidden layer, by default `4 * dim`.
        channels: The number of channels of an image.
        attention_dropout: The dropout rate of the attention weights.
        activation: The activation function of the MLPs, by default GELU's tanh approximation.
        eps: The number that each norm adds to the variance.
        pooler: Whether it has the attention pooling that makes an image's vector. The task
            `"project"` needs it.
        task: `"features"` for the hidden states, or `"project"` for one vector.

    Examples:
        >>> model = lj.models.SigLIPVision(8, 4, dim=8, layers=1, heads=2, task="project")
        >>> params = jax.eval_shape(model.init, jax.random.key(0))
        >>> jax.eval_shape(model, params, np.ones((2, 8, 8, 3))).shape
        (2, 8)
    """

    tasks = ("features", "project")
    reads_text = False

    def __init__(
        self,
        image_size: int = 224,
        patch_size: int = 16,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        *,
        channels: int = 3,
        attention_dropout: float = 0.0,
        activation: Stage = options.tanh_gelu,
        eps: float = 1e-6,
        pooler: bool = True,
        task: str = "features",
    ) -> None:
        hidden = 4 * dim if hidden is None else hidden
        super().__init__(given := dict(locals()))
        self.patches = clip.SquarePatches(given, has_class_token=False)
        self.blocks = clip.new_blocks(self, given)
        self.norm = nn.LayerNorm(dim, eps)
        self.pooler = with_normal_init(AttentionPooling(given) if pooler else None, clip.INIT_STD)
        if task == "project":
            self._check_has_pooler()

    def __call__(self, params: Params, images: TensorLike) -> Variable:
        """Encodes a batch of images.

        Args:
            params: The model's weights.
            images: Floats of shape `(..., height, width, channels)`, normalised as the checkpoint
                expects. For a processor of transformers, which puts the channels first, pass
                `np.moveaxis(x, 1, -1)`.

        Returns:
            For the task `"project"`, one vector for each image, of shape `(..., dim)` and not
            normalised. Otherwise the last hidden states, of shape `(..., patches, dim)`.

        Raises:
            ShapeError: If the images have another size than `image_size`.
        """
        states = self.features(params, images)
        return states if self._task == "features" else self.pool(params, states)

    def features(self, params: Params, images: TensorLike) -> Variable:
        """Runs the encoder without pooling.

        Args:
            params: The model's weights.
            images: Normalised floats of shape `(..., height, width, channels)`.

        Returns:
            The last hidden states of the patches, row by row, of shape `(..., patches, dim)`.
        """
        return self.norm(params, run_blocks(params, self.blocks, self.patches(params, images)))

    def pool(self, params: Params, states: TensorLike) -> Variable:
        """Pools the patches' states into one vector, by attention from a learned query.

        Args:
            params: The model's weights.
            states: The result of `features`, of shape `(..., patches, dim)`.

        Returns:
            One vector for each image, of shape `(..., dim)`.

        Raises:
            ValueError: If the model has no pooler.
        """
        self._check_has_pooler()
        return self.pooler(params, states)

    def _check_has_pooler(self) -> None:
        if self.pooler is None:
            raise ValueError(
                f"{describe(self)} was built without a pooler, or saved with vision_use_head set "
                "to false, so it gives states but no vector for an image."
            )


class SigLIP(clip.TwoTowers):
    """SigLIP, which compares images with texts and scores each pair independently.

    `model(params, images, ids)` returns a logit for each image with each text. The sigmoid of a
    logit is the probability that the text describes the image. For a published model, tokenize with
    `padding="max_length"` and pass no mask, as in its training. `load` builds it for the model type
    `siglip`.

    Args:
        image: Arguments for [`SigLIPVision`][lj.models.SigLIPVision], out of `image_size`,
            `patch_size`, `dim`, `layers`, `heads`, `hidden`, `channels`, `attention_dropout`,
            `activation`, `eps` and `pooler`.
        text: Arguments for [`SigLIPText`][lj.models.SigLIPText], out of `vocabulary`, `max_length`,
            `dim`, `layers`, `heads`, `hidden`, `projection`, `attention_dropout`, `activation` and
            `eps`.
        task: `"match"` for the logits, `"features"` for both towers' vectors, or `"classify"` for a
            classifier on the mean of the patches' states, with no text tower.
        labels: The number of classes, or their names. The task `"classify"` needs it, and the
            others refuse it.

    Attributes:
        image: The image tower. `model.image(params, images)` is `get_image_features` in
            transformers. A tower is a model too, so it has `features` and can be saved alone.
        text: The text tower. `model.text(params, ids)` is `get_text_features`.
        log_scale: The logarithm of the factor on the cosines, a Parameter of shape `(1,)`.
        bias: The number that is added to every logit, a Parameter of shape `(1,)`.

    Raises:
        ValueError: If the text tower's `projection` differs from the image tower's `dim`.

    Examples:
        >>> sizes = {"dim": 8, "layers": 1, "heads": 2}
        >>> model = lj.models.SigLIP(sizes | {"image_size": 32}, sizes | {"vocabulary": 50})
        >>> params = jax.eval_shape(model.init, jax.random.key(0))
        >>> ids = np.array([[3, 1], [4, 1], [5, 1]])
        >>> jax.eval_shape(model, params, np.ones((2, 32, 32, 3)), ids).shape
        (2, 3)
    """

    def __init__(
        self,
        image: Mapping[str, Any] = {},
        text: Mapping[str, Any] = {},
        *,
        task: str = "match",
        labels: Labels | None = None,
    ) -> None:
        super().__init__(locals())
        shared = {"task": "project" if labels is None else "features"}
        self.image = SigLIPVision(**{**image, **shared})
        self.text = SigLIPText(**{**text, **shared})
        self._record_tower_arguments(image=self.image, text=self.text)
        if labels is not None:
            self._as_classifier(self.image, labels)
            return
        if (width := self.text.head.out_features) != (dim := self.image.norm.features):
            raise ValueError(
                f"{describe(self)} cannot compare text vectors of {width} numbers with image "
                f"vectors of {dim}. Set the text's projection (projection_size) to {dim}."
            )
        self.log_scale = Parameter((1,), init=init.constant(math.log(10)))
        self.bias = Parameter((1,), init=init.constant(-10.0))

    def logits(self, params: Params, images: TensorLike, texts: TensorLike) -> Variable:
        return super().logits(params, images, texts) + params[self.bias].reshape(())

    def loss(
        self, params: Params, images: TensorLike, ids: TensorLike, mask: TensorLike | None = None
    ) -> Variable:
        """Computes SigLIP's sigmoid loss on a batch that has a text for each image.

        It is the binary cross-entropy of every image with every text, summed and then divided by
        the batch size. transformers returns it with `return_loss=True`.

        Args:
            params: The model's weights.
            images: Normalised floats of shape `(batch, height, width, channels)`.
            ids: The token ids of each image's text, of shape `(batch, time)`.
            mask: True or 1 for real tokens, in the shape of `ids`. Published models were trained
                without one.

        Returns:
            The loss, a scalar.

        Raises:
            ShapeError: Unless the images and the texts have one batch axis, of the same size.
        """
        logits = self._logits_of_pairs(params, images, ids, mask)
        signs = 2 * np.eye(len(logits), dtype=logits.dtype) - 1
        return softplus(-logits * signs).sum(-1).mean()


def _read_projection(config: Config) -> int:
    return config.size("projection_size", config.size("hidden_size", 768))


_BLOCK_OPTIONS = clip.block_options(768, 12, "gelu_pytorch_tanh", 1e-6)
_TEXT_OPTIONS = [
    options.size("vocab_size", "vocabulary", 32000),
    options.size("max_position_embeddings", "max_length", 64),
    options.plain("projection_size", "projection", _read_projection),
    *_BLOCK_OPTIONS,
]
_IMAGE_OPTIONS = [
    *clip.image_options(16),
    options.flag("vision_use_head", "pooler", True),
    *_BLOCK_OPTIONS,
]
_POOLER = clip.MLP_NAMES | {
    "probe": "probe",
    "attention.out": "attention.out_proj",
    "norm": "layernorm",
    **{
        f"attention.{part}.{entry}": f"attention.in_proj_{entry}"
        for part in ("query", "key", "value")
        for entry in ("weight", "bias")
    },
}
_TEXT_NAMES = clip.TEXT_NAMES | {"head": "head"}
_IMAGE_NAMES = clip.IMAGE_NAMES | {"norm": "post_layernorm"} | under("pooler", "head", _POOLER)
_MATCH_NAMES = under("text", "text_model", _TEXT_NAMES) | {
    "log_scale": "logit_scale",
    "bias": "logit_bias",
}
FAMILY = dataclasses.replace(
    clip.FAMILY,
    model_type="siglip",
    model=SigLIP,
    options=[
        options.nested("text_config", "text", _TEXT_OPTIONS),
        options.nested("vision_config", "image", _IMAGE_OPTIONS),
    ],
    names=under("image", "vision_model", _IMAGE_NAMES),
    architectures={
        "match": Architecture("SiglipModel", _MATCH_NAMES),
        "features": Architecture("SiglipModel", _MATCH_NAMES),
        "classify": Architecture("SiglipForImageClassification", {"head": "classifier"}),
    },
    # PyTorch's MultiheadAttention reads these matrices itself, and never calls their layers.
    unadaptable=["*pooler.attention.*"],
)
register(FAMILY)


def _tower_architectures(name: str, old_prefix: str) -> dict[str, Architecture]:
    """A tower's Architectures. Both tasks use the same transformers class.

    Before transformers 5, the names of that class's tensors began with `old_prefix`.
    """
    return {"features": Architecture(name, prefix=old_prefix), "project": Architecture(name)}


register(
    dataclasses.replace(
        FAMILY,
        model_type="siglip_text_model",
        model=SigLIPText,
        options=_TEXT_OPTIONS,
        names=_TEXT_NAMES,
        architectures=_tower_architectures("SiglipTextModel", "text_model."),
    )
)
register(
    dataclasses.replace(
        FAMILY,
        model_type="siglip_vision_model",
        model=SigLIPVision,
        options=_IMAGE_OPTIONS,
        names=_IMAGE_NAMES,
        architectures=_tower_architectures("SiglipVisionModel", "vision_model."),
    )
)
