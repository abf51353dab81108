"""Mistakes on bare arrays and in a program's form, and the correct programs that look like them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import lampjax as lj
from lampjax import nn
from tests.train.problems import KEY, fit

LINEAR = nn.Linear(3, 1)
PARAMS = LINEAR.init(KEY)
X, Y = np.float32([[1, 2, 3], [4, 5, 6], [0, 1, 0]]), np.float32([1, 0, 1])
TABLE, IDS, BYTES = jnp.arange(8.0).reshape(4, 2), np.int32([0, 9, 3]), np.uint8([0, 128, 255])
LABELS = np.int32([0, 1, 0])


def out(p, x):
    return LINEAR(p, x).value


def two(p, x):
    return lj.concatenate([LINEAR(p, x), -LINEAR(p, x)], -1)


def looped(p, ids):
    return lax.scan(lambda total, i: (total + TABLE[i].sum(), None), 0.0, ids)[0]


def until(p, ids):
    return lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + TABLE[ids[s[0]], 0]), (0, 0.0)
    )[1]


def bce(logits, y):
    return lj.binary_cross_entropy_with_logits_loss(logits, y)


PAIRS, INDEX, WRAPS = (
    "`: shapes .* all pairs",
    "index is out of range for shape",
    "wraps round in uint8",
)
REFUSED = {
    "column": (lambda p, x, y: (out(p, x) - y) ** 2, (X, Y), PAIRS),
    "column on the right": (lambda p, x, y: y * jnp.log(jax.nn.sigmoid(out(p, x))), (X, Y), PAIRS),
    "own product": (lambda p, x, y: jnp.subtract(x @ p["weight"].value, y), (X, Y), PAIRS),
    "accuracy": (lambda p, x, y: (out(p, x) > 0) == y, (X, Y), PAIRS),
    "masked column": (lambda p, x, y: out(p, x) * y[:, None] - y, (X, Y), PAIRS),
    "constant target": (lambda p, x: (out(p, x) - Y).mean(), (X,), PAIRS),
    "optax": (lambda p, x, y: optax.losses.hinge_loss(out(p, x), y), (X, Y), PAIRS),
    "inner jit": (lambda p, x, y: jax.jit(lambda a, b: a - b)(out(p, x), y), (X, Y), PAIRS),
    "taken column": (
        lambda p, x, a, y: jnp.take_along_axis(two(p, x).value, a[:, None], 1) - y,
        (X, LABELS, Y),
        PAIRS,
    ),
    "table": (lambda p, ids: TABLE[ids], (IDS,), INDEX),
    "below the start": (lambda p, ids: TABLE[-ids], (IDS,), INDEX),
    "weights": (lambda p, ids: p["weight"].value[ids], (IDS,), INDEX),
    "label": (lambda p, x, y: two(p, x).value[jnp.arange(3), y], (X, IDS), INDEX),
    "one index": (lambda p, ids: TABLE[ids[1]], (IDS,), INDEX),
    "fixed index": (lambda p, x: x[:, 3], (X,), INDEX),
    "integers": (lambda p, ids: TABLE[jnp.arange(4)[ids]], (IDS,), INDEX),
    "before a norm": (lambda p, ids: lj.layer_norm(jnp.eye(4)[ids])[:, 0], (IDS,), INDEX),
    "the wrong mask": (lambda p, ids: jnp.where(ids > 0, TABLE[ids, 0], 0), (IDS,), INDEX),
    "scan": (looped, (IDS,), INDEX),
    "while": (until, (IDS,), INDEX),
    "vmap": (lambda p, ids: jax.vmap(lambda i: TABLE[i])(ids), (IDS,), INDEX),
    "remat": (lambda p, ids: jax.checkpoint(lambda t: t[ids])(p["weight"].value), (IDS,), INDEX),
    "bytes": (lambda p, x: (x - 128) / 128, (BYTES,), WRAPS),
    "squared bytes": (lambda p, x: x**2, (BYTES,), WRAPS),
    "half": (lambda p, t: p["bias"].value.astype("bfloat16") * t, (np.int32([999]),), "rounded"),
    "softmax": (
        lambda p, x, y: lj.softmax_cross_entropy(two(p, x).softmax(), y),
        (X, LABELS),
        "takes logits, but got the probabilities from a softmax",
    ),
    "JAX's softmax, moved about": (
        lambda p, x, y: lj.softmax_cross_entropy(
            jax.nn.softmax(two(p, x).value).T.T.astype("bfloat16").reshape(1, 3, 2)[0], y
        ),
        (X, LABELS),
        "from a softmax",
    ),
    "log_softmax": (lambda p, x: two(p, x).softmax().log_softmax(), (X,), "from a softmax"),
    "sigmoid": (lambda p, x, y: bce(LINEAR(p, x).sigmoid()[:, 0], y), (X, Y), "from a sigmoid"),
    "metric": (
        lambda p, x, y: lj.metrics.accuracy(jax.nn.sigmoid(out(p, x)), y).sums[0],
        (X, LABELS),
        "accuracy takes logits",
    ),
    "one output": (
        lambda p, x, y: lj.binary_log_loss(LINEAR(p, x).softmax(), y[:, None]),
        (X, Y),
        "softmax over one output",
    ),
}


def trained(f, batch):
    def loss(params, *batch):
        return params["bias"].sum() * 0 + lj.Variable(f(params, *batch), "float32").sum()

    trainer = lj.Trainer(loss, optax.sgd(0.1))
    return trainer.step(trainer.init(PARAMS, KEY), *batch)[1].item()


pytestmark = pytest.mark.filterwarnings("ignore:no gradient reaches")


@pytest.mark.parametrize("name", REFUSED)
def test_it_raises_under_jit_and_in_the_trainer(name):
    f, batch, words = REFUSED[name]
    for call in (lambda: lj.jit(f)(PARAMS, *batch), lambda: trained(f, batch)):
        with pytest.raises(ValueError, match=words):
            call()


def test_fit_evaluate_and_predict_name_the_line_and_keep_the_work():
    def loss(params, ids):
        harmless = jnp.where(ids < 2, TABLE[0][ids], 0)
        return (params["weight"].value[ids, 0] + harmless).sum()

    trainer, batches = lj.Trainer(loss, optax.sgd(0.1)), [(IDS % 3,)] * 5 + [(IDS,)]
    words = r"test_audit.py:\d+, `return \(params.*shape \(3, 1\).*mode="
    with pytest.raises(IndexError, match=f"step 5.*{words}") as caught:
        fit(trainer, trainer.init(PARAMS, KEY), batches)
    assert caught.value.state.step == 5
    with pytest.raises(IndexError, match=f"batch 5.*{words}"):
        trainer.evaluate(PARAMS, batches)
    with pytest.raises(IndexError, match=INDEX):
        lj.predict(lambda p, ids: TABLE[ids], PARAMS, IDS)


def masked_later(p, ids):
    hidden = jnp.tanh(TABLE[ids] @ TABLE.T / 9)
    return (jax.nn.softmax(hidden @ TABLE)[:, 0] * (ids < 4).astype("float32")).sum()


def with_effects(p, ids):
    jax.debug.callback(lambda x: None, rows := TABLE[ids])
    return lj.mse_loss(lj.where((ids < 4)[:, None], rows, 0), lj.lookup(TABLE, ids % 4))


ACCEPTED = {
    "None": (lambda p, x, y: out(p, x)[:, 0][:, None] - y, (X, Y)),
    "None on the vector": (lambda p, x, y: out(p, x) - y[None], (X, Y)),
    "reshape": (lambda p, x, y: jnp.exp(y.reshape(-1, 1)) - out(p, x)[:, 0], (X, Y)),
    "keepdims": (lambda p, x, y: x.mean(1, keepdims=True) / 2 - y, (X, Y)),
    "its own pairs": (lambda p, x: out(p, x) - out(p, x)[:, 0], (X,)),
    "frequencies": (lambda p, t: jnp.sin(t * jnp.arange(3.0)), (X[:, :1],)),
    "centres": (lambda p, t: t - p["weight"].value[:, 0], (X[:, :1],)),
    "in range": (lambda p, ids: TABLE[ids % 4] + TABLE[ids % 4 - 4], (IDS,)),
    "mode": (lambda p, ids: TABLE.at[ids].get(mode="clip") + TABLE.at[ids].get(), (IDS,)),
    "dynamic_slice": (lambda p, ids: lax.dynamic_slice_in_dim(TABLE, ids[1], 2), (IDS,)),
    "where": (lambda p, ids: jnp.where(ids < 4, TABLE[ids, 1], 0), (IDS,)),
    "mask": (lambda p, ids, mask: p["weight"].value[ids, 0] * mask, (IDS, np.float32([1, 0, 0]))),
    "ignored label": (
        lambda p, x, y: (two(p, x).value[jnp.arange(3), y] * (y != -100)).sum() / (y >= 0).sum(),
        (X, np.int32([1, -100, 0])),
    ),
    "masked later": (masked_later, (IDS,)),
    "prints and marks": (with_effects, (IDS,)),
    "branch": (lambda p, ids: lax.cond(ids[1] < 4, lambda: TABLE[ids[1], 0], lambda: 1.0), (IDS,)),
    "loop": (lambda p, ids: looped(p, ids % 4) + until(p, ids % 4), (IDS,)),
    "bytes": (lambda p, x: x / 255 + (x // 2 + 1) + jnp.where(x >= 128, x - 128, 0), (BYTES,)),
    "random bytes": (lambda p: jax.random.randint(KEY, (9,), 0, 200, "uint8"), ()),
    "hash": (lambda p, x: (x.astype("uint32") * np.uint32(2654435761)) >> 24, (BYTES,)),
    "small integers": (lambda p, t: p["bias"].value.astype("bfloat16") * t, (IDS,)),
    "log of softmax": (
        lambda p, x, y: lj.softmax_cross_entropy(two(p, x).softmax().log(), y),
        (X, LABELS),
    ),
    "soft labels": (lambda p, x: lj.softmax_cross_entropy(two(p, x), two(p, -x).softmax()), (X,)),
    "gate": (lambda p, x, y: bce(LINEAR(p, x).sigmoid() * 9 - 4, y), (X, Y)),
    "sigmoid for log loss": (
        lambda p, x, y: lj.binary_log_loss(LINEAR(p, x).sigmoid(), y[:, None]),
        (X, Y),
    ),
    "logits in 0 to 1": (lambda p, y: lj.softmax_cross_entropy(np.full((3, 2), 0.5), y), (LABELS,)),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_correct_program_gives_what_plain_jax_gives(name):
    f, batch = ACCEPTED[name]
    want = np.float32(jax.jit(f)(PARAMS, *batch))
    np.testing.assert_allclose(np.float32(lj.jit(f)(PARAMS, *batch)), want, rtol=1e-6)
    assert trained(f, batch) == pytest.approx(
        want.sum(), rel=1e-2 if "small" in name else 1e-5, abs=1e-5
    )


def test_a_watched_function_keeps_its_derivatives():
    def f(w, ids):
        return jnp.where(ids < 4, jnp.sin(w[ids]), 0).sum()

    w = TABLE[:, 1]
    for transform in (jax.grad, jax.hessian, lambda f: jax.vmap(jax.grad(f), (None, 0))):
        np.testing.assert_allclose(transform(lj.jit(f))(w, IDS), transform(f)(w, IDS), rtol=1e-6)
    np.testing.assert_allclose(lj.jit(jax.grad(f))(w, IDS), jax.grad(f)(w, IDS), rtol=1e-6)
