"""What a batch weighs: means do not depend on how the data is cut."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import lampjax as lj
from tests.train.problems import KEY, assert_close, fit, one_weight, scaled_mean

SGD = optax.sgd(0.1)
PARAMS = lj.Registry({"w": np.array([[1.0, -1.0], [0.5, 2.0]])})
X = np.cos(np.arange(16.0)).reshape(8, 2)
IGNORED = np.array([0, 0, 0, 0, 1, -100, -100, -100])
MIXED = np.array([0, 0, 0, 0, 1, 1, 0, 1])


def entropy(params, x, y, **options):
    return lj.softmax_cross_entropy(x @ params["w"], y, **options)


LOSSES = {
    "ignored labels": (entropy, IGNORED),
    "class weights": (lambda *a: entropy(*a, weights=[1.0, 9.0]), MIXED),
    "nll": (lambda p, x, y: lj.nll_loss(lj.log_softmax(x @ p["w"]), y), IGNORED),
    "in lj.jit and remat": (lambda *a: lj.remat(lj.jit(entropy))(*a), IGNORED),
    "with a penalty": (lambda p, *a: entropy(p, *a) + lj.mse_loss(p["w"], np.eye(2)), IGNORED),
    "twice": (lambda p, x, y: entropy(p, x, y) + entropy(p, 2 * x, y), IGNORED),
    "for each example": (lambda *a: lj.vmap(entropy)(*a).mean(), IGNORED),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_losss_own_denominator_weighs_its_batch(name):
    loss, y = LOSSES[name]
    halves = [(X[:4], y[:4]), (X[4:], y[4:])]
    value, grads = lj.backprop(lj.jit(loss), PARAMS, X, y)
    trainer = lj.Trainer(loss, SGD, accumulate=2)
    assert trainer.evaluate(PARAMS, halves)["loss"] == pytest.approx(value.item(), rel=1e-5)
    state, _ = fit(trainer, trainer.init(PARAMS, KEY), halves)
    assert_close(state.params["w"].value, (PARAMS["w"] - 0.1 * grads["w"]).value)


def test_each_scalar_has_a_weight_of_its_own():
    def loss(params, x, y):
        others = {"plain": (y == 0).mean(), "even": entropy(params, x, y)}
        return entropy(params, x, y, weights=[1.0, 9.0]), others

    found = lj.Trainer(loss, SGD).evaluate(PARAMS, [(X[:3], MIXED[:3]), (X[3:], MIXED[3:])])
    value, others = loss(PARAMS, X, MIXED)
    assert found == pytest.approx({"loss": value.item()} | {k: float(x) for k, x in others.items()})


@pytest.mark.parametrize(
    "other",
    [
        lambda z: (z**2).mean(),
        lambda z: (z**2).sum() / 2 / len(z),
        lambda z: lj.mse_loss(z, np.ones(z.shape)),
    ],
)
def test_denominators_that_disagree_raise_only_where_it_matters(other):
    def two_tasks(params, x, y):
        return entropy(params, x, y) + other(x @ params["w"])

    uneven, even = ([(X[:5], y[:5]), (X[5:], y[5:])] for y in (IGNORED, MIXED))
    trainer = lj.Trainer(two_tasks, SGD, accumulate=2)
    start = trainer.init(PARAMS, KEY)
    for call in (lambda b: trainer.evaluate(PARAMS, b), lambda b: fit(trainer, start, b)):
        with pytest.raises(ValueError, match='"weight": count'):
            call(uneven)
        call(even)
    assert trainer.evaluate(PARAMS, even)["loss"] == pytest.approx(
        two_tasks(PARAMS, X, MIXED).item()
    )
    plain = lj.Trainer(two_tasks, SGD)
    assert fit(plain, plain.init(PARAMS, KEY), uneven)[0].step == 2
    given = lj.Trainer(lambda p, x, y: (two_tasks(p, x, y), {"weight": len(y)}), SGD)
    parts = [two_tasks(PARAMS, *batch).item() for batch in uneven]
    assert given.evaluate(PARAMS, uneven)["loss"] == pytest.approx(
        np.average(parts, weights=[5, 3])
    )


def graph(x):
    return {"edges": np.zeros((2, 5), int), "x": np.array(x)}


@pytest.mark.parametrize(
    ("loss", "batches"),
    [
        (lambda p, g: scaled_mean(p, g["x"]), [graph([0.0] * 4), graph([10.0])]),
        (scaled_mean, [(np.zeros((3, 4)),), (np.full((3, 1), 10.0),)]),
        (lambda p, x: scaled_mean(p, x.mean(1)), [(np.zeros((4, 3)),), (np.full((1, 7), 10.0),)]),
        (lambda p, x: scaled_mean(p, x.mean(0)), [(np.zeros((4, 3)),), (np.full((1, 3), 10.0),)]),
        (lambda p, x: p["w"] * x.sum() / len(x), [(np.zeros(4),), (np.full(1, 10.0),)]),
    ],
    ids=["graph", "time-major", "by example", "over the batch first", "sum by length"],
)
def test_a_plain_mean_is_weighed_by_what_it_is_over(loss, batches):
    assert lj.Trainer(loss, SGD).evaluate(lj.Registry({"w": 1.0}), batches) == {"loss": 2}


def test_first_axes_that_disagree_raise_only_where_it_matters():
    trainer = lj.Trainer(lambda p, g: p["w"] * jnp.median(g["x"]), SGD)
    params = lj.Registry({"w": 1.0})
    assert trainer.evaluate(params, [graph([0.0] * 4), graph([10.0] * 4)]) == {"loss": 5}
    with pytest.raises(ValueError, match="unclear what each batch weighs"):
        trainer.evaluate(params, [graph([0.0] * 4), graph([10.0])])


def test_tables_are_not_paired_by_position_in_silence():
    table = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    trainer = lj.Trainer(lambda p, x, *_: scaled_mean(p, x), SGD)
    start, batches = one_weight(trainer), lj.data.Batches(table, size=2)
    for validation in (lj.data.Batches(table[["b", "a"]], size=2), [(table[["b", "a"]],)]):
        with pytest.raises(ValueError, match="'b' is column 0 .* validation, but was column 1"):
            fit(trainer, start, batches, validation=validation)
    state, _ = fit(trainer, start, batches, validation=[(table.rename(columns={"b": "c"}),)])
    with pytest.raises(ValueError, match="one order"):
        trainer.evaluate(state.params, [(table[["b", "a"]],)])
    for call in (lambda *b: fit(trainer, start, [b]), lambda *b: trainer.step(start, *b)):
        with pytest.raises(ValueError, match="different orders"):
            call(table, table["a"].iloc[::-1])
    assert jax.tree.leaves(trainer.step(start, table, table["a"])[1]) == [2.5]


def masked(params, x, mask):
    return (params["w"] * x * mask).sum() / mask.sum()


MASKED_MEANS = {
    "plain": masked,
    "negated and scaled": lambda p, x, m: -0.5 * (-2 * p["w"] * x * m).sum() / m.sum(),
    "plus epsilon": lambda p, x, m: (p["w"] * x * m).sum() / (m.sum() + 1e-9),
    "at least 1": lambda p, x, m: (p["w"] * x * m).sum() / lj.maximum(m.sum(), 1),
    "comparison": lambda p, x, m: lj.where(m > 0, p["w"] * x, 0).sum() / (m > 0).sum(),
    "two means": lambda p, x, m: (p["w"] * x * m).mean() / m.mean(),
    "axis by axis": lambda p, x, m: (p["w"] * x * m).sum(0).sum() / m.sum(1).sum(),
    "shares": lambda p, x, m: (p["w"] * x * (m / m.sum())).sum(),
    "reciprocal": lambda p, x, m: (p["w"] * x * m).sum() * (1 / m.sum()),
    "dot": lambda p, x, m: jnp.vdot(p["w"].value * x, m) / m.sum(),
    "mean where": lambda p, x, m: jnp.mean(p["w"].value * x, where=m > 0),
    "average": lambda p, x, m: jnp.average(p["w"].value * x, weights=m),
    "in jit and remat": lambda *a: lj.remat(lj.jit(masked))(*a),
    "in a branch": lambda p, x, m: lj.cond(m.sum() > 0, masked, lambda *_: jnp.zeros(()), p, x, m),
    "normalised to a mean of 1": lambda p, x, m: (p["w"] * x * (m / m.mean())).mean(),
    "keepdims": lambda p, x, m: (p["w"] * x * m / m.sum(keepdims=True)).sum(),
    "a power": lambda p, x, m: (p["w"] * x * m).sum() * m.sum() ** -1,
    "a negative mask": lambda p, x, m: masked(p, x, -m),
}
ROWS = np.float32([[1, 0, 0, 0], [3, 3, 3, 3]])


@pytest.mark.parametrize("name", MASKED_MEANS)
def test_a_masked_mean_of_ones_own_is_weighed_by_its_mask(name):
    trainer = lj.Trainer(MASKED_MEANS[name], optax.sgd(1.0), accumulate=2)
    batches = [(row[None], np.float32(row[None] > 0)) for row in ROWS]
    state, history = fit(trainer, one_weight(trainer), batches)
    assert (1 - state.params["w"].item(), *history["loss"]) == pytest.approx((2.6, 2.6))


@pytest.mark.parametrize(("x", "expected"), [(0.0, 3), (8.0, 5)])
def test_a_batch_with_a_count_of_zero_adds_its_sum_and_no_weight(x, expected):
    trainer = lj.Trainer(lambda p, x, m: (p["w"] * x).sum() / (m.sum() + 1e-6), SGD)
    batches = [(np.full(1, x), np.zeros(1)), (ROWS[1], np.ones(4))]
    assert trainer.evaluate(lj.Registry({"w": 1.0}), batches)["loss"] == pytest.approx(expected)


def test_a_count_in_the_batch_and_a_mask_drawn_at_random_weigh_it():
    given = lj.Trainer(lambda p, x, n: (p["w"] * x).sum() / n, SGD)
    params = lj.Registry({"w": 1.0})
    assert given.evaluate(params, [(ROWS[0], 1), (ROWS[1], 4)])["loss"] == pytest.approx(2.6)

    def drawn(params, x):
        mask = jax.random.bernoulli(params.next_key(), 0.5, x.shape)
        return masked(params, x, mask), {"whole": lj.metrics.mean(x, mask)}

    scores = lj.Trainer(drawn, SGD).evaluate(
        params, [(np.full(99, x),) for x in (0.0, 1.0)], key=KEY
    )
    assert scores["loss"] == pytest.approx(scores["whole"]) != 0.5


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, x: (p["w"] * x / x.sum() * x.sum()).mean(),
        lambda p, x: p["w"] * (x.mean(0) * np.ones(1)).sum() / jnp.ones(1).sum(),
        lambda p, x: lj.l1_loss(p["w"] * x / x.sum() * x.sum(), 0 * x),
    ],
)
def test_other_divisions_by_a_sum_do_not_change_the_weights(loss):
    batches = [(np.ones((3, 1)),), (np.full((1, 1), 5.0),)]
    assert lj.Trainer(loss, SGD).evaluate(lj.Registry({"w": 1.0}), batches) == {"loss": 2}
