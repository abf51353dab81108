"""The native kernels besides their numbers: loading, exports, NaNs and empty sizes."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.core import context
from lampjax.kernels.native import build, library
from tests.kernels.compare import assert_close, first_order, normal, quickly

pytestmark = pytest.mark.cpu
needs_them = pytest.mark.skipif(
    build.MACHINE != "x86_64" or os.environ.get("LAMPJAX_KERNELS") == "none",
    reason="the native kernels are not in use",
)


def recurrent(kind):
    layer = kind(8, 20, bidirectional=True)
    params = layer.init(jax.random.key(0))
    return lambda x: layer(params, x, lengths=4 - np.arange(len(x)) % 2)[0]


def on_trees():
    layer, leaf = nn.TreeLSTM(8, 20, "binary"), lj.data.Tree(0)
    trees = [lj.data.Tree(0, leaf, lj.data.Tree(0, leaf, leaf)), lj.data.Tree(0, leaf), leaf]
    params, ((forest,),) = layer.init(jax.random.key(0)), lj.data.Trees(trees, size=3)
    rows = len(forest.node_mask)
    return lambda x: layer(params, forest, x[:, jnp.arange(rows) % 8].sum(0))[0][0][: len(x)]


#: By the kernel that it reaches, a function and the shapes of its arguments.
CASES = {
    "attend": lambda: (functools.partial(lj.attention, causal=True), [(2, 70, 2, 8)] * 3),
    "attend_to_cache": lambda: (lj.attention, [(4, 2, 2, 40), *[(4, 110, 2, 40)] * 2]),
    "reduce": lambda: (functools.partial(lj.mean, axis=(1, 2)), [(4, 9, 9, 43)]),
    "tree_lstm": lambda: (on_trees(), [(3, 8, 8)]),
    "convolve": lambda: (lj.conv2d, [(2, 6, 6, 16), (3, 3, 16, 8)]),
    "depthwise_convolve": lambda: (
        functools.partial(lj.conv2d, groups=20),
        [(2, 6, 9, 20), (3, 3, 1, 20)],
    ),
    "normalize": lambda: (lj.layer_norm, [(130, 130), (130,)]),
    "product": lambda: (lj.linear, [(64, 200), (200, 200)]),
    "short_product": lambda: (
        lambda x, w: lj.linear(x.astype("bfloat16"), w.astype("bfloat16")).astype("float32"),
        [(2, 256), (256, 256)],
    ),
    "unroll": lambda: (recurrent(nn.LSTM), [(5, 4, 8)]),
    "winograd_convolve": lambda: (lj.conv2d, [(3, 10, 10, 16), (3, 3, 16, 16)]),
}
every_kernel = pytest.mark.parametrize("name", CASES)


def both_passes(name):
    f, shapes = CASES[name]()
    return functools.partial(first_order, lambda *args: f(*args).value), normal(0, *shapes)


@needs_them
@every_kernel
def test_ops_reach_it_and_exports_do_not(name):
    f, args = both_passes(name)
    assert f"@lampjax_{name}(" in jax.jit(f).lower(*args).as_text()
    assert "@lampjax_" not in jax.export.export(jax.jit(f))(*args).mlir_module()


@every_kernel
def test_a_nan_spreads_as_in_the_reference(name):
    f, args = both_passes(name)
    fast, plain = quickly(f), quickly(lambda *args: f(*args))
    for i in range(len(args)):
        spoiled = [x.copy() for x in args]
        spoiled[i].flat[spoiled[i].size * 2 // 3] = np.nan
        with context.changed(portable=True):
            expected = plain(*spoiled)
        assert np.isnan(expected[0]).any()
        got = fast(*spoiled)
        assert_close(got[0], expected[0], 0.1 if name == "short_product" else 1e-4)
        # Within a gradient, the reference also makes NaNs from zeros of padding, and hides a few.
        assert [np.isnan(x).any() for x in got[1]] == [np.isnan(x).any() for x in expected[1]]
        assert not (np.isnan(got[1][0]) & ~np.isnan(expected[1][0])).any()


def as_in_the_reference(f, *args):
    """Returns the result and the gradients of `f`, after comparing them with the reference's."""
    passes = functools.partial(first_order, lambda *args: f(*args).value)
    with context.changed(portable=True):
        expected = quickly(lambda *args: passes(*args))(*args)
    assert_close(got := quickly(passes)(*args), expected, 1e-4)
    return got


@pytest.mark.parametrize(
    "bias", [(1, 4, 20, 300), (1, 1, 20, 300), (1, 4, 1, 300), (19, 1, 1, 300)]
)
def test_the_gradient_of_a_bias_that_many_examples_share(bias):
    args = normal(0, (19, 20, 4, 8), (19, 300, 2, 8), (19, 300, 2, 8), bias)
    as_in_the_reference(lambda q, k, v, bias: lj.attention(q, k, v, bias=bias), *args)


def test_a_hidden_nan_reaches_no_gradient_of_a_few_queries():
    q, k, v = normal(0, (4, 3, 2, 40), (4, 210, 1, 40), (4, 210, 1, 40))
    mask = np.arange(210) < np.array([0, 1, 100, 210])[:, None]
    k, v = (np.where(mask[..., None, None], x, np.nan) for x in (k, v))
    got = as_in_the_reference(functools.partial(lj.attention, mask=mask[:, None, None]), q, k, v)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(got))


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_an_extreme_finds_a_nan_or_an_infinity_at_any_place(name, axis):
    (x,), rng = normal(0, (1100, 77)), np.random.default_rng(0)
    for special in (np.nan, np.inf, -np.inf):
        for place in (0, x.size - 1, *rng.integers(x.size, size=20)):
            spoiled = x.copy()
            spoiled.flat[place] = special
            expected = getattr(np, name)(spoiled, axis)
            np.testing.assert_array_equal(getattr(lj, name)(spoiled, axis), expected)
        gradient = jax.grad(lambda x: getattr(lj, name)(x, axis).sum().value)(spoiled)
        assert np.isnan(gradient).any() == np.isnan(special)


@every_kernel
def test_no_examples(name):
    f, (x, *others) = both_passes(name)
    others = [y[:0] if y.shape == x.shape or name == "attend_to_cache" else y for y in others]
    assert not len(quickly(f)(x[:0], *others)[0])
    mapped = jax.vmap(f, (0, *[None] * len(others)))
    assert name.startswith("attend") or not len(quickly(mapped)(x[None][:0], *others)[0])


@needs_them
def test_vmap_runs_attention_in_a_loop():
    f, args = both_passes("attend")
    mapped, other = jax.jit(jax.vmap(f, (1, None, None))), args[0][::-1]
    stacked = np.stack([args[0], other], 1), *args[1:]
    assert "@lampjax_attend_backward(" in mapped.lower(*stacked).as_text()
    assert "@lampjax_" not in jax.export.export(mapped)(*stacked).mlir_module()
    assert_close(jax.tree.map(lambda x: x[1], mapped(*stacked)), f(other, *args[1:]))


def test_explain_names_the_op_and_not_its_primitive():
    x = np.full((64, 200), 1e30, np.float32)
    with pytest.raises(lj.NonFiniteError, match=r"linear\(1e\+30, 1e\+30\) is inf"):
        lj.explain(lambda x: lj.linear(x, jnp.full((200, 200), 1e30)).sum(), x)


def test_gates_are_accurate_from_the_tiny_to_the_infinite():
    layer = nn.GRU(1, 1, bias=False)
    params = layer.init(jax.random.key(0))
    params = params.set({"weight_ih_l0": [[1e-30, -1.0, 1.0]], "weight_hh_l0": [[0.0] * 3]})
    sizes = np.append(np.logspace(-20, 1.9, 200), [1e30, np.inf])
    x = np.append(sizes, -sizes).astype("f4")
    with np.errstate(over="ignore"):
        expected = np.tanh(x.astype(float)) / (1 + np.exp(-x.astype(float)))
    got = layer(params, x[:, None, None])[0].numpy().ravel()
    np.testing.assert_allclose(got[:202], expected[:202], rtol=1e-6)
    np.testing.assert_allclose(got, expected, atol=3e-7)


def test_a_busy_pool_changes_no_bit():
    q, w = normal(0, (2, 600, 2, 16), (3, 3, 16, 16))

    def loss(q, w):
        return jnp.sin(lj.conv2d(lj.attention(q, q, q), w, padding="same").value).sum()

    f = jax.jit(jax.grad(loss, (0, 1)))
    first, *others = [f(*jax.device_put((q, w), device)) for device in jax.devices()[:2] * 6]
    assert all(np.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.skipif(not shutil.which("c++"), reason="it needs a compiler")
def test_the_declarations_are_those_of_this_jaxlib():
    pairs = {
        "Frame, attributes": "CallFrame, attrs",
        "Frame, results": "CallFrame, rets",
        "Frame, context": "CallFrame, ctx",
        "Buffers, items": "Args, args",
        "Attributes, items": "Attrs, attrs",
        "Buffer, shape": "Buffer, dims",
        "Array, data": "Array, data",
        "Extension, metadata": "Metadata_Extension, metadata",
        "Metadata, traits": "Metadata, traits",
        "NewError, code": "Error_Create_Args, errc",
        "Schedule, data": "ThreadPool_Schedule_Args, data",
        "CountThreads, count": "ThreadPool_NumThreads_Args, num_threads",
        "Api, new_error": "Api, XLA_FFI_Error_Create",
        "Api, drop_error": "Api, XLA_FFI_Error_Destroy",
        "Api, schedule": "Api, XLA_FFI_ThreadPool_Schedule",
        "Api, count_threads": "Api, XLA_FFI_ThreadPool_NumThreads",
    }
    lines = ['#include "xla.h"', '#include "xla/ffi/api/c_api.h"']
    lines += [
        f"static_assert(offsetof(xla::{a}) == offsetof(XLA_FFI_{b}));" for a, b in pairs.items()
    ]
    lines += ["static_assert(xla::BFLOAT16 == XLA_FFI_DataType_BF16);"]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-xc++", "-"]
    folders = f"-I{build.SOURCE}", f"-isystem{jax.ffi.include_dir()}"
    subprocess.run([*command, *folders], input="\n".join(lines), text=True, check=True)


@needs_them
def test_the_report_says_what_is_in_use():
    report = lj.kernel_report()
    assert report.native in ("avx2", "avx512", "avx512bf16"), report
    assert f"kernels: {report.native}" in str(report) and "attend: native attention" in str(report)


@pytest.fixture
def reason(tmp_path, monkeypatch):
    """Why no kernel would be in use, with the libraries in `tmp_path`."""
    monkeypatch.delenv("LAMPJAX_KERNELS", raising=False)
    monkeypatch.setattr(build, "BUILT", tmp_path)
    monkeypatch.setattr(build, "FAILURE", tmp_path / "failure.txt")

    def reason():
        status = library.status.__wrapped__()
        assert status.instructions is None
        return status.reason

    return reason


@needs_them
def test_each_failure_is_reported(reason, monkeypatch):
    assert "install lampjax again" in reason()
    build.path_of("processor").write_text("damaged")
    assert "could not be loaded" in reason()
    monkeypatch.setattr(build, "compiler", lambda _: [sys.executable, "-c", "exit('no compiler')"])
    assert not build.build() and reason() == "they could not be built: no compiler"
    monkeypatch.setattr(build, "MACHINE", "riscv64")
    assert not build.build() and "not written for" in reason()


@needs_them
def test_a_handler_that_xla_refuses_leaves_jax_working(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("it needs a compiler")
    shutil.copytree(build.SOURCE, source := tmp_path / "source")
    header = source / "call.h"
    header.write_text(header.read_text().replace("nullptr}, 0, 3}", "nullptr}, 99, 0}"))
    code = '#include "call.h"\n' + "".join(f"KERNEL({name}) {{}}\n" for name in library.KERNELS)
    command = [
        "c++",
        *build.FLAGS,
        "-O0",
        "-w",
        "-shared",
        f"-I{source}",
        "-o",
        tmp_path / "new.so",
        "-",
    ]
    subprocess.run(command, input=code, text=True, check=True)
    program = f"""
import lampjax as lj, numpy as np, pathlib
from lampjax.kernels.native import build
own = build.path_of
build.path_of = lambda name: own(name) if name == "processor" else pathlib.Path("{tmp_path}/new.so")
print(lj.kernel_report().reason[:24], lj.layer_norm(np.tile([0.0, 2], (256, 64)), eps=0)[0, 1])
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], text=True, cwd=Path(__file__).parents[2]
    )
    assert "could not be loaded" in output and "1." in output
