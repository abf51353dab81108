"""Layers, a file per family. Each is called as `layer(params, x)`."""

from lampjax.nn.containers import MLP, Residual, Sequential
from lampjax.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from lampjax.nn.dropout import Dropout
from lampjax.nn.embedding import Embedding
from lampjax.nn.linear import Linear, WeightNormLinear
from lampjax.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from lampjax.nn.repeat import Repeat

__all__ = [
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MLP",
    "RMSNorm",
    "Repeat",
    "Residual",
    "Sequential",
    "WeightNormLinear",
]
