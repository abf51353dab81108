"""`init` gives each method's own values, and compiles nothing for a new shape."""

import hashlib
import os

import jax
import numpy as np
import pytest

import lampjax as lj
from lampjax import init, nn
from lampjax.params import parameter

KEY = jax.random.key(3)
METHODS = [
    *(init.uniform(-0.37, 0.11), init.normal(0.02), init.truncated_normal(0.07)),
    *(init.he_normal(), init.glorot_uniform()),
]


class One(lj.Module):
    def __init__(self, shape, method):
        self.w = lj.Parameter(shape, init=method)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        *((One((3, 5, 7), method), "float32") for method in METHODS),
        (One((2**16 + 9,), init.normal(0.02)), "float16"),
        (nn.Repeat(One((4, 3), init.lecun_normal()), 3), "bfloat16"),
    ],
)
def test_the_values_are_those_of_the_method_itself(model, dtype, monkeypatch, compilations):
    quick = model.init(KEY, dtype)
    assert "jit(_draw)" not in compilations
    monkeypatch.setattr(parameter, "quick_draw", lambda *args: None)
    (ours,), (theirs,) = (x.arrays().values() for x in (quick, model.init(KEY, dtype)))
    assert ours.dtype == theirs.dtype
    # The code generator that the tests use on the oldest JAX rounds a truncated normal otherwise.
    tolerance = 1e-5 * ("fusion_emitters=false" in os.environ.get("XLA_FLAGS", ""))
    np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=tolerance, atol=0)


@pytest.mark.cpu
def test_the_values_are_those_of_version_0_3():
    bits = np.asarray(One((300, 301), init.uniform(-0.5, 0.5)).init(KEY)["w"]).tobytes()
    assert hashlib.sha256(bits).hexdigest()[:16] == "852807b1c65d49e3"


def test_new_shapes_and_deviations_compile_nothing(compilations):
    nn.Sequential(nn.Conv2d(2, 3, 3), nn.Embedding(5, 4), nn.BatchNorm(3)).init(KEY)
    compilations.clear()
    lj.models.ResNet(7, depths=[1, 1], widths=[8, 12], stem=5).init(KEY)
    assert not compilations


def test_the_values_are_on_the_device_of_a_committed_key_and_reinit_keeps_it():
    device = jax.devices("cpu")[-1]
    params = nn.Linear(3, 2).init(jax.device_put(KEY, device))
    params = nn.Linear(3, 2).reinit(params, KEY, "weight")
    assert all(x.devices() == {device} for x in params.arrays().values())


@pytest.mark.parametrize("method", [init.he_normal(), init.glorot_uniform(), init.lecun_normal()])
def test_a_method_that_scales_by_fan_takes_an_empty_shape(method):
    for shape in ((0, 3), (0, 0)):
        assert lj.Parameter(shape, init=method).draw(KEY, "weight", None).shape == shape
