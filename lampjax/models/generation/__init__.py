"""Generating tokens, for any model that can decode from a cache."""

from lampjax.models.generation.decoder import Decoder, EncoderDecoder
from lampjax.models.generation.options import GenerationOptions
from lampjax.models.generation.rules import Rules
from lampjax.models.generation.samples import Completion

__all__ = ["Completion", "Decoder", "EncoderDecoder", "GenerationOptions", "Rules"]
