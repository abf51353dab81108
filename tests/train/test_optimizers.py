"""Optimizers other than the plainest, and carrying their state."""

import jax
import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax import nn
from tests.train.problems import KEY, assert_close, fit, one_weight, scaled_mean

ONE = [(np.ones(2),)]
PAIR = lj.Registry({"old": [1.0, -2.0], "new": [[0.5, 3.0]]})


def separate(params):
    return (params["old"] ** 2).sum() + (params["new"] ** 2).sum()


def test_a_new_trainer_has_its_own_injected_rate_and_the_same_one_keeps_a_changed_rate():
    first, second = (
        lj.Trainer(scaled_mean, optax.inject_hyperparams(optax.sgd)(r)) for r in (1.0, 0.25)
    )
    state, _ = fit(first, one_weight(first, 0.0), ONE)
    carried = second.init(state.params, KEY, carry=state)
    assert (carried.opt_state.count, fit(second, carried, ONE)[0].params["w"].item()) == (1, -1.25)
    state = state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=np.float32(0.5)))
    assert fit(first, first.init(state.params, KEY, carry=state), ONE)[0].params["w"].item() == -1.5


OPTIMIZERS = {
    "adamax": optax.adamax(0.01),
    "lamb": optax.lamb(0.01),
    "radam": optax.radam(0.01),
    "adamw": optax.adamw(0.01, weight_decay=0.5),
    "adan": optax.adan(0.01),
    "adafactor": optax.adafactor(0.01),
    "flattened": optax.flatten(optax.adam(0.01)),
    "in parts": optax.partition(
        {"a": optax.nadam(0.01), "b": optax.yogi(0.01)}, lambda w: w.labels({"old": "a"}, "b")
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_unfrozen_entry_moves_as_under_a_fresh_optimizer_and_the_others_go_on(name):
    optimizer = OPTIMIZERS[name]
    trainer = lj.Trainer(separate, optimizer)
    before, _ = fit(trainer, trainer.init(PAIR.freeze("new"), KEY), [()] * 50)
    after, _ = fit(
        trainer, trainer.init(before.params.unfreeze("new"), KEY, carry=before), [()] * 8
    )

    @jax.jit
    def by_hand(steps):
        def step(_, held):
            grads = jax.tree.map(lambda x: 2 * x, held[0])
            updates, state = optimizer.update(grads, held[1], held[0])
            return optax.apply_updates(held[0], updates), state

        return jax.lax.fori_loop(0, steps, step, (PAIR, optimizer.init(PAIR)))[0]

    for entry, steps in (("new", 8), ("old", 58)):
        assert_close(after.params[entry] - PAIR[entry], by_hand(steps)[entry] - PAIR[entry], 1e-3)


def test_a_schedule_goes_on_for_an_unfrozen_entry_and_a_checkpoint_keeps_it_late(tmp_path):
    trainer = lj.Trainer(
        lambda p: p["old"].sum() + p["new"].sum(), optax.adam(lambda n: 0.01 * (1 + (n >= 9)))
    )
    before, _ = fit(trainer, trainer.init(PAIR.freeze("new"), KEY), [()] * 9)
    start = trainer.init(before.params.unfreeze("new"), KEY, carry=before)
    fit(trainer, start, [()] * 2, checkpoint=tmp_path)
    state, _ = fit(trainer, trainer.restore(tmp_path, like=trainer.init(PAIR, KEY)), [()])
    np.testing.assert_allclose(state.params["new"] - PAIR["new"], [[-0.06, -0.06]], rtol=1e-3)


@pytest.mark.parametrize("optimizer", [optax.contrib.prodigy(), optax.contrib.schedule_free_sgd()])
def test_unfreezing_under_an_optimizer_that_is_not_understood_is_refused(optimizer):
    trainer = lj.Trainer(separate, optimizer)
    state = trainer.init(PAIR.freeze("new"), KEY)
    with pytest.raises(ValueError, match="cannot add new .*(Prodigy|ScheduleFree)State"):
        trainer.init(PAIR, KEY, carry=state)
    assert list(
        trainer.init(PAIR.freeze("new"), KEY, carry=trainer.init(PAIR, KEY)).params.trainable
    ) == ["old"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_flattened_moment_that_overflows_raises(accumulate):
    trainer = lj.Trainer(scaled_mean, optax.flatten(optax.adam(0.1)), accumulate=accumulate)
    with pytest.raises(lj.NonFiniteError, match="step 3.*its moments"):
        fit(trainer, one_weight(trainer), [*ONE * 3, (np.full(2, 1e25),), *ONE * 2])


def test_a_schedule_free_optimizer_is_validated_at_its_evaluation_point():
    optimizer = optax.contrib.schedule_free_sgd(0.1)
    trainer = lj.Trainer(separate, optax.chain(optax.clip(9.0), optimizer))
    state, history = fit(trainer, trainer.init(PAIR, KEY), [()] * 5, validation=[()])
    point = optax.contrib.schedule_free_eval_params(state.opt_state[1], state.params)
    assert_close(state.eval_params, point)
    assert history["val_loss"] == [pytest.approx(separate(point).item())]
    assert separate(point).item() > 1.01 * separate(state.params).item()
    plain = one_weight(lj.Trainer(scaled_mean, optax.adam(0.1)))
    assert plain.eval_params is plain.params


def only_old(weights):
    return weights.mask("old")


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optax.masked(optax.sgd(0.1), only_old), "gradients to new.*freeze"),
        (
            optax.chain(optax.clip_by_global_norm(1), optax.masked(optax.adam(0.1), only_old)),
            "freeze",
        ),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "optax.lookahead"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)), "optax.contrib.sam"),
        (optax.contrib.sophia(0.1), "optax.contrib.sophia"),
    ],
)
def test_what_would_go_wrong_is_refused_by_name(optimizer, words):
    with pytest.raises(ValueError, match=words):
        lj.Trainer(separate, optimizer).init(PAIR, KEY)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.add_decayed_weights(0.1, only_old), optax.sgd(0.1)),
        optax.chain(optax.masked(optax.scale(-1), only_old), optax.sgd(0.1)),
        optax.chain(
            optax.masked(optax.sgd(0.1), only_old),
            optax.masked(optax.set_to_zero(), lambda w: w.mask("new")),
        ),
    ],
)
def test_masks_that_leave_no_gradient_raw_are_accepted(optimizer):
    assert lj.Trainer(separate, optimizer).init(PAIR, KEY).step == 0


def test_masks_and_labels_exclude_and_select_by_rank():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Repeat(nn.Linear(2, 2), 4), nn.LayerNorm(2))
    params = model.init(KEY)

    def chosen(tree):
        return [name for name, x in tree.arrays().items() if x is True]

    assert chosen(params.mask(min_rank=2)) == ["0.weight", "1.layer.weight"]
    assert chosen(params.trainable.mask("*.weight", but=["0.*", "2.*"])) == ["1.layer.weight"]
    assert chosen(params.labels({"*": True}, "no", but="0.*", min_rank=2)) == ["1.layer.weight"]
    with pytest.raises(KeyError, match="Did you mean"):
        params.mask(but="*.bais")


def test_the_average_warms_up():
    trainer = lj.Trainer(lambda p: p["w"], optax.sgd(1.0), ema=0.2, ema_warmup=True)
    state, mean = fit(trainer, one_weight(trainer, 0.0), [()] * 3)[0], 0
    for w, decay in ((-1, 1 / 10), (-2, 2 / 11), (-3, 0.2)):
        mean = decay * mean + (1 - decay) * w
    assert state.ema["w"].item() == pytest.approx(mean)


@pytest.mark.parametrize("length", [{"epochs": 3}, {"steps": 14}, {"steps": 10}, {"steps": 2}])
@pytest.mark.filterwarnings("ignore:no weight moved")
def test_count_updates_is_what_the_optimizer_counts(length):
    trainer = lj.Trainer(scaled_mean, optax.adam(0.1), accumulate=3)
    state, _ = fit(trainer, one_weight(trainer), ONE * 5, **length)
    assert lj.count_updates(ONE * 5, accumulate=3, **length) == state.opt_state[0].count
    with pytest.raises(TypeError, match="no len"):
        lj.count_updates(iter(ONE), epochs=2)


def injected(rate):
    return lj.Trainer(scaled_mean, optax.inject_hyperparams(optax.sgd)(rate))


def with_rate(state, rate):
    return state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=np.float32(rate)))


@pytest.mark.parametrize("way", ["fit", "restore", "step", "step under jit"])
def test_a_new_trainer_goes_on_at_its_own_injected_rate(way, tmp_path):
    first, second = injected(0.1), injected(0.001)
    state, _ = fit(first, one_weight(first), ONE, steps=2, checkpoint=tmp_path)
    if way == "restore":
        state = second.restore(tmp_path, like=one_weight(second))
    if "step" in way:
        step = jax.jit(second.step) if "jit" in way else second.step
        state = step(step(state, *ONE[0])[0], *ONE[0])[0]
    else:
        start, (state, _) = state, fit(second, state, ONE, steps=2, checkpoint=tmp_path)
        with pytest.raises(ValueError, match="learning_rate.* was 0.001, and this one's is 0.5"):
            fit(injected(0.5), start, ONE, steps=3, checkpoint=tmp_path)
    assert state.params["w"].item() == pytest.approx(0.798)


def test_a_rate_that_was_set_by_hand_survives_a_restore_and_is_never_dropped_in_silence(tmp_path):
    first, same = injected(1.0), injected(1.0)
    fit(first, with_rate(one_weight(first, 0.0), 0.5), ONE, checkpoint=tmp_path)
    state = same.restore(tmp_path, like=one_weight(same))
    for trainer in (same, injected(0.5)):
        assert fit(trainer, state, ONE)[0].params["w"].item() == -1
    with pytest.raises(ValueError, match="by hand from 1.0 to 0.5.*built with 0.25"):
        fit(other := injected(0.25), state, ONE)
    assert (
        fit(other, other.init(state.params, KEY, carry=state), ONE)[0].params["w"].item() == -0.75
    )


def test_a_new_trainer_follows_its_own_injected_schedule():
    first, second = (injected(optax.linear_schedule(rate, 0.0, 4)) for rate in (4.0, 8.0))
    state, _ = fit(first, one_weight(first, 0.0), ONE, steps=2)
    assert fit(second, state, ONE)[0].params["w"].item() == -4 - 3 - 4


def test_an_optimizer_that_wants_a_gradient_for_each_example_is_refused():
    private = optax.contrib.dpsgd(0.1, 1.0, 1.0, key=0)
    for optimizer in (
        private,
        optax.chain(optax.clip(1.0), optax.MultiSteps(private, 2).gradient_transformation()),
    ):
        with pytest.raises(ValueError, match="dpsgd.*gradient for each example"):
            one_weight(lj.Trainer(scaled_mean, optimizer), np.ones(3))
    own = optax.stateless(lambda grads, _: jax.tree.map(lambda g: -g.mean(0), grads))
    trainer = lj.Trainer(scaled_mean, own)
    with pytest.raises(ValueError, match="gradient for each example"):
        fit(trainer, one_weight(trainer, np.ones((2, 2))), ONE)


def test_a_callback_cannot_change_the_rate_in_silence(tmp_path):
    def in_place(state, _):
        state.opt_state.hyperparams["learning_rate"] = 0.5

    trainer = injected(1.0)
    for change in (in_place, lambda state, _: with_rate(state, 0.5)):
        with pytest.raises(ValueError, match="a copy of the state"):
            fit(trainer, one_weight(trainer), ONE, epochs=2, on_epoch=change)
    fit(trainer, one_weight(trainer), ONE, on_epoch=lambda state, _: state, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="learning_rate.* was 1.0, and this one's is 0.5"):
        fit(other := injected(0.5), one_weight(other), ONE, checkpoint=tmp_path)
