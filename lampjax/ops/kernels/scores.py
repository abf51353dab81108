"""Attention weights that read nothing from a hidden key or value.

A weight of zero is not enough for that, since zero times NaN is NaN. So products see zeros in
place of non-finite numbers, and a NaN reaches the scores of the queries that may see it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def finite(x: Array) -> Array:
    """`x` with zeros for its NaNs and infinities."""
    return jnp.where(jnp.isfinite(x), x, 0)


def allowed_keys(mask: Array | None, causal: bool, queries: Array, keys: int) -> Array:
    """Which of the first `keys` the queries at those positions may see."""
    allowed = jnp.arange(keys) <= queries[:, None] if causal else jnp.ones((1, 1), bool)
    return allowed if mask is None else allowed & mask


def split_values(v: Array, hides: bool) -> tuple[Array, Array]:
    """v (..., S, E) made finite, and (..., 1, S) with NaN for the values that were not, else 0."""
    if not hides:
        return v, jnp.zeros((1, 1), v.dtype)
    wide = jnp.promote_types(v.dtype, jnp.float32)
    return finite(v), (lax.stop_gradient(v).astype(wide) * 0).sum(-1)[..., None, :]


def softmax_terms(q: Array, k: Array, spoiled: Array, allowed: Array) -> tuple[Array, Array, Array]:
    """exp(scores - top), top, and the sum of the first: 1 for a query that sees no key."""
    scores = jnp.where(allowed, _scores(q, k) + spoiled, -jnp.inf)
    lowest = jnp.finfo(scores.dtype).min
    top = jnp.maximum(lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf), lowest)
    terms = jnp.exp(scores - top)
    total = terms.sum(-1, keepdims=True)
    return terms, top, jnp.where(total == 0, 1, total)


def _product(q: Array, k: Array) -> Array:
    wide = jnp.promote_types(q.dtype, jnp.float32)
    return jnp.einsum("...td,...sd->...ts", q, k, preferred_element_type=wide)


_scores = jax.custom_jvp(_product)
_scores.defjvps(
    lambda tangent, _, q, k: _product(tangent, finite(k)),
    lambda tangent, _, q, k: _product(finite(q), tangent),
)
