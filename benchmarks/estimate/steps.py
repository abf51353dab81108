"""The step of each workload, lowered for absent H100s from shapes alone."""

import jax
import numpy as np
from jax.sharding import Mesh

import lampjax as lj
from benchmarks import llama, workloads
from benchmarks.estimate.cards import h100s, on_h100
from benchmarks.sides import with_lampjax
from benchmarks.sides.jax_common import ADAMW
from lampjax.core.storage import unwrap
from lampjax.models.generation import engine, options, programs, samples, sizes
from lampjax.models.generation.layout import CacheLayout


def shapes_of(model):
    return jax.eval_shape(lambda: model.init(jax.random.key(0)))


def abstract_state(trainer, params):
    return jax.eval_shape(lambda params: trainer.init(params, jax.random.key(1)), params)


def on_one_card(trainer, params, *batch):
    return trainer.lower(*on_h100((abstract_state(trainer, params), *batch)))


def generating(task, slots=1):
    """The program that adds a greedy token in each slot, at the sizes that generation chooses."""
    model, params = with_lampjax.abstract_llama(task.sizes)
    texts = [samples.Sample(0, 0, task.prompt[0], task.new_tokens)] * slots
    chosen = sizes.Sizer(model, params, is_gpu=True).sizes(texts, slots, 1, is_chat=slots == 1)
    dtype = programs.weights_dtype(params)
    cache = jax.eval_shape(lambda: unwrap(model.first_cache(slots, chosen.room, dtype)))
    plan = options.planned(model.vocabulary, model.rules, {})
    arrays = params, plan, (), cache, engine.idle_texts(chosen, 1, np.float32)
    return programs.step.for_model(model).lower(
        programs.Setup(model, CacheLayout()), *on_h100(arrays)
    )


def lowered(task):
    """The step that lampjax's side of the benchmarks runs for a task."""
    if isinstance(task, llama.Decoding):
        return generating(task)
    if isinstance(task, llama.Adapting):
        return on_one_card(*with_lampjax.abstract_lora(task), task.ids[0])
    model = with_lampjax.build(task.layers)
    trainer = with_lampjax.trainer_for(model, mixed=True)
    return on_one_card(trainer, shapes_of(model), task.x[0], task.y[0])


def llama_8b():
    """Training of every weight, on 8 x 2,048 ids, with the state sharded over eight cards."""
    model, mesh = with_lampjax.build_llama(llama.LLAMA_8B), Mesh(h100s(8), "data")
    trainer = lj.Trainer(model.loss, ADAMW, precision="bfloat16", mesh=mesh, shard_params=True)
    ids = jax.ShapeDtypeStruct((8, 2048), np.int32)
    return trainer.lower(abstract_state(trainer, shapes_of(model)), ids)


def qlora_8b():
    """Rank-16 LoRAs on all seven projections over 4-bit weights, on 2,048 ids, with remat."""
    model, shapes = with_lampjax.abstract_llama(llama.LLAMA_8B)
    projections = [f"*.{name}" for name in ("query", "key", "value", "out", "gate", "up", "down")]

    def adapted(params):
        base = lj.models.quantize(model, params, bits=4)
        return lj.models.add_adapter(*base, *projections, key=jax.random.key(0), rank=16)

    model, shapes = jax.eval_shape(adapted, shapes)
    model = model.replace("blocks.*", lj.remat)
    trainer = lj.Trainer(model.loss, ADAMW, precision="bfloat16")
    return on_one_card(trainer, shapes, jax.ShapeDtypeStruct((1, 2048), np.int32))


def decode_64():
    """A token for each of 64 texts, in a cache with room for 2,048 of each."""
    return generating(llama.decode(workloads.Blank(), tokens=1024, new_tokens=1024), slots=64)


#: Workloads that `python -m benchmarks` does not run.
ESTIMATE_ONLY = {"llama-8b": llama_8b, "qlora-8b": qlora_8b, "decode-64": decode_64}


def lowered_workload(name):
    if name in ESTIMATE_ONLY:
        return ESTIMATE_ONLY[name]()
    return lowered(workloads.build(name, blank=True))
