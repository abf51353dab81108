"""TrainState, and its split into what a step changes and what it only reads."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lampjax.core.types import KeyArray, NumpyArray, PyTree
from lampjax.params import Registry
from lampjax.train.optim.states import OptState, evaluation_point

#: The loss scale doubles after this many steps without an overflow, up to `_LARGEST_SCALE`.
_GROW_AFTER, _LARGEST_SCALE = 2000, 2.0**24


class LossScale(NamedTuple):
    """Dynamic loss scaling, which keeps small gradients from underflowing in float16.

    The loss is multiplied by `scale`. Checkpoints store the fields by name, so do not rename them.
    """

    scale: jax.Array
    #: Steps since the scale last changed.
    streak: jax.Array
    #: Steps skipped because their gradients overflowed.
    skipped: jax.Array

    @staticmethod
    def start() -> "LossScale":
        return LossScale(jnp.float32(2.0**15), jnp.int32(0), jnp.int32(0))

    @property
    def can_shrink(self) -> jax.Array:
        """Whether the scale is above 1, and so could be the cause of a non-finite gradient."""
        return self.scale > 1

    def after(self, overflowed: jax.Array) -> "LossScale":
        """The loss scale for the next step: halved after an overflow, doubled after a streak."""
        grow = self.streak + 1 >= _GROW_AFTER
        factor = jnp.where(overflowed, 0.5, jnp.where(grow, 2.0, 1.0)).astype(self.scale.dtype)
        return LossScale(
            jnp.minimum(self.scale * factor, _LARGEST_SCALE),
            jnp.where(overflowed | grow, 0, self.streak + 1),
            self.skipped + overflowed,
        )


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """A loader's position in its epoch at `step`, from which a further `fit` can continue.

    All Bookmarks compare equal. They are static in the TrainState pytree, and states must have the
    same tree structure whatever their bookmarks are.
    """

    step: int = dataclasses.field(default=-1, compare=False)
    #: The result of `DataTracker.metadata`.
    facts: Any = dataclasses.field(default=None, compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """Everything that is needed to continue training. It is an immutable pytree.

    Make one with [`Trainer.init`][lj.Trainer.init]. With phases, `opt_state`, `pending` and `late`
    are dicts by phase name. The last three attributes are the Trainer's own bookkeeping.

    Attributes:
        params: The model's weights and Buffers, frozen ones included.
        opt_state: The optax optimizer's state, which covers the trainable entries.
        key: The random key. Each step's keys derive from it and from `step`.
        step: The number of batches trained on, as a scalar integer array.
        epoch: The number of finished epochs.
        ema: A Registry like `params`, with the moving average of each trainable weight. It is None
            unless the Trainer has `ema`.
        position: For an unfinished epoch, the number of batches that are done and the number that
            the epoch has (0 if unknown). It is `(0, 0)` between epochs.
        pending: Under `accumulate`, the summed gradients that await their update. Otherwise None.
        loss_scale: Under `precision="float16"`, the loss scale `.scale`, and `.skipped`, the number
            of steps whose gradients overflowed. Otherwise None.
        late: For entries that were unfrozen through `carry`, the number of optimizer updates that
            they missed.
        built_with: For each hyperparameter that `opt_state` holds, as under
            `optax.inject_hyperparams`, the value that the optimizer was built with. It tells a
            value that was set by hand from a new Trainer's different value.
        bookmark: The data loader's saved position, from which a further `fit` continues the epoch.
    """

    params: Registry
    opt_state: OptState
    key: KeyArray
    step: jax.Array
    epoch: int = 0
    ema: Registry | None = None
    position: tuple[int, int] = (0, 0)
    pending: PyTree = None
    loss_scale: LossScale | None = None
    late: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    built_with: dict[str, NumpyArray] = dataclasses.field(default_factory=dict)
    bookmark: Bookmark = dataclasses.field(default=Bookmark(), metadata={"static": True})

    @property
    def eval_params(self) -> Registry:
        """The weights to evaluate or to publish.

        These are `params`, except under a schedule-free optimizer, which trains at one point and is
        evaluated at another.
        """
        return evaluation_point(self.opt_state, self.params)

    def replace(self, **fields: Any) -> "TrainState":
        """Makes a copy of this state with some attributes changed.

        Args:
            **fields: New values by attribute name, such as `params=` or `opt_state=`.

        Returns:
            The new state, which shares its other arrays with this one.
        """
        return dataclasses.replace(self, **fields)

    def with_parts(self, trainable: "TrainableState", frozen: "FrozenState") -> "TrainState":
        """Rebuilds a state from the two parts that a step works on. Only lampjax calls this.

        Args:
            trainable: The part that a step changes, as `split` gives it.
            frozen: The part that a step only reads.

        Returns:
            A state with those arrays, and with this state's epoch and position in the data.
        """
        params, fields = params_of(trainable, frozen), trainable._asdict()
        del fields["weights"], fields["buffers"]
        if trainable.ema is not None:
            fields["ema"] = params.with_arrays(trainable.ema.arrays())
        return self.replace(params=params, key=frozen.key, **fields)

    def __repr__(self) -> str:
        if _is_donated(self.step):
            return f"TrainState(donated, {len(self.params)} entries)"
        return f"TrainState(step={self.step}, epoch={self.epoch}, {len(self.params)} entries)"


class TrainableState(NamedTuple):
    """The part of a TrainState that a step changes, and whose memory may therefore be donated."""

    weights: Registry
    buffers: dict[str, jax.Array]
    opt_state: OptState
    step: jax.Array
    ema: Registry | None
    pending: PyTree
    loss_scale: LossScale | None
    late: dict[str, PyTree]


class FrozenState(NamedTuple):
    """The part of a TrainState that a step only reads.

    `params` has None in place of each entry that is not frozen.
    """

    params: Registry
    key: KeyArray


def check_state(state: object) -> None:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"expected a TrainState but got {type(state).__name__}. "
            "Make one with state = trainer.init(params, key)."
        )


def _is_donated(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted()


def check_not_donated(tree: PyTree) -> None:
    if any(map(_is_donated, jax.tree.leaves(tree))):
        raise ValueError(
            "this state was given up to a call with donate=True. Continue with the state that the "
            "call returned or, if it failed, with trainer.unfinished."
        )


def split(state: TrainState) -> tuple[TrainableState, FrozenState]:
    """Splits a state for a step. `TrainState.with_parts` is the inverse."""
    check_state(state)
    params = state.params
    pairs = list(zip(params.entries, params.arrays().values(), strict=True))
    buffers = {entry.name: x for entry, x in pairs if entry.kind == "buffer" and not entry.frozen}
    frozen = params.with_arrays({entry.name: None for entry, _ in pairs if not entry.frozen})
    ema = None if state.ema is None else state.ema.trainable
    rest = (state.step, ema, state.pending, state.loss_scale, state.late)
    return TrainableState(params.trainable, buffers, state.opt_state, *rest), FrozenState(
        frozen, state.key
    )


def params_of(state: TrainableState, frozen: FrozenState) -> Registry:
    """The model's whole Registry: trainable weights, Buffers and frozen entries."""
    return frozen.params.with_arrays(state.weights.arrays() | state.buffers)
