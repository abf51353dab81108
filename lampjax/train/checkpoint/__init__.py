"""Checkpoints: which run a folder holds, how it is stored, and when it is written."""
