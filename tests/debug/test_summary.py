import jax
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn


def test_counts_match_the_registry_and_ties_count_once():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, nn.BatchNorm(4), shared, nn.Repeat(nn.Linear(4, 4), 3))
    params = model.init(jax.random.key(0))
    summary = lj.summary(model, np.ones((5, 4)))
    assert (summary.count, summary.trainable) == (params.count, params.trainable.count)
    assert summary.bytes == sum(x.nbytes for x in params.arrays().values())
    assert [(row.name, row.parameters, row.tied) for row in summary.rows[1:]] == [
        ("0", 20, False),
        ("1", 16, False),
        ("2", 0, True),
        ("3", 60, False),
        ("3.layer", 60, False),
    ]
    assert {row.output for row in summary.rows} == {((5, 4),)}

    given = lj.summary(model, params.freeze("3.*").astype("bfloat16"), np.ones((5, 4)))
    assert (given.trainable, given.bytes) == (28, summary.bytes // 2)


def test_nothing_is_made_or_computed():
    model = nn.MLP([10**6, 10**6, 10])
    summary = lj.summary(model, jax.ShapeDtypeStruct((10**6, 10**6), "float32"))
    assert summary.rows[0].output == ((10**6, 10),)
    assert "4 TB" in repr(summary)
    assert lj.summary(model).count == summary.count


def test_mistakes_are_loud():
    with pytest.raises(lj.ShapeError):
        lj.summary(nn.Linear(3, 2), np.ones((5, 4)))
    with pytest.raises(TypeError, match="takes a Module"):
        lj.summary(lj.relu, np.ones(3))
