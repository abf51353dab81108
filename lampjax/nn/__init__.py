"""Layers, a file per family. Each is called as `layer(params, x)`."""

from lampjax.nn.linear import Linear
from lampjax.nn.repeat import Repeat

__all__ = ["Linear", "Repeat"]
