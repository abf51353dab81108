"""Entries for NVIDIA GPUs."""
