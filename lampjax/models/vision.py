"""ResNet."""

from collections.abc import Sequence

from lampjax import nn
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import positive, with_one_batch_axis
from lampjax.ops import max_pool2d
from lampjax.params import Module, Params, init
from lampjax.params.module import describe, map_parameters
from lampjax.variable import Variable


class ConvNorm(Module):
    """A convolution that keeps the size but for its stride, then BatchNorm."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> None:
        conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
        start = init.normal((2 / (out_channels * kernel**2)) ** 0.5)
        self.conv = map_parameters(conv, lambda weight: weight.changed(init=start))
        self.norm = nn.BatchNorm(out_channels)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        return self.norm(params, self.conv(params, x))


class Block(Module):
    """relu(shortcut(x) + layers(x)), with a ReLU between the layers."""

    def __init__(
        self, reads: int, writes: int, stride: int, bottleneck: bool, stride_first: bool
    ) -> None:
        if bottleneck:
            first, second = (stride, 1) if stride_first else (1, stride)
            self.layers = [
                ConvNorm(reads, writes // 4, 1, first),
                ConvNorm(writes // 4, writes // 4, 3, second),
                ConvNorm(writes // 4, writes, 1),
            ]
        else:
            self.layers = [ConvNorm(reads, writes, 3, stride), ConvNorm(writes, writes, 3)]
        keeps_shape = reads == writes and stride == 1
        self.shortcut = None if keeps_shape else ConvNorm(reads, writes, 1, stride)

    def __call__(self, params: Params, x: Variable) -> Variable:
        y = x
        for layer in self.layers[:-1]:
            y = layer(params, y).relu()
        y = self.layers[-1](params, y)
        return (y + (x if self.shortcut is None else self.shortcut(params, x))).relu()


class Classifier(nn.Linear):
    """A Linear that knows what its outputs are called."""

    def __init__(self, in_features: int, labels: Sequence[str]) -> None:
        super().__init__(in_features, len(labels))
        self.labels = tuple(labels)


class ResNet(Module):
    """An image classifier: images (..., height, width, channels) give logits (..., classes).

    The defaults are ResNet-50's. `classes` is their number or their names, which become
    `model.head.labels`; with None there are only `features`. Each stage after the first halves the
    image, and with `downsample_first` so does the first. A bottleneck block strides in its 3 x 3
    convolution, or with `stride_first` in the 1 x 1 before it.

    >>> model = lj.models.ResNet(10, depths=[1], widths=[4], stem=4, bottleneck=False)
    >>> jax.jit(model)(model.init(jax.random.key(0)), np.ones((2, 16, 16, 3))).shape
    (2, 10)
    """

    def __init__(
        self,
        classes: int | Sequence[str] | None = 1000,
        depths: Sequence[int] = (3, 4, 6, 3),
        widths: Sequence[int] = (256, 512, 1024, 2048),
        *,
        bottleneck: bool = True,
        channels: int = 3,
        stem: int = 64,
        downsample_first: bool = False,
        stride_first: bool = False,
    ) -> None:
        if len(depths) != len(widths):
            raise ValueError(f"ResNet needs a width for each depth but got {depths} and {widths}.")
        self.stem = ConvNorm(channels, stem, 7, 2)
        self.stages, reads = [], stem
        for i, (depth, width) in enumerate(zip(depths, widths, strict=True)):
            blocks = []
            for j in range(positive(self, "a depth", depth)):
                stride = 2 if j == 0 and (i > 0 or downsample_first) else 1
                blocks.append(Block(reads, width, stride, bottleneck, stride_first))
                reads = width
            self.stages.append(nn.Sequential(*blocks))
        self.head: nn.Linear | None = None
        if isinstance(classes, Sequence):
            self.head = Classifier(reads, classes)
        elif classes is not None:
            self.head = nn.Linear(reads, classes)

    def __call__(self, params: Params, images: TensorLike) -> Variable:
        if self.head is None:
            raise ValueError(
                f"{describe(self)} was built or saved without a classifier. Use model.features."
            )
        return self.head(params, self.features(params, images))

    def features(self, params: Params, images: TensorLike) -> Variable:
        """The last stage's output averaged over the image, (..., widths[-1])."""
        x = self.stem(params, images).relu()
        x = with_one_batch_axis(lambda x: max_pool2d(x, 3, stride=2, padding=1), x, 3)
        for stage in self.stages:
            x = stage(params, x)
        return x.mean((-3, -2))
