"""The public `Trainer`. It checks its arguments, and the other files here do the work."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from lampjax.core.keys import check_key
from lampjax.core.shapes import at_least
from lampjax.core.types import KeyArray, PyTree
from lampjax.io.files import PathLike
from lampjax.metrics.metric import Mode
from lampjax.params import Registry
from lampjax.params.sharding import MeshLike, in_place_of_ambient
from lampjax.train.callback import Callback, OnEpoch
from lampjax.train.checkpoint.resume import restore
from lampjax.train.checkpoint.store import CheckpointFolder
from lampjax.train.evaluation import Evaluation
from lampjax.train.fit import Fit, FitOptions, TrainerCache, Unfinished
from lampjax.train.history import History
from lampjax.train.initial_state import StateBuilder
from lampjax.train.loader import Loader, length_of
from lampjax.train.memory import out_of_memory_hints
from lampjax.train.phase import LossFunction, Phase
from lampjax.train.placement import Placement
from lampjax.train.predict import check_registry
from lampjax.train.single import SingleSteps, lower_step
from lampjax.train.state import TrainState, check_state
from lampjax.train.step.step import EvaluationInputs, TrainingStep


class Trainer:
    """Trains a model, given a loss function and an optax optimizer.

    Make a state with `init`, and train it with `fit`, or one batch at a time with `step`. A step is
    one batch, also under `accumulate`. Its random keys derive from `state.key` and `state.step`.

    A step changes nothing, and raises an error that names the cause, if an index is out of range or
    if the loss, a gradient, a Buffer, a new weight or one of the optimizer's moments is not finite.

    Args:
        loss: A function `loss(params, *batch)`, where `params` is a [`Scope`][lj.Scope] and the
            batch is JAX arrays. It returns a mean over the batch, or `(mean, metrics)` with a dict
            of scalars and `lj.metrics`. The metric `"weight"`, if there is one, is the batch's
            weight in a mean over batches. To train with several optimizers, pass a list of
            [`lj.Phase`][lj.Phase] instead, which each step runs in order.
        optimizer: An optax optimizer, such as `optax.adam(1e-3)`. Leave it out with phases, since
            each phase has its own.
        accumulate: The number of batches whose gradients are averaged for one update. `fit` also
            makes an update from the batches that are left at the end of an epoch.
        precision: `"bfloat16"` or `"float16"` computes in that dtype, while the weights and the
            optimizer's state stay float32. With `"float16"` the loss is scaled, and a step whose
            gradient overflows is skipped. None and `"float32"` compute in the weights' dtype.
        ema: The decay of an exponential moving average of the weights, in `[0, 1)`. The average is
            `state.ema`, and starts from the initial weights. None keeps no average.
        ema_warmup: Whether to limit that decay to `(1 + n) / (10 + n)` after `n` updates, so that
            the average soon forgets the initial weights.
        mesh: A `jax.sharding.Mesh`, over whose devices each batch is split, or an
            [`lj.Sharding`][lj.Sharding], which also has rules for splitting weights by name. None
            uses no mesh.
        shard_params: Whether to split each weight and its optimizer state over the mesh too, along
            the longest axis that divides by the number of devices. A weight with no such axis is
            copied to every device.

    Raises:
        TypeError: If `loss` is neither a function with an optimizer nor a list of phases without
            one.
        ValueError: If an option is out of range, two phases share a name, `ema_warmup` is given
            without `ema`, or `shard_params` without `mesh`.

    Examples:
        >>> trainer = lj.Trainer(lambda p, y: lj.mse_loss(p["w"], y), optax.sgd(0.25))
        >>> state = trainer.init(lj.Registry({"w": [0.0]}), jax.random.key(0))
        >>> state, history = trainer.fit(state, [([4.0],)], epochs=3, progress=False)
        >>> history["loss"], state.params["w"].item()
        ([16.0, 4.0, 1.0], 3.5)
    """

    def __init__(
        self,
        loss: LossFunction | Sequence[Phase],
        optimizer: optax.GradientTransformation | None = None,
        *,
        accumulate: int = 1,
        precision: DTypeLike | None = None,
        ema: float | None = None,
        ema_warmup: bool = False,
        mesh: MeshLike | None = None,
        shard_params: bool = False,
    ) -> None:
        if ema is not None and not 0 <= ema < 1:
            raise ValueError(f"ema is a decay in [0, 1), such as 0.999, but got {ema}.")
        if ema_warmup and ema is None:
            raise ValueError("ema_warmup needs the decay to warm up to: ema=0.999, say.")
        self._step = TrainingStep(
            _phases(loss, optimizer),
            isinstance(loss, list | tuple),
            at_least("accumulate", accumulate, 1),
            _compute_dtype(precision),
            ema,
            bool(ema_warmup),
        )
        self._placement = Placement.on(mesh, shard_params)
        self._cache = TrainerCache()
        self._state_builder = StateBuilder(self._step, self._cache.programs)
        self._single = SingleSteps(self._step, self._cache.programs, self._cache.reported_unused)

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The phases that each step runs, in order. A single loss is one phase, named "loss"."""
        return self._step.phases

    @property
    def loss(self) -> Any:
        """The loss function or, with phases, a dict of their loss functions by phase name."""
        return self._step.per_phase(lambda phase: phase.loss)

    @property
    def optimizer(self) -> Any:
        """The optax optimizer or, with phases, a dict of their optimizers by phase name."""
        return self._step.per_phase(lambda phase: phase.optimizer.optax)

    @property
    def unfinished(self) -> Unfinished | None:
        """The `(state, history)` that the last `fit` reached, if an error or Ctrl-C ended it.

        It is None otherwise. Pass the state to `fit` to continue. Under `monitor` or `patience`,
        `trainer.unfinished.best` is the best state so far.
        """
        return self._cache.unfinished

    @contextlib.contextmanager
    def _placed(self, params: Registry, strict: bool = True) -> Iterator[Placement]:
        """Enters this Trainer's mesh, and yields the Placement for these params."""
        with in_place_of_ambient(self._placement.mesh):
            yield self._placement.for_params(params, strict)

    def init(
        self, params: Registry, key: KeyArray, *, carry: TrainState | None = None
    ) -> TrainState:
        """Makes the state that training starts from.

        Args:
            params: The model's weights and Buffers, as from `model.init(key)`. The optimizer's
                state covers the entries that are not frozen.
            key: The random key from which every step's keys are derived.
            carry: An earlier state to continue from. The new state keeps its step, epoch, position
                in the data, moving average and schedules, and the optimizer's moments for the
                entries that both states train. Use this to freeze or unfreeze weights during
                training. An entry that starts training late moves as under a fresh optimizer, at
                the schedule's present rate. None starts at step 0.

        Returns:
            A [`TrainState`][lj.TrainState] on this Trainer's devices.

        Raises:
            TypeError: If `params` is not a Registry, or a trainable weight is in half precision.
            ValueError: If no entry is trainable, if `carry` comes from another optimizer or from
                the middle of an accumulation, or if the optimizer needs a loop of your own:
                `optax.lookahead`, `contrib.sam`, `contrib.sophia`, `contrib.dpsgd`, or
                `optax.masked` alone, which would add raw gradients to the other weights.

        Examples:
            >>> trainer = lj.Trainer(lambda p: (p["w"] ** 2).sum(), optax.sgd(0.25))
            >>> trainer.init(lj.Registry({"w": [1.0]}), jax.random.key(0))
            TrainState(step=0, epoch=0, 1 entries)
        """
        check_registry(params, "trainer.init")
        with self._placed(params) as placement:
            state = self._state_builder.fresh(params, check_key(key), placement)
            if carry is not None:
                state = self._state_builder.carried(state, carry, placement)
        return self._placement.on_callers_mesh(state)

    def step(
        self, state: TrainState, *batch: PyTree, donate: bool = False
    ) -> tuple[TrainState, Any]:
        """Trains on one batch, for use in a loop of your own.

        The loss is traced once for each shape of batch. A later change to its code or its globals
        takes effect only after the next `fit` or `evaluate`. Inside a JAX transform, a step that
        fails cannot raise, so it changes nothing and its loss is NaN.

        Args:
            state: The state to train from.
            *batch: The loss's arguments after `params`: arrays, or pytrees of arrays.
            donate: Whether the new state may reuse the memory of `state`, which can then no longer
                be read.

        Returns:
            The new state, and the scalar loss before the update. With phases, the loss is a dict by
            phase name, with NaN for a phase that did not run in this step.

        Raises:
            NonFiniteError: If the loss, a gradient, a Buffer or the update is not finite. The
                error's `.state` is the state before the step.
            IndexError: If the loss uses an index that is out of range.
            ValueError: If `state` was donated, or was made for another optimizer or other options.
        """
        self._state_builder.check_compatible(state)
        with self._placed(state.params) as placement, out_of_memory_hints(donate):
            state = self._state_builder.with_own_settings(state)
            new, values = self._single(state, batch, placement, donate)
        return self._placement.on_callers_mesh(new), values

    def lower(self, state: TrainState, *batch: PyTree) -> jax.stages.Lowered:
        """Lowers one training step without running it, so that you can inspect its cost.

        The step is the one that `fit` would run. Arrays may be `jax.ShapeDtypeStruct`s, so that
        nothing is allocated. Their shardings, or the Trainer's mesh, may name devices that this
        machine does not have, and the step is then lowered for those devices.

        Args:
            state: A state, or its shapes from `jax.eval_shape`.
            *batch: The loss's arguments after `params`, or their shapes.

        Returns:
            A `jax.stages.Lowered`. Call `.compile()` on it to see the step's memory or its kernels.
            It is only for inspection: to train, call `step` or `fit`.

        Examples:
            >>> trainer = lj.Trainer(lambda p, y: lj.mse_loss(p["w"], y), optax.adam(0.1))
            >>> start = lambda key: trainer.init(lj.Registry({"w": jnp.zeros(10**9)}), key)
            >>> state = jax.eval_shape(start, jax.random.key(0))
            >>> lowered = trainer.lower(state, jax.ShapeDtypeStruct((10**9,), "float32"))
            >>> lowered.compile().memory_analysis().argument_size_in_bytes // 10**9
            16
        """
        self._state_builder.check_compatible(state, needs_values=False)
        with self._placed(state.params) as placement:
            return lower_step(self._step, state, batch, placement)

    def fit(
        self,
        state: TrainState,
        batches: Iterable[PyTree],
        *,
        epochs: int = 1,
        steps: int | None = None,
        validation: Iterable[PyTree] | None = None,
        validate_every: int | None = None,
        patience: int | None = None,
        monitor: str | None = None,
        mode: Mode | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        callbacks: Iterable[Callback] = (),
        on_epoch: Callable[[TrainState, History], object] | None = None,
        progress: bool = True,
        donate: bool = False,
    ) -> tuple[TrainState, History]:
        """Trains for a number of epochs or steps, with validation, callbacks and checkpoints.

        Training is divided into *rounds*. A round is an epoch, or `validate_every` steps. After
        each round, and after a last partial one, `validation` is evaluated and the History gains a
        value of each metric. The result equals that of the same `step` calls, to rounding.

        A state from the middle of an epoch continues at its next batch, if it is given data of the
        same length. So two calls with `steps=5` equal one call with `steps=10`.

        If an error or Ctrl-C ends the call, the work so far is kept in the exception's `.state`,
        `.history` and `.best`, and in `trainer.unfinished`.

        Args:
            state: The state to start from, as from `init` or an earlier `fit`.
            batches: The training data: `lj.data.Batches`, `lj.data.Buckets`, a PyTorch DataLoader
                or any other iterable. Each batch is a tuple of the loss's arguments after `params`,
                or a Mapping, which is passed as one argument.
            epochs: The number of passes over `batches`, counted from `state`. The rest of an
                unfinished epoch counts as one.
            steps: The number of batches to train on, counted from `state`, through as many epochs
                as that takes. Give it instead of `epochs`.
            validation: Batches to evaluate after each round, in inference mode and with one fixed
                key. Their metrics are named `"val_loss"` and so on.
            validate_every: A round ends whenever `state.step` is a multiple of this. None makes
                each epoch a round.
            patience: Training stops after this many values of `monitor` in a row that are no better
                than the best. None never stops early.
            monitor: The name of a metric, such as `"val_f1"`. The state with its best value is
                returned. The default is `"val_loss"` if `patience` is given. Otherwise nothing is
                monitored, and the last state is returned.
            mode: `"min"` or `"max"`: whether a lower or a higher `monitor` is better. It can be
                left out for a loss, a name that ends in "loss", or a metric that knows its
                direction.
            checkpoint: A folder to save checkpoints in. After a crash, the same call resumes from
                the last save. None saves nothing.
            checkpoint_every: Saves whenever `state.step` is a multiple of this. None saves after
                each round, unless that would take over a twentieth of the time, and every ten
                minutes within a long round. Either way, `fit` also saves at the end, and on an
                error, Ctrl-C or SIGTERM.
            callbacks: Logs and other [`Callback`][lj.callbacks.Callback]s, which are called in this
                order.
            on_epoch: A function `on_epoch(state, history)` to call after each epoch and its
                validation. It gets a copy of the state. It may return a dict of metrics for the
                History, or `lj.callbacks.STOP` to end the run.
            progress: Whether to show progress: a bar in a terminal, an occasional line in a log
                file, or live curves in a notebook.
            donate: By default `state` is copied, and stays valid. With True, training takes over
                its memory, so that a large model is held only once. Only its frozen entries can
                then still be read.

        Returns:
            The last state, or the best one under `monitor` or `patience`, and the
            [`History`][lj.History] of this call.

        Raises:
            NonFiniteError: If a step's loss, gradient, Buffers or update are not finite. The
                message gives the step, the row of the data if that is the cause, and the op, layer
                and line.
            IndexError: If the loss uses an index that is out of range.
            KeyError: If `monitor` names no metric.
            ValueError: If `batches` is empty, or is an iterator that is needed for a second epoch;
                if `state` was donated, or was made for another optimizer or other options; if the
                loss draws from `np.random`, or a callback changes a global that the loss reads; or
                if the `checkpoint` folder belongs to another run.
            OSError: If a checkpoint cannot be written or read.
        """
        if mode not in ("min", "max", None):
            raise ValueError(f"mode is 'min' or 'max', but got {mode!r}.")
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor is the name of a metric, but got {monitor!r}.")
        if checkpoint_every is not None and checkpoint is None:
            raise ValueError("checkpoint_every needs a folder to save in: checkpoint=.")
        if not (on_epoch is None or callable(on_epoch)):
            raise TypeError(f"on_epoch is a function (state, history), but got {on_epoch!r}.")
        options = FitOptions(
            batches,
            *_checked_length(epochs, steps),
            validation,
            _period("validate_every", validate_every),
            "val_loss" if monitor is None and patience is not None else monitor,
            mode,
            patience,
            checkpoint,
            _period("checkpoint_every", checkpoint_every),
            # A checkpoint identifies callbacks by their indices. A placeholder for a missing
            # `on_epoch` keeps the indices of the others the same.
            (Callback() if on_epoch is None else OnEpoch(on_epoch), *_callbacks(callbacks)),
            progress,
            bool(donate),
        )
        self._state_builder.check_compatible(state)
        self._single.forget()
        with self._placed(state.params) as placement, out_of_memory_hints(donate):
            start = self._state_builder.with_own_settings(state)
            state, history = Fit(options, state, start, self._step, placement, self._cache).run()
        return self._placement.on_callers_mesh(state), history

    def evaluate(
        self, params: Registry, batches: Iterable[PyTree], *, key: KeyArray | None = None
    ) -> dict[str, Any]:
        """Computes the loss and its metrics over a whole data set, in inference mode.

        It uses the Trainer's precision and mesh. Inside the loss, `params.step` is 0.

        Args:
            params: The weights to evaluate, such as `state.params` or `state.ema`.
            batches: The data, in any form that `fit` takes.
            key: A random key, if the loss draws random numbers even in inference mode.

        Returns:
            A dict with the mean `"loss"`, or each phase's loss under the phase's name, and the
            value of each metric. Values are Python numbers, or NumPy arrays for a metric such as a
            confusion matrix.

        Raises:
            NonFiniteError: If the loss of a batch is not finite.
            IndexError: If the loss uses an index that is out of range.
            ValueError: If `batches` is empty, or if it is unclear how to weight the batches in a
                mean. In that case, return the metric `"weight"` from the loss.

        Examples:
            >>> trainer = lj.Trainer(lambda p, y: lj.mse_loss(p["w"], y), optax.sgd(0.25))
            >>> trainer.evaluate(lj.Registry({"w": [0.0]}), [([1.0],), ([3.0],)])
            {'loss': 5.0}
        """
        check_registry(params, "trainer.evaluate")
        self._single.forget()
        with self._placed(params) as placement:
            key = None if key is None else check_key(key)
            inputs = EvaluationInputs(params, key, jnp.asarray(np.int32(0)))
            loader = Loader(batches, "batches", placement, dict(self._cache.columns))
            with contextlib.closing(loader):
                return Evaluation(self._step, inputs, loader, self._cache.programs).scores(inputs)

    def restore(self, folder: PathLike, *, like: TrainState) -> TrainState:
        """Reads a run's result from its folder of checkpoints: the last state, or the best.

        `fit` resumes by itself, so you need this only to use a saved state elsewhere, or to
        continue a run with other settings.

        Args:
            folder: The folder that was given to `fit` as `checkpoint`.
            like: Any state of the same model, frozen flags and optimizer, such as one from `init`.
                Its shapes from `jax.eval_shape` are enough.

        Returns:
            The state that `fit` returned, or the newest state of an unfinished call. It is on this
            Trainer's devices, however many devices wrote it.

        Raises:
            FileNotFoundError: If the folder has no checkpoint.
            ValueError: If the saved state differs in structure from `like`, in which case the
                message lists every difference, or if all the checkpoints are damaged.
        """
        check_state(like)
        if isinstance(like.key, jax.ShapeDtypeStruct):  # Only the key's dtype is read.
            like = like.replace(key=jnp.zeros((), like.key.dtype))
        with self._placed(like.params, strict=False) as placement:
            state = restore(CheckpointFolder(folder, placement.processes), like, placement)
        return placement.on_callers_mesh(state)


def count_updates(
    batches: Iterable[PyTree], *, epochs: int = 1, steps: int | None = None, accumulate: int = 1
) -> int:
    """Counts the optimizer updates that `fit` will make, which is the length for a schedule.

    The count is for a call that starts at the beginning of an epoch.

    Args:
        batches: The batches that `fit` will get. Only their `len()` is read.
        epochs: The number of epochs that `fit` will run.
        steps: The number of batches that `fit` will train on, instead of `epochs`.
        accumulate: The Trainer's `accumulate`. Batches that are left at the end of an epoch make an
            update of their own.

    Returns:
        The number of updates.

    Raises:
        TypeError: If the count depends on the number of batches, and `batches` has no `len()`.
        ValueError: If `batches` is empty, or both `epochs` and `steps` are given.

    Examples:
        >>> lj.count_updates(lj.data.Batches(np.ones(50), size=10), epochs=3, accumulate=2)
        9
    """
    _, steps = _checked_length(epochs, steps)
    accumulate, length = at_least("accumulate", accumulate, 1), length_of(batches)
    if length == 0:
        raise ValueError("batches is empty.")
    if length is None:
        if steps is None or (accumulate > 1 and not isinstance(batches, Iterator)):
            raise TypeError(
                f"the updates depend on the number of batches, and this {type(batches).__name__} "
                "has no len(). Give it one, or pass steps= with an endless iterator."
            )
        return steps // accumulate
    whole, rest = (epochs, 0) if steps is None else divmod(steps, length)
    # Round up for each whole epoch, because its leftover batches make one extra update.
    return whole * -(-length // accumulate) + rest // accumulate


def _checked_length(epochs: int, steps: int | None) -> tuple[int | None, int | None]:
    """Validates `epochs` and `steps`, and returns them with None for the one that is not used."""
    if steps is None:
        return at_least("epochs", epochs, 0), None
    if epochs != 1:
        raise ValueError(f"give epochs or steps, not both; got {epochs} and {steps}.")
    return None, at_least("steps", steps, 0)


def _phases(loss: Any, optimizer: Any) -> tuple[Phase, ...]:
    if not isinstance(loss, list | tuple):
        return (Phase("loss", loss, optimizer),)
    if not loss or optimizer is not None or not all(isinstance(x, Phase) for x in loss):
        raise TypeError("give a loss and an optimizer, or a list of lj.Phase, which has them both.")
    names = [phase.name for phase in loss]
    if len(set(names)) < len(names):
        raise ValueError(f"each phase needs a name of its own, but they are {names}.")
    return tuple(loss)


def _compute_dtype(precision: DTypeLike | None) -> str | None:
    """The name of the dtype to compute in, or None to compute in the weights' own dtype."""
    name = (
        precision if precision is None or isinstance(precision, str) else jnp.dtype(precision).name
    )
    if name not in (None, "float32", "bfloat16", "float16"):
        raise ValueError(f'precision is "bfloat16", "float16" or None, but got {precision!r}.')
    return None if name == "float32" else name


def _period(name: str, steps: int | None) -> int | None:
    return None if steps is None else at_least(name, steps, 1)


def _callbacks(given: Iterable[Callback]) -> tuple[Callback, ...]:
    callbacks = tuple(given) if isinstance(given, Iterable) else (given,)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks is a list of lj.callbacks, but has {callback!r}. For a function, use "
                "lj.callbacks.Every(steps, fn) or on_epoch=fn."
            )
        _period("a callback's every", callback.every)
    return callbacks
