"""Implementations in plain JAX that avoid the slow paths of XLA's CPU backend."""
