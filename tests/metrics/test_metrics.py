"""Metrics equal scikit-learn's, however the data is cut."""

import functools
import operator

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import lampjax as lj
from lampjax import metrics
from tests.train.problems import KEY, fit

RNG = np.random.default_rng(0)
# Class 4 is never a label or a prediction, and class 3 is never predicted.
LOGITS = (RNG.normal(size=(45, 5)) - [0, 0, 0, 9, 9]).astype(np.float32)
LABELS = np.where(RNG.random(45) < 0.2, -100, RNG.integers(4, size=45))
AVERAGES = ("macro", "micro", "weighted", None)


def measures(logits, y):
    found = {
        f"{name} {average}": getattr(metrics, name)(logits, y, average=average)
        for name in ("precision", "recall", "f1")
        for average in AVERAGES
    }
    binary = lj.where(y < 0, y, y == 1)
    return found | {
        "accuracy": metrics.accuracy(logits, y),
        "top 2": metrics.accuracy(logits, y, top_k=2),
        "confusion": metrics.confusion_matrix(logits, y),
        "perplexity": metrics.perplexity(logits, y),
        "binary f1": metrics.f1(logits[:, 1], binary),
        "binary recall": metrics.recall(logits[:, 1:2], binary),
        "mean": metrics.mean(logits, mask=y >= 0),
        "auc": metrics.gathered(sk.roc_auc_score, y == 1, logits[:, 1]),
    }


@functools.cache
def expected():
    logits, y = LOGITS[LABELS >= 0], LABELS[LABELS >= 0]
    guess, classes = logits.argmax(1), range(5)
    found = {
        f"{name} {average}": getattr(sk, f"{name}_score")(
            y, guess, average=average, zero_division=0, labels=None if average else classes
        )
        for name in ("precision", "recall", "f1")
        for average in AVERAGES
    }
    return found | {
        "accuracy": sk.accuracy_score(y, guess),
        "top 2": sk.top_k_accuracy_score(y, logits, k=2, labels=classes),
        "confusion": sk.confusion_matrix(y, guess, labels=classes),
        "perplexity": np.exp(sk.log_loss(y, softmax(logits.astype(float), 1), labels=classes)),
        "binary f1": sk.f1_score(y == 1, logits[:, 1] > 0),
        "binary recall": sk.recall_score(y == 1, logits[:, 1] > 0),
        "mean": logits.mean(),
        "auc": sk.roc_auc_score(LABELS == 1, LOGITS[:, 1]),
    }


def check(found, prefix=""):
    for name, value in expected().items():
        np.testing.assert_allclose(found[prefix + name], value, rtol=1e-5, err_msg=name)


def loss(params, logits, y):
    return params["w"] * 1.0, measures(logits, y)


@pytest.mark.parametrize(("size", "devices"), [(1, 0), (45, 0), (8, 4)])
def test_they_equal_scikit_learns_at_any_batch_size_and_on_a_mesh(size, devices):
    mesh = jax.make_mesh((jax.device_count(),), ("data",)) if devices else None
    trainer = lj.Trainer(loss, optax.sgd(0.1), mesh=mesh)
    batches = [(LOGITS[i : i + size], LABELS[i : i + size]) for i in range(0, 45, size)]
    check(trainer.evaluate(lj.Registry({"w": 1.0}), batches))


def test_each_round_of_training_and_validation_has_them():
    trainer = lj.Trainer(loss, optax.sgd(0.1))
    batches = lj.data.Batches((LOGITS, LABELS), size=15, shuffle=True)
    start = trainer.init(lj.Registry({"w": 1.0}), KEY)
    _, history = fit(trainer, start, batches, epochs=2, validation=batches)
    last = {name: values[1] for name, values in history.items()}
    check(last), check(last, "val_")
    assert "confusion" not in history._repr_html_() + repr(history)


def test_they_add_up_in_a_loop_of_ones_own():
    parts = [lj.jit(measures)(LOGITS[i : i + 15], LABELS[i : i + 15]) for i in (0, 15, 30)]
    check({n: functools.reduce(operator.add, (p[n] for p in parts)).value() for n in parts[0]})


def test_large_sums_are_spread_over_several_calls():
    trainer = lj.Trainer(
        lambda p, y: (p["w"], {"c": metrics.confusion_matrix(lj.one_hot(y, 900), y)}), optax.sgd(1)
    )
    batches = lj.data.Batches(np.arange(40) % 7, size=2)
    for _ in range(2):  # The second time, it knows that a call could hold them all.
        found = trainer.evaluate(lj.Registry({"w": 1.0}), batches)["c"]
        assert found.sum() == found.trace() == 40


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: metrics.accuracy(LOGITS.argmax(1), LABELS), "Leave argmax out"),
        (lambda: metrics.accuracy(LOGITS, LOGITS > 0), "one-hot"),
        (lambda: metrics.accuracy(LOGITS, np.full(45, 5)), "5 is out of range"),
        (lambda: metrics.accuracy(LOGITS[:, 0], np.full(45, 0.5)), "out of range"),
        (lambda: metrics.f1(LOGITS, LABELS), "for 5 classes, pass average="),
        (lambda: metrics.mean(LOGITS, mask=LABELS), "boolean"),
        (lambda: metrics.mean(LOGITS, mask=np.ones(5, bool)), "the leading axes"),
        (lambda: metrics.gathered(np.mean, 1.0), "scalar"),
    ],
)
def test_mistakes_name_their_cause(call, words):
    with pytest.raises((TypeError, ValueError, IndexError), match=words):
        call()


@pytest.mark.parametrize("name", ["accuracy", "confusion_matrix", "f1", "perplexity"])
def test_a_nan_logit_or_a_bad_label_under_plain_jit_gives_nan(name):
    f = jax.jit(getattr(metrics, name))
    assert np.isnan(f(np.array([1.0, np.nan]), np.array([1, 0])).value()).all()
    assert np.isnan(f(np.array([1.0, 2.0]), np.array([1, 7])).value()).all()
    assert not np.isnan(f(np.array([1.0, np.nan]), np.array([1, -100])).value()).any()
