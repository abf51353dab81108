"""A callback that calls the user's function at a fixed interval of steps."""

from collections.abc import Callable
from typing import Any

from lampjax.core.shapes import at_least
from lampjax.train import History, TrainState
from lampjax.train.callback import Answer, Callback, Run


class Every(Callback):
    """A callback that calls a function whenever `state.step` reaches a multiple of `steps`.

    After a run is resumed, the function is called again for the steps since the last checkpoint.
    With several processes, it is called in all of them.

    Args:
        steps: The number of steps between calls.
        fn: A function `fn(state, history)`, which gets a copy of the state. It may return a dict of
            metrics, which join the History, or `STOP`, which ends the run as if it had reached its
            length.

    Examples:
        >>> trainer = lj.Trainer(lambda p: p["w"], optax.sgd(1.0))
        >>> state = trainer.init(lj.Registry({"w": 0.0}), jax.random.key(0))
        >>> watch = lj.callbacks.Every(2, lambda state, history: {"w": state.params["w"]})
        >>> trainer.fit(state, [()] * 5, callbacks=[watch], progress=False)[1]["w"]
        [-2.0, -4.0]
    """

    def __init__(self, steps: int, fn: Callable[[TrainState, History], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"Every takes the steps and then a function, but got {fn!r}.")
        self.every, self.fn = at_least("steps", steps, 1), fn

    def on_steps(self, run: Run) -> Answer:
        """Calls the function. `fit` calls this method at the interval.

        Args:
            run: The current call of `fit`.

        Returns:
            What the function returned.
        """
        return self.fn(run.state, run.history)
