"""Small training problems that the tests share."""

import csv

import jax
import numpy as np

import lampjax as lj
from lampjax import nn
from lampjax.train import runner
from lampjax.train.chunks import BatchSignature
from lampjax.train.loader import Loader
from lampjax.train.signals import Signals
from lampjax.train.state import split
from lampjax.train.step.accumulate import with_pending_capacity

KEY = jax.random.key(0)
MODEL = nn.Sequential(
    nn.Linear(4, 8, bias=False), nn.BatchNorm(8), lj.tanh, nn.Dropout(0.25), nn.Linear(8, 3)
)


def classes(rows=40, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return x, x[:, :3].argmax(1).astype(np.int32)


def classifier_loss(params, x, y):
    logits = MODEL(params, x)
    return lj.softmax_cross_entropy(logits, y), {"accuracy": (logits.argmax(-1) == y).mean()}


def scaled_mean(params, x):
    return (params["w"] * x).mean()


def one_weight(trainer, w=1.0):
    return trainer.init(lj.Registry({"w": w}), KEY)


def fit(trainer, state, batches, **options):
    return trainer.fit(state, batches, progress=False, **options)


def compiled_loop(trainer, state, batch):
    """The function that `fit` would compile for such batches, and arguments for it."""
    batch = jax.tree.map(jax.numpy.asarray, batch)
    placement, signature = trainer._placement.for_params(state.params), BatchSignature.of(batch)
    loader, signals = Loader([], "batches", placement, {}), Signals(placement.processes)
    cache, (trainable, frozen) = trainer._cache.programs, split(state)
    programs = runner.Runner(trainer._step, trainable, frozen, loader, cache, signals).programs
    trainable = placement.put(
        with_pending_capacity(trainable, programs.traced(signature).sparse_rows)
    )
    chunk, span = jax.tree.map(lambda x: x[None], batch), np.array([0, 1], np.uint32)
    program = programs.program(signature)[placement.gpu is not None]
    hyperparams = runner.hyperparams_of(programs.traced(signature).updates, placement)
    arguments = trainable, frozen, chunk, span, True, hyperparams
    return jax.jit(program.run, donate_argnums=0), arguments


def around_each_call(monkeypatch, wrapper):
    """Has `wrapper(call)` make each of the compiled calls of `fit`."""
    compile_steps = runner.compile_steps

    def wrapped(*args):
        program = compile_steps(*args)
        run = program.run
        program.run = lambda *args: wrapper(lambda: run(*args))
        return program

    monkeypatch.setattr(runner, "compile_steps", wrapped)


def _numbers(tree):
    def plain(x):
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return {jax.tree_util.keystr(path): plain(x) for path, x in jax.tree.leaves_with_path(tree)}


def assert_close(a, b, tolerance=1e-5):
    a, b = _numbers(a), _numbers(b)
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(a[name], b[name], tolerance, tolerance / 10, err_msg=name)


def assert_identical(a, b):
    assert_close(a, b, tolerance=0)


def csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tensorboard_steps(folder):
    """The steps of each tag, from all the events, without TensorBoard's own purging."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    steps = {}
    for path in sorted(folder.glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
    return steps
