import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax.core import context
from lampjax.ops.kernels import tiles
from tests.ops.kernels.compare import (
    assert_close,
    assert_same,
    bare,
    first_order,
    higher_order,
    mapped,
    normal,
    quickly,
)


def reference(q, k, v, mask=None, causal=False):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    allowed = np.tri(q.shape[1], k.shape[1], 0 if causal else k.shape[1], dtype=bool)
    allowed = allowed if mask is None else allowed & mask
    scores = jnp.einsum("bthd,bshd->bhts", q, k) / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(allowed, scores, -1e30)) * allowed
    return jnp.einsum("bhts,bshe->bthe", weights, v)


def operands(queries, keys):
    return normal(0, (2, queries, 4, 3), (2, keys, 2, 3), (2, keys, 2, 5))


def random_mask(*shape):
    return np.random.default_rng(1).random(shape) < 0.6


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "causal"),
    [(5, 7, None, False), (70, 66, (2, 1, 1, 66), True), (3, 300, (4, 3, 1), False)],
)
def test_attention_and_its_gradients(queries, keys, mask, causal):
    options = {"mask": mask and random_mask(*mask), "causal": causal}
    ours, theirs = (functools.partial(f, **options) for f in (lj.attention, reference))
    assert_same(ours, theirs, operands(queries, keys))


@pytest.mark.parametrize(("causal", "tile"), [(True, 300 * 16), (False, 300 * 100 * 3)])
def test_long_attention_in_many_tiles(causal, tile):
    mask = random_mask(2, 4, 100, 300)

    def tiled(q, k, v):
        q, k, v = (jnp.repeat(x, 4 // x.shape[2], 2).swapaxes(1, 2) for x in (q * 3**-0.5, k, v))
        return tiles.attend_in_tiles(q, k, v, jnp.asarray(mask), causal, tile).swapaxes(1, 2)

    assert_same(tiled, functools.partial(reference, mask=mask, causal=causal), operands(100, 300))


@pytest.mark.parametrize("measure", [higher_order, mapped((0, 1, 0)), mapped((0, None, None))])
def test_under_transforms(measure):
    ours, theirs = (functools.partial(f, causal=True) for f in (lj.attention, reference))
    assert_same(ours, theirs, normal(0, *[(1, 3, 1, 2)] * 3), measure)


@pytest.mark.parametrize("portable", [False, True])
def test_nothing_is_read_from_what_is_hidden(portable):
    mask = np.ones((4, 6), bool)
    mask[:, 1] = mask[2] = False
    attend = bare(functools.partial(lj.attention, mask=mask, causal=True))
    measure = quickly(functools.partial(first_order, attend))
    with context.changed(portable=portable):
        clean = measure(*operands(4, 6))
        for junk in (np.nan, np.inf, -3e38):
            q, k, v = operands(4, 6)
            q[:, 2] = k[:, [1, 4, 5]] = v[:, [1, 4, 5]] = junk
            assert_close(measure(q, k, v), clean)
        for spoiled in (1, 2):  # Only the last query may see this one.
            arrays = operands(4, 6)
            arrays[spoiled][:, 3, :, 0] = np.nan
            value = measure(*arrays)[0]
            assert np.isnan(value[:, 3]).all()
            assert_close(value[:, :3], clean[0][:, :3])
    value, (of_q, of_k, of_v) = clean
    assert not any(np.any(x) for x in (value[:, 2], of_q[:, 2], of_k[:, 1], of_v[:, 1]))


def test_memory_is_far_below_the_scores_of_a_long_sequence():
    x = jax.ShapeDtypeStruct((1, 4096, 4, 16), np.float32)
    gradient = jax.grad(lambda *qkv: lj.attention(*qkv).sum().value, (0, 1, 2))
    scratch = quickly(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * 4096 * 4096 * 4 / 8


def test_bad_masks():
    with pytest.raises(TypeError, match="boolean"):
        lj.attention(*operands(3, 5), mask=np.zeros((3, 5)))
    with pytest.raises(lj.ShapeError, match=r"mask\[:, None, None, :\]"):
        lj.attention(*operands(3, 5), mask=np.ones((2, 5), bool))
