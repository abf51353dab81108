"""The Trainer: a loss and an optimizer, and the fast, checked way to run them."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from lampjax.core.errors import NonFiniteError
from lampjax.core.keys import check_key
from lampjax.core.shapes import at_least
from lampjax.core.storage import wrap
from lampjax.params import Registry
from lampjax.train import carrying, checkpoints, sparse
from lampjax.train.accumulation import Pending
from lampjax.train.engine import Engine, copied
from lampjax.train.feed import Feed, as_batch
from lampjax.train.fitting import Fit, Plan
from lampjax.train.folder import Folder
from lampjax.train.history import History
from lampjax.train.memory import jit_into_huge_pages
from lampjax.train.placement import Placement
from lampjax.train.precision import LossScale, check_master_weights, compute_dtype
from lampjax.train.prediction import check_registry
from lampjax.train.rowwise import check_rowwise
from lampjax.train.state import Moving, TrainState, joined, split
from lampjax.train.step import Step
from lampjax.train.stopping import Stopping
from lampjax.variable import Variable


class Trainer:
    """Trains `loss(params, *batch)` with an optax optimizer.

    The loss returns a mean over the batch, or `(mean, {name: scalar})`. Batches weigh by their
    number of examples, or by the metric named "weight".

    `accumulate` makes one update from that many batches. `precision` is "bfloat16" or "float16", to
    compute in that over float32 weights. `ema` is the decay of a moving average of the weights.
    Batches are split over `mesh`, and with `shard_params` so are weights and optimizer state.

    >>> trainer = lj.Trainer(lambda p, y: lj.mse_loss(p["w"], y), optax.sgd(0.25))
    >>> state = trainer.init(lj.Registry({"w": [0.0]}), jax.random.key(0))
    >>> state, history = trainer.fit(state, [([4.0],)], epochs=3, progress=False)
    >>> history["loss"], state.params["w"].item()
    ([16.0, 4.0, 1.0], 3.5)
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        *,
        accumulate: int = 1,
        precision: str | None = None,
        ema: float | None = None,
        mesh: Mesh | None = None,
        shard_params: bool = False,
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function (params, *batch), not {type(loss).__name__}.")
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"optimizer must be one such as optax.adam(1e-3), not {optimizer!r}.")
        if ema is not None and not 0 <= ema < 1:
            raise ValueError(f"ema is a decay in [0, 1), such as 0.999, but got {ema}.")
        step = Step(
            loss,
            optax.with_extra_args_support(optimizer),
            at_least("accumulate", accumulate, 1),
            compute_dtype(precision),
            ema,
        )
        self._engine = Engine(step, Placement(mesh, shard_params))
        self._fresh = jit_into_huge_pages(self._fresh_state)
        #: `(state, history)` as the last `fit` left them, if an error or Ctrl-C ended it.
        self.unfinished: tuple[TrainState, History] | None = None

    @property
    def loss(self) -> Callable[..., Any]:
        return self._engine.step.loss

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return self._engine.step.optimizer

    def init(
        self, params: Registry, key: jax.Array, *, carry: TrainState | None = None
    ) -> TrainState:
        """The state before the first step.

        `carry` is an earlier state whose step, epoch, average and optimizer state go on, for the
        entries that it trained too. That is the way to freeze or unfreeze during training.
        """
        check_registry(params, "trainer.init")
        step, weights = self._engine.step, params.trainable
        if not weights:
            raise ValueError("every entry is frozen or a Buffer, so there is nothing to train.")
        check_master_weights(weights)
        check_rowwise(step.optimizer, weights)
        if step.ema is not None and (tables := sparse.tables(weights)):
            raise ValueError(
                f"ema would touch every row of the sparse table {tables[0]} on every step. Leave "
                "it out, or make the table dense: nn.Embedding(..., sparse=False)."
            )
        blank = TrainState(params, (), check_key(key), jnp.asarray(np.int32(0)))
        moving, fixed = self._engine.placement.put(split(blank))
        moving = self._fresh(moving)
        if carry is None:
            return joined(moving, fixed)
        return joined(self._carried(moving, carry), fixed, carry.epoch, carry.position)

    def _fresh_state(self, moving: Moving) -> Moving:
        step, weights = self._engine.step, moving.weights
        moving = moving._replace(
            opt_state=step.optimizer.init(weights),
            ema=None if step.ema is None else weights,
            pending=Pending.start(weights, step.accumulate) if step.accumulate > 1 else None,
            loss_scale=LossScale.start() if step.compute_dtype == "float16" else None,
        )
        return self._engine.placement.constrain(copied(moving))

    def _carried(self, fresh: Moving, carry: TrainState) -> Moving:
        old, _ = self._engine.placement.put(split(carry))
        if old.pending is not None and old.pending.batches > 0:
            raise ValueError(
                f"carry holds the gradients of {old.pending.batches} batches that no update has "
                "used yet. Carry a state from the end of an epoch or of an accumulation."
            )
        carrying.check_same_optimizer(fresh.opt_state, old.opt_state)
        opt_state, ema, scale = carrying.carried(
            (fresh.opt_state, fresh.ema, fresh.loss_scale), (old.opt_state, old.ema, old.loss_scale)
        )
        optimizer = self._engine.step.optimizer
        late = {name: facts for name, facts in old.late.items() if name in fresh.weights}
        late |= carrying.late_entries(optimizer, fresh.weights, fresh.opt_state, opt_state)
        return self._engine.copy(
            fresh._replace(opt_state=opt_state, step=old.step, ema=ema, loss_scale=scale, late=late)
        )

    def step(
        self, state: TrainState, *batch: Any, donate: bool = False
    ) -> tuple[TrainState, Variable]:
        """Trains on one batch. Returns the new state, and the loss before the update.

        With `donate`, the new state reuses the memory of the old one, which can no longer be read.
        A bad step raises; inside a JAX transform, it changes nothing and gives NaN.
        """
        engine = self._engine
        batch = as_batch(batch)
        moving, fixed = engine.parts(state)
        moving = engine.with_room(moving, fixed, batch)
        if engine.placement.processes > 1:
            engine.placement.agree("the batch's shapes", jax.tree.map(np.shape, batch))
        compiled = engine.single_donating if donate else engine.single
        after, value = compiled(moving, fixed, jax.tree.map(engine.placement.batch, batch))
        new = joined(after, fixed, state.epoch, state.position)
        if not isinstance(value, jax.core.Tracer) and np.isnan(np.asarray(value)):
            moving = after if donate else moving
            error = engine.diagnose(f"step {moving.step}", moving, fixed, batch)
            vars(error).update(state=new if donate else state)
            raise error
        return new, wrap(value)

    def fit(
        self,
        state: TrainState,
        batches: Iterable[Any],
        *,
        epochs: int = 1,
        steps: int | None = None,
        validation: Iterable[Any] | None = None,
        patience: int | None = None,
        monitor: str = "val_loss",
        mode: str = "min",
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        on_epoch: Callable[[TrainState, History], Any] | None = None,
        progress: bool = True,
    ) -> tuple[TrainState, History]:
        """Trains for `epochs`, or for `steps` through as many epochs as they take.

        `batches` is `lj.data.Batches`, `lj.data.Buckets` or any iterable of tuples. `validation` is
        evaluated after each epoch, and then `on_epoch(state, history)` is called. With `patience`,
        training stops once `monitor` has not improved for that many epochs, and the best epoch's
        state is returned. With a `checkpoint` folder, the same call after a crash goes on from the
        last save.

        `state` stays valid. If an error or Ctrl-C ends the call, the work so far is the
        exception's `.state` and `.history`, and `trainer.unfinished`.
        """
        if steps is not None and epochs != 1:
            raise ValueError(f"give epochs or steps, not both; got {epochs} and {steps}.")
        if mode not in ("min", "max"):
            raise ValueError(f"mode is 'min' or 'max', but got {mode!r}.")
        if patience is not None and validation is None and monitor.startswith("val_"):
            raise ValueError(f"patience watches {monitor!r}, which needs validation batches.")
        if checkpoint_every is not None:
            at_least("checkpoint_every", checkpoint_every, 1)
            if checkpoint is None:
                raise ValueError("checkpoint_every needs a folder to save in: checkpoint=.")
        plan = Plan(
            Feed(batches),
            None if validation is None else Feed(validation, "validation"),
            at_least("epochs", epochs, 0) if steps is None else None,
            None if steps is None else at_least("steps", steps, 0),
            None if patience is None else Stopping(patience, monitor, mode),
            on_epoch,
            progress,
        )
        engine, placement = self._engine, self._engine.placement
        placement.agree("the length of the data", plan.batches.describe())
        held_out = plan.validation.describe() if plan.validation else "none"
        placement.agree("the length of the validation data", held_out)
        placement.agree("how long to train", f"epochs={epochs} steps={steps} patience={patience}")
        self.unfinished = None
        with contextlib.ExitStack() as stack:
            for feed in filter(None, (plan.batches, plan.validation)):
                stack.callback(feed.close)
            fit, saver = Fit(engine, plan, state), None
            if checkpoint is not None:
                folder = Folder(checkpoint, placement)
                stack.enter_context(folder.locked())
                settings = self._settings(plan)
                saver = checkpoints.Checkpoints(
                    folder, checkpoint_every, state, settings, placement
                )
            try:
                return fit.run(saver)
            except BaseException as error:
                self.unfinished = fit.state(own=False), fit.record.history
                vars(error).update(state=self.unfinished[0], history=self.unfinished[1])
                error.add_note(
                    f"The work so far ({fit.record.steps} steps) is kept in this exception's "
                    ".state and .history, and as: state, history = trainer.unfinished"
                )
                if isinstance(error, KeyboardInterrupt | NonFiniteError | IndexError):
                    fit.save_unfinished()
                raise

    def _settings(self, plan: Plan) -> dict[str, Any]:
        """What a run must have in common with the one whose checkpoint it takes up."""
        step, stopping = self._engine.step, plan.stopping
        return {
            "accumulate": step.accumulate,
            "precision": step.compute_dtype,
            "ema": step.ema and float(step.ema),
            "number of batches": plan.batches.length,
            "validation": plan.validation is not None,
            "early stopping": stopping and f"{stopping.mode} {stopping.monitor}",
        }

    def evaluate(
        self, params: Registry, batches: Iterable[Any], *, key: jax.Array | None = None
    ) -> dict[str, float]:
        """The means of the loss and its metrics over `batches`, in inference mode.

        Pass a `key` if the loss draws random numbers even then. `params.step` is 0.
        """
        check_registry(params, "trainer.evaluate")
        key = None if key is None else check_key(key)
        with contextlib.closing(Feed(batches)) as feed:
            return self._engine.evaluate(params, feed, key, jnp.asarray(np.int32(0)))

    def restore(self, folder: str | os.PathLike[str], *, like: TrainState) -> TrainState:
        """The state that the checkpoints in `folder` end with, on this Trainer's devices.

        `like` is any state of the same model and optimizer, such as `trainer.init`'s.
        """
        return checkpoints.restore(Folder(folder, self._engine.placement), like)
