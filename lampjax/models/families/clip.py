"""CLIP: a tower for texts and a tower for images, whose vectors are compared."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax import nn
from lampjax.core.bounds import poison
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Mask, op
from lampjax.core.storage import TensorLike
from lampjax.models.blocks import run_blocks
from lampjax.models.heads import Classifier, Labels
from lampjax.models.hub import options
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import Architecture, Family, projections, register, under
from lampjax.models.model import Model, provenance_of, with_normal_init
from lampjax.models.text import (
    as_ids,
    check_packable,
    given_inputs,
    key_mask,
    real_tokens,
    with_mask_check,
)
from lampjax.nn.containers import Stage
from lampjax.nn.inputs import as_variable, positive, with_rank_of
from lampjax.ops import concatenate, l2_normalize, softmax_cross_entropy
from lampjax.ops.checks import require
from lampjax.ops.packing import positions_in_texts
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe, map_parameters, with_fields
from lampjax.variable import Variable

INIT_STD = 0.02


class CLIPText(Model):
    """CLIP's text encoder, or text tower.

    Call it as `model(params, ids, mask=None)`. `load` builds it for the model type
    `clip_text_model`, and a [`CLIP`][lj.models.CLIP] has one as `model.text`.

    Args:
        vocabulary: The number of different tokens.
        max_length: The largest number of tokens in one text.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each MLP's hidden layer, by default `4 * dim`.
        projection: The length of a text's vector, for the task `"project"`.
        attention_dropout: The dropout rate of the attention weights.
        activation: The activation function of the MLPs.
        eps: The number that each norm adds to the variance.
        end_id: The end token. A text's vector is read from its first occurrence. By default it is
            read from the text's highest id, since CLIP's end token is the last of its vocabulary.
        task: `"features"` for the hidden states, or `"project"` for one vector.

    Examples:
        >>> model = lj.models.CLIPText(50, dim=8, layers=1, heads=2, projection=4, task="project")
        >>> params = jax.eval_shape(model.init, jax.random.key(0))
        >>> jax.eval_shape(model, params, np.array([[3, 1, 49]])).shape
        (1, 4)
    """

    tasks = ("features", "project")
    is_causal: ClassVar[bool] = True

    def __init__(
        self,
        vocabulary: int = 49408,
        max_length: int = 77,
        dim: int = 512,
        layers: int = 12,
        heads: int = 8,
        hidden: int | None = None,
        *,
        projection: int = 512,
        attention_dropout: float = 0.0,
        activation: Stage = options.quick_gelu,
        eps: float = 1e-5,
        end_id: int | None = None,
        task: str = "features",
    ) -> None:
        hidden = 4 * dim if hidden is None else hidden
        super().__init__(given := dict(locals()))
        self.vocabulary, self.end_id = positive(self, "vocabulary", vocabulary), end_id
        self.max_length = positive(self, "max_length", max_length)
        self.tokens = with_normal_init(nn.Embedding(vocabulary, dim), INIT_STD)
        self.positions = with_normal_init(nn.Embedding(max_length, dim), INIT_STD)
        self.blocks = new_blocks(self, given)
        self.norm = nn.LayerNorm(dim, eps)
        self.head = with_normal_init(self.new_head(dim, projection), dim**-0.5)

    def __call__(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Encodes a batch of texts.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. The
                padding must be on the right. By default every token is real.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.

        Returns:
            For the task `"project"`, one vector for each text, of shape `(..., projection)` and not
            normalised. Otherwise the last hidden states, of shape `(..., time, dim)`.

        Raises:
            ShapeError: If a text has more tokens than `max_length`.
            ValueError: If `segments` is given for `"project"`, which returns one vector for a whole
                row.
        """
        check_packable(self, self._task, segments)
        states = self.features(params, ids, mask, segments=segments)
        if self._task == "features":
            return states
        return self.head(params, self.pool(states, ids, mask))

    def features(
        self,
        params: Params,
        ids: TensorLike,
        mask: TensorLike | None = None,
        *,
        segments: TensorLike | None = None,
    ) -> Variable:
        """Runs the encoder without pooling or projecting.

        Args:
            params: The model's weights.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. The
                padding must be on the right. By default every token is real.
            segments: For packed rows, the number of each token's text from 1, with 0 for padding.

        Returns:
            The last hidden states, of shape `(..., time, dim)`.
        """
        ids = as_ids(self, ids, self.max_length, segments)
        positions = np.arange(ids.shape[-1]) if segments is None else positions_in_texts(segments)
        x = self.tokens(params, ids)
        x = with_mask_check(x + with_rank_of(x, self.positions(params, positions)), mask)
        masks = given_inputs(mask=key_mask(real_tokens(self, mask, ids)), segments=segments)
        return self.norm(params, run_blocks(params, self.blocks, x, causal=self.is_causal, **masks))

    def pool(self, states: TensorLike, ids: TensorLike, mask: TensorLike | None = None) -> Variable:
        """Selects the state of each text's end token, which the projection then reads.

        Args:
            states: The result of `features`, of shape `(..., time, dim)`.
            ids: Token ids, as integers of shape `(..., time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. By
                default every token is real.

        Returns:
            One state for each text, of shape `(..., dim)`.

        Raises:
            ValueError: If the model has an `end_id` and a text lacks that token. transformers would
                read the first token instead.
        """
        ids = as_ids(self, ids)
        if self.end_id is not None and self.end_id >= self.vocabulary:
            # `end_id` is outside the vocabulary, so no text contains it. transformers then uses the
            # first token's hidden state.
            return as_variable(states)[..., 0, :]
        return _at_end_token(states, ids, real_tokens(self, mask, ids), self.end_id)

    def new_head(self, dim: int, projection: int) -> Module | None:
        """Builds the projection. Only the constructor calls this method.

        Args:
            dim: The width of the hidden states.
            projection: The length of a text's vector.

        Returns:
            A linear layer, or None if the model needs none for its task.
        """
        return nn.Linear(dim, projection, bias=False) if self._task == "project" else None


@op(name="pool")
def _at_end_token(states: Floats, ids: Index, real: Mask | None, end_id: int | None) -> Array:
    real = jnp.ones(ids.shape, bool) if real is None else real
    rank = jnp.where(real, ids if end_id is None else ids == end_id, 0)
    is_chosen = jnp.arange(ids.shape[-1]) == rank.argmax(-1, keepdims=True)
    chosen = jnp.where(is_chosen[..., None], states, 0).sum(-2)
    if end_id is None:
        return chosen
    complaint = (
        f"CLIP reads a text's vector from its end token, {end_id}, and a text has none. Let the "
        "tokenizer add its special tokens and truncate the text, so that the end token stays."
    )
    return poison(chosen, require(rank.any(-1) | ~real.any(-1), "pool", complaint)[..., None])


class CLIPVision(Model):
    """CLIP's image encoder, or image tower, for square images of one size.

    Call it as `model(params, images)`. `load` builds it for the model type `clip_vision_model`, and
    a [`CLIP`][lj.models.CLIP] has one as `model.image`.

    Args:
        image_size: The side of an image in pixels.
        patch_size: The side of a patch in pixels.
        dim: The width of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        hidden: The width of each MLP's hidden layer, by default `4 * dim`.
        projection: The length of an image's vector, for the task `"project"`.
        channels: The number of channels of an image.
        attention_dropout: The dropout rate of the attention weights.
        activation: The activation function of the MLPs.
        eps: The number that each norm adds to the variance.
        task: `"features"` for the hidden states, or `"project"` for one vector.

    Examples:
        >>> model = lj.models.CLIPVision(8, 4, 8, layers=1, heads=2, projection=4, task="project")
        >>> params = jax.eval_shape(model.init, jax.random.key(0))
        >>> jax.eval_shape(model, params, np.ones((2, 8, 8, 3))).shape
        (2, 4)
    """

    tasks = ("features", "project")
    reads_text = False

    def __init__(
        self,
        image_size: int = 224,
        patch_size: int = 32,
        dim: int = 768,
        layers: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        *,
        projection: int = 512,
        channels: int = 3,
        attention_dropout: float = 0.0,
        activation: Stage = options.quick_gelu,
        eps: float = 1e-5,
        task: str = "features",
    ) -> None:
        hidden = 4 * dim if hidden is None else hidden
        super().__init__(given := dict(locals()))
        self.patches = SquarePatches(given, has_class_token=True)
        self.input_norm = nn.LayerNorm(dim, eps)
        self.blocks = new_blocks(self, given)
        #: Only the class token's state goes through this norm.
        self.pooler = nn.LayerNorm(dim, eps)
        head = nn.Linear(dim, projection, bias=False) if task == "project" else None
        self.head = with_normal_init(head, dim**-0.5)

    def __call__(self, params: Params, images: TensorLike) -> Variable:
        """Encodes a batch of images.

        Args:
            params: The model's weights.
            images: Floats of shape `(..., height, width, channels)`, normalised as the checkpoint
                expects. For a processor of transformers, which puts the channels first, pass
                `np.moveaxis(x, 1, -1)`.

        Returns:
            For the task `"project"`, one vector for each image, of shape `(..., projection)` and
            not normalised. Otherwise the last hidden states, of shape `(..., 1 + patches, dim)`.

        Raises:
            ShapeError: If the images have another size than `image_size`.
        """
        states = self.features(params, images)
        return states if self._task == "features" else self.head(params, self.pool(params, states))

    def features(self, params: Params, images: TensorLike) -> Variable:
        """Runs the encoder without pooling or projecting.

        Args:
            params: The model's weights.
            images: Normalised floats of shape `(..., height, width, channels)`.

        Returns:
            The last hidden states, of shape `(..., 1 + patches, dim)`. The class token's comes
            first, and the patches follow row by row.
        """
        x = self.input_norm(params, self.patches(params, images))
        return run_blocks(params, self.blocks, x)

    def pool(self, params: Params, states: TensorLike) -> Variable:
        """Applies the last norm to the class token's state, which the projection then reads.

        Args:
            params: The model's weights.
            states: The result of `features`, of shape `(..., 1 + patches, dim)`.

        Returns:
            One state for each image, of shape `(..., dim)`.
        """
        return self.pooler(params, as_variable(states)[..., 0, :])


class SquarePatches(Module):
    """Embeds images of one size as tokens (..., patches, dim), with an optional class token."""

    def __init__(self, given: options.Arguments, has_class_token: bool) -> None:
        dim, patch = given["dim"], positive(self, "patch_size", given["patch_size"])
        self.size = (given["image_size"],) * 2
        self.count = positive(self, "the number of patches", (given["image_size"] // patch) ** 2)
        conv = nn.Conv2d(given["channels"], dim, patch, patch, bias=not has_class_token)
        self.conv = with_normal_init(conv, INIT_STD)
        self.class_token = (
            Parameter((dim,), init=init.normal(INIT_STD)) if has_class_token else None
        )
        self.positions = with_normal_init(nn.Embedding(has_class_token + self.count, dim), INIT_STD)

    def __call__(self, params: Params, images: TensorLike) -> Variable:
        x = self.conv(params, images := as_variable(images))
        if (size := images.shape[-3:-1]) != self.size:
            raise ShapeError(f"{describe(self)} takes images of size {self.size} but got {size}.")
        *batch, _, _, dim = x.shape
        x = x.reshape((*batch, self.count, dim))
        if self.class_token is not None:
            first = params[self.class_token].astype(x.dtype).expand((*batch, 1, dim))
            x = concatenate([first, x], -2)
        return x + with_rank_of(x, self.positions(params, np.arange(x.shape[-2])))


def new_blocks(tower: Model, given: options.Arguments) -> list[nn.TransformerBlock]:
    sizes = [given[name] for name in ("dim", "heads", "hidden")]
    named = {name: given[name] for name in ("activation", "eps", "attention_dropout")}
    count = positive(tower, "layers", given["layers"])
    return [with_normal_init(nn.TransformerBlock(*sizes, **named), INIT_STD) for _ in range(count)]


class TwoTowers(Model):
    """The base class of CLIP and SigLIP, which have the towers `image` and `text`.

    For the task "classify" there is only the image tower, and `text` is None.
    """

    tasks = ("match", "features", "classify")
    reads_text = False
    image: Any
    text: Any
    #: The logarithm of the scale that turns cosine similarities into logits.
    log_scale: Parameter

    def __call__(
        self,
        params: Params,
        images: TensorLike,
        ids: TensorLike | None = None,
        mask: TensorLike | None = None,
    ) -> Any:
        """Compares each image with each text, or classifies the images.

        Args:
            params: The model's weights.
            images: Floats of shape `(..., height, width, channels)`, normalised as the checkpoint
                expects. For a processor of transformers, which puts the channels first, pass
                `np.moveaxis(x, 1, -1)`.
            ids: The texts' token ids, of shape `(..., time)`. Leave them out for the task
                `"classify"`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. The
                padding must be on the right. By default every token is real.

        Returns:
            For the task `"match"`, logits of shape `(images, texts)`, which transformers calls
            `logits_per_image`. For `"classify"`, logits of shape `(..., classes)`. For
            `"features"`, the result of `features`.

        Raises:
            TypeError: If `ids` is given to a classifier, or is missing for another task.
        """
        features = self.features(params, images, ids, mask)
        if self._task == "classify":
            return self.head(params, features[..., -self.image.patches.count :, :].mean(-2))
        return features if self._task == "features" else self.logits(params, *features)

    def features(
        self,
        params: Params,
        images: TensorLike,
        ids: TensorLike | None = None,
        mask: TensorLike | None = None,
    ) -> Any:
        """Computes the normalised vectors of the images and of the texts.

        Args:
            params: The model's weights.
            images: Normalised floats of shape `(..., height, width, channels)`.
            ids: The texts' token ids, of shape `(..., time)`. Leave them out for the task
                `"classify"`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. The
                padding must be on the right. By default every token is real.

        Returns:
            The images' vectors and the texts' vectors, each of length 1 and of shape `(...,
            projection)`. transformers calls them `image_embeds` and `text_embeds`. A classifier
            returns the image tower's hidden states instead.
        """
        if self._task == "classify":
            if ids is not None:
                raise TypeError(
                    f'{describe(self)} has no tower for texts under the task "classify". To '
                    'compare images with texts, load it with task="match".'
                )
            return self.image(params, images)
        if ids is None:
            raise TypeError(
                f"{describe(self)} compares images with texts: model(params, images, ids). For "
                "one kind alone, call model.image(params, images) or model.text(params, ids)."
            )
        return l2_normalize(self.image(params, images)), l2_normalize(self.text(params, ids, mask))

    def logits(self, params: Params, images: TensorLike, texts: TensorLike) -> Variable:
        """Compares image vectors with text vectors that you have already computed.

        A logit is the cosine of the two vectors times a learned scale. SigLIP adds a learned bias.

        Args:
            params: The model's weights.
            images: Vectors from `model.image`, of shape `(*image_batch, projection)`. They need not
                be normalised.
            texts: Vectors from `model.text`, of shape `(*text_batch, projection)`.

        Returns:
            Logits of shape `(*image_batch, *text_batch)`, in float32 or wider.
        """
        return _scaled_cosines(images, texts, params[self.log_scale])

    def _logits_of_pairs(self, params: Params, *inputs: TensorLike | None) -> Variable:
        images, texts = self.features(params, *inputs)  # type: ignore[arg-type]
        if images.ndim != 2 or images.shape != texts.shape:
            raise ShapeError(
                f"{describe(self)}: the loss takes a batch of images and a text for each, but got "
                f"batches of shape {images.shape[:-1]} and {texts.shape[:-1]}."
            )
        return self.logits(params, images, texts)

    def _as_classifier(self, tower: Model, labels: Labels) -> None:
        """Makes the model a classifier on the image `tower`, and drops the text tower.

        A classifier never reads the tower's pooler. The pooler stays, frozen, so that `save` can
        write it back.
        """
        pooler = tower.pooler  # type: ignore[attr-defined]
        frozen = pooler and map_parameters(pooler, lambda x: x.changed(trainable=False))
        self.image, self.text = with_fields(tower, pooler=frozen), None
        self.head = with_normal_init(
            Classifier(provenance_of(tower).arguments["dim"], labels), INIT_STD
        )

    def _record_tower_arguments(self, **towers: Model) -> None:
        """Records each tower's arguments, including the defaults, so that `save` can write them."""
        provenance_of(self).arguments |= {
            name: provenance_of(x).arguments for name, x in towers.items()
        }


@op(name="cosines")
def _scaled_cosines(images: Floats, texts: Floats, log_scale: Floats) -> Array:
    # The scale is about 100, so half precision would round the logits to steps of 0.5.
    dtype = jnp.result_type(images, texts, "float32")
    images, texts = (l2_normalize(x.astype(dtype)).value for x in (images, texts))
    return jnp.exp(log_scale.astype(dtype).reshape(())) * jnp.inner(images, texts)


class CLIP(TwoTowers):
    """CLIP, which compares images with texts.

    `model(params, images, ids, mask=None)` returns a logit for each image with each text. A softmax
    over the texts gives zero-shot labels. The default sizes are those of ViT-B/32. `load` builds it
    for the model type `clip`.

    Args:
        image: Arguments for [`CLIPVision`][lj.models.CLIPVision], out of `image_size`,
            `patch_size`, `dim`, `layers`, `heads`, `hidden`, `channels`, `attention_dropout`,
            `activation` and `eps`.
        text: Arguments for [`CLIPText`][lj.models.CLIPText], out of `vocabulary`, `max_length`,
            `dim`, `layers`, `heads`, `hidden`, `attention_dropout`, `activation`, `eps` and
            `end_id`.
        projection: The length of the vectors that both towers return.
        task: `"match"` for the logits, `"features"` for both towers' vectors, or `"classify"` for a
            classifier on the mean of the patches' states, with no text tower.
        labels: The number of classes, or their names. The task `"classify"` needs it, and the
            others refuse it.

    Attributes:
        image: The image tower. `model.image(params, images)` is `get_image_features` in
            transformers. A tower is a model too, so it has `features` and can be saved alone.
        text: The text tower. `model.text(params, ids, mask)` is `get_text_features`.
        log_scale: The logarithm of the factor on the cosines, a scalar Parameter.

    Examples:
        >>> sizes = {"dim": 8, "layers": 1, "heads": 2}
        >>> model = lj.models.CLIP(sizes | {"image_size": 32}, sizes | {"vocabulary": 50}, 4)
        >>> params = jax.eval_shape(model.init, jax.random.key(0))
        >>> ids = np.array([[3, 49], [1, 49], [4, 49]])
        >>> jax.eval_shape(model, params, np.ones((2, 32, 32, 3)), ids).shape
        (2, 3)
    """

    def __init__(
        self,
        image: Mapping[str, Any] = {},
        text: Mapping[str, Any] = {},
        projection: int = 512,
        *,
        task: str = "match",
        labels: Labels | None = None,
    ) -> None:
        super().__init__(locals())
        shared = {"projection": projection, "task": "project" if labels is None else "features"}
        self.image, self.text = CLIPVision(**{**image, **shared}), CLIPText(**{**text, **shared})
        self._record_tower_arguments(image=self.image, text=self.text)
        if labels is None:
            self.log_scale = Parameter((), init=init.constant(math.log(1 / 0.07)))
        else:
            self._as_classifier(self.image, labels)

    def loss(
        self, params: Params, images: TensorLike, ids: TensorLike, mask: TensorLike | None = None
    ) -> Variable:
        """Computes CLIP's contrastive loss on a batch that has a text for each image.

        It averages two cross-entropies: of picking each image's text from the batch, and of picking
        each text's image. transformers returns it with `return_loss=True`.

        Args:
            params: The model's weights.
            images: Normalised floats of shape `(batch, height, width, channels)`.
            ids: The token ids of each image's text, of shape `(batch, time)`.
            mask: True or 1 for real tokens and false or 0 for padding, in the shape of `ids`. The
                padding must be on the right. By default every token is real.

        Returns:
            The loss, a scalar.

        Raises:
            ShapeError: Unless the images and the texts have one batch axis, of the same size.
        """
        logits = self._logits_of_pairs(params, images, ids, mask)
        diagonal = np.arange(len(logits))
        return (
            softmax_cross_entropy(logits, diagonal) + softmax_cross_entropy(logits.T, diagonal)
        ) / 2


def _read_end_id(config: Config) -> dict[str, Any]:
    end_id = config.get("eos_token_id", 49407)
    if type(end_id) is not int or end_id < 0:
        config.malformed("eos_token_id", "one token's id")
    # Early configs wrongly give 2 as the end token's id. transformers then takes the highest id in
    # each text as the end token.
    return {"end_id": None if end_id == 2 else end_id}


def _write_end_id(given: options.Arguments) -> dict[str, Any]:
    return {"eos_token_id": 2 if given["end_id"] is None else given["end_id"]}


def block_options(dim: int, heads: int, activation: str, eps: float) -> list[options.Option]:
    """The options that every tower has. The arguments are their defaults."""
    return [
        options.size("hidden_size", "dim", dim),
        options.depth("num_hidden_layers", "layers", 12),
        options.size("num_attention_heads", "heads", heads),
        options.size("intermediate_size", "hidden", 4 * dim),
        options.fraction("attention_dropout", "attention_dropout", 0.0),
        options.activation("hidden_act", "activation", activation),
        options.fraction("layer_norm_eps", "eps", eps),
        options.fixed("is_decoder", False),
    ]


def image_options(patch_size: int) -> list[options.Option]:
    return [
        options.size("image_size", "image_size", 224),
        options.size("patch_size", "patch_size", patch_size),
        options.size("num_channels", "channels", 3),
    ]


def _tower(key: str, argument: str, rows: Sequence[options.Option]) -> options.Option:
    """The option for one tower. Early configs also have `{key}_dict`, which overrides `key`."""
    usual, overriding = (options.nested(x, argument, rows) for x in (key, f"{key}_dict"))

    def read(config: Config) -> dict[str, Any]:
        arguments = usual.read(config)
        return arguments if config.get(f"{key}_dict") is None else overriding.read(config)

    return options.Option(read, usual.write)


_TEXT_OPTIONS = [
    options.size("vocab_size", "vocabulary", 49408),
    options.size("max_position_embeddings", "max_length", 77),
    options.Option(_read_end_id, _write_end_id),
    *block_options(512, 8, "quick_gelu", 1e-5),
]
_IMAGE_OPTIONS = [*image_options(32), *block_options(768, 12, "quick_gelu", 1e-5)]
_PROJECTION = options.size("projection_dim", "projection", 512)

MLP_NAMES = {"mlp.layers.0": "mlp.fc1", "mlp.layers.1": "mlp.fc2"}
_BLOCK = projections("attn", " ".join(f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")))
_BLOCK |= MLP_NAMES | {"norm1": "layer_norm1", "norm2": "layer_norm2"}
TEXT_NAMES = under("blocks.*", "encoder.layers.*", _BLOCK) | {
    "tokens": "embeddings.token_embedding",
    "positions": "embeddings.position_embedding",
    "norm": "final_layer_norm",
}
IMAGE_NAMES = under("blocks.*", "encoder.layers.*", _BLOCK) | {
    "patches.conv": "embeddings.patch_embedding",
    "patches.positions": "embeddings.position_embedding",
}
_IMAGE_NAMES = IMAGE_NAMES | {
    "patches.class_token": "embeddings.class_embedding",
    "input_norm": "pre_layrnorm",
    "pooler": "post_layernorm",
}
#: The tensor names that only image-text matching uses. The image tower's names are listed
#: separately, because a classifier also has that tower.
_MATCH_NAMES = under("text", "text_model", TEXT_NAMES) | {
    "text.head": "text_projection",
    "image.head": "visual_projection",
    "log_scale": "logit_scale",
}
FAMILY = Family(
    "clip",
    CLIP,
    options=[
        _tower("text_config", "text", _TEXT_OPTIONS),
        _tower("vision_config", "image", _IMAGE_OPTIONS),
        _PROJECTION,
    ],
    names=under("image", "vision_model", _IMAGE_NAMES),
    architectures={
        "match": Architecture("CLIPModel", _MATCH_NAMES),
        "features": Architecture("CLIPModel", _MATCH_NAMES),
        "classify": Architecture("CLIPForImageClassification", {"head": "classifier"}),
    },
    # transformers reads neither `dropout` nor, in a model of two towers, a tower's projection_dim.
    harmless="""
        dropout initializer_factor initializer_range logit_scale_init_value projection_dim
        tie_word_embeddings
    """,
    spare=["*embeddings.position_ids"],
)
register(FAMILY)
register(
    dataclasses.replace(
        FAMILY,
        model_type="clip_text_model",
        model=CLIPText,
        options=[*_TEXT_OPTIONS, _PROJECTION],
        names=TEXT_NAMES,
        architectures={
            "features": Architecture("CLIPTextModel"),
            "project": Architecture("CLIPTextModelWithProjection", {"head": "text_projection"}),
        },
        prefix="text_model.",
    )
)
register(
    dataclasses.replace(
        FAMILY,
        model_type="clip_vision_model",
        model=CLIPVision,
        options=[*_IMAGE_OPTIONS, _PROJECTION],
        names=_IMAGE_NAMES,
        architectures={
            "features": Architecture("CLIPVisionModel"),
            "project": Architecture("CLIPVisionModelWithProjection", {"head": "visual_projection"}),
        },
        prefix="vision_model.",
    )
)
