"""`lj.jit` against `jax.jit`, and the checks that it makes on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lampjax as lj
from lampjax import nn
from lampjax.core.bounds import Faults

KEY = jax.random.key(0)
TABLE = np.arange(10.0, 15.0, dtype=np.float32)
IDS = np.array([[0, 4, 1], [2, 3, 1]])
EMPTY = lj.Registry({})


def test_a_compiled_function_gives_the_result_and_checks_it():
    f = lj.jit(lambda n, ids, *, by: {"y": lj.lookup(TABLE, ids) * n + by}, static_argnums=0)
    for lowered in (f.lower(2, IDS, by=1.0), f.trace(2, IDS, by=1.0).lower()):
        compiled = lowered.compile()
        assert isinstance(lowered, jax.stages.Lowered) and isinstance(compiled, jax.stages.Compiled)
        assert_array_equal(compiled(IDS, by=1.0)["y"], TABLE[IDS] * 2 + 1)
        assert lowered.out_info["y"].shape == f.eval_shape(2, IDS, by=1.0)["y"].shape == (2, 3)
        assert compiled.memory_analysis() is not None
        with pytest.raises(IndexError, match="id 5"):
            compiled(IDS + 1, by=1.0)
        with pytest.raises(ValueError, match="does not fit"):
            compiled(IDS + 2**32, by=1.0)


def test_an_export_gives_the_result_or_is_refused_if_it_would_lose_a_check():
    assert jax.export.export(lj.jit(lambda x: {"y": 2 * x}))(1.0).call(3.0) == {"y": 6}
    with pytest.raises(TypeError, match=r"use jax.jit\(f\)"):
        jax.export.export(lj.jit(lj.lookup))(TABLE, 0)


def test_a_compiled_function_carries_a_pass():
    def count(p):
        p.update("n", p["n"] + 1)

    _, after = lj.apply(lambda p: lj.jit(count).lower(p).compile()(p), lj.Registry({"n": 3}))
    assert after["n"].item() == 4


def test_static_arguments_arrive_as_they_are_and_traces_are_shared_until_cleared():
    seen = []

    def f(x, n, sizes=()):
        seen.append((n, sizes))
        return x * n

    for _ in range(2):
        jitted = lj.jit(f, static_argnames=["n", "sizes"])
        assert jitted(2.0, np.int64(2**40) // 2**38, sizes=(np.int64(2**40),)) == 8
    assert seen == [(4, (2**40,))] and type(seen[0][0]) is np.int64
    jitted.clear_cache()
    jitted(2.0, np.int64(4), sizes=(np.int64(2**40),))
    assert len(seen) == 2
    assert lj.jit(f, static_argnums=-1)(2.0, np.int64(3)) == 6


def test_donated_ids_are_still_checked():
    f = lj.jit(lambda ids: (ids + 1, lj.lookup(TABLE, ids)), donate_argnames="ids")
    ids = jnp.array(IDS)
    later, _ = f(ids)
    assert ids.is_deleted()
    with pytest.raises(IndexError, match="id 5"):
        f(later)


def test_it_decorates_methods():
    class Doubled(lj.Module):
        def __init__(self):
            self.table = nn.Embedding(5, 2)

        @lj.jit
        def __call__(self, params, ids):
            return 2 * self.table(params, ids)

    class Plain:
        @lj.jit(static_argnums=0)
        def read(self, ids):
            return lj.lookup(TABLE, ids)

    model = Doubled()
    params = model.init(KEY)
    assert_array_equal(model(params, IDS), 2 * params["table.weight"].numpy()[IDS])
    assert Plain().read(4).item() == 14
    for call in (lambda: model(params, IDS + 1), lambda: Plain().read(5)):
        with pytest.raises(IndexError, match="id 5"):
            call()


def read(ids):
    return lj.lookup(TABLE, ids).sum()


def label_loss(labels):
    return lj.softmax_cross_entropy(jnp.zeros((*labels.shape, 5)), labels)


def over_rows(f, ids):
    return lj.scan(lambda p, c, row: (c, f(row)), EMPTY, 0, ids)[1]


#: Each with ids that it takes, of which some may be out of range. It refuses a 50 at [1, 1].
ROUTES = {
    "as they are": (read, IDS),
    "reshaped": (lambda x: read(x.T.reshape(-1)[::-1, None]), IDS),
    "sliced": (lambda x: read(lj.Variable(x)[:, 1:]) + read(x[1, 1]), IDS * [9, 1, 1]),
    "split": (lambda x: read(jnp.split(x, 3, 1)[1]) + read([*x.T][1]), IDS * [9, 1, 9]),
    "bytes": (read, IDS.astype(np.uint8)),
    "floats": (lambda x: read(x.astype(int)), IDS + 0.5),
    "shifted": (lambda x: read(jnp.pad(jnp.concatenate([x, x]) - 1, 1)), IDS + 1),
    "ignored labels": (label_loss, np.where(IDS == 1, -100, IDS)),
    "gradient": (lambda x: jax.grad(lj.bare(lambda t: lj.lookup(t, x).sum()))(TABLE), IDS),
    "vmap": (jax.vmap(label_loss), IDS),
    "scan": (lambda x: over_rows(label_loss, x), np.where(IDS == 1, -100, IDS)),
    "inner jit": (lambda x: lj.jit(read)(x) + read(jnp.arange(5)), IDS),
    "binary labels": (lambda x: lj.binary_cross_entropy_with_logits_loss(x * 0.0, x), IDS / 4),
}


@pytest.fixture
def waits(monkeypatch):
    """Has an item for each time that a call has read the device's answer."""
    seen, raise_first = [], Faults.raise_first

    def noting(faults):
        seen.extend([] if isinstance(faults.offenders, jax.core.Tracer) else [faults])
        raise_first(faults)

    monkeypatch.setattr(Faults, "raise_first", noting)
    return seen


@pytest.mark.parametrize("route", ROUTES)
def test_ids_from_the_arguments_are_checked_without_the_device(route, waits):
    f, ids = ROUTES[route]
    jitted = lj.jit(lambda _, *, batch: f(batch["ids"]))
    for given in (ids, jnp.asarray(ids)):
        jitted(EMPTY, batch={"a": 0.0, "ids": given})
    assert not waits
    bad = ids.copy()
    bad[1, 1] = 50
    for given in (bad, jnp.asarray(bad)):
        with pytest.raises(IndexError):
            jitted(EMPTY, batch={"a": 0.0, "ids": given})


@pytest.mark.parametrize(
    "f",
    [
        lambda x: read(x + 1),
        lambda x: read(x) + read(jnp.arange(6)),
        lambda x: read(jnp.where(x == 3, 7, x)),
        lambda x: read((x * 50).astype("int8").clip(max=0)),
        lambda x: read(jnp.exp(x).astype(int)),
        lambda x: read(jnp.take(x, x[0] * 9)),
        lambda x: over_rows(lambda row: read(row[::-1] - row), x),
        lambda x: lj.fori_loop(0, 2, lambda p, i, c: (c[0] + 1, read(c[0])), EMPTY, (x, 0.0)),
    ],
)
def test_ids_in_range_that_the_program_takes_out_of_range_raise(f):
    with pytest.raises(IndexError):
        lj.jit(f)(IDS)


def test_a_branch_that_is_not_taken_does_not_raise():
    f = lj.jit(lambda x: lj.cond(x.max() < 5, lambda p: read(x), lambda p: 0.0, EMPTY))
    assert f(IDS + 9).item() == 0


def test_each_call_is_judged_by_its_own_check():
    look_up = lj.jit(lambda table, ids: lj.lookup(table, jax.tree.leaves(ids)[-1]))
    ids = np.array([3])
    for rows, given in ((4, ids), (4, {"a": ids, "b": ids}), (4, [ids]), (4, ids), (4, ids)):
        assert look_up(np.arange(rows * 1.0), given).tolist() == [3]
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range for size 3"):
            look_up(np.arange(3.0), ids)
