"""Planning a step without allocating it, and training without a second copy of the state."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import lampjax as lj
from lampjax import nn
from lampjax.core.tuning import TunedJit
from tests.train.problems import (
    KEY,
    MODEL,
    around_each_call,
    assert_close,
    assert_identical,
    classes,
    classifier_loss,
    fit,
    one_weight,
    scaled_mean,
)

ADAM = optax.adam(0.05)
BATCHES = lj.data.Batches(classes(), size=8)


def started(**options):
    trainer = lj.Trainer(classifier_loss, ADAM, **options)
    return trainer, trainer.init(MODEL.init(KEY).freeze("4.bias"), jax.random.key(1))


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.5, "precision": "float16"}])
def test_arrays_and_their_shapes_lower_to_the_same_step(options):
    (trainer, state), batch = started(**options), classes(8)
    shapes = jax.eval_shape(lambda: (state, *batch))
    sizes = [trainer.lower(*x).compile().memory_analysis() for x in ((state, *batch), shapes)]
    assert sizes[0].argument_size_in_bytes == sizes[1].argument_size_in_bytes
    assert sizes[0].temp_size_in_bytes == sizes[1].temp_size_in_bytes > 0
    with pytest.raises(TypeError, match="only shapes"):
        fit(trainer, shapes[0], BATCHES)


def test_a_sparse_table_is_updated_in_place_also_on_a_mesh():
    table, mesh = nn.Embedding(10**6, 8, sparse=True), Mesh(jax.devices("cpu"), "data")
    options = {"accumulate": 2, "mesh": mesh, "shard_params": True}
    trainer = lj.Trainer(lambda p, ids: table(p, ids).mean(), ADAM, **options)
    state = jax.eval_shape(lambda key: trainer.init(table.init(key), key), KEY)
    memory = trainer.lower(state, np.arange(16)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**5


@pytest.mark.parametrize("devices", [1, 4])
def test_planning_a_large_model_allocates_nothing(devices):
    model = nn.MLP([2**17, 2**17, 4], bias=False)
    mesh = Mesh(jax.devices("cpu")[:devices], "data")
    trainer = lj.Trainer(lambda p, x: model(p, x).mean(), ADAM, mesh=mesh, shard_params=True)
    state = jax.eval_shape(lambda key: trainer.init(model.init(key), key), KEY)
    lowered = trainer.lower(state, jax.ShapeDtypeStruct((4, 2**17), "float32"))
    memory = lowered.compile().memory_analysis()
    assert memory.argument_size_in_bytes == pytest.approx(12 * 2**34 / devices, rel=1e-3)
    assert memory.alias_size_in_bytes == pytest.approx(12 * 2**34 / devices, rel=1e-3)


def test_lower_refuses_what_fit_would():
    trainer, state = started()
    with pytest.raises(lj.ShapeError, match="takes 4 features"):
        trainer.lower(state, np.ones((8, 5)), np.ones(8, int))
    with pytest.raises(TypeError, match="expected a TrainState"):
        trainer.lower(state.params, *classes(8))


@pytest.mark.parametrize("options", [{}, {"ema": 0.5, "accumulate": 2}])
def test_fit_with_donate_gives_the_same_and_spends_the_state(options):
    trainer, state = started(**options)
    expected = fit(trainer, state, BATCHES, epochs=2, validation=BATCHES, patience=5)
    got = fit(trainer, state, BATCHES, epochs=2, validation=BATCHES, patience=5, donate=True)
    assert_identical(got[0], expected[0])
    assert got[1] == expected[1]
    assert all(x.is_deleted() for x in jax.tree.leaves((state.params.trainable, state.opt_state)))
    assert not state.params["4.bias"].value.is_deleted()
    with pytest.raises(ValueError, match="donate=True"):
        fit(trainer, state, BATCHES)
    with pytest.raises(ValueError, match="donate=True"):
        trainer.evaluate(state.params, BATCHES)
    assert "donated" in repr(state)


def test_an_array_that_two_entries_share_can_be_donated():
    trainer = lj.Trainer(lambda p, x: (p["w"] * p["v"] * p["fixed"] * x).sum(), optax.sgd(0.25))
    state = trainer.init(lj.Registry(dict.fromkeys(["w", "v", "fixed"], 1.0)).freeze("fixed"), KEY)
    one = jax.numpy.ones((), "float32")
    state = state.replace(params=jax.tree.map(lambda _: one, state.params))
    state, _ = fit(trainer, state, [(np.ones(1),)], donate=True)
    assert [state.params[name].item() for name in ("w", "v", "fixed")] == [0.75, 0.75, 1]


def test_a_donating_fit_keeps_its_work_when_it_fails_and_resumes(tmp_path):
    trainer, state = started()
    expected, _ = fit(trainer, state, BATCHES, epochs=3)
    with pytest.raises(lj.ShapeError):
        fit(trainer, state, [(np.ones((8, 5)), np.ones(8, int))], donate=True)
    with pytest.raises(ZeroDivisionError) as caught:
        fit(trainer, state, BATCHES, checkpoint=tmp_path, on_epoch=lambda *_: 1 / 0, donate=True)
    assert_identical(fit(trainer, caught.value.state, BATCHES, epochs=2)[0], expected)
    shapes = jax.eval_shape(lambda: started()[1])
    assert_identical(trainer.restore(tmp_path, like=shapes), caught.value.state)
    state = started()[1]
    resumed, _ = fit(trainer, state, BATCHES, epochs=3, checkpoint=tmp_path, donate=True)
    assert_identical(resumed, expected)
    assert state.step.is_deleted()


@pytest.mark.parametrize("donate", [False, True])
def test_running_out_of_memory_names_the_remedies(donate, monkeypatch):
    def exhausted(call):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    around_each_call(monkeypatch, exhausted)
    trainer = lj.Trainer(scaled_mean, ADAM)
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        fit(trainer, one_weight(trainer), [(np.ones(2),)], donate=donate)
    notes = " ".join(caught.value.__notes__)
    assert "remat" in notes and "accumulate" in notes
    assert ("donate=True" in notes) != donate


STUDENT = nn.Linear(256, 256)
TEACHERS = {
    "apply": lambda teacher: lambda x: lj.apply(STUDENT, teacher, x, training=False)[0],
    "jit": lambda teacher: jax.jit(lambda x: lj.apply(STUDENT, teacher, x, training=False)[0]),
    "numpy": lambda teacher: lambda x: x @ np.asarray(teacher["weight"]) + teacher["bias"],
}


@pytest.mark.parametrize(("way", "devices"), [*((way, None) for way in TEACHERS), ("apply", 2)])
def test_weights_that_the_loss_closes_over_are_arguments_of_the_step(way, devices):
    teacher, x = STUDENT.init(jax.random.key(1)), np.cos(np.arange(1024.0)).reshape(4, 256)
    teach, mesh = TEACHERS[way](teacher), devices and Mesh(jax.devices("cpu")[:devices], "data")
    closing = lj.Trainer(lambda p, x: lj.mse_loss(STUDENT(p, x), teach(x)), ADAM, mesh=mesh)
    plain = lj.Trainer(lambda p, x, y: lj.mse_loss(STUDENT(p, x), y), ADAM, mesh=mesh)
    start, y = plain.init(STUDENT.init(KEY), KEY), STUDENT(teacher, x)
    assert len(closing.lower(start, x).as_text()) < 256 * 256
    expected = fit(plain, start, [(x, y)] * 2, validation=[(x, y)])
    state, history = fit(closing, start, [(x,)] * 2, validation=[(x,)])
    assert_close((state.params, dict(history)), (expected[0].params, dict(expected[1])), 1e-3)
    assert_close(jax.jit(closing.step)(start, x)[1], closing.step(start, x)[1])
    assert_close(lj.predict(lambda _, x: teach(x), start.params, x), y.value, 1e-4)


def test_no_compiled_call_holds_a_teacher_and_a_new_teacher_is_seen(monkeypatch):
    teacher, texts = {"w": jax.numpy.ones((1024, 1024))}, []
    call = TunedJit.__call__
    monkeypatch.setattr(
        TunedJit, "__call__", lambda f, *a: texts.append(f.lower(*a).as_text()) or call(f, *a)
    )
    trainer = lj.Trainer(lambda p, x: p["w"] * (x @ teacher["w"]).mean(), optax.sgd(1.0))
    for scale in (1, 2):
        teacher["w"] = jax.numpy.asarray(np.eye(1024, dtype=np.float32) * scale)
        batches = [(np.ones((1, 1024)),)]
        assert fit(trainer, one_weight(trainer, 0.0), batches, validation=batches)[1][
            "val_loss"
        ] == [-(scale**2)]
    assert len(texts) == 4 and max(map(len, texts)) < 10**5


def test_a_step_may_donate_the_weights_that_its_loss_closes_over():
    trainer = lj.Trainer(lambda p: ((p["w"] - teacher["w"] - 1) ** 2).sum(), optax.sgd(0.25))
    state = one_weight(trainer, np.zeros(2**15))
    teacher = state.params
    for _ in range(2):
        state, _ = trainer.step(state, donate=True)
    assert state.params["w"][0].item() == 0.75
