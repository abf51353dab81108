import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.values import KEY, normal, random_params

X = normal(3, 4)


def adapted(base, glob):
    return base.replace(glob, lambda linear: nn.LoRA(linear, rank=2, alpha=6))


def test_formula():
    layer = nn.LoRA(nn.Linear(4, 3), rank=2, alpha=6)
    params = random_params(layer)
    p = {name: x.numpy() for name, x in params.items()}
    expected = X @ (p["weight"] + 3 * p["lora_a"] @ p["lora_b"]) + p["bias"]
    assert_allclose(layer(params, X), expected, atol=1e-5)


@pytest.mark.parametrize(
    "base, glob",
    [
        (nn.MLP([4, 4, 4]), "layers.0"),
        (nn.Repeat(nn.MLP([4, 4, 4]), 3), "*.layers.*"),
        (nn.Sequential(*[nn.Linear(4, 4), lj.tanh] * 2), "0"),
    ],
    ids=["plain", "repeated", "tied"],
)
def test_starts_as_the_base_model_and_folds_back_into_it(base, glob):
    model, pretrained = adapted(base, glob), random_params(base)
    params = model.init(KEY).merge(pretrained).freeze(*pretrained)
    assert {name[-6:] for name in params.trainable} == {"lora_a", "lora_b"}
    run, run_base = jax.jit(model), jax.jit(base)
    assert_allclose(run(params, X), run_base(pretrained, X), atol=1e-6)
    tuned = params.merge(random_params(model).select("*lora_b"))
    assert np.abs(run(tuned, X).numpy() - run(params, X).numpy()).max() > 1e-3
    assert_allclose(run_base(nn.LoRA.fold(model, tuned), X), run(tuned, X), atol=1e-5)


def test_refusals():
    with pytest.raises(TypeError, match=r"nn.Linear but got .*LayerNorm"):
        adapted(nn.TransformerBlock(4, 2), "norm1")
    with pytest.raises(TypeError, match="got LoRA"):
        nn.LoRA(nn.LoRA(nn.Linear(4, 4), 2), 2)
    linear = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="no LoRA layer"):
        nn.LoRA.fold(linear, random_params(linear))
    shared = nn.Sequential(nn.LoRA(linear, 2), linear)
    with pytest.raises(ValueError, match="also used.*1.weight"):
        nn.LoRA.fold(shared, random_params(shared))


def test_adapters_that_share_an_input_give_what_their_folded_weights_do():
    base = model = nn.TransformerBlock(8, 2, mlp=nn.GatedMLP(8, 12))
    for rank, name in enumerate(["attn.query", "attn.value", "mlp.gate", "mlp.up"], 1):
        model = model.replace(name, lambda linear, rank=rank: nn.LoRA(linear, rank, alpha=3))
    rng = np.random.default_rng(0)
    params = model.init(jax.random.key(0))
    params = params.set({name: rng.normal(0, 0.3, x.shape) for name, x in params.items()})
    x = rng.normal(size=(2, 5, 8))
    expected = base(nn.LoRA.fold(model, params), x)
    np.testing.assert_allclose(model(params, x), expected, rtol=1e-4, atol=1e-5)
