"""An index out of range raises if its value is used, whatever holds the table and wherever."""

import site
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import lampjax as lj
from lampjax import nn
from lampjax.autodiff.audit import auditing
from lampjax.core.bounds import with_faults
from lampjax.core.storage import unwrap
from lampjax.core.tracing import jaxprs

TABLE, IDS = jnp.arange(12.0).reshape(4, 3) / 7, np.int32([0, 9, 3, -5, 1])
REAL = (IDS >= -4) & (IDS < 4)
NET = nn.Sequential(nn.Linear(3, 64), nn.LayerNorm(64), lj.gelu, nn.Linear(64, 2))
NET_PARAMS = NET.init(jax.random.key(0))


def scanned(read, ids, keep):
    def step(total, x):
        return total + jnp.where(x[1], jnp.sin(read(x[0])[1]), 0), None

    return lax.scan(step, 0.0, (ids, keep))[0]


def classified(read, ids, keep):
    labels = jnp.where(keep, 1, -100)
    return lj.softmax_cross_entropy(NET(NET_PARAMS, read(ids)), labels)


# Each reads rows, and keeps those where `keep` is true.
MASKED = {
    "where": lambda read, ids, keep: jnp.where(keep[:, None], jax.nn.relu(read(ids) - 1), 0),
    "product": lambda read, ids, keep: jnp.tanh(read(ids)).sum(1) * keep,
    "a mask that is looked up": lambda read, ids, keep: read(ids)[:, 0] * keep[jnp.arange(5)],
    "pooling": lambda read, ids, keep: keep.astype("float32") @ read(ids),
    "moved": lambda read, ids, keep: jnp.where(
        keep[::-1], jnp.concatenate([read(ids), jnp.ones((5, 1))], 1).T[:, ::-1].max(0), 0
    ),
    "layers and an ignored label": classified,
    "vmap": lambda read, ids, keep: jax.vmap(lambda i, k: jnp.where(k, read(i), 0))(ids, keep),
    "scan in a remat": lambda read, ids, keep: jax.checkpoint(lambda: scanned(read, ids, keep))(),
    "cond": lambda read, ids, keep: lax.cond(keep[1], lambda: jnp.sin(read(ids[1])), TABLE[0].copy),
}
ON_VARIABLES = "where", "product", "scan in a remat"


def faulty(f, *args):
    """The result of `f` as `lj.jit` has it, and whether that would raise."""
    result, faults = with_faults(lambda: auditing(f)(*args))
    return result, faults.any()


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, jnp.asarray) for name in MASKED), *((n, lj.Variable) for n in ON_VARIABLES)],
)
def test_a_discarded_row_is_harmless_and_a_kept_one_is_a_fault(name, kind):
    def loss(table, ids, keep):
        return unwrap(MASKED[name](lambda i: unwrap(kind(table)[i]), ids, keep)).sum()

    @jax.jit
    def outcomes(*args):
        return faulty(loss, *args), faulty(jax.grad(loss), *args)

    in_range = jax.jit(jax.value_and_grad(loss))(TABLE, np.where(REAL, IDS, 2), REAL)
    for (result, is_fault), expected in zip(outcomes(TABLE, IDS, REAL), in_range, strict=True):
        assert not is_fault
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-7)
    assert all(is_fault for _, is_fault in outcomes(TABLE, IDS, REAL | (IDS == 9)))


@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool"])
def test_a_wrong_entry_counts_even_if_it_is_zero(dtype):
    with pytest.raises(IndexError, match="index 9 is out of range for size 4"):
        lj.jit(lambda x, ids: x[ids])(lj.zeros(4, dtype), IDS[:2])


@pytest.mark.parametrize(
    "place",
    [
        lambda i: (slice(None), i),
        lambda i: (i[:, None], slice(1, 3), np.array([0, 3])),
        lambda i: (1, ..., None, i),
        lambda i: (slice(None), 0, i),
        lambda i: (np.array([True, False, True, False]), i),
        lambda i: (None, ..., i[1]),
    ],
)
def test_under_plain_jit_just_the_wrong_entries_of_a_variable_are_nan(place):
    x = np.arange(64.0).reshape(4, 4, 4)
    index = np.array([1, 4])
    near, other = x[place(np.minimum(index, 3))], x[place(np.minimum(index, 2))]
    expected = np.where(near == other, near, np.nan)
    np.testing.assert_array_equal(jax.jit(lambda i: lj.Variable(x)[place(i)])(index), expected)


def test_a_masked_lookup_adds_no_branch_and_repeats_no_work():
    def f(table, ids):
        return jnp.where((ids < 4)[:, None], table[ids] @ table.T, 0)

    program = jax.make_jaxpr(auditing(f))(TABLE, IDS)
    names = [eqn.primitive.name for eqn in jaxprs.equations(program)]
    assert (names.count("dot_general"), {"cond", "while", "scan"} & {*names}) == (1, set())


def test_a_program_with_a_callback_is_checked_and_calls_it_once():
    seen = []

    def f(ids):
        io_callback(seen.append, None, ids, ordered=True)
        return TABLE[ids]

    with pytest.raises(IndexError, match="out of range for shape"):
        lj.jit(f)(IDS)
    jax.effects_barrier()
    assert len(seen) == 1


def test_an_installed_model_is_checked():
    source = "def rows(table, ids): return table[ids]\ndef error(x, w, y): return x @ w - y"
    model = {}
    exec(compile(source, Path(site.getsitepackages()[0], "model.py"), "exec"), model)
    with pytest.raises(IndexError, match=r"model\.py:1"):
        lj.jit(model["rows"])(TABLE, IDS)
    with pytest.raises(lj.ShapeError, match=r"model\.py:2.*all pairs"):
        lj.jit(model["error"])(TABLE, TABLE[:3, :1], TABLE[:, 0])
