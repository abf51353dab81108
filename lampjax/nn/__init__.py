"""Layers, a file per family. Each is called as `layer(params, x)`."""

from lampjax.nn.attention import KeyValueCache, MultiHeadAttention
from lampjax.nn.containers import MLP, Residual, Sequential
from lampjax.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from lampjax.nn.dropout import Dropout
from lampjax.nn.embedding import Embedding
from lampjax.nn.graph import GraphAttention, GraphConv
from lampjax.nn.linear import Linear, WeightNormLinear
from lampjax.nn.lora import LoRA
from lampjax.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from lampjax.nn.recurrent import GRU, LSTM, RNN
from lampjax.nn.repeat import Repeat
from lampjax.nn.transformer import TransformerBlock

__all__ = [
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "GRU",
    "GraphAttention",
    "GraphConv",
    "GroupNorm",
    "KeyValueCache",
    "LSTM",
    "LayerNorm",
    "Linear",
    "LoRA",
    "MLP",
    "MultiHeadAttention",
    "RMSNorm",
    "RNN",
    "Repeat",
    "Residual",
    "Sequential",
    "TransformerBlock",
    "WeightNormLinear",
]
