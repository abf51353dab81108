"""How attention on a GPU keeps padding out of its results.

Its products give a hidden key no weight, through which a NaN would pass. So padding is zeroed
first. A NaN in a key that some query does see may reach other queries too, which is still loud.
"""

import jax.numpy as jnp
from jax import Array

from lampjax.kernels.reference.attention import Operands, Options, allowed_keys, first_place


def allowed_pairs(options: Options, x: Operands) -> Array:
    """Which keys each query may see. It broadcasts to (B, H, T, S)."""
    places = first_place(options, x) + jnp.arange(x.q.shape[2])
    return allowed_keys(options, x.mask, places, jnp.arange(x.k.shape[2]))


def zeroing_padding(options: Options, x: Operands) -> Operands:
    """`x` with zeros for the keys and values that no query sees, and the queries that see none."""
    is_square = x.position is None and options.first == 0 and x.q.shape[2] == x.k.shape[2]
    if x.mask is None and (is_square or not (options.causal or options.window)):
        return x
    is_simple = options.padded_at_end and (is_square or not options.causal)
    allowed = x.mask if x.mask is not None and is_simple else allowed_pairs(options, x)
    seen = allowed.any(2)
    if seen.shape[1] > 1:  # A key serves a group of heads.
        seen = seen.reshape(len(seen), x.k.shape[1], -1, seen.shape[2]).any(2)
    k, v = (jnp.where(seen[..., None], a, 0) for a in (x.k, x.v))
    return x._replace(q=jnp.where(allowed.any(3, keepdims=True), x.q, 0), k=k, v=v)
