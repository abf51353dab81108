"""Scaled dot-product attention."""

import jax.numpy as jnp
from jax import Array

from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Mask, op
from lampjax.ops.kernels.attention import attend
from lampjax.ops.kernels.products import promoted


@op
def attention(
    q: Floats, k: Floats, v: Floats, *, mask: Mask | None = None, causal: bool = False
) -> Array:
    """softmax(q @ k.T / sqrt(D)) @ v for each head.

    q (B, T, H, D), k (B, S, G, D) and v (B, S, G, E) give (B, T, H, E). Head h reads key and value
    head h // (H / G). `mask` broadcasts to (B, H, T, S) and is true where a query may attend;
    `causal` also hides key j from query i when j > i. Nothing is read from a hidden key or value,
    not even a NaN, and a query with no key gives zeros.

    >>> q = k = np.zeros((1, 3, 1, 4))
    >>> v = np.array([1.0, 3.0, 8.0]).reshape(1, 3, 1, 1)
    >>> lj.attention(q, k, v, causal=True).numpy().ravel()
    array([1., 2., 4.], dtype=float32)
    """
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[::3] == k.shape[::3]
        and k.shape[:3] == v.shape[:3]
        and 0 not in k.shape[2:]
    ):
        raise ShapeError("q must be (B, T, H, D), k (B, S, G, D) and v (B, S, G, E).")
    batch, queries, heads, _ = q.shape
    if heads % k.shape[2]:
        raise ShapeError(f"{heads} query heads do not divide among {k.shape[2]} key heads.")
    if mask is not None:
        full = (batch, heads, queries, k.shape[1])
        if mask.ndim > 4 or any(
            got not in (1, want) for got, want in zip(mask.shape[::-1], full[::-1], strict=False)
        ):
            raise ShapeError(
                f"mask must broadcast to (B, H, T, S) = {full}. "
                "For padding given as (B, S), pass mask[:, None, None, :]."
            )
        mask = jnp.expand_dims(mask, range(4 - mask.ndim))
    q, k, v = promoted(q, k, v)
    return attend(q, k, v, mask, bool(causal))
