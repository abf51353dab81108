"""The arithmetic behind the ops, on plain JAX arrays. Ops check arguments, and kernels trust them.

This file is the table of all kernels. Each has a *reference*, which is its formula in plain JAX,
and faster *implementations*, listed best first. Those are in these folders:

- `common/`: plain JAX, shared between platforms.
- `cpu/`: plain JAX, written for XLA's CPU backend.
- `cuda/`: plain JAX and calls to cuDNN, for NVIDIA GPUs.
- `native/`: C++ for CPUs.

Throughout, `g` is the gradient of a kernel's result (its cotangent), and in a backward pass `of_x`
is the gradient of `x`. To *widen* is to convert half precision to float32.
"""

import functools

from lampjax.kernels.common.attention import TILES, TILES_IN_CACHE
from lampjax.kernels.common.cross_entropy import AS_ROWS
from lampjax.kernels.common.experts import EXPERTS_IN_BLOCKS, GROUPS_IN_BLOCKS
from lampjax.kernels.common.gating import RECOMPUTED_GATE
from lampjax.kernels.common.integers import WIDENED_LATE
from lampjax.kernels.common.linear_cross_entropy import TILES_OF_CLASSES
from lampjax.kernels.common.pooling import MASKED_MAXIMUM, MASKED_SUM
from lampjax.kernels.common.recurrence import ONE_PRODUCT_A_STEP
from lampjax.kernels.cpu.convolution import (
    CONVOLUTION,
    NATIVE_CONVOLUTION,
    NATIVE_TRANSPOSED_CONVOLUTION,
    TRANSPOSED_CONVOLUTION,
)
from lampjax.kernels.cpu.cross_entropy import logits_then
from lampjax.kernels.cpu.integers import WIDENED_IN_TILES
from lampjax.kernels.cpu.pooling import maximum_by_axes, sum_by_axes
from lampjax.kernels.cpu.products import BFLOAT16_PRODUCT, NARROW_PRODUCT
from lampjax.kernels.cpu.rows import BFLOAT16_ROWS, PREFETCHED_ROWS
from lampjax.kernels.cuda.activations import GATE_FROM_INPUTS, RECOMPUTED_ACTIVATION
from lampjax.kernels.cuda.adapters import BFLOAT16_DOWN, BFLOAT16_UP
from lampjax.kernels.cuda.attention import CUDNN_ATTENTION
from lampjax.kernels.cuda.batch_norm import HALF_RESCALING, ONE_PASS_MOMENTS
from lampjax.kernels.cuda.cache import CUDNN_CACHE
from lampjax.kernels.cuda.convolution import CONVOLUTION_OVER_CELLS, GRADIENT_IN_THE_KERNELS_LAYOUT
from lampjax.kernels.cuda.cross_entropy import ALL_LOGITS, HALF_LOGITS, LARGE_TILES
from lampjax.kernels.cuda.integers import INTEGERS_WITH_ONE_ROW
from lampjax.kernels.cuda.normalization import HALF_GROUP_NORM, HALF_NORM
from lampjax.kernels.cuda.packed_attention import CUDNN_PACKED_ATTENTION as CUDNN_PACKED_ATTENTION
from lampjax.kernels.cuda.pooling import MASKED_ON_A_GPU, MAXIMUM_BY_PLACE
from lampjax.kernels.cuda.products import (
    GRADIENTS_ADDED_IN_TURN,
    PADDED_PRODUCT,
    PRODUCT_OF_ONE_ROW,
)
from lampjax.kernels.cuda.recurrence import UNROLLED_RECURRENCE
from lampjax.kernels.cuda.unfused_attention import ONE_QUERY, WHOLE_SCORES
from lampjax.kernels.dispatch import Kernel
from lampjax.kernels.native.affine import NATIVE_AFFINE
from lampjax.kernels.native.alignment import NATIVE_ALIGNMENT
from lampjax.kernels.native.attention import NATIVE_ATTENTION
from lampjax.kernels.native.batch_norm import NATIVE_MOMENTS, NATIVE_RESCALING
from lampjax.kernels.native.cache import NATIVE_CACHE, NATIVE_WRITE
from lampjax.kernels.native.contraction import NATIVE_EINSUM, NATIVE_MATMUL
from lampjax.kernels.native.cross_entropy import NATIVE_CROSS_ENTROPY, NATIVE_TILES
from lampjax.kernels.native.elementwise import NATIVE_ACTIVATION, NATIVE_GATE, NATIVE_LOSSES
from lampjax.kernels.native.experts import NATIVE_GROUPS, SORTED_EXPERTS
from lampjax.kernels.native.integers import NATIVE_INTEGERS
from lampjax.kernels.native.normalization import NATIVE_GROUP_NORM, NATIVE_NORM
from lampjax.kernels.native.pooling import NATIVE_MAXIMUM, NATIVE_SUM
from lampjax.kernels.native.product import FEW_OUTPUTS, MEDIUM_PRODUCT, SHORT_PRODUCT
from lampjax.kernels.native.recurrence import NATIVE_RECURRENCE
from lampjax.kernels.native.reduction import NATIVE_REDUCTION, summed_by
from lampjax.kernels.native.resampling import NATIVE_RESAMPLING
from lampjax.kernels.native.rows import NATIVE_LOOKUP, NATIVE_SUMS_BY_INDEX
from lampjax.kernels.native.rowwise import NATIVE_COSINES, NATIVE_SCALING
from lampjax.kernels.native.sums import NATIVE_RUNNING_SUMS
from lampjax.kernels.native.trees import NATIVE_TREES
from lampjax.kernels.reference import (
    activations,
    adapters,
    alignment,
    attention,
    batch_norm,
    cache,
    convolution,
    cross_entropy,
    experts,
    gating,
    integers,
    losses,
    normalization,
    pooling,
    products,
    recurrence,
    resampling,
    rows,
    rowwise,
    sums,
    trees,
)

activate = Kernel(activations.activate, RECOMPUTED_ACTIVATION, NATIVE_ACTIVATION)
adapter_down = Kernel(adapters.adapter_down, BFLOAT16_DOWN)
adapter_up = Kernel(adapters.adapter_up, BFLOAT16_UP)
affine: Kernel = Kernel(
    functools.partial(products.affine, lambda *arguments: product(*arguments)),
    NATIVE_AFFINE,
)
attend = Kernel(
    attention.attend,
    CUDNN_PACKED_ATTENTION,
    CUDNN_ATTENTION,
    WHOLE_SCORES,
    ONE_QUERY,
    CUDNN_CACHE,
    NATIVE_CACHE,
    NATIVE_ATTENTION,
    TILES_IN_CACHE,
    TILES,
)
tree_lstm = Kernel(trees.tree_lstm, NATIVE_TREES)
convolve = Kernel(
    convolution.convolve,
    CONVOLUTION_OVER_CELLS,
    GRADIENT_IN_THE_KERNELS_LAYOUT,
    NATIVE_CONVOLUTION,
    CONVOLUTION,
)
convolve_transposed = Kernel(
    convolution.convolve_transposed, NATIVE_TRANSPOSED_CONVOLUTION, TRANSPOSED_CONVOLUTION
)
cosines = Kernel(rowwise.cosines, NATIVE_COSINES)
cross_entropies = Kernel(cross_entropy.cross_entropies, HALF_LOGITS, NATIVE_CROSS_ENTROPY, AS_ROWS)
einsum = Kernel(products.einsum, NATIVE_EINSUM)
entry_losses = Kernel(losses.entry_losses, NATIVE_LOSSES)
gated = Kernel(gating.gated, GATE_FROM_INPUTS, NATIVE_GATE, RECOMPUTED_GATE)
grouped_product = Kernel(experts.grouped_product, NATIVE_GROUPS, GROUPS_IN_BLOCKS)
integer_product = Kernel(
    integers.integer_product, INTEGERS_WITH_ONE_ROW, NATIVE_INTEGERS, WIDENED_IN_TILES, WIDENED_LATE
)
linear_cross_entropies = Kernel(
    cross_entropy.linear_cross_entropies,
    ALL_LOGITS,
    LARGE_TILES,
    logits_then(affine, cross_entropies),
    NATIVE_TILES,
    TILES_OF_CLASSES,
)
log_likelihoods = Kernel(alignment.log_likelihoods, NATIVE_ALIGNMENT)
look_up = Kernel(rows.look_up, NATIVE_LOOKUP)
matmul = Kernel(products.matmul, NATIVE_MATMUL)
mix_experts = Kernel(experts.mix_experts, SORTED_EXPERTS, EXPERTS_IN_BLOCKS)
moments = Kernel(batch_norm.moments, ONE_PASS_MOMENTS, NATIVE_MOMENTS)
normalize = Kernel(normalization.normalize, HALF_NORM, NATIVE_NORM)
normalize_groups = Kernel(normalization.normalize_groups, HALF_GROUP_NORM, NATIVE_GROUP_NORM)
pass_on = Kernel(products.pass_on, GRADIENTS_ADDED_IN_TURN)
product: Kernel = Kernel(
    products.product,
    PADDED_PRODUCT,
    PRODUCT_OF_ONE_ROW,
    SHORT_PRODUCT,
    FEW_OUTPUTS,
    MEDIUM_PRODUCT,
    BFLOAT16_PRODUCT,
    NARROW_PRODUCT,
)
reduce = Kernel(sums.reduce, NATIVE_REDUCTION)
repeat_whole = Kernel(sums.repeat_whole, summed_by(reduce))
resample = Kernel(resampling.resample, NATIVE_RESAMPLING)
rescale = Kernel(batch_norm.rescale, HALF_RESCALING, NATIVE_RESCALING)
running_sums = Kernel(sums.running_sums, NATIVE_RUNNING_SUMS)
scale_rows = Kernel(rowwise.scale_rows, NATIVE_SCALING)
sums_by_index = Kernel(sums.sums_by_index, NATIVE_SUMS_BY_INDEX)
take_rows = Kernel(rows.take_rows, BFLOAT16_ROWS, PREFETCHED_ROWS)
unroll = Kernel(recurrence.unroll, UNROLLED_RECURRENCE, NATIVE_RECURRENCE, ONE_PRODUCT_A_STEP)
window_max: Kernel = Kernel(
    pooling.window_max,
    MASKED_ON_A_GPU,
    MAXIMUM_BY_PLACE,
    maximum_by_axes(lambda *arguments: window_max(*arguments)),
    NATIVE_MAXIMUM,
    MASKED_MAXIMUM,
)
window_sum: Kernel = Kernel(
    pooling.window_sum,
    sum_by_axes(lambda *arguments: window_sum(*arguments)),
    NATIVE_SUM,
    MASKED_SUM,
)
write_to_cache = Kernel(cache.written_at, NATIVE_WRITE)
