"""Models described with no library: plain records that hold their starting weights.

Each side translates these into its own layers, so that all sides compute the same function.
Weights are laid out as (in, out) and HWIO, and images as NHWC.
"""

from dataclasses import dataclass

import numpy as np

record = dataclass(frozen=True, eq=False)


@record
class Linear:
    weight: np.ndarray
    bias: np.ndarray


@record
class Conv:
    """Square, and padded by half its width."""

    weight: np.ndarray
    bias: np.ndarray | None
    stride: int
    groups: int

    @property
    def sizes(self):
        """Input channels, output channels and width."""
        width, _, reads, outputs = self.weight.shape
        return reads * self.groups, outputs, width

    @property
    def padding(self):
        return len(self.weight) // 2


@record
class Relu:
    pass


@record
class Gelu:
    pass


@record
class Upsample:
    """Bilinear, to twice the height and width."""


@record
class MoveChannels:
    """For a library that keeps an image's channels second: moves them last, or back."""

    last: bool


@record
class MaxPool:
    window: int
    stride: int
    padding: int = 0


@record
class Pixels:
    """Bytes as floats from -1 to 1."""


@record
class Flatten:
    pass


@record
class GlobalMean:
    pass


@record
class BatchNorm:
    features: int


@record
class GroupNorm:
    groups: int
    features: int


@record
class LayerNorm:
    features: int


@record
class Skip:
    """The channels of x and then those of body(x), where that is a list of layers."""

    body: list


@record
class Residual:
    """body(x) + shortcut(x), where each is a list of layers."""

    body: list
    shortcut: list


@record
class Recurrent:
    """An "lstm" or a "gru", with gates in PyTorch's order and one bias, on the input's side."""

    cell: str
    weight_ih: np.ndarray
    weight_hh: np.ndarray
    bias: np.ndarray

    @property
    def sizes(self):
        return len(self.weight_ih), len(self.weight_hh)


@record
class Table:
    weight: np.ndarray


@record
class Block:
    """Attention and then a GELU network, each with a layer norm and inside a residual."""

    heads: int
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    up: Linear
    down: Linear


@record
class Transformer:
    """Causal, with each norm before its branch. Its output layer is its token table."""

    tokens: np.ndarray
    positions: np.ndarray
    blocks: list[Block]
    tanh_gelu: bool = False


@record
class Encoder:
    """BERT and a classifier. The id 0 is padding, which comes last. Each norm follows its sum."""

    tokens: np.ndarray
    positions: np.ndarray
    #: A table of one row, since every token is of the first type.
    token_types: np.ndarray
    blocks: list[Block]
    pooler: Linear
    head: Linear
    dropout: float
