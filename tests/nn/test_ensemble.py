import jax
import optax
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from lampjax import nn
from tests.nn.values import KEY, normal

X, Y = normal(3, 8, 4), normal(8, 1)


def test_each_member_trains_as_it_would_alone():
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm(5), lj.tanh, nn.Linear(5, 1))
    ensemble = nn.Ensemble(model, 3, split=True)

    def trained(model, params, x):
        trainer = lj.Trainer(lambda p, x: ((model(p, x) - Y) ** 2).sum(), optax.sgd(0.01))
        return trainer.fit(trainer.init(params, KEY), [(x,)], steps=4)[0].params

    params = ensemble.init(KEY)
    together, alone = trained(ensemble, params, X), trained(model, ensemble.member(params, 2), X[2])
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), ensemble.member(together, 2), alone)
    assert together["model.1.running_mean"].std(0).min() > 0
    with pytest.raises(IndexError, match="no member 3"):
        ensemble.member(params, 3)


def test_members_draw_their_own_masks_and_an_ensemble_nests():
    ensemble = nn.Ensemble(nn.Repeat(nn.Sequential(nn.LayerNorm(4), nn.Dropout(0.5)), 2), 3)
    y = lj.apply(ensemble, ensemble.init(KEY), X[0], key=KEY)[0].numpy()
    assert len({mask.tobytes() for mask in y == 0}) == 3
