"""For each kernel, a function from a random generator to the options and arrays of a call."""

import jax
import jax.numpy as jnp
import numpy as np

from lampjax import kernels
from lampjax.kernels.native.elementwise import ACTIVATIONS
from lampjax.kernels.native.rowwise import FUNCTIONS as SCALINGS
from lampjax.kernels.reference import products
from lampjax.kernels.reference.activations import LeakyReLU
from lampjax.kernels.reference.attention import Operands, Options
from lampjax.kernels.reference.cells import CELLS
from lampjax.kernels.reference.convolution import ConvOptions
from lampjax.kernels.reference.cross_entropy import OutputLayer
from lampjax.kernels.reference.dropout import AttentionDropout
from lampjax.kernels.reference.experts import ExpertWeight, ExpertWeights, Mixture
from lampjax.kernels.reference.integers import GROUP, IntegerMatrix
from lampjax.kernels.reference.normalization import GroupNormOptions, NormOptions
from lampjax.kernels.reference.pooling import Windows
from lampjax.kernels.reference.products import Projection
from lampjax.kernels.reference.recurrence import Direction
from lampjax.kernels.reference.resampling import Resampling
from lampjax.kernels.reference.rowwise import RowScaling
from lampjax.kernels.reference.sums import Reduction
from lampjax.kernels.reference.trees import NodeOrder
from lampjax.ops import regression


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def sizes(rng, *ranges):
    return tuple(int(rng.integers(low, high + 1)) for low, high in ranges)


def floats(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def any_float(rng):
    return one_of(rng, np.float32, jnp.bfloat16)


def _small_or_large(rng):
    return sizes(rng, *one_of(rng, [(1, 9)] * 2, [(180, 260)] * 2, [(9000, 9999), (2, 9)]))


def activate(rng):
    function = one_of(rng, jnp.tanh, jax.nn.gelu, LeakyReLU(0.2), *ACTIVATIONS[:-1])
    return function, ((3 * floats(rng, *_small_or_large(rng))).astype(any_float(rng)),)


def affine(rng):
    *rows, inputs, outputs = sizes(rng, (1, 3), one_of(rng, (2, 12), (12, 60)), *[(8, 330)] * 2)
    how = Projection(one_of(rng, False, True), one_of(rng, False, False, True))
    x, bias = (floats(rng, *shape, dtype=jnp.bfloat16) for shape in [(*rows, inputs), (outputs,)])
    weight = (floats(rng, inputs, outputs) / 16).astype(x.dtype)
    return how, (x, weight.T if how.transposed else weight, one_of(rng, None, bias / 4))


def adapter_down(rng):
    rows, inputs, rank = sizes(rng, (1, 9), (1, 40), (1, 8))
    x = floats(rng, rows, inputs, dtype=any_float(rng))
    return products.product, (x, floats(rng, inputs, rank) / 8)


def adapter_up(rng):
    rows, outputs, rank = sizes(rng, (1, 9), (1, 40), (1, 8))
    base = floats(rng, rows, outputs, dtype=any_float(rng))
    return products.product, (base, floats(rng, rows, rank) / 4, floats(rng, rank, outputs) / 4)


def segments(rng, batch, length):
    """Up to 25 texts in each row, in any order of their numbers, with padding anywhere."""
    texts = one_of(rng, 1, 3, 8, 25)
    numbers = rng.permutation(texts) + 1
    numbers[rng.random(texts) < 0.2] = 0
    shares = rng.dirichlet(np.full(texts, 0.5), batch)
    return np.int32([np.repeat(numbers, rng.multinomial(length, row)) for row in shares])


def attend(rng):
    batch, groups, shared, keys = sizes(rng, (1, 3), (1, 2), (1, 3), (20, 330))
    queries = one_of(rng, keys, keys, keys, 1, int(rng.integers(2, 300)))
    heads, width = groups * shared, one_of(rng, 5, 8, 16, 72)
    dtype = one_of(rng, np.float32, np.float32, jnp.bfloat16)
    scores = (batch, heads, queries, keys)

    def some_axes():
        return [one_of(rng, 1, n, n) for n in scores]

    def sometimes(value, chance=0.4):
        return value if rng.random() < chance else None

    words = rng.integers(2**32, size=(2, *scores[:3], 1), dtype=np.uint32)
    operands = Operands(
        floats(rng, batch, heads, queries, width, dtype=dtype),
        floats(rng, batch, groups, keys, width, dtype=dtype),
        floats(rng, batch, groups, keys, one_of(rng, width, 3), dtype=dtype),
        bias=sometimes(floats(rng, *some_axes())),
        mask=sometimes(rng.random(some_axes()) < 0.7, 0.5),
        dropout=sometimes(AttentionDropout(*words, np.full((1, 1, 1, 1), 2**22, np.uint32))),
        position=sometimes(np.int32(rng.integers(20)), 0.15),
    )
    options = Options(
        scale=one_of(rng, width**-0.5, 0.2),
        causal=one_of(rng, True, True, False),
        window=sometimes(int(rng.integers(2, 40))),
        first=one_of(rng, 0, keys - queries),
        cap=sometimes(1.5, 0.3),
    )
    if options.first >= 0 and rng.random() < (0.6 if queries == 1 else 0.05):
        # A cache in which each row has its own place. Generation gives it little else.
        places = rng.integers(keys, size=(batch, 1, 1, 1), dtype=np.int32) - options.first
        operands = operands._replace(position=places, dropout=None)
        if rng.random() < 0.5:
            v = floats(rng, *operands.k.shape, dtype=dtype)
            operands = operands._replace(v=v, bias=None, mask=None)
            return options._replace(causal=True, window=None, cap=None), (operands,)
    if queries == keys and operands.position is None and rng.random() < 0.4:
        operands = operands._replace(segments=segments(rng, batch, keys)[:, None, None])
        options = options._replace(most_texts=30)
    elif operands.mask is None and options.window is None and rng.random() < 0.5:
        lengths = rng.integers(keys + 1, size=(one_of(rng, 1, batch), 1, 1, 1))
        operands = operands._replace(mask=np.arange(keys) < lengths)
        options = options._replace(padded_at_end=True)
    return options, (operands,)


def tree_lstm(rng, trees=5, steps=6, width=9, hidden=40):
    """Each step gives some of the trees a new root over one or two of their pieces."""
    trees, steps, width, hidden = sizes(rng, (1, trees), (1, steps), (1, width), (1, hidden))
    room = steps * width + 8  # Each tree's share of the numbers.
    counts = rng.integers(1, 9, trees).tolist()
    leaves = [t * room + i for t in range(trees) for i in range(counts[t])]
    ready = [[node for node in leaves if node // room == t] for t in range(trees)]
    parents, children = np.full((steps, width), -1), np.full((steps, width, 2), -1)
    for step in range(steps):
        for place, t in enumerate(rng.integers(trees, size=width)):
            if ready[t] and rng.random() < 0.9:
                parents[step, place], counts[t] = t * room + counts[t], counts[t] + 1
                for side in range(min(len(ready[t]), one_of(rng, 1, 2, 2))):
                    children[step, place, side] = ready[t].pop()
        for node in parents[step][parents[step] >= 0]:
            ready[node // room].insert(0, node)
    order = NodeOrder(*map(np.int32, (np.arange(trees) * room, [*leaves, -1], parents, children)))
    return trees * room, (
        floats(rng, len(order.leaves), 3 * hidden),
        floats(rng, one_of(rng, 1, parents.size), 5 * hidden),
        floats(rng, 2 * hidden, 5 * hidden) / np.float32(hidden**0.5),
        order,
    )


def _sliding(rng, groups, axes=2):
    pads = tuple(sizes(rng, (0, 2), (0, 2)) for _ in range(axes))
    return ConvOptions(sizes(rng, *[(1, 3)] * axes), pads, sizes(rng, *[(1, 2)] * axes), groups)


def in_any_float(rng, *arrays):
    dtype = any_float(rng)
    return tuple(None if x is None else x.astype(dtype) for x in arrays)


def convolve(rng):
    axes = one_of(rng, 1, 2, 2, 3)
    groups, reads, writes = sizes(rng, (1, 2), *[one_of(rng, (1, 10), (8, 70)) for _ in "rw"])
    groups, reads, writes = (writes, 1, 1) if rng.random() < 0.25 else (groups, reads, writes)
    x = floats(rng, *sizes(rng, (1, 3), *[(5, 9)] * axes), groups * reads)
    w = floats(rng, *sizes(rng, *[(1, 3)] * axes), reads, groups * writes)
    bias = one_of(rng, None, floats(rng, groups * writes))
    arrays = in_any_float(rng, x, w / np.float32(w[..., 0].size ** 0.5), bias)
    return _sliding(rng, groups, axes), arrays


def convolve_transposed(rng):
    x = floats(rng, *sizes(rng, (1, 3), (5, 7), (5, 7), (1, 20)))
    w = floats(rng, *sizes(rng, (1, 3), (1, 3)), x.shape[3], *sizes(rng, (1, 20)))
    bias = one_of(rng, None, floats(rng, w.shape[3]))
    return _sliding(rng, 1), in_any_float(rng, x, w / 4, bias)


def cosines(rng):
    shape, dtype = _small_or_large(rng), any_float(rng)
    return 1, (floats(rng, *shape, dtype=dtype), floats(rng, *shape, dtype=dtype))


def cross_entropies(rng):
    *rows, classes = sizes(rng, *[one_of(rng, (1, 9), (1, 60))] * int(rng.integers(1, 4)))
    labels = rng.integers(classes, size=rows, dtype=np.int32)
    return None, (
        floats(rng, *rows, classes, dtype=any_float(rng)),
        labels,
        np.asarray(rng.random(rows) < 0.8),
    )


def einsum(rng):
    """Letters take random roles and orders. Some are broadcast, or summed in one array alone."""
    lengths = dict(zip("abcdef", sizes(rng, *[(2, 5)] * 3, *[(8, 40)] * 3), strict=True))
    places = [one_of(rng, "xyz", "xyz", "xz", "yz", "xy", "x") for _ in "abc"] + ["xz", "yz", "xy"]
    x, y, z = (
        "".join(rng.permutation([c for c, at in zip(lengths, places, strict=True) if term in at]))
        for term in "xyz"
    )
    extra = one_of(rng, (), (2,))
    shapes = [(*extra, *(lengths[c] for c in term)) for term in (x, y)]
    dtype = one_of(rng, np.float32, jnp.bfloat16)
    arrays = (floats(rng, *shape, dtype=dtype) for shape in shapes)
    return f"...{x},...{y} -> ...{z}", tuple(x / x.dtype.type(4) for x in arrays)


def entry_losses(rng):
    shape, dtype = _small_or_large(rng), any_float(rng)
    comparison = one_of(
        rng, *(getattr(regression, x) for x in ("SQUARED", "ABSOLUTE", "SMOOTH", "BINARY"))
    )
    return comparison._replace(is_summed=one_of(rng, False, True)), (
        floats(rng, *shape, dtype=dtype),
        (rng.integers(3, size=shape) / 2).astype(dtype),
    )


def gated(rng):
    shape, dtype = _small_or_large(rng), any_float(rng)
    return None, (floats(rng, *shape, dtype=dtype), floats(rng, *shape, dtype=dtype))


def _skewed(rng, groups):
    """The chance of each group. Often one has nearly all of it, and some have none."""
    return rng.dirichlet(np.full(groups, one_of(rng, 0.1, 3.0))) + 1e-9


def grouped_product(rng):
    few, many, wide = ((1, 9), (1, 70), (1, 70)), ((10, 999), (1, 30), (1, 30)), ((9, 40),)
    rows, inputs, outputs = sizes(rng, *one_of(rng, few, many, wide + ((385, 600),) * 2))
    groups, dtype = int(rng.integers(1, 7)), any_float(rng)
    chances = _skewed(rng, groups)
    counts = rng.multinomial(one_of(rng, rows, rows, rows // 2), chances / chances.sum())
    weights = (floats(rng, groups, inputs, outputs) / inputs**0.5).astype(dtype)
    return None, (floats(rng, rows, inputs, dtype=dtype), weights, counts.astype(np.int32))


def mix_experts(rng):
    tokens, dim, hidden, experts = sizes(rng, one_of(rng, (1, 3), (500, 900)), *[(2, 9)] * 3)
    top_k, dtype = int(rng.integers(1, min(experts, 3) + 1)), any_float(rng)
    scores = np.log(_skewed(rng, experts)) + rng.gumbel(size=(tokens, experts))
    chosen = np.argsort(-scores)[:, :top_k].astype(np.int32)

    def weight(inputs, outputs):
        shapes = [(inputs, outputs), (inputs, 2), (2, outputs)][: one_of(rng, 1, 1, 3)]
        return ExpertWeight(*((floats(rng, experts, *shape) / 4).astype(dtype) for shape in shapes))

    matrices = ExpertWeights(weight(dim, hidden), weight(dim, hidden), weight(hidden, dim))
    x, shares = floats(rng, tokens, dim, dtype=dtype), rng.random(chosen.shape, np.float32)
    return Mixture(jax.nn.silu, kernels.grouped_product), (x, chosen, shares, matrices)


def integer_product(rng, rows=40, groups=30, columns=700):
    rows, groups, columns = sizes(rng, one_of(rng, (1, 4), (1, rows)), (1, groups), (1, columns))
    transposed, bits, dtype = one_of(rng, False, True), one_of(rng, 4, 8), any_float(rng)
    depth, stack = groups * GROUP - (bits == 8) * int(rng.integers(GROUP)), one_of(rng, (), (3,))

    def random_bytes(*shape):
        return rng.integers(-128, 128, (*stack, *shape), np.int8)

    def scale(*shape):
        return (rng.uniform(0.5, 1.5, (*stack, *shape)) / 4).astype(dtype)

    if bits == 8:
        scale_shape = one_of(rng, (1, columns), (depth, 1))
        weight = IntegerMatrix(random_bytes(depth, columns), scale(*scale_shape) / dtype(4))
    else:
        values, multipliers = random_bytes(depth // 2, columns), random_bytes(groups, columns)
        weight = IntegerMatrix(values, scale(1, columns), multipliers, scale(depth, 1))
    counts = np.int32(rng.multinomial(rows, rng.dirichlet([0.5] * 4))[:3]) if stack else None
    x = floats(rng, rows, columns if transposed else depth, dtype=dtype)
    return transposed, (x, weight, counts)


def linear_cross_entropies(rng):
    rows, width, classes = sizes(rng, one_of(rng, (1, 9), (1025, 1100)), (1, 4), (2048, 2500))
    transposed, dtype = one_of(rng, False, True), one_of(rng, np.float32, np.float32, jnp.bfloat16)
    weight = floats(rng, classes, width, dtype=dtype)
    return OutputLayer(transposed, one_of(rng, None, 2.0)), (
        floats(rng, rows, width, dtype=dtype),
        weight if transposed else weight.T,
        one_of(rng, None, floats(rng, classes)),
        rng.integers(classes, size=rows, dtype=np.int32),
    )


def log_likelihoods(rng):
    """Some sequences are empty, and the others have room for a blank after each label."""
    batch, length, spare, classes = sizes(rng, (1, 4), (1, 20), (0, 9), (2, 9))
    blank, counts = int(rng.integers(classes)), rng.integers(length + 1, size=batch, dtype="i4")
    labels = (blank + rng.integers(1, classes, (batch, length), "i4")) % classes
    time = 2 * length + spare
    frames = np.arange(time) < rng.integers(2 * counts, time + 1)[:, None]
    return blank, (floats(rng, batch, time, classes) - 1, frames, labels, counts)


def look_up(rng):
    rows, width, *shape = sizes(
        rng, (1, 900), (16, 150), *one_of(rng, [(1, 9), (1, 200)], [(1, 900)])
    )
    ids, table = rng.integers(rows, size=shape, dtype=np.int32), floats(rng, rows, width)
    return _rows_of, (table.astype(any_float(rng)), ids, np.ones(shape, bool))


def _rows_of(table, ids):
    return table.astype(np.float32)[ids].astype(table.dtype)


def matmul(rng):
    stack, (n, k, m) = sizes(rng, *[(1, 3)] * one_of(rng, 0, 1, 2)), sizes(rng, *[(8, 99)] * 3)
    y = floats(rng, *one_of(rng, stack, ()), k, m) / 10
    dtype = one_of(rng, np.float32, jnp.bfloat16)
    return None, (floats(rng, *stack, n, k, dtype=dtype), y.astype(dtype))


def moments(rng):
    x = floats(rng, *sizes(rng, (1, 3), (200, 999), (8, 99))) + one_of(rng, 0, 100)
    return None, (x.astype(any_float(rng)),)


def reduce(rng):
    kind, dtype = one_of(rng, "sum", "mean", "max", "min"), one_of(rng, np.float32, jnp.bfloat16)
    shape = one_of(rng, [(1, 3), (2, 70), (9, 40), (8, 70)], [(2, 5), (1, 2), (99, 140), (99, 200)])
    axes = one_of(rng, (0,), (0, 1), (1, 2), (2,), (3,), (2, 3), (0, 1, 2, 3), (0, 2))
    x = floats(rng, *sizes(rng, *shape))
    # Whole numbers tie often, and rounding to bfloat16 makes no further ties among them.
    return Reduction(kind, axes), (x if dtype == np.float32 else (4 * x).round().astype(dtype),)


def repeat_whole(rng):
    x = floats(rng, *one_of(rng, (), (1,)), *sizes(rng, (99, 140), (99, 200)))
    return (*sizes(rng, (1, 3), (2, 4)), *x.shape[-2:]), (x,)


def resample(rng):
    lengths = one_of(rng, [(1, 90)], [(1, 20)] * 2, [(1, 7)] * 3)
    shape = *sizes(rng, *[(1, 3)] * rng.integers(3)), *sizes(rng, *lengths, (1, 70))
    kind = one_of(rng, "nearest", "linear", "cubic")
    manner = {} if kind == "nearest" else {one_of(rng, "align_corners", "antialias"): True}
    options = Resampling(sizes(rng, *lengths), kind, **one_of(rng, {}, manner))
    return options, (floats(rng, *shape, dtype=any_float(rng)),)


def rescale(rng):
    shape = sizes(rng, (1, 3), (200, 999), one_of(rng, (8, 99), (16, 16)))
    x = floats(rng, *shape, dtype=any_float(rng))
    mean, var, *affine = floats(rng, 4, x.shape[2])
    narrow = [vector.astype(x.dtype) for vector in affine]
    return 1e-5, (x, mean, 0.5 + var**2, *one_of(rng, affine, narrow, (None, None)))


def normalize(rng):
    *rows, width = sizes(rng, (1, 3), (50, 200), (30, 200))
    gain, bias = (one_of(rng, None, floats(rng, width)) for _ in range(2))
    norm = NormOptions(one_of(rng, (2,), (2,), (0, 2)), 1e-5, centres=one_of(rng, False, True))
    x = floats(rng, *rows, width) + one_of(rng, 0, 100)
    return norm, (
        x.astype(one_of(rng, np.float32, np.float32, jnp.bfloat16, np.float16)),
        gain,
        bias,
    )


def normalize_groups(rng):
    groups, each = sizes(rng, (1, 9), (1, 9))
    cells = sizes(rng, *one_of(rng, [(200, 5000)], [(3, 30)] * 2))
    x = floats(rng, *sizes(rng, (1, 3)), *cells, groups * each) + one_of(rng, 0, 100)
    gain, bias = (one_of(rng, None, floats(rng, groups * each)) for _ in range(2))
    return GroupNormOptions(groups, 1e-5), (x.astype(any_float(rng)), gain, bias)


def pass_on(rng):
    return None, (floats(rng, *sizes(rng, (1, 3), (200, 600), (1, 3))),)


def product(rng):
    small, middling, short, narrow, ragged = (
        ((1, 20), (100, 200), (1, 40)),
        ((48, 99), *[(64, 330)] * 2),
        ((1, 4), *[(200, 1300)] * 2),
        ((300, 500), (64, 330), (1, 4)),
        ((512, 530), (1, 9), (1024, 1100)),
    )
    rows, inputs, outputs = sizes(rng, *one_of(rng, small, middling, short, narrow, ragged))
    # In bfloat16, even the reference rounds second derivatives over a thousand outputs too much.
    dtype = np.float32 if rows > 500 else any_float(rng)
    weight = (floats(rng, inputs, outputs) / 12).astype(dtype)
    transposed, x = one_of(rng, False, True), floats(rng, one_of(rng, 1, rows), inputs, dtype=dtype)
    return transposed, (x, weight.T if transposed else weight)


def running_sums(rng):
    return 1, ((floats(rng, *_small_or_large(rng)) / 8).astype(any_float(rng)),)


def scale_rows(rng):
    x = 2 * floats(rng, *_small_or_large(rng))
    return RowScaling(one_of(rng, *SCALINGS), (1,)), (x.astype(any_float(rng)),)


def sums_by_index(rng):
    count, width, size = sizes(rng, (1, 900), (16, 150), (40, 900))
    x, index = floats(rng, count, width) / 2, rng.integers(size, size=count, dtype=np.int32)
    return (0, size), (x.astype(any_float(rng)), index, np.ones(count, bool))


def take_rows(rng):
    table = floats(rng, *sizes(rng, (1, 20), (1, 40)), dtype=one_of(rng, np.float32, jnp.bfloat16))
    ids = rng.integers(len(table) + 1, size=sizes(rng, *[(1, 9)] * one_of(rng, 1, 2)), dtype="i4")
    return one_of(rng, False, True), (table, ids)


def unroll(rng):
    cell, (time, batch, hidden) = (
        one_of(rng, *CELLS.values()),
        sizes(rng, (1, 6), (1, 9), one_of(rng, (1, 9), (9, 40))),
    )
    width = cell.gates * hidden
    return Direction(cell, one_of(rng, False, True)), (
        floats(rng, time, batch, width),
        tuple(floats(rng, batch, hidden) for _ in range(cell.states)),
        floats(rng, hidden, width) / 3,
        tuple(one_of(rng, None, floats(rng, width)) for _ in range(2)),
        one_of(rng, None, rng.random((time, batch, 1)) < 0.7),
    )


def window_max(rng):
    size = sizes(rng, *one_of(rng, ((1, 4), (1, 3)), ((1, 7), (1, 7))))
    pads = tuple(sizes(rng, (0, n - 1), (0, n - 1)) for n in size)
    x = floats(rng, *sizes(rng, (1, 3), (7, 12), (7, 12), one_of(rng, (1, 5), (8, 80))))
    return Windows(size, sizes(rng, (1, 3), (1, 3)), pads), (x.astype(any_float(rng)),)


def window_sum(rng):
    windows, arrays = window_max(rng)
    return windows._replace(divisor=one_of(rng, 1, 9)), arrays


def write_to_cache(rng):
    shape, axis = [*sizes(rng, (1, 4), (1, 3), (1, 5), (1, 40))], one_of(rng, -2, -2, -4)
    dtype, spare = one_of(rng, np.float32, jnp.bfloat16), int(rng.integers(30))
    new = floats(rng, *shape, dtype=dtype)
    shape[axis] += spare
    rows = one_of(rng, 1, len(new)) if axis == -2 else 1
    # Some places are so far on that the write must be moved back.
    places = rng.integers(spare + 4, size=(rows, 1, 1, 1), dtype=np.int32)
    return axis, (floats(rng, *shape, dtype=dtype), new, places)


def on_floats(form, options, arrays):
    """`form` as a function of the float arrays alone, with a flat float32 result; and those."""
    leaves, structure = jax.tree.flatten(arrays)
    places = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]

    def call(*given):
        merged = dict(enumerate(map(jnp.asarray, leaves))) | dict(zip(places, given, strict=True))
        result = form(options, *structure.unflatten(merged.values()))
        return jnp.concatenate([y.ravel() for y in jax.tree.leaves(result)]).astype(np.float32)

    return call, [leaves[i] for i in places]
