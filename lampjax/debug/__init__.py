"""Seeing inside a computation: its steps, its activations, and where it goes wrong."""

from lampjax.debug.activations import capture
from lampjax.debug.diagnosis import explain

__all__ = ["capture", "explain"]
