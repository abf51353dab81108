"""A function that is called every so many steps."""

from collections.abc import Callable
from typing import Any

from lampjax.core.shapes import at_least
from lampjax.train import History, TrainState
from lampjax.train.callback import Answer, Callback, Run


class Every(Callback):
    """Calls `fn(state, history)` whenever `state.step` reaches a multiple of `steps`.

    A dict that it returns joins the History, and `STOP` ends the run.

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
        return self.fn(run.state, run.history)
