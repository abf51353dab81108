"""Seeing inside a computation: its steps, its activations, and where it goes wrong."""

from lampjax.debug.capture import capture
from lampjax.debug.explain import explain
from lampjax.debug.summary import summary
from lampjax.debug.wengert import wengert

__all__ = ["capture", "explain", "summary", "wengert"]
