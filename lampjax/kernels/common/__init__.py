"""Implementations in plain JAX that are shared between platforms."""
