"""Every entry of every kernel equals its reference, on seeded random calls that it supports."""

import functools
import itertools
import os

import jax
import numpy as np
import pytest

from lampjax import kernels
from lampjax.core.convert import is_half, widened
from lampjax.kernels import opaque
from lampjax.kernels.common.attention import TiledAttention
from lampjax.kernels.cuda.attention import fused_attention
from lampjax.kernels.cuda.cache import fused_cache
from lampjax.kernels.cuda.cross_entropy import LARGE_TILES
from lampjax.kernels.dispatch import Kernel
from lampjax.kernels.implementation import OpaqueImplementation
from tests.kernels import samples
from tests.kernels.compare import (
    assert_close,
    assert_close_in_half,
    first_order,
    higher_order,
    mapped,
    quickly,
)

#: How many calls each entry gets. Raise it after changing one.
CALLS = int(os.environ.get("LAMPJAX_CONFORMANCE_CALLS", "3"))
KERNELS = {name: x for name, x in vars(kernels).items() if isinstance(x, Kernel)}
ENTRIES = [
    (name, entry)
    for name, kernel in KERNELS.items()
    for entry in kernel.implementations
    if entry is not LARGE_TILES  # It is TILES_OF_CLASSES, for calls of several GB.
] + [
    (
        "attend",
        TiledAttention(2**13, 0, kept_keys=0, widens=False).implementation(
            "many small tiles", None
        ),
    ),
    ("attend", fused_attention("xla", "cpu")),
    ("attend", fused_cache("xla", "cpu")),
]
every_entry = pytest.mark.parametrize(
    ("name", "entry"),
    [
        pytest.param(*pair, marks=[pytest.mark.cudnn] * ("cuDNN" in pair[1].name))
        for pair in ENTRIES
    ],
    ids=[f"{entry.name} on {entry.platform}" for _, entry in ENTRIES],
)


def supported_calls(name, entry):
    if (
        isinstance(entry, OpaqueImplementation) or "native" in entry.name
    ) and not entry.available():
        pytest.skip(f"{entry.name} is not available here")
    for seed in range(100_000):
        options, arrays = getattr(samples, name)(
            np.random.default_rng([seed, *entry.name.encode()])
        )
        if entry.supports(options, *arrays):
            yield options, arrays
    pytest.fail(f"{entry.name} supports too few of the samples")


def compare(name, entry, options, arrays, measure):
    reference, form = KERNELS[name].reference, entry
    if isinstance(entry, OpaqueImplementation):
        form = functools.partial(opaque.call, entry, reference)
    ours, floats = samples.on_floats(form, options, arrays)
    theirs, _ = samples.on_floats(reference, options, arrays)
    # The forms for a GPU are plain JAX, so where there is none they run on the CPU.
    with jax.default_device(jax.devices("cpu" if entry.platform == "cpu" else None)[0]):
        got = quickly(functools.partial(measure, ours))(*floats)
        expected = quickly(functools.partial(measure, theirs))(*map(widened, floats))
    (assert_close_in_half if any(is_half(x.dtype) for x in floats) else assert_close)(got, expected)


@every_entry
@pytest.mark.parametrize("call", range(CALLS))
def test_the_result_and_its_gradients(name, entry, call):
    options, arrays = next(itertools.islice(supported_calls(name, entry), call, None))
    compare(name, entry, options, arrays, first_order)


@every_entry
def test_forward_mode_second_derivatives_and_vmap(name, entry):
    def size(call):
        return sum(x.size for x in jax.tree.leaves(call[1]))

    def measure(f, *xs):
        return higher_order(f, *xs), mapped((0, *[None] * (len(xs) - 1)))(f, *xs)

    compare(
        name, entry, *min(itertools.islice(supported_calls(name, entry), 10), key=size), measure
    )
