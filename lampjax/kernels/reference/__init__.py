"""Each kernel's formula in plain JAX, for any input, device and transform.

These are what runs when no implementation applies, and what the tests compare implementations with.
"""
