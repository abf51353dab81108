"""The conformance test on other builds of the native kernels: sanitised, and ARM's in an emulator.

`.ci/native` runs it, and says what it needs. The sizes include those that an entry leaves to JAX.
"""

import functools
import math
import os
import subprocess
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lampjax import kernels
from lampjax.kernels.native import build, library
from lampjax.kernels.native.elementwise import ACTIVATIONS
from lampjax.kernels.native.recurrence import NATIVE_RECURRENCE
from lampjax.kernels.native.trees import NATIVE_TREES
from lampjax.kernels.reference.activations import LeakyReLU
from lampjax.kernels.reference.attention import Operands, Options
from lampjax.kernels.reference.cells import CELLS
from lampjax.kernels.reference.convolution import ConvOptions
from lampjax.kernels.reference.dropout import AttentionDropout
from lampjax.kernels.reference.normalization import NormOptions
from lampjax.kernels.reference.products import Projection
from lampjax.kernels.reference.recurrence import Direction
from lampjax.kernels.reference.sums import Reduction
from lampjax.kernels.reference.trees import NodeOrder
from tests.kernels import samples
from tests.kernels.compare import assert_close_in_half, first_order, quickly
from tests.kernels.samples import any_float, floats, one_of, sizes
from tests.kernels.test_conformance import CALLS, compare

pytestmark = pytest.mark.slow

SANITIZED = ["g++", *build.FLAGS, "-O1", "-fno-sanitize-recover=all", "-Wno-psabi"]
X86 = build.LIBRARIES["x86_64"]
_ADDRESSES = "-fsanitize=address,undefined"
#: The compiler, and what runs its program.
BUILDS = {
    "avx512 addresses": ([*SANITIZED, *X86["avx512"], _ADDRESSES], []),
    "avx512bf16 addresses": ([*SANITIZED, *X86["avx512bf16"], _ADDRESSES], []),
    # It checks the ends of rows, which AVX-512's masks hide from the sanitizer.
    "avx2 addresses of pairs": ([*SANITIZED, *X86["avx2"], "-DEMULATES_PAIRS", _ADDRESSES], []),
    "avx2 addresses": ([*SANITIZED, *X86["avx2"], _ADDRESSES], []),
    "avx2 threads": ([*SANITIZED, *X86["avx2"], "-fsanitize=thread"], ["setarch", "-R"]),
    "neon": ([*build.compiler("aarch64-linux-musl"), *build.FLAGS], ["qemu-aarch64"]),
}


def bytes_in(x):
    return x.size * x.dtype.itemsize


def message(name, threads, operands, results, settings):
    def described(x):
        return np.int64([16 * (x.dtype == jnp.bfloat16), bytes_in(x), x.ndim, *x.shape]).tobytes()

    head = [library.KERNELS.index(name), threads, len(settings), *settings, len(operands)]
    given, wanted = (described(x) + x.tobytes() for x in operands), map(described, results)
    return b"".join([np.int64(head).tobytes(), *given, np.int64(len(results)).tobytes(), *wanted])


@pytest.fixture(scope="module", params=BUILDS)
def runner(request, tmp_path_factory):
    compiler, prefix = BUILDS[request.param]
    needed = request.param.split()[0]
    if "avx512" in needed and needed not in (library.status().instructions or ""):
        pytest.skip(f"this processor cannot run {needed}")
    program, source = (
        tmp_path_factory.mktemp("build") / "runner",
        Path(__file__).with_name("runner.cc"),
    )
    jax.clear_caches()  # What was traced calls the runner before.
    names = "-DKERNELS=" + ",".join(f"lampjax_{name}" for name in library.KERNELS)
    subprocess.run([*compiler, names, f"-I{build.SOURCE}", source, "-o", program], check=True)
    with subprocess.Popen(
        [*prefix, program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
    ) as process:
        yield process
    assert process.returncode == 0


@pytest.fixture(autouse=True)
def _kernels_in_the_runner(runner, monkeypatch, request):
    lock = threading.Lock()

    def run(name, threads, operands, results, settings):
        with lock:
            runner.stdin.write(message(name, threads, operands, results, settings))
            runner.stdin.flush()
            return [runner.stdout.read(bytes_in(x)) for x in results]

    def call(name, operands, results, settings=(), in_place=None):
        types = [*map(library.type_of, results)]

        def on_host(*given):
            arrays = [np.zeros(0, "f4") if x is None else np.asarray(x) for x in given]
            alone, shared = (run(name, n, arrays, types, settings) for n in (1, 7))
            assert alone == shared, "the result depends on the number of threads"
            pairs = zip(alone, types, strict=True)
            return [np.frombuffer(x, t.dtype).reshape(t.shape) for x, t in pairs]

        return jax.pure_callback(on_host, types, *operands)

    monkeypatch.setattr(library, "call", call)
    name = request.node.callspec.params["runner"]
    monkeypatch.setattr(library, "multiplies_pairs", lambda: "bf16" in name or "pairs" in name)


def odd(rng, *largest):
    """Sizes that are often 1, or next to a whole number of vectors."""
    return [one_of(rng, 1, *sizes(rng, (2, min(n, 18)), (1, n), (n // 2, n))) for n in largest]


def attend(rng):
    batch, groups, shared, queries, keys, width, values = odd(rng, 2, 2, 3, 150, 700, 70, 70)
    queries = keys if rng.random() < 0.3 else queries
    rows = batch, groups * shared, queries
    mask = rng.random([*(one_of(rng, 1, n) for n in rows), keys]) < 0.7
    bias = floats(rng, *(one_of(rng, 1, n) for n in rows), keys)
    words = rng.integers(2**32, size=(2, *rows, 1), dtype=np.uint32)
    operands = Operands(
        floats(rng, *rows, width),
        *(floats(rng, batch, groups, keys, n) for n in (width, values)),
        bias=one_of(rng, None, bias),
        mask=one_of(rng, None, mask),
        dropout=one_of(
            rng, None, AttentionDropout(*words, np.full((1, 1, 1, 1), 2**22, np.uint32))
        ),
        position=np.int32(one_of(rng, 0, 0, keys - queries, keys - queries, -(2**29), 2**30)),
    )
    if queries == keys:
        packed = samples.segments(rng, batch, keys)[:, None, None]
        operands = operands._replace(segments=packed, position=None)
    window = one_of(rng, None, None, *odd(rng, 200), 2**30)
    return Options(width**-0.5, one_of(rng, False, True), window), (operands,)


def attend_to_cache(rng):
    batch, groups, shared, queries, keys, width, values = odd(rng, 3, 2, 5, 9, 300, 150, 150)
    scores, dtype = (batch, groups * shared, queries, keys), one_of(rng, np.float32, jnp.bfloat16)
    shape = [*(one_of(rng, 1, n) for n in scores[:3]), keys]
    operands = Operands(
        floats(rng, *scores[:3], width, dtype=dtype),
        *(floats(rng, batch, groups, keys, n, dtype=dtype) for n in (width, values)),
        bias=one_of(rng, None, floats(rng, *shape)),
        mask=one_of(rng, None, rng.random(shape) < 0.7),
        position=rng.integers(-9, keys + 9, (one_of(rng, 1, batch), 1, 1, 1), np.int32),
    )
    return Options(width**-0.5, True, one_of(rng, None, *odd(rng, 200))), (operands,)


def attend_with_few_queries(rng):
    options, (operands,) = attend_to_cache(rng)
    options = one_of(rng, options, options._replace(causal=False, window=None))
    return options, (operands._replace(position=None),)


def activate(rng):
    return one_of(rng, LeakyReLU(0.2), *ACTIVATIONS[:-1]), (in_rows(rng),)


def in_rows(rng):
    return floats(rng, *odd(rng, 400, 200), dtype=any_float(rng))


def affine(rng):
    turned, arrays = product(rng, 900, jnp.bfloat16, 2500)
    bias = one_of(rng, None, floats(rng, arrays[1].shape[not turned], dtype=jnp.bfloat16))
    return Projection(turned, one_of(rng, False, True)), (*arrays, bias)


def matmul(rng):
    (count, n, k, m), dtype = odd(rng, 5, 400, 300, 150), one_of(rng, np.float32, jnp.bfloat16)
    y = floats(rng, count, k, m) / k**0.5
    return None, (floats(rng, count, n, k, dtype=dtype), y.astype(dtype))


def reduce(rng):
    outer, length, inner = one_of(rng, odd(rng, 9, 200, 1200), (*odd(rng, 3, 150_000), 1))
    x = floats(rng, outer, length, inner, dtype=one_of(rng, np.float32, jnp.bfloat16))
    return Reduction(one_of(rng, "mean", "max", "min"), (1,)), (x,)


def cosines(rng):
    (rows, width), dtype = odd(rng, 400, 200), any_float(rng)
    width += 1  # With one value in a row, the gradient is all rounding.
    return 1, tuple(floats(rng, rows, width, dtype=dtype) for _ in range(2))


def cross_entropies(rng):
    x = in_rows(rng)
    return None, (
        x,
        rng.integers(x.shape[1], size=len(x), dtype=np.int32),
        rng.random(len(x)) < 0.8,
    )


def entry_losses(rng):
    x = in_rows(rng)
    return samples.entry_losses(rng)[0], (x, rng.random(x.shape).astype(x.dtype))


def gated(rng):
    x = in_rows(rng)
    return None, (x, floats(rng, *x.shape, dtype=x.dtype))


def running_sums(rng):
    return 1, (in_rows(rng),)


def scale_rows(rng):
    x = in_rows(rng)  # With one column, the gradient is all rounding.
    return samples.scale_rows(rng)[0], (np.pad(x, ((0, 0), (0, 2)), constant_values=1),)


def sums_by_index(rng):
    """Its two passes are those of a lookup."""
    x, (size,) = in_rows(rng), odd(rng, 500)
    return (0, size), (x, rng.integers(size, size=len(x), dtype=np.int32), np.ones(len(x), bool))


def few_outputs(rng):
    rows, inputs, outputs = odd(rng, 900, 300, 4)
    weight = (floats(rng, inputs, outputs) / inputs**0.5).astype(any_float(rng))
    return False, (floats(rng, rows, inputs, dtype=weight.dtype), weight)


def tree_lstm(rng):
    return samples.tree_lstm(rng, *one_of(rng, (2, 2, 2, 18), (12, 9, 40, 70)))


def convolve_3_by_3(rng):
    reads, writes = 16 * rng.integers(1, one_of(rng, 3, 10), 2)
    layers = one_of(rng, 1, 1, 2, 3)
    x = floats(rng, *sizes(rng, (2, 4), (2 * layers - 1, 5), (10, 23), (10, 23)), reads)
    pads, dilation = tuple(sizes(rng, (0, 1), (0, 2)) for _ in "dhw"), sizes(rng, *[(1, 2)] * 3)
    w = floats(rng, layers, 3, 3, reads, writes) / np.float32(40)
    return ConvOptions((1, 1, 1), pads, dilation), (x, w, one_of(rng, None, floats(rng, writes)))


def convolve(rng, channels=None):
    """`channels` is the groups, and the channels that each reads and writes."""
    groups, reads, writes = channels or (1, *odd(rng, 150, 80))
    cells, kernel = one_of(rng, ((14, 14), (4, 4)), ((300,), (20,)), ((5, 9, 30), (3, 3, 5)))
    cells, kernel = odd(rng, *cells), odd(rng, *kernel)
    pads = tuple(sizes(rng, (0, k), (0, k)) for k in kernel)
    stride, dilation = sizes(rng, *[(1, 3)] * len(cells)), sizes(rng, *[(1, 2)] * len(cells))
    cells = [n + (k - 1) * d for n, k, d in zip(cells, kernel, dilation, strict=True)]
    x = floats(rng, *odd(rng, 7), *cells, groups * reads)
    w = floats(rng, *kernel, reads, groups * writes) / np.float32(math.prod(kernel) * reads) ** 0.5
    bias = one_of(rng, None, floats(rng, groups * writes))
    return ConvOptions(stride, pads, dilation, groups), samples.in_any_float(rng, x, w, bias)


def convolve_many_channels(rng):
    """They take several slabs, and a copy of the source for the weights' gradient."""
    reads, writes = one_of(rng, (256, 260), (one_of(rng, 401, 402), *odd(rng, 40)))
    x, w = floats(rng, *odd(rng, 2, 6, 7), reads), floats(rng, 3, 2, reads, writes) / np.float32(40)
    sliding = ConvOptions(sizes(rng, (1, 2), (1, 2)), ((1, 1), (1, 0)), (1, 1))
    return sliding, samples.in_any_float(rng, x, w, floats(rng, writes))


def convolve_in_groups(rng):
    return convolve(rng, (*odd(rng, 5), *(one_of(rng, 4, 8, *odd(rng, 5, 20)) for _ in "rw")))


def convolve_depthwise(rng):
    return convolve(rng, (one_of(rng, 16, 48, *odd(rng, 90)), 1, 1))


def integer_product(rng):
    return samples.integer_product(rng, *odd(rng, 900, 40, 1300))


def grouped_product(rng):
    rows, inputs, outputs, groups = odd(rng, 900, 600, 600, 6)
    dtype = one_of(rng, np.float32, jnp.bfloat16)
    counts = rng.multinomial(one_of(rng, rows, rows // 2), rng.dirichlet(np.full(groups, 0.5)))
    weights = (floats(rng, groups, inputs, outputs) / inputs**0.5).astype(dtype)
    return None, (floats(rng, rows, inputs, dtype=dtype), weights, np.int32(counts))


def moments(rng):
    return None, (floats(rng, *odd(rng, 3, 2000, 150), dtype=any_float(rng)),)


def rescale(rng):
    (x,) = moments(rng)[1]
    mean, var, *affine = np.float32(0.5 + rng.random((4, x.shape[2])))
    return 1e-5, (x, mean, var, *(vector.astype(x.dtype) for vector in affine))


def normalize(rng):
    rows, width = odd(rng, 900, 200)
    width += 2  # With fewer, the gradient is all rounding.
    norm = NormOptions((1,), 1e-5, one_of(rng, False, True))
    dtype = any_float(rng)
    return norm, tuple(floats(rng, *shape, width, dtype=dtype) for shape in [(rows,), (), ()])


def product(rng, rows=2500, dtype=np.float32, inputs=700):
    (rows, inputs, outputs), turned = odd(rng, rows, inputs, 700), one_of(rng, False, True)
    weight = (floats(rng, inputs, outputs) / inputs**0.5).astype(dtype)
    return turned, (floats(rng, rows, inputs, dtype=dtype), weight.T if turned else weight)


def short_product(rng):
    return product(rng, 4, one_of(rng, np.float32, jnp.bfloat16))


def unroll(rng):
    cell, (time, batch, hidden) = CELLS[one_of(rng, "lstm", "gru")], odd(rng, 8, 120, 70)
    width = cell.gates * hidden
    return Direction(cell, one_of(rng, False, True)), (
        floats(rng, time, batch, width),
        tuple(floats(rng, batch, hidden) for _ in range(cell.states)),
        floats(rng, hidden, width) / np.float32(hidden**0.5),
        tuple(one_of(rng, None, floats(rng, width)) for _ in range(2)),
        one_of(rng, None, rng.random((time, batch, 1)) < 0.7),
    )


#: Each sample, with its kernel and its entry.
CASES = {
    activate: ("activate", "native activation"),
    affine: ("affine", "native bfloat16 layer"),
    cosines: ("cosines", "native cosines"),
    cross_entropies: ("cross_entropies", "native cross-entropy"),
    entry_losses: ("entry_losses", "native losses"),
    few_outputs: ("product", "native product with few outputs"),
    gated: ("gated", "native gate"),
    samples.log_likelihoods: ("log_likelihoods", "native alignment"),
    samples.look_up: ("look_up", "native lookup"),
    matmul: ("matmul", "native matmul"),
    reduce: ("reduce", "native reduction"),
    running_sums: ("running_sums", "native running sums"),
    scale_rows: ("scale_rows", "native scaling of rows"),
    sums_by_index: ("sums_by_index", "native sums by index"),
    samples.normalize_groups: ("normalize_groups", "native group norm"),
    samples.window_max: ("window_max", "native maximum"),
    samples.window_sum: ("window_sum", "native sum"),
    attend: ("attend", "native attention"),
    attend_to_cache: ("attend", "native attention to a cache"),
    attend_with_few_queries: ("attend", "native attention to a cache"),
    samples.write_to_cache: ("write_to_cache", "native write to a cache"),
    tree_lstm: ("tree_lstm", "native Tree-LSTM"),
    convolve: ("convolve", "native convolution"),
    convolve_3_by_3: ("convolve", "native convolution"),
    convolve_depthwise: ("convolve", "native convolution"),
    convolve_in_groups: ("convolve", "native convolution"),
    convolve_many_channels: ("convolve", "native convolution"),
    samples.convolve_transposed: ("convolve_transposed", "native transposed convolution"),
    samples.resample: ("resample", "native resampling"),
    integer_product: ("integer_product", "native product with integers"),
    grouped_product: ("grouped_product", "native groups"),
    moments: ("moments", "native moments"),
    rescale: ("rescale", "native rescaling"),
    normalize: ("normalize", "native norm"),
    product: ("product", "native product"),
    short_product: ("product", "native product of few rows"),
    unroll: ("unroll", "native recurrence"),
}


@pytest.mark.parametrize("call", range(CALLS))
@pytest.mark.parametrize("sample", CASES)
def test_odd_sizes(sample, call):
    name, title = CASES[sample]
    entry = next(x for x in getattr(kernels, name).implementations if x.name == title)
    compare(name, entry, *sample(np.random.default_rng(call)), first_order)


@pytest.mark.parametrize("call", range(CALLS))
def test_a_recurrence_in_bfloat16(call):
    direction, (projected, start, weight, *others) = unroll(np.random.default_rng(call))
    arrays = projected, start, weight.astype(jnp.bfloat16).astype(np.float32), *others
    direction = direction._replace(was_bfloat16=True)
    forms = (
        samples.on_floats(f, direction, arrays)
        for f in (NATIVE_RECURRENCE, kernels.unroll.reference)
    )
    assert_close_in_half(
        *(quickly(functools.partial(first_order, f))(*given) for f, given in forms)
    )


@pytest.mark.parametrize("call", range(CALLS))
def test_a_forest_of_arbitrary_numbers_stays_in_bounds(call):
    rng = np.random.default_rng(call)
    nodes, (*arrays, order) = tree_lstm(rng)
    wild = np.int32([*range(-2, nodes + 2), 2**31 - 1, -(2**31)])
    # In one tree, so that the result does not depend on the number of threads.
    order = NodeOrder(rng.choice(wild, 1), *(rng.choice(wild, x.shape) for x in order[1:]))
    f, given = samples.on_floats(NATIVE_TREES, nodes, (*arrays, order))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(first_order(f, *given)))
