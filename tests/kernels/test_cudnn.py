"""All that is round cuDNN. Where that is not available, JAX's "xla" takes its place."""

import contextlib
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import lampjax as lj
from lampjax import kernels, nn
from lampjax.core import context
from lampjax.core.bounds import with_faults
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.marks import Tag, mark
from lampjax.kernels.cuda import attention as cuda
from tests.kernels.compare import (
    assert_close_in_half,
    bare,
    first_order,
    mapped,
    normal,
    quickly,
)
from tests.kernels.test_attention import KEY, random_mask, reference

pytestmark = pytest.mark.cudnn
HAS_CUDNN = cuda.CUDNN_ATTENTION.available()
ENTRY = cuda.CUDNN_ATTENTION if HAS_CUDNN else cuda.fused_attention("xla", jax.default_backend())
ON_CPUS = cuda.fused_attention("xla", "cpu")
_entry_in_use = jax.make_user_context(None)


@contextlib.contextmanager
def using(entry):
    """Puts `entry` in cuDNN's place. The context gives what is traced meanwhile its own caches."""
    packed, _, *others = kernels.attend.implementations
    with pytest.MonkeyPatch.context() as patch, _entry_in_use(entry):
        patch.setattr(kernels.attend, "implementations", (packed, entry, *others))
        yield


@pytest.fixture(autouse=True)
def fused(monkeypatch, jax_forms):
    """The stand-in has cuDNN's demands, and masks as it does, by adding a large number."""
    call = jax.nn.dot_product_attention

    def as_cudnn(q, k, v, *, implementation, mask=None, **options):
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0
        if implementation == "xla" and mask is not None:
            assert mask.shape[2:] == (q.shape[1], k.shape[1])
            assert q.shape[1] % 128 == k.shape[1] % 128 == 0
            mask, options["bias"] = None, jnp.where(mask, 0, -(2.0**41)).astype(q.dtype)
        if implementation == "xla" and q.dtype == np.float16:  # A CPU has no such product.
            return call(*widened((q, k, v)), **options).astype(q.dtype)
        return call(q, k, v, implementation=implementation, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", as_cudnn)
    with using(ENTRY):
        yield


def halves(queries=32, keys=32, batch=4, width=16, dtype=jnp.bfloat16):
    shapes = (batch, queries, 4, width), *[(batch, keys, 2, width)] * 2
    return [x.astype(dtype) for x in normal(0, *shapes)]


def widened(arrays):
    return [x.astype(np.float32) for x in arrays]


def fused_passes(f, *args):
    program = jax.make_jaxpr(f)(*args)
    return sum(eqn.primitive.name == "lampjax_opaque" for eqn in jaxprs.equations(program))


PADDING = (np.arange(32) < np.array([[32], [20], [1], [0]]))[:, None, None]
PACKED = np.repeat([1, 2, 0, 3], [3, 20, 2, 7]) * PADDING[:, 0, 0]
CALLS = {
    "plain": (halves(20, 45), {}),
    "causal": (halves(), {"causal": True}),
    "odd and causal": (halves(33, 33), {"causal": True}),
    "window in float16": (halves(dtype=np.float16), {"causal": True, "window": 5}),
    "padding": (halves(), {"mask": PADDING}),
    "padding on the left": (halves(), {"mask": PADDING[..., ::-1], "causal": True}),
    "after a cache": (halves(17, 64), {"causal": "end", "window": 30}),
    "packed": (halves(), {"segments": PACKED, "causal": True}),
    "any mask": (halves(), {"mask": random_mask(1, 4, 32, 32)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_used_and_keeps_the_rules_for_what_is_hidden(name):
    arrays, options = CALLS[name]
    measure = functools.partial(first_order, bare(functools.partial(lj.attention, **options)))
    assert fused_passes(measure, *arrays) == 2
    measure, formula = quickly(measure), functools.partial(reference, **options)
    clean = quickly(functools.partial(first_order, formula))(*widened(arrays))
    assert_close_in_half(measure(*arrays), clean)

    unseen_queries, unseen_keys = (~np.asarray(x).any(-1) for x in (clean[0], clean[1][2]))
    for junk in (np.nan, np.inf, -3e38, 1e15) if arrays[0].dtype == jnp.bfloat16 else (np.nan,):
        q, k, v = (x.copy() for x in arrays)
        q[unseen_queries] = k[unseen_keys] = v[unseen_keys] = junk
        assert_close_in_half(measure(q, k, v), clean)

    q, k, v = widened(arrays)
    v[:, 19] += 100
    seeing = np.abs(formula(q, k, v) - clean[0]) > 1e-4
    assert seeing.any()
    for which in (1, 2):  # A NaN that some query sees may spread further, but is never lost.
        spoiled = [x.copy() for x in arrays]
        spoiled[which][:, 19] = np.nan
        value, (of_q, _, _) = measure(*spoiled)
        assert np.isnan(np.asarray(value, np.float32)[seeing]).all()
        assert np.isnan(np.asarray(of_q, np.float32)[seeing]).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "dtype"), [(32, np.float16), (31, jnp.bfloat16)])
def test_an_optimistic_step_gives_it_lengths_and_checks_that_they_are_right(causal, length, dtype):
    @quickly
    def optimistic(mask, *arrays):
        attend = bare(functools.partial(lj.attention, mask=mask, causal=causal))
        with context.changed(optimistic=True):
            assert fused_passes(attend, *arrays) == 1
            result, faults = with_faults(lambda: first_order(attend, *arrays))
        return result, faults.any()

    mask, (q, k, v) = PADDING[..., :length], halves(length, length, dtype=dtype)
    formula = functools.partial(reference, mask=mask, causal=causal)
    expected = quickly(functools.partial(first_order, formula))(*widened((q, k, v)))
    k[~mask[:, 0, 0]] = v[~mask[:, 0, 0]] = q[3] = np.nan
    got, failed = optimistic(mask, q, k, v)
    assert not failed
    assert_close_in_half(got, expected)
    assert optimistic(mask[..., ::-1], q, k, v)[1]
    assert optimistic(mask & (np.arange(length) != 5), q, k, v)[1]


def by_offsets(q, k, v, *, q_seqlen, q_offsets, scale, mask_type, sliding_window_length, **of_keys):
    """What JAX's documentation says of its call with offsets. It gives NaN outside the texts."""
    assert of_keys == {"kv_seqlen": q_seqlen, "kv_offsets": q_offsets}
    assert q_offsets.shape == (len(q), q_seqlen.shape[1] + 1)
    assert q_offsets.dtype == q_seqlen.dtype == np.int32
    assert q.shape[1] % 2 == 0
    places = np.arange(q.shape[1])[None, None] - q_offsets[:, :-1, None]
    inside = (places >= 0) & (places < q_seqlen[..., None])
    mask = (inside[..., None] & inside[:, :, None]).any(1, keepdims=True)
    rules = {"causal": "CAUSAL" in mask_type.name, "window": sliding_window_length}
    y = reference(*widened((q, k, v)), mask=mask, scale=scale, **rules)
    return jnp.where(inside.any(1)[..., None, None], y, np.nan).astype(q.dtype)


@pytest.mark.long
@pytest.mark.parametrize(("length", "rules"), [(31, {"causal": True, "window": 4}), (32, {})])
def test_an_optimistic_step_gives_it_offsets_and_checks_the_count(monkeypatch, length, rules):
    entry, asked = kernels.CUDNN_PACKED_ATTENTION, []
    if not entry.available():
        monkeypatch.setattr(fused_attention_stablehlo, "dot_product_attention", by_offsets)
        entry = dataclasses.replace(entry, platform=ENTRY.platform, available=lambda: True)

    def backward(options, arrays, *rest):
        asked.append(arrays[0].q.shape[2])
        return entry.backward(options, arrays, *rest)

    spy = dataclasses.replace(entry, backward=backward)
    monkeypatch.setattr(kernels, "CUDNN_PACKED_ATTENTION", spy)
    monkeypatch.setattr(
        kernels.attend, "implementations", (spy, *kernels.attend.implementations[1:])
    )

    @quickly
    def optimistic(segments, *arrays):
        attend = bare(functools.partial(lj.attention, segments=segments, **rules))
        with context.changed(optimistic=True):
            result, faults = with_faults(lambda: first_order(attend, *arrays))
        return result, faults.any()

    segments, (q, k, v) = PACKED[:, :length].copy(), halves(length, length)
    segments[1] = np.minimum(np.arange(length) + 1, 30)
    formula = functools.partial(reference, segments=segments, **rules)
    expected = quickly(functools.partial(first_order, formula))(*widened((q, k, v)))
    q[segments == 0] = k[segments == 0] = v[segments == 0] = np.nan
    got, failed = optimistic(segments, q, k, v)
    assert set(asked) == {length, 330 + length % 2}  # The second is its check.
    assert not failed
    assert_close_in_half(got, expected)
    segments[1, -1] = 31
    assert optimistic(segments, q, k, v)[1]


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (halves(dtype=np.float32), {}),
        (halves(width=12), {}),
        (halves(width=264), {}),
        (halves(1), {}),
        (halves(dtype=np.float16), {"mask": PADDING}),
        (halves(keys=1026), {"mask": np.arange(1026) < 9}),
        (halves(), {"bias": np.zeros(32)}),
        (halves(), {"dropout": 0.1, "key": KEY}),
    ],
)
def test_what_it_does_not_support_goes_elsewhere(arrays, options):
    assert fused_passes(functools.partial(lj.attention, **options), *arrays) == 0


def attend(q, k, v):
    return lj.attention(q, k, v, causal=True).value


def formula(q, k, v):
    return reference(q, k, v, causal=True)


def scanned(f, *args):
    """The gradients through a loop of recomputed steps, for a stack of inputs."""

    def twice(q, k, v):
        return jax.lax.scan(lambda q, _: (jax.checkpoint(f)(q, k, v), None), q, length=2)[0]

    return first_order(twice, *args), mapped((None, 0, None))(twice, *args)


def many_cotangents(f, *args):
    value, pullback = jax.vjp(f, *args)
    return jax.vmap(pullback)(jnp.stack([jnp.ones_like(value), jnp.sign(args[0])]))


@pytest.mark.parametrize("measure", [scanned, many_cotangents])
def test_under_transforms(measure):
    got = quickly(functools.partial(measure, attend))(*halves())
    assert_close_in_half(got, quickly(functools.partial(measure, formula))(*widened(halves())))


def test_eagerly_and_under_explain():
    assert_close_in_half(first_order(attend, *halves()), first_order(formula, *widened(halves())))
    q, k, v = halves()
    k[0, 3] = np.nan
    with pytest.raises(lj.NonFiniteError, match="attention"):
        lj.explain(lambda q, k, v: lj.attention(q, k, v).sum(), q, k, v)


@pytest.mark.parametrize(
    ("batch", "layout", "model_axes"),
    [(4, P(("a", "b")), ()), (2, P("a", None, "b"), ()), (4, P("a", None, "b"), ("b",))],
    ids=["the batch", "the heads when the batch runs out", "tensor parallelism"],
)
def test_on_a_mesh_each_device_takes_its_share(batch, layout, model_axes):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))
    arrays, options = halves(batch=batch), {"mask": random_mask(32)}
    placed = jax.device_put(arrays, NamedSharding(mesh, layout))
    measure = functools.partial(first_order, bare(functools.partial(lj.attention, **options)))
    with using(ON_CPUS), context.changed(model_axes=model_axes):
        assert fused_passes(measure, *placed) == 2
        compiled = quickly(measure).lower(*placed).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    expected = first_order(functools.partial(reference, **options), *widened(arrays))
    assert_close_in_half(compiled(*placed), expected)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_devices_that_nothing_divides_among_repeat_the_work(key_heads):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))
    q, k, v = halves(batch=3)
    arrays = q, k[:, :, :key_heads], v[:, :, :key_heads]
    placed = jax.device_put(arrays, NamedSharding(mesh, P()))
    with using(ON_CPUS):
        assert fused_passes(attend, *placed) == 1
        got = quickly(functools.partial(first_order, attend))(*placed)
    assert_close_in_half(got, first_order(formula, *widened(arrays)))


def wrong_forward(options, x):
    return ENTRY.forward(options._replace(causal=False), x)


def wrong_backward(*args):
    (grads,) = ENTRY.backward(*args)
    return (grads._replace(k=grads.k * np.nan),)


def missing(*args):
    raise RuntimeError("no plan was found")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"forward": wrong_forward}, "off by"),
        ({"backward": wrong_backward}, "off by nan"),
        ({"forward": missing}, "no plan was found"),
    ],
)
def test_one_that_fails_its_check_says_so_once_and_is_not_used(fault, words):
    with using(dataclasses.replace(ENTRY, **fault)):
        with pytest.warns(RuntimeWarning, match=f"not use cuDNN's attention.*{words}"):
            got = quickly(functools.partial(first_order, attend))(*halves())
        assert fused_passes(attend, *halves(batch=2)) == 0
    assert_close_in_half(got, first_order(formula, *widened(halves())))


def test_its_check_has_two_calls_in_one_backward_pass(monkeypatch):
    """Under the deterministic flag, XLA compiles one such call, and fails on a second."""

    def failing_on_two(f):
        def run(*args):
            equations = jaxprs.equations(jax.make_jaxpr(f)(*args))
            if sum(eqn.primitive.name == "lampjax_mark" for eqn in equations) > 1:
                raise IndexError("raw_hash_map<>::at")
            return jax.jit(f)(*args)

        return run

    def marked_backward(options, arrays, saved, g):
        return ENTRY.backward(options, arrays, saved, mark(g, Tag()))

    monkeypatch.setattr(kernels.trial, "TunedJit", failing_on_two)
    entry = dataclasses.replace(ENTRY, backward=marked_backward)
    with using(entry), pytest.warns(RuntimeWarning, match="raw_hash_map"):
        assert fused_passes(attend, *halves()) == 0


BLOCK = nn.TransformerBlock(32, 2, key_heads=1)


def loss(params, x, real):
    return (BLOCK(params, x, mask=real[:, None, None], causal=True) ** 2).mean()


BATCH = normal(0, (4, 32, 32))[0], PADDING[:, 0, 0]


@pytest.mark.parametrize("on_mesh", [False, True])
def test_the_trainer_gives_what_it_gives_without(on_mesh):
    def losses(mesh):
        options = {"precision": "bfloat16", "mesh": mesh, "shard_params": mesh is not None}
        trainer = lj.Trainer(loss, optax.sgd(0.5), **options)
        state = trainer.init(BLOCK.init(KEY), KEY)
        return np.array(trainer.fit(state, [BATCH] * 3, progress=False)[1].steps["loss"])

    asked = []
    with using(
        dataclasses.replace(ENTRY, backward=lambda *a: asked.append(1) or ENTRY.backward(*a))
    ):
        got = losses(Mesh(jax.devices(), "data") if on_mesh else None)
    assert len(asked) > 1  # One is its check.
    with using(dataclasses.replace(ENTRY, available=lambda: False)):
        assert_close_in_half(got, losses(None))


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_step_lowers_to_cudnn_itself_and_an_export_does_not(monkeypatch, on_mesh):
    if not HAS_CUDNN:
        monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
        monkeypatch.setattr(kernels.trial, "passes", lambda *args: True)
    mesh = Mesh(jax.devices("cpu"), "data") if on_mesh else None
    trainer = lj.Trainer(loss, optax.adam(0.1), precision="bfloat16", mesh=mesh)
    arrays, structure = jax.tree.flatten(trainer.init(BLOCK.init(KEY), KEY))

    @jax.jit
    def step(*arrays):
        return jax.tree.leaves(trainer.step(structure.unflatten(arrays), *BATCH))

    with using(dataclasses.replace(cuda.CUDNN_ATTENTION, available=lambda: True)):
        traced = step.trace(*arrays)
        cuda_text, tpu_text = (
            traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu")
        )
        exported = jax.export.export(step, platforms=["cuda", "tpu"])(*arrays).mlir_module()
    calls = re.findall(r"custom_call @(__cudnn\S+?)\(", cuda_text.replace('"', ""))
    assert sorted(calls) == ["__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"]
    assert not re.search("__cudnn|CustomSPMD", tpu_text + exported)


def test_a_written_model_runs_without_it(tmp_path):
    params, x = BLOCK.init(KEY).astype("bfloat16"), BATCH[0].astype(jnp.bfloat16)
    assert fused_passes(BLOCK, params, x) == 1
    lj.interop.export(BLOCK, params, x, path=tmp_path / "block")
    written = jax.export.deserialize((tmp_path / "block").read_bytes())
    assert_close_in_half(written.call(x), BLOCK(params, x).value)
