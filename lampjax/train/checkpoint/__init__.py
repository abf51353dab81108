"""Checkpoints: their format, when they are written, and how a run is recognised and resumed."""
