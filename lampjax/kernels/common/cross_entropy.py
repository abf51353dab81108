"""Cross-entropy on logits that are flattened to a matrix.

That is the shape of the product that made them, in which they take less memory.
"""

from jax import Array, lax

from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.cross_entropy import cross_entropies


def _as_rows(_: None, logits: Array, labels: Array, kept: Array) -> Array:
    rows = lax.collapse(logits, 0, logits.ndim - 1)
    return cross_entropies(None, rows, labels.ravel(), kept.ravel()).reshape(labels.shape)


AS_ROWS = Implementation("cross-entropy by rows", None, _as_rows)
