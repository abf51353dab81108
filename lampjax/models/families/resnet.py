"""ResNet."""

from collections.abc import Sequence

import numpy as np

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.core.types import NumpyArray
from lampjax.models.heads import Classifier, Labels
from lampjax.models.hub import options
from lampjax.models.hub.config import MAX_LAYERS
from lampjax.models.hub.family import Architecture, Family, register, under
from lampjax.models.hub.weights import locations_of
from lampjax.models.model import Model
from lampjax.nn.inputs import positive, with_one_batch_axis
from lampjax.ops import max_pool2d
from lampjax.params import Module, Params, init
from lampjax.params.module import map_parameters
from lampjax.variable import Variable


class ConvNorm(Module):
    """A convolution, padded so that only its stride changes the size, and then BatchNorm."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> None:
        conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
        start = init.normal((2 / (out_channels * kernel**2)) ** 0.5)
        self.conv = map_parameters(conv, lambda weight: weight.changed(init=start))
        self.norm = nn.BatchNorm(out_channels)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        return self.norm(params, self.conv(params, x))


class ResidualBlock(Module):
    """relu(shortcut(x) + layers(x)), with a ReLU between the layers."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, bottleneck: bool, stride_first: bool
    ) -> None:
        if bottleneck:
            first, second = (stride, 1) if stride_first else (1, stride)
            self.layers = [
                ConvNorm(in_channels, out_channels // 4, 1, first),
                ConvNorm(out_channels // 4, out_channels // 4, 3, second),
                ConvNorm(out_channels // 4, out_channels, 1),
            ]
        else:
            self.layers = [
                ConvNorm(in_channels, out_channels, 3, stride),
                ConvNorm(out_channels, out_channels, 3),
            ]
        keeps_shape = in_channels == out_channels and stride == 1
        self.shortcut = None if keeps_shape else ConvNorm(in_channels, out_channels, 1, stride)

    def __call__(self, params: Params, x: Variable) -> Variable:
        y = x
        for layer in self.layers[:-1]:
            y = layer(params, y).relu()
        y = self.layers[-1](params, y)
        return (y + (x if self.shortcut is None else self.shortcut(params, x))).relu()


class ResNet(Model):
    """ResNet, a convolutional classifier for images of any size.

    Call it as `model(params, images)`. The defaults are those of ResNet-50. `load` builds it for
    the model type `resnet`, and for timm's `resnet18` to `resnet152`.

    Args:
        labels: The number of classes, or their names. The task `"features"` ignores it.
        depths: The number of blocks in each stage. Each stage after the first halves the height and
            the width.
        widths: The number of output channels of each stage.
        bottleneck: Whether a block has a 1 x 1, a 3 x 3 and a 1 x 1 convolution, instead of two 3 x
            3 convolutions.
        channels: The number of channels of an image.
        stem: The number of output channels of the first, 7 x 7 convolution.
        downsample_first: Whether the first stage also halves the height and the width.
        stride_first: Whether a bottleneck block has its stride in its first 1 x 1 convolution,
            instead of its 3 x 3 convolution.
        task: `"classify"` for logits, or `"features"` for one vector for each image.

    Raises:
        ValueError: If `depths` and `widths` have different lengths.

    Examples:
        >>> model = lj.models.ResNet(10, depths=[1], widths=[4], stem=4, bottleneck=False)
        >>> jax.jit(model)(model.init(jax.random.key(0)), np.ones((2, 16, 16, 3))).shape
        (2, 10)
    """

    tasks = ("classify", "features")
    reads_text = False
    block_pattern = "stages.*.*"

    def __init__(
        self,
        labels: Labels | None = 1000,
        depths: Sequence[int] = (3, 4, 6, 3),
        widths: Sequence[int] = (256, 512, 1024, 2048),
        *,
        bottleneck: bool = True,
        channels: int = 3,
        stem: int = 64,
        downsample_first: bool = False,
        stride_first: bool = False,
        task: str = "classify",
    ) -> None:
        labels = None if task == "features" else labels
        super().__init__(locals())
        if len(depths) != len(widths):
            raise ValueError(f"ResNet needs a width for each depth but got {depths} and {widths}.")
        self.stem = ConvNorm(channels, stem, 7, 2)
        self.stages, in_channels = [], stem
        for i, (depth, width) in enumerate(zip(depths, widths, strict=True)):
            blocks = []
            for j in range(positive(self, "a depth", depth)):
                stride = 2 if j == 0 and (i > 0 or downsample_first) else 1
                blocks.append(ResidualBlock(in_channels, width, stride, bottleneck, stride_first))
                in_channels = width
            self.stages.append(nn.Sequential(*blocks))
        self.head = None if self._labels is None else Classifier(in_channels, self._labels)

    def __call__(self, params: Params, images: TensorLike) -> Variable:
        """Classifies a batch of images, or for the task `"features"` computes their vectors.

        Args:
            params: The model's weights.
            images: Floats of shape `(..., height, width, channels)`, normalised as the checkpoint
                expects. For a processor of transformers, which puts the channels first, pass
                `np.moveaxis(x, 1, -1)`.

        Returns:
            Logits of shape `(..., classes)`, or features of shape `(..., widths[-1])`.
        """
        features = self.features(params, images)
        return features if self._task == "features" else self.head(params, features)

    def features(self, params: Params, images: TensorLike) -> Variable:
        """Runs the model without its classifier.

        Args:
            params: The model's weights.
            images: Normalised floats of shape `(..., height, width, channels)`.

        Returns:
            The last stage's output averaged over the image, of shape `(..., widths[-1])`.
        """
        x = self.stem(params, images).relu()
        x = with_one_batch_axis(lambda x: max_pool2d(x, 3, stride=2, padding=1), x, 3)
        for stage in self.stages:
            x = stage(params, x)
        return x.mean((-3, -2))


def _batch_counts(model: ResNet) -> dict[str, NumpyArray]:
    """A zero `num_batches_tracked` for each BatchNorm, since transformers expects that tensor.

    PyTorch reads the count only in a BatchNorm that has no momentum.
    """
    locations = locations_of(model, FAMILY, FAMILY.architecture(model.task).names)
    norms = (
        location.tensor for name, location in locations.items() if name.endswith(".running_mean")
    )
    prefix = FAMILY.prefix_for(model.task)
    return {prefix + x.replace("running_mean", "num_batches_tracked"): np.array(0) for x in norms}


_PAIR = {"conv": "convolution", "norm": "normalization"}
_BLOCK = under("layers.*", "layer.*", _PAIR) | under("shortcut", "shortcut", _PAIR)
FAMILY = Family(
    "resnet",
    ResNet,
    options=[
        options.plain("depths", "depths", lambda c: c.sizes("depths", [3, 4, 6, 3], MAX_LAYERS)),
        options.plain(
            "hidden_sizes", "widths", lambda c: c.sizes("hidden_sizes", [256, 512, 1024, 2048])
        ),
        options.Option(
            lambda c: {"bottleneck": c.choice("layer_type", "bottleneck", "basic") != "basic"},
            lambda given: {"layer_type": "bottleneck" if given["bottleneck"] else "basic"},
        ),
        options.size("num_channels", "channels", 3),
        options.size("embedding_size", "stem", 64),
        options.flag("downsample_in_first_stage", "downsample_first", False),
        options.flag("downsample_in_bottleneck", "stride_first", False),
        options.fixed("hidden_act", "relu"),
    ],
    names=under("stem", "embedder.embedder", _PAIR)
    | under("stages.*.*", "encoder.stages.*.layers.*", _BLOCK),
    architectures={
        "classify": Architecture("ResNetForImageClassification", {"head": "classifier.1"}),
        "features": Architecture("ResNetModel ResNetBackbone"),
    },
    prefix="resnet.",
    harmless="is_decoder out_features out_indices stage_names tie_word_embeddings",
    spare=["*.normalization.num_batches_tracked"],
    fillers=_batch_counts,
)
register(FAMILY)
