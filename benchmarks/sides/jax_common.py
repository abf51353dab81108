"""What the sides that run on JAX share."""

import itertools

import jax
import optax

from benchmarks.workloads import LEARNING_RATE, MIXED_LEARNING_RATE, WEIGHT_DECAY

ADAM = optax.adam(LEARNING_RATE)
ADAMW = optax.adamw(MIXED_LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def device():
    return jax.devices()[0].device_kind


def device_peak_bytes():
    """None on a CPU, where the process's own peak counts."""
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def given(values):
    """An initializer that returns `values`."""
    return lambda key, shape, dtype="float32": jax.numpy.asarray(values, dtype).reshape(shape)


class StepByStep:
    """The usual loop, over batches that are on the device already. Subclasses define `step`."""

    def __init__(self, x, y):
        self.batches = itertools.cycle(jax.device_put(list(zip(x, y, strict=True))))
        self.data_bytes = x.nbytes + y.nbytes

    def run(self, steps):
        losses = [self.step(*batch) for batch in itertools.islice(self.batches, steps)]
        losses[-1].block_until_ready()
        return float(losses[0])
