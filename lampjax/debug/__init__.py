"""Seeing inside a computation: its steps, its activations, and where it goes wrong."""

from lampjax.debug.activations import capture
from lampjax.debug.diagnosis import explain
from lampjax.debug.listing import wengert
from lampjax.debug.overview import summary

__all__ = ["capture", "explain", "summary", "wengert"]
