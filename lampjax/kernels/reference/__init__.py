"""Each kernel's formula in plain JAX, for any input, device and transform."""
