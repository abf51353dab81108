"""Activations that store only their inputs, as narrow as those are."""

from lampjax.kernels.cuda.entry import recomputing
from lampjax.kernels.reference.activations import activate
from lampjax.kernels.reference.gating import gated

RECOMPUTED_ACTIVATION = recomputing("recomputed activation", activate)
GATE_FROM_INPUTS = recomputing("gate from its inputs", gated)
