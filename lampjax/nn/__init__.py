"""The layers of neural networks.

Every layer is called as `layer(params, x)`, where `params` is the Registry of the whole model, or
the Scope of a training pass. Features come last, so images are `(..., height, width, channels)`.
Any number of batch axes may lead, or none. Defaults, such as epsilons, momentum and the scale of
the starting weights, are PyTorch's.

An input of the wrong shape raises `ShapeError` with the layer's name and both shapes. A layer with
half-precision weights computes in that dtype, and takes its statistics in float32.
"""

from lampjax.nn.attention import MultiHeadAttention
from lampjax.nn.cache import KeyValueCache
from lampjax.nn.cells import GRUCell, LSTMCell
from lampjax.nn.containers import MLP, GatedMLP, Residual, Sequential
from lampjax.nn.convolution import Conv1d, Conv2d, Conv3d, ConvTranspose2d
from lampjax.nn.dropout import Dropout, DropPath
from lampjax.nn.embedding import Embedding
from lampjax.nn.ensemble import Ensemble
from lampjax.nn.experts import Experts
from lampjax.nn.graph import GraphAttention, GraphConv
from lampjax.nn.linear import Linear, WeightNormLinear
from lampjax.nn.lora import LoRA
from lampjax.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from lampjax.nn.recurrent import GRU, LSTM, RNN
from lampjax.nn.repeat import Repeat
from lampjax.nn.rotary import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rotary,
    YarnScaling,
)
from lampjax.nn.transformer import DecoderBlock, TransformerBlock
from lampjax.nn.tree import TreeLSTM
from lampjax.nn.upsample import Upsample

__all__ = [
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "DecoderBlock",
    "DropPath",
    "Dropout",
    "DynamicScaling",
    "Embedding",
    "Ensemble",
    "Experts",
    "GRU",
    "GRUCell",
    "GatedMLP",
    "GraphAttention",
    "GraphConv",
    "GroupNorm",
    "KeyValueCache",
    "LSTM",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "LinearScaling",
    "Llama3Scaling",
    "LoRA",
    "LongRopeScaling",
    "MLP",
    "MultiHeadAttention",
    "RMSNorm",
    "RNN",
    "Repeat",
    "Residual",
    "Rotary",
    "Sequential",
    "TransformerBlock",
    "TreeLSTM",
    "Upsample",
    "WeightNormLinear",
    "YarnScaling",
]
