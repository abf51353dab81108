"""Values and gradients against stored results of PyTorch and DyNet."""

import json
import operator
from pathlib import Path

import jax
import numpy as np
import pytest

import lampjax as lj
from tests.ops.table import quick_jit

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
NAMES = json.loads(Path(__file__).with_name("names.json").read_text())


def decoded(item):
    if isinstance(item, list):
        return [decoded(x) for x in item]
    if isinstance(item, dict):
        data = [float(x) if isinstance(x, str) else x for x in item["data"]]
        return np.array(data, item["dtype"]).reshape(item["shape"])
    return item


def assert_matches(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=operator.itemgetter("id"))
def test_case(case):
    leaves, structure = jax.tree.flatten(decoded(case["args"]))
    kwargs = {name: decoded(value) for name, value in case["kwargs"].items()}
    floats = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]

    def call(*tensors):
        given = dict(zip(floats, tensors, strict=True))
        args = structure.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        if case["method"]:
            # A method that arrays also have may differ from the op, to be like an array's.
            is_the_op = getattr(lj.Variable, case["op"]) is getattr(lj, case["op"])
            assert is_the_op or hasattr(jax.Array, case["op"])
            return getattr(lj.Variable(args[0]), case["op"])(*args[1:], **kwargs).value
        return getattr(lj, case["op"])(*args, **kwargs).value

    def with_gradients(*tensors):
        value, pullback = jax.vjp(call, *tensors)
        return value, pullback(decoded(case["cotangent"]))

    tensors = [leaves[i] for i in floats]
    if not case.get("grads"):
        assert_matches(call(*tensors), decoded(case["value"]))
        return
    value, gradients = quick_jit(with_gradients)(*tensors)
    assert_matches(value, decoded(case["value"]))
    for got, want in zip(gradients, case["grads"], strict=True):
        assert_matches(got, np.zeros_like(got) if want is None else decoded(want))


def test_every_listed_name_exists():
    assert all(callable(operator.attrgetter(name)(lj)) for name in NAMES["functions"])
    assert all(callable(getattr(lj.Variable, name)) for name in NAMES["methods"])
