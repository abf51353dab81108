"""The compiler options that `lj.jit` chooses on a GPU."""

import jax
import numpy as np
import pytest

import lampjax as lj

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")
IMAGE, KERNEL = np.ones((1, 4, 4, 8), np.float32), np.ones((3, 3, 8, 8), np.float32)


def options_of(jitted, *args):
    return dict(jitted.lower(*args)._lowering._compiler_options_kvs)


def test_only_a_program_with_a_convolution_is_autotuned_and_each_is_traced_once():
    traces = []

    def f(x, convolves):
        traces.append(convolves)
        return jax.lax.conv(x.transpose(0, 3, 1, 2), KERNEL.T, (1, 1), "VALID") if convolves else x

    jitted = lj.jit(f, static_argnums=1)
    assert options_of(jitted, IMAGE, False)["xla_gpu_autotune_level"] == 0
    assert jitted(IMAGE, True).max() == 72
    assert "xla_gpu_autotune_level" not in options_of(jitted, IMAGE, True)
    assert traces == [False, True]


def test_the_callers_options_take_precedence():
    jitted = lj.jit(lj.tanh, compiler_options={"xla_gpu_enable_triton_gemm": True})
    options = options_of(jitted, IMAGE)
    assert (options["xla_gpu_enable_triton_gemm"], options["xla_gpu_autotune_level"]) == (True, 0)


def test_it_works_inside_other_transforms_and_with_keywords():
    power = lj.jit(lambda x, *, n: x**n, static_argnames="n")
    assert power(3.0, n=2) == jax.jit(lambda x: power(x, n=2))(3.0) == 9
    assert jax.grad(lambda x: power(x, n=3))(2.0) == 12
    assert jax.vmap(lambda x: power(x, n=2))(np.arange(3.0)).tolist() == [0, 1, 4]
