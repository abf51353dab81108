"""Attention that builds the whole matrix of bfloat16 scores, for calls that cuDNN cannot take.

Those are mainly calls with dropout or a bias.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.sharding import devices_sharing
from lampjax.kernels.cuda.helpers import for_gpu, recomputing
from lampjax.kernels.cuda.masking import zeroing_padding
from lampjax.kernels.reference.attention import Operands, Options, allowed_pairs, by_group
from lampjax.kernels.reference.capping import capped
from lampjax.kernels.reference.dropout import AttentionDropout

#: With more scores than this on a device, tiled attention is used instead.
_MOST_SCORES = 2**28
#: With more keys than this, the backward pass recomputes the scores, so that only one layer's
#: scores are in memory at a time.
_MOST_KEYS_STORED = 512


def _weights(
    options: Options,
    products: Array,
    bias: Array | None,
    allowed: Array,
    draws: AttentionDropout | None,
) -> Array:
    scores = capped(widened(products) * options.scale, options.cap)
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    scores = jnp.where(allowed, scores, -jnp.inf)
    # XLA fuses a softmax into one kernel only in this exact form. The `where` after the softmax
    # gives zero weights to a query that sees no key.
    weights = jax.nn.softmax(jnp.maximum(scores, jnp.finfo(scores.dtype).min))
    weights = jnp.where(scores == -jnp.inf, 0, weights)
    if draws is not None:
        weights = jnp.where(draws.kept(jnp.arange(scores.shape[3])), weights, 0)
    return weights.astype(products.dtype)


_HALF_WEIGHTS = recomputing("attention's weights", _weights)


def _attend(options: Options, x: Operands) -> Array:
    (q, k, v), rows = zeroing_padding(options, x)[:3], x.q.shape[:3]
    keys = k.shape[2]

    def with_hidden_keys(a: Array, axis: int) -> Array:
        """Pads the keys' axis to a multiple of 8, as tensor cores need. The new keys are masked."""
        shape = [keys if i == axis else n for i, n in enumerate(a.shape)]
        widths = [(0, -keys % 8 if i == axis else 0) for i in range(4)]
        return jnp.pad(jnp.broadcast_to(a, shape), widths)

    k, v = with_hidden_keys(k, 2), with_hidden_keys(v, 2)
    bias = None if x.bias is None else with_hidden_keys(x.bias, 3)
    allowed = with_hidden_keys(allowed_pairs(options, x), 3)
    products = (by_group(q, k) @ k.mT).reshape(*rows, -1)
    weights = _HALF_WEIGHTS(options, products, bias, allowed, x.dropout)
    return (by_group(weights, v) @ v).reshape(*rows, -1)


def _forward(options: Options, x: Operands) -> Array:
    attend = functools.partial(_attend, options)
    return attend(x) if x.k.shape[2] <= _MOST_KEYS_STORED else jax.checkpoint(attend)(x)


def _supports(options: Options, x: Operands) -> bool:
    scores = math.prod(x.q.shape[:3]) * x.k.shape[2]
    fits = scores <= _MOST_SCORES * devices_sharing(x)
    return x.q.dtype == jnp.bfloat16 and x.q.shape[2] > 1 and fits


WHOLE_SCORES = for_gpu("whole scores", forward=_forward, supports=_supports)


def _of_one_query(options: Options, x: Operands) -> Array:
    """Attention as elementwise products and sums, which XLA fuses with their neighbours."""
    q, k, v = map(widened, x[:3] if options.hides_zeros else zeroing_padding(options, x)[:3])
    products = (by_group(q, k)[:, :, :, None] * k[:, :, None]).sum(-1).reshape(*q.shape[:3], -1)
    weights = _weights(options, products, x.bias, allowed_pairs(options, x), x.dropout)
    sums = (by_group(weights, v)[..., None] * v[:, :, None]).sum(-2)
    return sums.reshape(*q.shape[:3], -1).astype(x.q.dtype)


def _is_one_small_query(options: Options, x: Operands) -> bool:
    """Whether the call is so small that launching a GPU kernel takes longer than its work."""
    return x.q.shape[2] == 1 and x.q.size * x.k.shape[2] <= 2**22


ONE_QUERY = for_gpu("one query", forward=_of_one_query, supports=_is_one_small_query)
