"""Small models whose steps must never wait on the host, and must use cuDNN's attention if it suits.

Their heads are 64 wide, as those of real models are, so that they get the same kernels.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

import lampjax as lj
from benchmarks import llama, workloads
from benchmarks.estimate import steps
from benchmarks.estimate.cards import h100s
from benchmarks.estimate.summary import source_of
from benchmarks.sides import with_lampjax
from benchmarks.sides.jax_common import ADAMW

_LAYERS = 2
_TEXT = {"depth": _LAYERS, "batch": 4, "vocabulary": 1000, "width": 256, "heads": 4}
_LLAMA = llama.Llama(1000, dim=256, layers=_LAYERS, heads=4, key_heads=2, hidden=512, tied=True)


class Case(NamedTuple):
    lower: Callable[[], jax.stages.Lowered]
    #: How often every layer must call cuDNN's attention: once for each pass that uses it.
    cudnn_passes: int

    def faults(self, estimate):
        """A sentence for each thing that is wrong with this case's Estimate."""
        found = [
            f"waits on the host at the {wait.opcode} from {source_of(wait) or wait.name}"
            for wait in estimate.costs.waits
        ]
        if (calls := estimate.attention_calls) < (wanted := self.cudnn_passes * _LAYERS):
            found.append(f"makes {calls} calls to cuDNN's attention, but should make {wanted}")
        return found


def _small(workload, **sizes):
    return lambda: steps.lowered(workload(workloads.Blank(), **sizes))


def _padded_lora():
    task = llama.lora(workloads.Blank(), _LLAMA, tokens=256)
    ids = task.ids[0]
    return steps.on_one_card(*with_lampjax.abstract_lora(task), ids, np.ones(ids.shape, bool))


def _packed_lora():
    task = llama.lora(workloads.Blank(), _LLAMA, tokens=256)
    trainer, params = with_lampjax.abstract_lora(task)

    def loss(params, ids, segments):
        return trainer.loss(params, ids, segments=segments)

    return steps.on_one_card(lj.Trainer(loss, ADAMW), params, task.ids[0], task.ids[0])


def _tensor_parallel():
    """On a 2 x 2 mesh, one axis splits the batch, and the other the heads and the MLP."""
    mesh = Mesh(np.reshape(h100s(4), (2, 2)), ("data", "model"))
    by_outputs, by_inputs = jax.P(None, "model"), jax.P("model", None)
    rules = {f"*.{name}.weight": by_outputs for name in ("query", "key", "value", "gate", "up")}
    rules |= {f"*.{name}.weight": by_inputs for name in ("out", "down")}
    model = with_lampjax.build_llama(_LLAMA)
    trainer = lj.Trainer(model.loss, ADAMW, precision="bfloat16", mesh=lj.Sharding(mesh, rules))
    state = steps.abstract_state(trainer, steps.shapes_of(model))
    return trainer.lower(state, jax.ShapeDtypeStruct((4, 256), np.int32))


def _many_slots():
    return steps.generating(llama.decode(workloads.Blank(), _LLAMA, 1024, 1024), slots=64)


CASES = {
    "odd-length": Case(_small(workloads.transformer, tokens=203, **_TEXT), cudnn_passes=2),
    "padded-lora": Case(_padded_lora, cudnn_passes=2),
    "packed-lora": Case(_packed_lora, cudnn_passes=2),
    "tensor-parallel": Case(_tensor_parallel, cudnn_passes=2),
    # cuDNN's dropout cannot follow a key.
    "bert-dropout": Case(_small(workloads.bert, **_TEXT), cudnn_passes=0),
    "small-resnet": Case(
        _small(workloads.resnet50, depths=(1, 1), stem=32, batch=8, side=64), cudnn_passes=0
    ),
    "small-decode": Case(_small(llama.decode, sizes=_LLAMA), cudnn_passes=0),
    # cuDNN stops at each row's length, where XLA would read the whole cache.
    "many-slots": Case(_many_slots, cudnn_passes=1),
}
