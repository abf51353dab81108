"""One process of a training run, for the tests that kill it or run two.

python -m tests.train.worker FOLDER RESULT [--process I --port P] ...
"""

import argparse
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import jax
import numpy as np


def problem(mesh=None, **options):
    import optax

    import lampjax as lj
    from lampjax import nn

    model = nn.Sequential(
        nn.Embedding(32, 4, sparse=True), nn.BatchNorm(4), nn.Dropout(0.25), nn.Linear(4, 3)
    )

    def loss(params, ids, y):
        return lj.softmax_cross_entropy(model(params, ids), y)

    trainer = lj.Trainer(loss, optax.adam(0.02), mesh=mesh, **options)
    key = jax.random.key(0)
    return model, trainer, trainer.init(model.init(key, mesh=mesh), key)


def data(rows=22):
    ids = np.random.default_rng(0).integers(0, 32, rows)
    return ids, ids % 3


def train(trainer, state, folder=None, epochs=6, **options):
    import lampjax as lj

    batches = lj.data.Batches(data(40), size=8, shuffle=True)
    held_out = [(data(8)[0], (data(8)[1] + np.arange(8) % 2) % 3)]
    options = {"validation": held_out, "patience": 9, "progress": False} | options
    return trainer.fit(state, batches, epochs=epochs, checkpoint=folder, **options)


def padded(process):
    """For each source that pads, one process's data, and a function of a batch with weights."""
    import lampjax as lj
    from tests.data.structures import random_graph, random_tree

    rng, size = np.random.default_rng(process), 3 + 9 * process
    trees = [random_tree(rng, size + i, most=2 + process, value=rng.normal) for i in range(6)]
    graphs = [random_graph(rng, size + i) for i in range(6)]
    words = [rng.normal(size=1 + (size + i) % 11) for i in range(6)]

    def on_trees(params, forest):
        def node(params, value, children, mask):
            return lj.tanh(value + params["w"] * children.sum(1))

        return lj.fold(lambda params, value: value, node, params, forest)[0]

    def on_graphs(params, g):
        return params["w"] * g.pool(
            lj.index_add(g.nodes[g.senders, 0], g.receivers, 0, len(g.nodes))
        )

    options = {"size": 4, "shuffle": True, "seed": process}
    return [
        (lj.data.Trees(trees, **options), on_trees),
        (lj.data.Graphs(graphs, **options), on_graphs),
        (lj.data.Buckets((words,), pad=(0,), **options), lambda p, x, _: p["w"] * x.sum(1)),
    ]


def padded_results(process, mesh=None):
    """The predictions, and the mean loss of an epoch of training that changes nothing."""
    import optax

    import lampjax as lj

    params, results = lj.Registry({"w": 0.5}), []
    for batches, f in padded(process):
        trainer = lj.Trainer(lambda *args, f=f: (f(*args) ** 2).mean(), optax.sgd(0), mesh=mesh)
        history = trainer.fit(trainer.init(params, jax.random.key(0)), batches, progress=False)[1]
        results.append((lj.predict(f, params, batches, mesh=mesh), history["loss"][0]))
    return results


def kill_after(folder, saves, delay):
    """Kills this process `delay` seconds after its save number `saves` has begun."""
    seen = set(Path(folder).glob("*.orbax-checkpoint-tmp*"))
    saves += len(seen)
    while len(seen) < saves:
        seen.update(Path(folder).glob("*.orbax-checkpoint-tmp*"))
        time.sleep(0.001)
    time.sleep(delay)
    os.kill(os.getpid(), signal.SIGKILL)


def alone(options):
    import conftest  # noqa: F401  (it must compute as the tests do)

    _, trainer, state = problem()
    threading.Thread(target=kill_after, args=(options.folder, *options.kill), daemon=True).start()
    train(trainer, state, options.folder, checkpoint_every=2)


def together(options):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{options.port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=options.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=15,
    )
    import lampjax as lj

    # As on a pod, the mesh does not have the devices in the order of their processes.
    devices = np.array(jax.devices())[[2, 0, 1, 3]]
    mesh = jax.sharding.Mesh(devices, ("data",))
    model, trainer, state = problem(mesh, shard_params=True)
    whole = lj.data.Batches(data(), size=8)
    own = [np.concatenate([np.split(b[i], 2)[options.process] for b in whole]) for i in (0, 1)]
    batches = lj.data.Batches(own, size=4)
    refusals = []
    for uneven in (
        lj.data.Batches([x[options.process :] for x in own], size=4),
        iter(list(batches)[: 1 + options.process]),
    ):
        try:
            trainer.fit(state, uneven, progress=False)
        except ValueError as error:
            refusals.append(str(error))

    def on_epoch(state, history):
        if options.kill and state.epoch == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        epochs.append(state.epoch)

    def terminate(state, history):
        if state.step == options.terminate:
            os.kill(os.getpid(), signal.SIGTERM)

    epochs, callbacks = [], {"on_epoch": on_epoch, "callbacks": [lj.callbacks.Every(7, terminate)]}
    state, history = trainer.fit(
        state, batches, epochs=3, checkpoint=options.folder, checkpoint_every=2, **callbacks
    )
    return {
        "refusals": refusals,
        "epochs": epochs,
        "history": history,
        "scores": trainer.evaluate(state.params, batches),
        "padded": padded_results(options.process, mesh),
        "ids": own[0],
        "outputs": lj.predict(model, state.params, own[0], batch_size=4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("result", type=Path)
    parser.add_argument("--kill", type=float, nargs=2)
    parser.add_argument("--terminate", type=int)
    parser.add_argument("--process", type=int)
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    options.result.write_bytes(pickle.dumps((together if options.port else alone)(options)))
