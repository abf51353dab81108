"""Numbers that would be rounded, wrapped or dropped, and calls that would be misread."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax import lax

import lampjax as lj
from lampjax import nn
from tests.train.problems import KEY, MODEL, classes, fit

SGD = optax.sgd(1.0)
pytestmark = pytest.mark.filterwarnings("ignore:no gradient reaches")


@pytest.mark.parametrize(
    "number",
    [math.exp, float, complex, lj.Variable.item, lj.Variable.tolist, lambda a: (2 * a).item()],
)
def test_a_python_number_under_a_gradient_raises(number):
    a = lj.Variable(1.0)
    for call in (
        lambda f: lj.grad(f)(a),
        lambda f: jax.jvp(f, (a,), (a,)),
        lambda f: jax.grad(lambda x: f(x).value)(a),
    ):
        with pytest.raises(TypeError, match=r"no gradient.*detached\(\)"):
            call(lambda a: a + number(a))


def test_a_number_with_no_gradient_to_lose_may_be_read():
    def f(a):
        seen = [a.detached().item(), lj.stop_gradient(a).item(), int(a), (a > 0).item(), bool(a)]
        return a * sum(seen) * float(lj.Variable(2.0)) + len(f"{a:.3f}") * 0

    assert lj.grad(f)(lj.Variable(1.0)).item() == 10


def test_a_declared_value_keeps_its_64_bits():
    class Model(lj.Module):
        def __init__(self):
            self.a, self.b = lj.Parameter(value=np.float64(0.1)), lj.Buffer(value=[0.1])
            self.drawn = lj.Parameter((1,))

    with jax.enable_x64():
        params = Model().init(KEY)
        assert (params["a"].item(), params["b"].item(), params["drawn"].dtype) == (
            0.1,
            0.1,
            "float32",
        )
        assert lj.Registry.init(KEY, a=lj.Parameter(value=0.1))["a"].item() == 0.1
        assert Model().init(KEY, "float32")["a"].dtype == "float32"
    assert Model().init(KEY)["a"].dtype == "float32"


@pytest.mark.parametrize(
    "start", [[1.7e9 + 0.25], [1.2e9 + 0.5, 0, 1.7e9 + 0.25], [[3.5, 1.7e12 + 0.5], [80.0, 1.6e12]]]
)
def test_timestamps_with_fractions_raise(start):
    start = np.array(start)
    for call in (lj.subtract, lj.jit(jnp.subtract), lambda *xs: lj.data.Batches(xs, size=1)):
        with pytest.raises(ValueError, match="would become"):
            call(start + 1, start)


def test_large_magnitudes_are_rounded_as_any_others():
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=99) * 1e10, rng.lognormal(9, 4, 999), np.array([6.02e23, 1e20 / 3])):
        np.testing.assert_allclose(lj.Variable(x), x, rtol=1e-7)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_rounds_no_integer_and_no_frozen_vector(precision):
    def loss(params, t):
        w = params["w"]
        forms = [w * t, t / w, w - 1 + t, lj.maximum(w, t), w[None] @ t, lj.where(t > 0, t, w)]
        forms += [lj.stack([t, w[None]])[0], t * (w * t == t), w * (params.step + 2999)]
        turn = lj.cos(params["frequency"] * (t + 2))
        return w, {"turn": turn, **{str(i): x for i, x in enumerate(forms)}}

    trainer = lj.Trainer(loss, SGD, precision=precision)
    params = lj.Registry({"w": 1.0, "frequency": [0.3]}).freeze("frequency")
    _, history = fit(trainer, trainer.init(params, KEY), [(np.array([2999]),)])
    assert [history[str(i)] for i in range(9)] == [[2999]] * 9
    assert history["turn"] == pytest.approx([math.cos(0.3 * 3001)], abs=1e-3)


def test_frozen_layers_and_a_lora_still_compute_in_half_precision():
    base = nn.TransformerBlock(4, 2)
    model = base.replace("attn.query", lambda linear: nn.LoRA(linear, rank=2))
    pretrained = base.init(KEY).astype("bfloat16")
    params = model.init(KEY).merge(pretrained).freeze(*pretrained)
    assert {x.dtype.name for x in params.trainable.values()} == {"float32"}
    assert params.select(*pretrained).arrays().keys() == pretrained.keys()
    assert all(
        params[n].dtype == "bfloat16" and (params[n] == x).all() for n, x in pretrained.items()
    )
    assert base.init(KEY).merge(pretrained)["norm1.bias"].dtype == "float32"
    x = np.ones((1, 3, 4), jnp.bfloat16)
    assert model(params, x).dtype == "bfloat16"

    def loss(params, x):
        assert (y := model(params, x)).dtype == "bfloat16"
        return y.mean()

    lj.Trainer(loss, SGD, precision="bfloat16").evaluate(params.astype("float32"), [(x,)])


@pytest.mark.parametrize("loop", ["python", "scan"])
def test_a_half_precision_weight_that_is_used_many_times_gets_all_its_gradient(loop):
    def loss(params):
        w = params["w"].value
        if loop == "scan":
            return lax.scan(lambda total, _: (total + w.astype("float32"), None), 0.0, length=300)[
                0
            ]
        return sum(w.astype("float32") for _ in range(300))

    trainer = lj.Trainer(loss, SGD, precision="bfloat16")
    assert trainer.step(trainer.init(lj.Registry({"w": 0.0}), KEY))[0].params["w"].item() == -300


def test_an_update_of_a_half_precision_weight_raises():
    params = lj.Registry({"w": 1.0}).astype("bfloat16")
    for update in (params.apply_updates, lj.jit(params.apply_updates)):
        with pytest.raises(TypeError, match="w is bfloat16.*round to nothing"):
            update({"w": 0.001})


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16"])
def test_arithmetic_on_short_integers_does_not_wrap(dtype):
    x = np.array([[0, 100], [127, 5]], dtype)
    for f in (
        lambda x: (x - 128) / 128,
        lambda x: x * x * x + x - x.T,
        lambda x: -x * 3 + x**2,
        lambda x: x @ x @ x,
    ):
        np.testing.assert_allclose(f(lj.Variable(x)), f(x.astype(np.int64)))
    assert abs(lj.Variable(np.int8(-128))).item() == 128
    assert lj.einsum("ij,ij", x, x).item() == 26154
    assert lj.maximum(x, x).dtype == (lj.Variable(x) // 2).dtype == dtype


def test_soft_labels():
    assert lj.softmax_cross_entropy([[2, 0, 1]], [[0.7, 0.1, 0.2]]).item() == pytest.approx(
        0.8076, 1e-4
    )
    rng = np.random.default_rng(0)
    logits, soft = rng.normal(size=(2, 5, 3)), rng.dirichlet(np.ones(3), (2, 5))
    want = optax.softmax_cross_entropy(logits, optax.smooth_labels(soft, 0.1))
    got = lj.softmax_cross_entropy(logits, soft, label_smoothing=0.1, reduction="none")
    np.testing.assert_allclose(got, want, rtol=1e-5)
    labels, options = np.array([0, 2, -100, 1, 2]), {"weights": [1.0, 2, 9], "label_smoothing": 0.2}
    one_hot = (labels[:, None] == np.arange(3)).astype(float)
    hard, also = (
        lj.backprop(lj.softmax_cross_entropy, logits[0], y, **options) for y in (labels, one_hot)
    )
    np.testing.assert_allclose(np.append(*hard), np.append(*also), rtol=1e-5, atol=1e-7)
    assert lj.softmax_cross_entropy([[0, -np.inf]], [[1.0, 0]]).item() == 0
    with pytest.raises(lj.ShapeError, match="one logit"):
        lj.softmax_cross_entropy([[2.0]], [[1.0]])


def test_pick_counts_from_the_end_only_for_a_python_int():
    assert lj.pick([1, 2], -1).item() == lj.jit(lj.pick)(np.array([1, 2]), -1).item() == 2
    with pytest.raises(IndexError, match="-1"):
        lj.jit(lj.vmap(lj.pick))(np.eye(2), np.array([0, -1]))


def adapted(alpha=None):
    return nn.MLP([2, 2]).replace("layers.0", lambda linear: nn.LoRA(linear, 2, alpha))


def test_a_lora_is_not_used_with_another_alpha(tmp_path):
    trained, other = adapted(16).init(KEY), adapted()
    lj.io.save(whole := tmp_path / "whole", trained)
    lj.io.save(part := tmp_path / "part", trained.select("*.lora_*"))
    lj.io.save(tree := tmp_path / "tree", [trained])
    trainer = lj.Trainer(lambda p: p["layers.0.lora_b"].sum(), SGD)
    fit(trainer, trainer.init(trained, KEY), [()], checkpoint=tmp_path / "run")
    for call in (
        lambda: lj.io.load(whole, like=other),
        lambda: lj.io.load(part, like=other.init(KEY).select("*.lora_*")),
        lambda: lj.io.load(tree, like=[other.init(KEY)]),
        lambda: other.init(KEY).merge(lj.io.load(part)),
        lambda: other(lj.io.load(whole), np.ones(2)),
        lambda: nn.LoRA.fold(other, trained),
        lambda: trainer.restore(tmp_path / "run", like=trainer.init(other.init(KEY), KEY)),
    ):
        with pytest.raises(
            ValueError, match=r"lora_b was made for .*alpha / rank\) of 8, but .* 1\."
        ):
            call()
    assert lj.io.load(whole, like=adapted(16)) == lj.io.load(whole) == trained
    assert other.init(KEY).set(trained.arrays()) == other.init(KEY)


def test_a_list_of_arrays_is_not_taken_for_examples_if_it_could_be_arguments():
    ids, none = np.ones((3, 2)), lj.Registry({})
    with pytest.raises(TypeError, match="arguments ids, mask.*tuple"):
        lj.predict(lambda params, ids, mask=None: ids, none, [ids, ids])
    assert lj.predict(lambda params, x: x, none, [ids, ids]).shape == (2, 3, 2)
    assert lj.predict(lambda params, ids, mask=None: ids, none, [[1, 2], [3, 4]]).shape == (2, 2)


@pytest.mark.parametrize(
    "held",
    [
        set,
        iter,
        lambda layers: (layer for layer in layers),
        lambda layers: map(lambda layer: layer, layers),  # noqa: C417
        lambda layers: [frozenset(enumerate(layers))],
        lambda layers: dict(enumerate(layers)).values(),
        np.array,
    ],
)
def test_layers_that_would_not_be_found_raise(held):
    class Model(lj.Module):
        def __init__(self, items):
            self.options, self.layers = {"a", "b"}, items

    with pytest.raises(TypeError, match="layers.*list"):
        Model(held([nn.Linear(1, 2), nn.Linear(2, 1)]))
    assert len(Model([nn.Linear(1, 2)]).init(KEY)) == 2


def test_masked_arrays_in_a_list_raise():
    rows = [np.ma.array([1.0, 2.0], mask=[False, True])] * 2
    for call in (
        lj.Variable,
        lj.sum,
        lj.jit(lj.stack),
        lambda x: lj.Variable([x, x]),
        lambda x: lj.Variable([jnp.ones((2, 2)), x]),
        lambda x: lj.Variable(list(x[0])),
        lambda x: lj.Variable(pd.Series(x)),
        lambda x: lj.data.Batches((x,), size=1),
        lambda x: lj.data.Buckets((x,), size=1, pad=(0,)),
    ):
        with pytest.raises(TypeError, match="lose its mask"):
            call(rows)
    assert lj.sum([np.ma.array([1.0, 2.0])] * 2).item() == 6


def test_pytorch_tensors_of_any_kind_come_in():
    torch = pytest.importorskip("torch")
    for x in (
        torch.tensor([1.5, 2], dtype=torch.bfloat16),
        torch.tensor([1.5, 2]).requires_grad_(),
    ):
        assert lj.Variable(x).dtype.name == str(x.dtype).removeprefix("torch.")
        assert lj.sum([x, x]).item() == 2 * lj.jit(lj.sum)(x).item() == 7
        trainer = lj.Trainer(lambda params, x: x.sum(), SGD)
        for batches in ([(x,)], lj.data.Batches(x, size=2)):
            assert trainer.evaluate(lj.Registry({}), batches) == {"loss": 3.5}


@pytest.mark.parametrize("impl", ["rbg", "threefry2x32"])
def test_a_raw_key_is_the_typed_key(impl):
    model, raw, typed = (
        nn.Linear(2, 2),
        jax.random.PRNGKey(3, impl=impl),
        jax.random.key(3, impl=impl),
    )
    assert model.init(raw) == model.init(typed)
    assert (lj.dropout(np.ones(99), 0.5, key=raw) == lj.dropout(np.ones(99), 0.5, key=typed)).all()
    with jax.default_prng_impl("unsafe_rbg"):
        assert model.init(jax.random.PRNGKey(3)) == model.init(jax.random.key(3))


@pytest.mark.parametrize(
    "bad",
    [
        ["a", "b"],
        pd.to_datetime(["2020-01-01"] * 2),
        [1, None],
        pd.array([True, None]),
        [2**40 + 1, 1],
    ],
)
def test_an_error_about_data_names_the_field_and_the_column(bad):
    table = pd.DataFrame(
        {"fine": [1.0, 2.0], "odd": pd.Series(bad, dtype=getattr(bad, "dtype", object))}
    )
    trainer, none = lj.Trainer(lambda params, *batch: 0.0, SGD), lj.Registry({})
    for call, words in (
        (lambda: lj.data.Batches((np.ones(2), table), size=1), "field 1, column 'odd'"),
        (lambda: lj.data.Batches({"y": table["odd"]}, size=1), r"field 0\['y'\], column 'odd'"),
        (
            lambda: lj.data.Buckets(([[1], [2]], table["odd"]), 1, pad=(0, None)),
            "field 1, column 'odd'",
        ),
        (lambda: trainer.evaluate(none, [(1.0, table)]), "field 1, column 'odd'"),
        (lambda: trainer.evaluate(none, [{"ids": [1], "text": "hi"}]), r"\['text'\].*'hi'"),
        (lambda: lj.predict(lambda params, x: x, none, table), "column 'odd'"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            call()


def test_a_gradient_penalty_is_told_to_pass_the_params():
    critic = nn.MLP([2, 2, 1], dropout=0.5)
    params, x = critic.init(KEY), np.ones(2)
    with pytest.raises(ValueError, match=r"closes over the outer params.*argnums=1\)\(params, x\)"):
        lj.apply(lambda p: lj.grad(lambda x: critic(p, x))(x), params, key=KEY)
    slope, _ = lj.apply(
        lambda p: lj.grad(lambda p, x: critic(p, x), argnums=1)(p, x), params, key=KEY
    )
    assert slope.shape == (2,)


def test_assigning_a_weight_is_told_how_to_tie():
    with pytest.raises(AttributeError, match="To tie weights"):
        nn.Linear(2, 2).weight = nn.Linear(2, 2).weight


@pytest.mark.parametrize(("context_dim", "bounds"), [(64, [256] * 3), (16, [128, 80, 80])])
def test_attention_starts_at_pytorchs_scale(context_dim, bounds):
    params = nn.MultiHeadAttention(64, 2, context_dim=context_dim).init(KEY)
    largest = [abs(params[f"{name}.weight"]).max().item() for name in ("query", "key", "value")]
    assert largest == pytest.approx(np.sqrt(6 / np.array(bounds)), rel=0.01)


def test_training_needs_no_rank_promotion_and_a_users_own_still_raises(tmp_path):
    trainer = lj.Trainer(with_metrics, optax.adam(0.1), accumulate=2)
    with jax.numpy_rank_promotion("raise"):
        options = {"validation": [classes()], "checkpoint": tmp_path}
        assert fit(trainer, trainer.init(MODEL.init(KEY), KEY), [classes()], **options)[0].step == 1
        with pytest.raises(ValueError, match="rank"):
            lj.ones((2, 3)) + lj.ones(3)


def with_metrics(params, x, y):
    logits = MODEL(params, x)
    return lj.softmax_cross_entropy(logits, y), {"top": lj.metrics.accuracy(logits, y, top_k=2)}
