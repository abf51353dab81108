"""Converting models from and to Flax, and exporting them to StableHLO and ONNX."""

from lampjax.interop.exporting import export
from lampjax.interop.flax import from_flax, to_flax

__all__ = ["export", "from_flax", "to_flax"]
