"""TrainState, and its split into what a step changes and what it only reads."""

import dataclasses
from typing import Any, NamedTuple

import jax

from lampjax.params import Registry
from lampjax.train.optim.states import OptState, evaluation_point
from lampjax.train.step.precision import LossScale


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """Everything that training needs to go on. It comes from `Trainer.init` and is a pytree.

    With phases, `opt_state`, `pending` and `late` are dicts with a part for each.
    """

    params: Registry
    opt_state: OptState
    #: Each step's keys derive from this and `step`.
    key: jax.Array
    #: The number of batches trained on.
    step: jax.Array
    #: The number of epochs finished.
    epoch: int = 0
    #: The moving average of the weights, as a whole Registry; None unless the Trainer has `ema`.
    ema: Registry | None = None
    #: How many batches of an unfinished epoch are done, and how many it has (0 if unknown).
    position: tuple[int, int] = (0, 0)
    #: Gradients that wait for their update, under `accumulate`.
    pending: Any = None
    #: The loss scale and the count of skipped steps, under float16.
    loss_scale: LossScale | None = None
    #: The updates that entries missed before they joined a running optimizer, through `carry`.
    late: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def eval_params(self) -> Registry:
        """The weights to evaluate: `params`, unless the optimizer is schedule-free."""
        return evaluation_point(self.opt_state, self.params)

    def replace(self, **fields: Any) -> "TrainState":
        return dataclasses.replace(self, **fields)

    def __repr__(self) -> str:
        if _is_donated(self.step):
            return f"TrainState(donated, {len(self.params)} entries)"
        return f"TrainState(step={self.step}, epoch={self.epoch}, {len(self.params)} entries)"


class Moving(NamedTuple):
    """What a step changes, and so what may be donated."""

    weights: Registry
    buffers: dict[str, jax.Array]
    opt_state: OptState
    step: jax.Array
    ema: Registry | None
    pending: Any
    loss_scale: LossScale | None
    late: dict[str, Any]


class Fixed(NamedTuple):
    """What a step only reads. `frozen` has None in place of each entry that moves."""

    frozen: Registry
    key: jax.Array


def check_state(state: object) -> None:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"expected a TrainState but got {type(state).__name__}. "
            "Make one with state = trainer.init(params, key)."
        )


def _is_donated(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted()


def check_not_donated(tree: Any) -> None:
    if any(map(_is_donated, jax.tree.leaves(tree))):
        raise ValueError(
            "this state was given up to a call with donate=True. Go on with the state that the "
            "call returned, or after an error with trainer.unfinished."
        )


def split(state: TrainState) -> tuple[Moving, Fixed]:
    check_state(state)
    params = state.params
    pairs = list(zip(params.entries, params.arrays().values(), strict=True))
    buffers = {entry.name: x for entry, x in pairs if entry.kind == "buffer" and not entry.frozen}
    frozen = params.with_arrays({entry.name: None for entry, _ in pairs if not entry.frozen})
    ema = None if state.ema is None else state.ema.trainable
    rest = (state.step, ema, state.pending, state.loss_scale, state.late)
    return Moving(params.trainable, buffers, state.opt_state, *rest), Fixed(frozen, state.key)


def params_of(moving: Moving, fixed: Fixed) -> Registry:
    return fixed.frozen.with_arrays(moving.weights.arrays() | moving.buffers)


def joined(
    moving: Moving, fixed: Fixed, epoch: int = 0, position: tuple[int, int] = (0, 0)
) -> TrainState:
    params = params_of(moving, fixed)
    ema = None if moving.ema is None else params.with_arrays(moving.ema.arrays())
    rest = (moving.pending, moving.loss_scale, moving.late)
    return TrainState(params, moving.opt_state, fixed.key, moving.step, epoch, ema, position, *rest)
