import inspect
import re
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax.core import context
from lampjax.core.op import Floats, Numbers, op

seen = []


@op(widen=True)
def scaled(x: Floats, bias: Floats | None = None, *, by: Numbers = 1, axes=()):
    """A docstring."""
    seen.append((x.dtype, by, axes))
    return x * by + (0 if bias is None else bias)


def test_its_signature_is_what_callers_see():
    text = str(inspect.signature(lj.attention))
    assert text.startswith("(q: 'TensorLike', ")
    assert "mask: 'TensorLike | None' = None" in text
    assert text.endswith("-> 'Variable'")
    assert typing.get_type_hints(lj.attention)["return"] is lj.Variable


def test_it_keeps_the_name_the_docstring_and_the_signature():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "A docstring.")
    assert list(inspect.signature(scaled).parameters) == ["x", "bias", "by", "axes"]


def test_the_body_is_traced_once_with_widened_tensors_and_static_options():
    seen.clear()
    for axes in ([0, 1], (0, 1), [np.int64(0), 1]):
        result = scaled(np.float16([1, 2, 3]), None, by=2, axes=list(axes))
    assert seen == [(np.float32, 2, (0, 1))]
    assert (result.dtype, result.tolist()) == (np.float16, [2, 4, 6])


def test_an_option_may_be_traced_and_differentiated():
    assert jax.grad(lambda by: scaled(lj.Constant(3.0), by=by).value)(2.0) == 3
    assert scaled(np.float16([1, 2]), by=np.float32([2, 3])).dtype == np.float16


def test_wrong_calls_name_the_op():
    for args, kwargs in [((), {}), ((1, 2, 3), {}), ((1,), {"x": 1}), ((1,), {"typo": 1})]:
        with pytest.raises(TypeError, match="scaled"):
            scaled(*args, **kwargs)
    with pytest.raises(lj.ShapeError, match=r"Got x=float32\(2,\), bias=float32\(3,\)"):
        scaled(np.ones(2), np.ones(3))


def test_a_function_argument_may_close_over_a_gradient():
    def f(w):
        return lj.map2(lj.Constant(2.0), 3.0, lambda a, b: w * a * b).value

    assert jax.grad(f)(1.0) == 6


def test_an_observer_sees_each_op():
    class Names(list):
        __hash__ = object.__hash__

        def op(self, name, run, *operands):
            self.append(name)
            return run()

    names = Names()
    with context.changed(observer=names):
        (lj.Variable([1.0]) ** 2).exp()
    assert names == ["pow", "exp"]


def test_variables_lower_to_the_same_arithmetic_as_arrays():
    def f(x):
        return (-(x @ x) * x + x / x - x**2).sum()

    def primitives(x):
        return sorted(re.findall(r"stablehlo\.\w+", jax.jit(f).lower(x).as_text()))

    assert "stablehlo.dot_general" in primitives(lj.ones((2, 2)))
    assert primitives(lj.ones((2, 2))) == primitives(jnp.ones((2, 2)))
