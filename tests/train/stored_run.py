"""A run with all that a checkpoint can hold. The folders `format_N_unfinished` have 13 steps of it.

That is inside an epoch and an accumulation, with a best state, an average and a late entry.
"""

import jax
import numpy as np
import optax

import lampjax as lj

X = np.cos(np.arange(60.0)).reshape(20, 3)
BATCHES = lj.data.Batches((X, X[:, :2] * 2), size=4, shuffle=True)


def loss(params, x, y):
    out = x @ params["w"] + params["b"]
    return lj.mse_loss(out, y), {"size": abs(out).mean()}


def start():
    trainer = lj.Trainer(loss, optax.adam(0.05), accumulate=2, ema=0.5)
    params, key = lj.Registry({"w": X[:3, :2], "b": [0.5, -0.5]}), jax.random.key(0)
    before, _ = trainer.fit(trainer.init(params.freeze("b"), key), BATCHES, progress=False)
    return trainer, trainer.init(before.params.unfreeze("b"), key, carry=before)


def train(trainer, state, folder):
    options = {"validation": [(X, X[:, :2] * 2)], "patience": 5, "progress": False}
    return trainer.fit(state, BATCHES, epochs=4, checkpoint=folder, **options)


def train_a_table(folder, epochs):
    """The folder `format_2_table` has one epoch of it, from a padding row that was not zero."""
    table, key = lj.nn.Embedding(5, 2, pad_id=0), jax.random.key(0)
    trainer = lj.Trainer(lambda params, ids: (table(params, ids) ** 2).mean(), optax.sgd(0.5))
    start, batches = trainer.init(table.init(key), key), [(np.array([1, 4]),)]
    return trainer.fit(start, batches, epochs=epochs, checkpoint=folder, progress=False)
