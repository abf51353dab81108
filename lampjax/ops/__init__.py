"""The free functions, a file per family."""

from lampjax.ops.arithmetic import add, divide, multiply, negative, subtract, where
from lampjax.ops.lifting import lift

__all__ = ["add", "divide", "lift", "multiply", "negative", "subtract", "where"]
