"""Entries in plain JAX that serve every platform."""
