"""Arrays and ragged sequences, cut into batches."""

from lampjax.data.batches import Batches
from lampjax.data.buckets import Buckets

__all__ = ["Batches", "Buckets"]
