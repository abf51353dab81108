"""No scatter is given an index that is out of range.

XLA promises to drop such an update, but under `--xla_gpu_deterministic_ops=true` a GPU writes it
into the next row. Here every compiled scatter reports its indices, so any device shows the mistake.
"""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax._src.interpreters import mlir
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from lampjax import nn
from lampjax.kernels.reference import trees
from lampjax.models.generation.rules import Rules
from lampjax.train.optim import sparse
from tests.data.structures import random_graphs, random_trees
from tests.kernels import samples
from tests.models.make_references import DATA, IDS
from tests.train.problems import KEY, assert_close, assert_identical, fit

X = np.arange(1, 25, dtype=np.float32).reshape(4, 3, 2) / 8
#: A description of each scatter that has run with an index out of range.
STRAYS = []


def reporting(rule):
    """A scatter's lowering rule, after a callback that checks its indices."""

    def lower(ctx, operand, indices, updates, **params):
        shape, index_type, update_type = ctx.avals_in[0].shape, *ctx.avals_in[1:]
        numbers = params["dimension_numbers"]
        if params["mode"] != lax.GatherScatterMode.CLIP and index_type.size:
            unit = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            sizes = (update_type.shape[axis] for axis in numbers.update_window_dims)
            window = [1 if axis in unit else next(sizes) for axis in range(len(shape))]
            last = [shape[axis] - window[axis] for axis in numbers.scatter_dims_to_operand_dims]

            def check(starts):
                starts = np.asarray(starts)
                if (outside := ((starts < 0) | (starts > last)).any(-1)).any():
                    STRAYS.append(f"index {starts[outside][0]} into shape {shape}")
                return starts

            result = jax.ShapeDtypeStruct(index_type.shape, index_type.dtype)
            checked = mlir.lower_fun(lambda starts: [jax.pure_callback(check, result, starts)])
            inner = ctx.replace(primitive=None, avals_in=[index_type], avals_out=[index_type])
            (indices,) = checked(inner, indices)
        return rule(ctx, operand, indices, updates, **params)

    return lower


@pytest.fixture(autouse=True, scope="module")
def scatters_report():
    with pytest.MonkeyPatch.context() as patch:
        for rules in (mlir._lowerings, *mlir._platform_specific_lowerings.values()):
            for primitive, entry in [*rules.items()]:
                if primitive.name.startswith("scatter"):
                    entry = dataclasses.replace(entry, rule=reporting(entry.rule))
                    patch.setitem(rules, primitive, entry)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def no_index_is_out_of_range():
    STRAYS.clear()
    yield
    assert STRAYS == []


@contextlib.contextmanager
def strays_allowed():
    """For JAX's own answer. It is computed on a CPU, which does drop them."""
    assert STRAYS == []
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    STRAYS.clear()


def with_gradients(f, *args):
    """f's result and the gradients of its sum of squares, on the host."""

    def run(*args):
        y, pullback = jax.vjp(lambda *args: [*map(jnp.asarray, jax.tree.leaves(f(*args)))], *args)
        return y, pullback([2 * jnp.nan_to_num(part) for part in y])

    return jax.device_get(jax.jit(run)(*args))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x.at[i].set(0.0),
        lambda x, i: jax.ops.segment_max(x[:2], i, 4),
        lambda x, i: jax.grad(lambda x: x.at[i].get(mode="fill").sum())(x),
        lambda x, i: lax.scan(lambda x, i: (x.at[i, 0].add(1.0), None), x, i)[0],
    ],
)
def test_the_check_sees_an_index_out_of_range(f):
    jax.device_get(jax.jit(f)(X, np.int32([0, 3])))
    with strays_allowed():
        jax.device_get(jax.jit(f)(X, np.int32([0, 4])))
        assert STRAYS


@pytest.mark.parametrize("size", [0, 2, 5, 7])
def test_ragged_ops(size):
    def cut(x):
        return np.pad(x, (0, size))[:size]

    x, counts = np.float32([1, 2, 3, 4]), np.int32([2, 0, 3, 0])
    (y,), _ = with_gradients(lambda x: lj.repeat_interleave(x, counts, size=size), x)
    assert_array_equal(y, cut(x.repeat(counts)))
    (y,), _ = with_gradients(lambda x: lj.mask_select(x, counts > 0, size=size), x)
    assert_array_equal(y, cut(x[counts > 0]))


CHECKED = {
    "getitem": lambda x, i: x[i, 1],
    "get": lambda x, i: x.at[i].get(unique_indices=True),
    "set": lambda x, i: x.at[i].set(1.0),
    "add": lambda x, i: x.at[:, i].add(1.0),
    "lookup": lambda x, i: lj.lookup(x, i),
    "pick": lambda x, i: lj.pick(x, i, 1),
    "index_add": lambda x, i: lj.index_add(x, i, 2, 3),
    "scatter_add": lambda x, i: lj.scatter_add(x[0, 0], i, 0, 3),
    "index_fill": lambda x, i: lj.index_fill(x, i, 0, 1.0),
    "sparse_input": lambda x, i: lj.sparse_input(x[0, 0], i, (2, 2)),
}


@pytest.mark.parametrize("name", CHECKED)
def test_a_bad_index_spoils_only_its_own_example(name):
    def f(x):
        return jax.vmap(lambda i: CHECKED[name](lj.Variable(x), i))(np.int32([[0, 9], [1, 2]]))

    (y,), _ = with_gradients(f, X)
    assert np.isnan(y[0]).any()
    assert_allclose(y[1], CHECKED[name](lj.Variable(X), np.int32([1, 2])))


def test_booleans_have_no_nan_and_drop_a_bad_index():
    marked = jax.jit(lambda i: lj.Variable(np.zeros(3, bool)).at[i].set(True))(np.int32([1, 3]))
    assert marked.tolist() == [False, True, False]


ROWS = np.int32([4, 0, -1, -9, 2])
PLACES = {
    "rows": ROWS,
    "none at the corner": np.int32([7, 1]),
    "only outside": np.uint8([200, 4]),
    "an integer": (slice(None), 3),
    "two axes": (ROWS[:, None], ..., np.int32([0, 2, -1])),
    "a new axis and a slice": (None, slice(1, None), ROWS),
    "a mask": (np.array([True, False, True, False]), np.int32([0, 3])),
}
METHODS = ("set", "add", "subtract", "multiply", "divide", "power", "min", "max")


@pytest.mark.parametrize(
    ("method", "place"),
    [
        *((method, "rows") for method in METHODS),
        *((method, place) for method in ("set", "get") for place in [*PLACES][1:]),
        ("get", "rows"),
    ],
)
def test_a_mode_that_drops_gives_what_jax_gives(method, place):
    index = PLACES[place]
    with strays_allowed():
        is_kept = np.asarray(jnp.ones(X.shape).at[index].get(mode="fill", fill_value=0))
    values = np.random.default_rng(0).uniform(0.5, 2, is_kept.shape).astype(np.float32) * is_kept

    def f(x, values):
        if method == "get":
            return x.at[index].get(mode="fill", fill_value=-1)
        return getattr(x.at[index], method)(values, mode="drop", unique_indices=method != "set")

    if method in ("divide", "power"):  # JAX has no gradient for their values.
        compute = lambda f: with_gradients(lambda x: f(x, values), X)  # noqa: E731
    else:
        compute = lambda f: with_gradients(f, X, values)  # noqa: E731
    found = compute(lambda x, values: f(lj.Variable(x), values))
    with strays_allowed():
        assert_close(found, compute(f))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x.at[i].apply(jnp.exp, mode="drop"),
        lambda x, i: x.at[i].add(1, mode="drop", wrap_negative_indices=False),
        lambda x, i: x.astype("int8").at[i].set(5, mode="drop"),
        lambda x, i: x.astype("bfloat16").at[i].add(0.5, mode="drop"),
        lambda x, i: x.at[i].get(mode="fill"),
    ],
)
def test_a_mode_that_drops_eagerly_and_under_vmap(f):
    indices = np.stack([ROWS, ROWS[::-1] - 1])
    found = [f(lj.Variable(X), i) for i in indices]
    mapped = jax.jit(jax.vmap(f, (None, 0)))(lj.Variable(X), indices).numpy()
    with strays_allowed():
        wanted = np.stack([f(jnp.asarray(X), i) for i in indices])
    assert mapped.dtype == wanted.dtype
    assert_allclose(np.float32(mapped), np.float32(wanted), rtol=1e-6)
    assert_allclose(np.float32([y.numpy() for y in found]), np.float32(wanted), rtol=1e-6)


def test_a_fill_value_alone_fills():
    assert lj.Variable([1.0, 2.0]).at[jnp.array([1, 5])].get(fill_value=7).tolist() == [2, 7]


@pytest.mark.parametrize("options", [{"mode": "fill"}, {"fill_value": 7}])
def test_take_that_fills(options):
    found = with_gradients(lambda x: lj.Variable(x).take(ROWS, 1, **options), X)
    with strays_allowed():
        wanted = with_gradients(lambda x: x.take(ROWS, 1, **options), X)
    jax.tree.map(assert_array_equal, found, wanted)


@pytest.mark.parametrize("kind", ["mean", "sum", "max"])
def test_pooling_leaves_out_padding(kind):
    (g,) = next(iter(lj.data.Graphs((random_graphs(0, 3),), size=3)))
    x = np.random.default_rng(0).normal(size=(len(g.node_mask), 2)).astype(np.float32)
    x[~g.node_mask] = np.nan
    (y,), (gradient,) = with_gradients(lambda x: g.pool(x, kind), x)
    parts = np.split(x, np.cumsum(g.node_counts))[:-1]
    assert_allclose(y, [getattr(part, kind)(0) for part in parts], atol=1e-6)
    assert_array_equal(gradient[~g.node_mask], 0)


@pytest.mark.parametrize("layer", [nn.GraphConv(2, 4), nn.GraphAttention(2, 4, heads=2)])
def test_graph_layers_with_masked_edges(layer):
    params, senders, receivers = layer.init(KEY), np.int32([0, 1, -1]), np.int32([1, 2, 9])
    found = with_gradients(lambda x: layer(params, x, senders, receivers, mask=senders >= 0), X)
    assert_close(found, with_gradients(lambda x: layer(params, x, senders[:2], receivers[:2]), X))


def test_metrics_with_ignored_and_bad_labels():
    for metric in (lj.metrics.confusion_matrix, lj.metrics.f1):
        assert np.isnan(jax.jit(metric)(X[:, 0], np.int32([0, -100, 2, 1])).value()).all()


def test_fold_with_padding():
    examples = random_trees(0, 3, value=lambda: 1.0)
    (forest,) = next(iter(lj.data.Trees((examples,), size=3)))
    assert not forest.schedule()[1].real.all()

    def sizes(scale):
        def node(params, value, children, mask):
            return value * scale + children[0].sum(1), 1 + children[1].sum(1)

        def leaf(params, value):
            return value * scale, value.astype(int)

        roots, states = lj.fold(leaf, node, lj.Registry({}), forest)
        return roots[0], roots[1].astype(float), states[0], states[1].astype(float)

    found, _ = with_gradients(sizes, 1.0)
    assert_array_equal(found[:2], [forest.node_counts] * 2)
    assert_array_equal(np.stack(found[2:])[:, ~forest.node_mask], 0)


def test_the_reference_tree_lstm():
    nodes, (*arrays, order) = samples.tree_lstm(np.random.default_rng(0))
    (states,), _ = with_gradients(lambda *arrays: trees.tree_lstm(nodes, *arrays, order), *arrays)
    listed = np.isin(np.arange(nodes), [*order.leaves, *order.parents.ravel()])
    assert_array_equal(states.any((0, 2)), listed)


@pytest.mark.parametrize("ids", [[], [-1, -1], [3, 3, 3], [0, 0, 2], [1, 2], [3, 2, 1, 0, 0]])
def test_filler_ids_change_no_row_of_a_sparse_table(ids):
    table, known = lj.Registry({"table": X}), {"table": sparse.distinct(np.int32(ids), len(X))}
    view = jax.tree.map(lambda rows: rows + 1, sparse.gathered(table, known))
    wanted = X + np.isin(np.arange(len(X)), ids)[:, None, None]
    assert_array_equal(sparse.scattered(table, view, known)["table"], wanted)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_training_a_sparse_table(accumulate):
    def started(kind):
        trainer = lj.Trainer(
            lambda p, ids: (p.rows("table", ids) ** 2).mean(), optax.sgd(0.5), accumulate=accumulate
        )
        return trainer, trainer.init(lj.Registry.init(KEY, table=kind(value=X)), KEY)

    batches = [(np.int32(ids),) for ids in ([1, 1, 3], [0, 2], [2, 2, 2])]
    trainer, start = started(lj.LookupParameter)
    found, wanted = (fit(*run, batches)[0] for run in ((trainer, start), started(lj.Parameter)))
    assert_close(found.params.arrays(), wanted.params.arrays())
    with pytest.raises(IndexError, match="id 9") as caught:
        trainer.step(start, np.int32([1, 1, 9]))
    assert_identical(caught.value.state.params, start.params)


def test_a_suppressed_token_beyond_the_vocabulary():
    scores = Rules((), (1, 3), (7,)).applied(jnp.zeros((1, 3)), 0, False, jnp.zeros((1, 1), bool))
    assert_array_equal(scores, [[0, -np.inf, 0]])


def test_generating_from_padded_prompts_with_a_repetition_penalty():
    model, params = lj.models.load(DATA / "gpt2-untied")
    prompts = IDS[:2, :5]
    mask = np.arange(5) >= np.array([[2], [0]])
    found = model.generate(params, prompts, 4, mask=mask, repetition_penalty=1.5).numpy()
    for row, prompt, is_real in zip(found, prompts, mask, strict=True):
        alone = model.generate(params, prompt[is_real], 4, repetition_penalty=1.5)
        assert_array_equal(row[-4:], alone[-4:])
