"""Activations that store only their inputs, as narrow as those are."""

from jax import lax

from lampjax.kernels.cuda.entry import recomputing
from lampjax.kernels.reference.activations import activate, hard_swish, softplus
from lampjax.kernels.reference.gating import gated

#: Their gradients need no more than their input or their result, so XLA may fuse them freely.
_LIGHT = (lax.logistic, softplus, hard_swish)

RECOMPUTED_ACTIVATION = recomputing(
    "recomputed activation", activate, supports=lambda function, *_: function not in _LIGHT
)
GATE_FROM_INPUTS = recomputing("gate from its inputs", gated)
