"""Experts and grouped products, against loops over the experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from lampjax import kernels, nn
from lampjax.kernels.common.experts import _blocks
from tests.nn.values import KEY, normal, random_params


@pytest.fixture(params=["as chosen", pytest.param("in blocks", marks=pytest.mark.long)])
def _each_form(request, monkeypatch):
    if request.param == "in blocks":
        for kernel in (kernels.grouped_product, kernels.mix_experts):
            monkeypatch.setattr(kernel, "implementations", kernel.implementations[-1:])
        jax.clear_caches()


def by_definition(arrays, x, top_k):
    chances = jax.nn.softmax(x @ arrays["router.weight"])
    shares = jnp.where(chances >= jnp.sort(chances)[:, -top_k, None], chances, 0)
    parts = zip(*(arrays[f"{name}.weight"] for name in ("gates", "ups", "downs")), strict=True)
    each = jnp.stack([(jax.nn.silu(x @ gate) * (x @ up)) @ down for gate, up, down in parts], 1)
    return (shares[..., None] * each).sum(1) / shares.sum(1, keepdims=True)


@pytest.mark.usefixtures("_each_form")
def test_one_expert_gets_every_token_and_another_none():
    layer, x = nn.Experts(6, 5, experts=4, top_k=2), normal(900, 6)
    params, x[:, 0] = random_params(layer), 1
    router = params["router.weight"].numpy() / 4
    router[0, 1], router[0, 3] = 2, -9
    params = params.set({"router.weight": router})

    def ours(arrays, x):
        y, routing = layer.routed(params.with_arrays(arrays), x)
        return y.value, routing.chosen.value

    @jax.jit
    def both(arrays):
        y, pullback, chosen = jax.vjp(ours, arrays, x, has_aux=True)
        wanted, theirs = jax.vjp(lambda *given: by_definition(*given, 2), arrays, x)
        return chosen, (y, pullback(x)), (wanted, theirs(x))

    chosen, found, wanted = both(params.arrays())
    assert np.bincount(chosen.ravel(), minlength=4)[[1, 3]].tolist() == [900, 0]
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5 * abs(b).max()), found, wanted)
    assert not found[1][0]["gates.weight"][3].any()
    # Nothing is read from an expert without tokens.
    spoiled = {k: x.at[3].set(np.nan) if x.ndim == 3 else x for k, x in params.arrays().items()}
    assert_array_equal(both(spoiled)[1][0], found[0])


@pytest.mark.usefixtures("_each_form")
def test_grouped_matmul_is_a_product_for_each_group():
    x, weights = normal(700, 5), normal(4, 5, 3, seed=1)
    for sizes in ([700, 0, 0, 0], [0, 0, 0, 700], [1, 0, 513, 3], [175] * 4, [0] * 4):
        *groups, rest = np.split(x, np.cumsum(sizes))
        wanted = [*map(np.matmul, groups, weights), np.zeros((len(rest), 3))]
        assert_allclose(lj.grouped_matmul(x, weights, sizes), np.concatenate(wanted), atol=1e-5)
    for sizes in ([701, 0, 0, 0], [5, -1, 0, 0], [2**30] * 4):
        with pytest.raises(ValueError, match="nor add up to more than the 700 rows"):
            lj.grouped_matmul(x, weights, sizes)


@pytest.mark.long
@pytest.mark.parametrize("rows, groups", [(3, 8), (130, 2), (2600, 9)])
def test_the_blocks_hold_every_row_once_whatever_the_sizes(rows, groups):
    layout, rng = jax.jit(lambda sizes: _blocks(sizes, rows, rows)), np.random.default_rng(0)
    height = layout(np.zeros(groups, np.int32)).route.rows[0].shape[1]
    # The most spare blocks are needed when groups overflow by one row.
    worst = np.diff(np.minimum(np.arange(groups) * (height + 1), rows), append=rows)
    drawn = [rng.multinomial(rows, rng.dirichlet([x] * groups)) for x in (0.05, 1, 50) * 10]
    for sizes in [worst, np.eye(groups)[-1] * rows, *drawn]:
        route, owners = jax.device_get(layout(np.int32(sizes)))
        held = np.concatenate([x.ravel() for x in route.rows])
        assert_array_equal(held[route.slots[:, 0]], np.arange(rows))
        assert (held < rows).sum() == rows
        owner = np.concatenate([np.arange(groups) if x is None else x for x in owners])
        assert_array_equal(
            owner[route.slots[:, 0] // height], np.arange(groups).repeat(np.int32(sizes))
        )


def test_the_balancing_loss_leaves_out_padding():
    layer, x = nn.Experts(4, 3, experts=5, top_k=2), normal(2, 2, 7, 4)
    real = np.arange(7) < np.array([[7], [3]])

    @jax.jit
    def run(params, x):
        routings = [layer.routed(params, each)[1] for each in x]
        return nn.Experts.balancing_loss(*routings, mask=real), routings

    loss, routings = run(random_params(layer), np.where(real[..., None], x, np.nan))
    chances = np.concatenate([x.chances.numpy()[real] for x in routings])
    load = np.bincount(np.argsort(-chances)[:, :2].ravel(), minlength=5) / len(chances)
    assert_allclose(loss, 5 * load @ chances.mean(0), rtol=1e-5)
    with pytest.raises(lj.ShapeError, match=r"mask must have shape \(2, 7\)"):
        nn.Experts.balancing_loss(*routings, mask=real[0])
    with pytest.raises(TypeError, match="Unpack a list"):
        nn.Experts.balancing_loss(routings)


@pytest.mark.long
def test_jitter_applies_in_training_alone():
    layer, x = nn.Experts(4, 3, 5, 2, jitter=0.1), normal(9, 4)
    params = random_params(layer)
    quiet, noisy = (lj.apply(layer, params, x, key=KEY, training=mode)[0] for mode in (False, True))
    assert_allclose(quiet, by_definition(params.arrays(), x, 2), atol=1e-5)
    assert 1e-3 < np.abs((noisy - quiet).numpy()).max() < 1


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="cannot choose 3 out of 2"):
        nn.Experts(4, 4, 2, 3)
    with pytest.raises(TypeError, match="activation is a function"):
        nn.Experts(4, 4, 2, 1, nn.Linear(4, 4))
