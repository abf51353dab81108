"""cuDNN's attention on packed rows, which treats each text as a separate sequence."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lampjax.kernels.cuda import attention
from lampjax.kernels.cuda.masking import zeroing_padding
from lampjax.kernels.reference.attention import Operands, Options, text_starts


def _supports(options: Options, x: Operands) -> bool:
    return (
        options.most_texts is not None
        and x.mask is None
        and (options.causal or options.window is None)
        and attention.suits_cudnn(options, x)
    )


def _trial(options: Options, x: Operands) -> tuple[Options, tuple[Operands]]:
    (_, heads, _, width), groups = x.q.shape, x.k.shape[1]
    length = 330 + x.q.shape[2] % 2
    q: Any = jax.ShapeDtypeStruct((2, 2 if heads == groups else 4, length, width), x.q.dtype)
    k: Any = jax.ShapeDtypeStruct((2, 2, length, width), x.q.dtype)
    segments: Any = jax.ShapeDtypeStruct((2, 1, 1, length), jnp.int32)
    return options._replace(window=options.window and 50), (Operands(q, k, k, segments=segments),)


def _lengths_and_offsets(segments: Array, slots: int) -> tuple[Array, Array]:
    """The lengths (B, slots) and offsets (B, slots + 1) of the texts in `segments` (B, T).

    Both are -1 after a row's last text.
    """
    ranks = text_starts(segments).cumsum(1) - 1
    lengths = (ranks[:, None] == jnp.arange(slots + 1)[None, :, None]).sum(2, dtype=jnp.int32)
    offsets = lengths.cumsum(1, dtype=jnp.int32) - lengths
    return jnp.where(lengths > 0, lengths, -1)[:, :-1], jnp.where(lengths > 0, offsets, -1)


def _by_text(options: Options, x: Operands) -> Array:
    # JAX's public function takes no offsets. If this private import ever fails, the check in
    # `trial.py` fails too, and attention falls back to a dense mask.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    assert x.segments is not None
    assert options.most_texts is not None
    # Padding is zeroed and counts as a text, so that cuDNN writes every row of its results.
    q, k, v = (attention.padded(a.swapaxes(1, 2), 1, 2) for a in zeroing_padding(options, x)[:3])
    # There are two extra text slots. The first is for the token that pads an odd length. The second
    # stays empty, since JAX would otherwise scatter to an index that is out of range.
    segments = attention.padded(x.segments[:, 0, 0], 1, 2)
    lengths, offsets = _lengths_and_offsets(segments, options.most_texts + 2)
    y: Any = cudnn.dot_product_attention(
        *(q, k, v),
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=options.scale,
        mask_type=cudnn.MaskType.PADDING_CAUSAL if options.causal else cudnn.MaskType.PADDING,
        sliding_window_length=options.window,
    )
    return y[:, : x.q.shape[2]].swapaxes(1, 2)


CUDNN_PACKED_ATTENTION = attention.cudnn_implementation(
    "cuDNN's packed attention",
    "cuda",
    _by_text,
    supports=_supports,
    available=lambda: attention.generation() >= 9,
    trial=_trial,
)
