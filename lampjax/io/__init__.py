"""Files: Registries as safetensors, and raw or memory-mapped tensors."""

from lampjax.io.raw import from_bytes, load_mapped, load_raw, save_raw
from lampjax.io.weights import load, save

__all__ = ["from_bytes", "load", "load_mapped", "load_raw", "save", "save_raw"]
