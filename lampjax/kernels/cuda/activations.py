"""Activations that save only their inputs for the backward pass, in the inputs' own dtype."""

from jax import lax

from lampjax.kernels.cuda.helpers import recomputing
from lampjax.kernels.reference.activations import LeakyReLU, activate, hard_swish, softplus
from lampjax.kernels.reference.gating import gated

#: The gradients of these functions need only the input or the result, so nothing is recomputed.
_LIGHT = (lax.logistic, softplus, hard_swish)

RECOMPUTED_ACTIVATION = recomputing(
    "recomputed activation",
    activate,
    supports=lambda function, *_: function not in _LIGHT and not isinstance(function, LeakyReLU),
)
GATE_FROM_INPUTS = recomputing("gate from its inputs", gated)
