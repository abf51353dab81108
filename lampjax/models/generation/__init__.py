"""Generating tokens, for any model that can decode from a cache."""

from lampjax.models.generation.decoder import Decoder, EncoderDecoder
from lampjax.models.generation.rules import Rules

__all__ = ["Decoder", "EncoderDecoder", "Rules"]
