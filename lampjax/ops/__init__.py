"""The ops: free functions on tensors, with one file for each family."""

from lampjax.ops import random
from lampjax.ops.activations import (
    elu,
    gelu,
    hard_swish,
    leaky_relu,
    relu,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    swish1,
)
from lampjax.ops.alignment import ctc_loss
from lampjax.ops.arithmetic import (
    add,
    divide,
    floor_divide,
    maximum,
    minimum,
    multiply,
    negative,
    pow,
    remainder,
    subtract,
    where,
)
from lampjax.ops.attention import attention
from lampjax.ops.classification import (
    kl_divergence,
    linear_cross_entropy,
    nll_loss,
    softmax_cross_entropy,
)
from lampjax.ops.convolution import conv1d, conv2d, conv2d_transpose, conv3d
from lampjax.ops.creation import (
    convert_axes_to_tensor,
    eye,
    full,
    matrix,
    ones,
    scalar,
    vector,
    zeros,
)
from lampjax.ops.distances import (
    cosine_similarity,
    euclidean_distance,
    huber_distance,
    l1_distance,
    squared_distance,
)
from lampjax.ops.elementwise import (
    abs,
    atan,
    cos,
    cube,
    erf,
    exp,
    floor,
    isfinite,
    isnan,
    lgamma,
    log,
    log1p,
    round,
    sign,
    sin,
    sqrt,
    square,
    tan,
    tanh,
)
from lampjax.ops.example_losses import (
    binary_log_loss,
    cross_entropy,
    hinge,
    hinge_dim,
    pairwise_rank_loss,
    pick_neg_log_softmax,
    poisson_loss,
    sparsemax_loss,
)
from lampjax.ops.experts import grouped_matmul
from lampjax.ops.gathering import index_select, lookup, pick, select_cols, select_rows
from lampjax.ops.gradients import assign, flip_gradient, stop_gradient, zip_backward
from lampjax.ops.joining import cat, concatenate, pad, stack, unchunk
from lampjax.ops.lifting import bare, lift
from lampjax.ops.linalg import cholesky, cholesky_solve, diag, inv, logdet, pinv, solve
from lampjax.ops.linear import linear
from lampjax.ops.masking import cast, clip, make_boolean_mask, map2, mask_fill
from lampjax.ops.moments import average, mean, moment, std, var, variance
from lampjax.ops.noising import block_dropout, dropout, dropout_batch, dropout_dim, noise
from lampjax.ops.normalization import (
    group_norm,
    l2_normalize,
    layer_norm,
    normalize,
    rms_norm,
    weight_norm,
)
from lampjax.ops.pooling import avg_pool2d, max_pool2d
from lampjax.ops.probabilities import log_softmax, logsumexp, softmax, sparsemax
from lampjax.ops.products import (
    affine_transform,
    bmm,
    colwise_add,
    contract3d_1d,
    contract3d_1d_1d,
    cross,
    dot_product,
    einsum,
    matmul,
    mm,
    trace_of_product,
)
from lampjax.ops.ragged import mask_select, repeat_interleave
from lampjax.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    col_sum,
    cumsum,
    l2_norm,
    max,
    min,
    row_sum,
    squared_frobenius,
    squared_norm,
    sum,
)
from lampjax.ops.regression import (
    binary_cross_entropy_with_logits_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from lampjax.ops.resizing import resize
from lampjax.ops.scattering import index_add, index_fill, one_hot, scatter_add, sparse_input
from lampjax.ops.sequences import filter1d_narrow, fold_rows, kmax_pooling, kmh_ngram, top_k
from lampjax.ops.shaping import (
    expand,
    expand_as,
    expand_dims,
    flatten,
    flatten_last_dimensions,
    flip,
    permute,
    replicate,
    reshape,
    squeeze,
    t,
    transpose,
    unsqueeze,
    view,
)
from lampjax.ops.slicing import as_strided, pick_range, select, slice, split, strided_select

# fmt: off
__all__ = [
    "abs", "add", "affine_transform", "all", "any", "argmax", "argmin", "as_strided", "assign",
    "atan", "attention", "average", "avg_pool2d", "bare", "binary_cross_entropy_with_logits_loss",
    "binary_log_loss", "block_dropout", "bmm", "cast", "cat", "cholesky", "cholesky_solve", "clip",
    "col_sum", "colwise_add", "concatenate", "contract3d_1d", "contract3d_1d_1d", "conv1d",
    "conv2d", "conv2d_transpose", "conv3d", "convert_axes_to_tensor", "cos", "cosine_similarity",
    "cross", "cross_entropy", "ctc_loss", "cube", "cumsum", "diag", "divide", "dot_product",
    "dropout", "dropout_batch", "dropout_dim", "einsum", "elu", "erf", "euclidean_distance", "exp",
    "expand", "expand_as", "expand_dims", "eye", "filter1d_narrow", "flatten",
    "flatten_last_dimensions", "flip", "flip_gradient", "floor", "floor_divide", "fold_rows",
    "full", "gelu", "group_norm", "grouped_matmul", "hard_swish", "hinge", "hinge_dim",
    "huber_distance", "index_add",
    "index_fill", "index_select", "inv", "isfinite", "isnan", "kl_divergence", "kmax_pooling",
    "kmh_ngram", "l1_distance", "l1_loss", "l2_norm", "l2_normalize", "layer_norm", "leaky_relu",
    "lgamma", "lift", "linear", "linear_cross_entropy", "log", "log1p", "log_softmax", "logdet",
    "logsumexp", "lookup", "make_boolean_mask", "map2", "mask_fill", "mask_select", "matmul",
    "matrix", "max", "max_pool2d", "maximum", "mean", "min", "minimum", "mm", "moment", "mse_loss",
    "multiply", "negative", "nll_loss", "noise", "normalize", "one_hot", "ones", "pad",
    "pairwise_rank_loss", "permute", "pick", "pick_neg_log_softmax", "pick_range", "pinv",
    "poisson_loss", "pow", "random", "relu", "remainder", "repeat_interleave", "replicate",
    "reshape", "resize", "rms_norm", "round", "row_sum", "scalar", "scatter_add", "select",
    "select_cols", "select_rows", "selu", "sigmoid", "sign", "silu", "sin", "slice",
    "smooth_l1_loss", "softmax", "softmax_cross_entropy", "softplus", "softsign", "solve",
    "sparse_input", "sparsemax", "sparsemax_loss", "split", "sqrt", "square", "squared_distance",
    "squared_frobenius", "squared_norm", "squeeze", "stack", "std", "stop_gradient",
    "strided_select", "subtract", "sum", "swish1", "t", "tan", "tanh", "top_k", "trace_of_product",
    "transpose", "unchunk", "unsqueeze", "var", "variance", "vector", "view", "weight_norm",
    "where", "zeros", "zip_backward",
]
# fmt: on
