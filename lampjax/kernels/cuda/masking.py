"""Keeps padding out of the results of attention on a GPU.

A masked key gets a weight of zero, but zero times NaN is NaN. So the padding is set to zero first.
A NaN in a key that some queries do see may spread to other queries, which hides no error.
"""

import jax.numpy as jnp

from lampjax.kernels.reference.attention import Operands, Options, allowed_pairs


def is_aligned(options: Options, x: Operands) -> bool:
    """Whether query `i` is at the position of key `i`, as in self-attention with no cache."""
    return x.position is None and options.first == 0 and x.q.shape[2] == x.k.shape[2]


def zeroing_padding(options: Options, x: Operands) -> Operands:
    """`x` with zeros for the keys and values that no query sees, and the queries that see none."""
    aligned = is_aligned(options, x)
    if x.mask is None and x.segments is not None:
        q, k, v = (jnp.where(x.segments.mT != 0, a, 0) for a in x[:3])
        return x._replace(q=q, k=k, v=v)
    if x.mask is None and (aligned or not (options.causal or options.window)):
        return x
    is_simple = options.padded_at_end and (aligned or not options.causal)
    allowed = x.mask if x.mask is not None and is_simple else allowed_pairs(options, x)
    seen = allowed.any(2)
    if seen.shape[1] > 1:  # A key serves a group of heads.
        seen = seen.reshape(len(seen), x.k.shape[1], -1, seen.shape[2]).any(2)
    k, v = (jnp.where(seen[..., None], a, 0) for a in (x.k, x.v))
    return x._replace(q=jnp.where(allowed.any(3, keepdims=True), x.q, 0), k=k, v=v)
