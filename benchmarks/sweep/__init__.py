"""Times each layer and heavy op beside PyTorch, on seeded random shapes from real networks.

A family is a module of this package with `CASES`, a list of functions. Each takes a NumPy
generator, draws a shape from it, and returns a `Case`.
"""

FAMILIES = (
    *("norms", "pooling", "linear", "activations", "losses", "attention", "recurrent"),
    *("convolutions", "composites", "reductions"),
)
