import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lampjax as lj
from tests.train.problems import KEY, assert_close, assert_identical, compiled_loop, fit

pytestmark = pytest.mark.filterwarnings("ignore:no gradient reaches w")

IDS = np.array([[3, 3, 7], [1, 3, 9]])


def registry(kind=lj.LookupParameter, rows=20):
    start = lj.init.normal()
    return lj.Registry.init(
        KEY, table=kind((rows, 2), init=start), w=lj.Parameter((2,), init=start)
    )


def loss(params, ids):
    """Looks the table up directly, in a loop, in a branch, and inside plain jax.vmap."""

    def score(params, ids):
        return ((params.rows("table", ids) * params["w"]).tanh() ** 2).mean()

    looped = lj.scan(lambda p, c, i: (c, score(p, i)), params, 0, ids + 1)[1].mean()
    branch = lj.cond(ids[0, 0] > 99, lambda p: score(p, ids + 10), lambda p: p["w"].sum(), params)
    return score(params, ids) + looped + branch + jax.vmap(lambda i: score(params, i))(ids).mean()


def trained(kind, optimizer, batches, **options):
    trainer = lj.Trainer(loss, optimizer, **options)
    return fit(trainer, trainer.init(registry(kind), KEY), batches)[0]


def test_looked_up_rows_match_a_dense_table_and_the_rest_is_untouched():
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, weight_decay=0.1))
    sparse = trained(lj.LookupParameter, optimizer, [(IDS,)] * 3)
    dense = trained(lj.Parameter, optimizer, [(IDS,)] * 3)
    used = np.union1d(IDS, IDS + 1)
    rest = np.setdiff1d(np.arange(20), used)
    for ours, theirs in zip(
        *(jax.tree.leaves((s.params, s.opt_state)) for s in (sparse, dense)), strict=True
    ):
        assert_close(*((x[used] if x.ndim == 2 else x) for x in (ours, theirs)), 1e-4)
    assert_identical(sparse.params["table"].numpy()[rest], registry()["table"].numpy()[rest])


def test_accumulation_over_batches_of_different_shapes():
    batches = [(IDS[:1, :2],), (IDS,), (IDS[:1, :2] + 5,)]
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5))
    sparse, dense = (
        trained(kind, optimizer, batches, accumulate=2).params.arrays()
        for kind in (lj.LookupParameter, lj.Parameter)
    )
    assert_close(sparse, dense)


def simple(params, ids):
    return params.rows("table", ids).sum()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.cpu
def test_a_step_needs_no_memory_in_proportion_to_the_table(accumulate):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    trainer = lj.Trainer(simple, optimizer, accumulate=accumulate)
    loop, arguments = compiled_loop(trainer, trainer.init(registry(rows=100_000), KEY), (IDS,))
    program = loop.lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 50_000


def test_a_large_table_is_copied_whole_and_its_original_stays_valid():
    table = np.arange(2**22, dtype=np.float32).reshape(-1, 64)
    params = lj.Registry.init(KEY, table=lj.LookupParameter(value=table))
    trainer = lj.Trainer(simple, optax.sgd(1.0, momentum=0.5))
    start = trainer.init(params, KEY)
    state, _ = fit(trainer, start, [(np.array([3]),)])
    assert np.array_equal(start.params["table"], table)
    table[3] -= 1
    assert np.array_equal(state.params["table"], table)
    assert np.count_nonzero(state.opt_state[0].trace["table"]) == 64


def test_repeated_ids_add_up_in_float32_and_a_bad_id_raises():
    trainer = lj.Trainer(simple, optax.sgd(1.0), precision="bfloat16")
    state = trainer.init(registry().set({"table": np.zeros((20, 2))}), KEY)
    assert trainer.step(state, np.full(1000, 4))[0].params["table"][4].tolist() == [-1000, -1000]
    with pytest.raises(IndexError, match="id -1") as caught:
        trainer.step(state, np.append(np.full(999, 4), -1))
    assert_identical(caught.value.state, state)


def test_a_frozen_table_may_be_read_whole():
    trainer = lj.Trainer(lambda p: (p["table"] * p["w"]).sum(), optax.lamb(0.1))
    state, _ = trainer.step(trainer.init(registry().freeze("table"), KEY))
    assert state.params["table"].tolist() == registry()["table"].tolist()


ROWWISE = {
    "momentum": optax.sgd(optax.cosine_decay_schedule(0.1, 9), momentum=0.9),
    "adagrad": optax.adagrad(0.1),
    "rmsprop": optax.rmsprop(0.1),
    "lion": optax.lion(0.1),
    "nadam": optax.nadam(0.1),
    "clipped": optax.chain(optax.clip(1.0), optax.clip_by_global_norm(1.0), optax.adam(0.1)),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1),
    "plateau": optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()),
    "lamb elsewhere": optax.partition(
        {"rows": optax.adam(0.1), "rest": optax.lamb(0.1)},
        lambda weights: weights.labels({"table": "rows"}, default="rest"),
    ),
}
NOT_ROWWISE = {
    "MultiSteps": optax.MultiSteps(optax.sgd(0.1), 2),
    "apply_every": optax.chain(optax.apply_every(2), optax.sgd(0.1)),
    "adafactor": optax.adafactor(0.1),
    "lamb": optax.lamb(0.1),
    "lars": optax.lars(0.1),
    "lbfgs": optax.lbfgs(),
    "novograd": optax.novograd(0.1),
    "block rms": optax.chain(optax.clip_by_block_rms(1.0), optax.sgd(0.1)),
    "norm after adam": optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1.0)),
    "adaptive clip": optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(0.1)),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise_optimizers_are_accepted(name):
    trainer = lj.Trainer(simple, ROWWISE[name])
    state, _ = jax.eval_shape(lambda: trainer.step(trainer.init(registry(), KEY), IDS))
    assert state.params["table"].shape == (20, 2)


@pytest.mark.parametrize("name", NOT_ROWWISE)
def test_other_optimizers_are_refused(name):
    with pytest.raises(ValueError, match="sparse=False"):
        lj.Trainer(simple, NOT_ROWWISE[name]).init(registry(), KEY)


def in_a_while_loop(params):
    step = lambda total: total + params.rows("table", 0).value.sum()  # noqa: E731
    return jax.lax.while_loop(lambda total: total < 1, step, 0.0)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (lambda p: p["table"].sum(), {}),
        (lambda p: sum(map(jnp.sum, jax.tree.leaves(p))), {}),
        (lambda p: lj.grad(simple)(p, 0)["table"].sum(), {}),
        (in_a_while_loop, {}),
        (lambda p: simple(p, 0), {"ema": 0.9}),
    ],
)
def test_what_cannot_be_sparse_is_refused(loss, options):
    trainer = lj.Trainer(loss, optax.sgd(0.1), **options)
    with pytest.raises(ValueError, match="sparse=False"):
        trainer.step(trainer.init(registry(), KEY))
