"""Checkpoints in the formats of transformers, sentence-transformers and PEFT, read and written."""
