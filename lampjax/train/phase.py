"""A phase: one loss and optimizer among several that share a step."""

from collections.abc import Callable, Sequence
from typing import Any

import optax

from lampjax.core.shapes import at_least
from lampjax.core.tracing.visitor import Replayed
from lampjax.params import Registry
from lampjax.params.globs import matches, matching
from lampjax.train.optim.optimizer import Optimizer


class Phase:
    """One part of each step: `optimizer` lowers `loss` by moving the entries that `trains` matches.

    It runs in the steps whose number, counted from 0, divides by `every`. The History has its loss
    under `name`.

    >>> up = lj.Phase("up", lambda p: -p["a"], optax.sgd(1.0), trains="a")
    >>> follow = lj.Phase("follow", lambda p: (p["b"] - p["a"]) ** 2, optax.sgd(0.5), trains="b")
    >>> trainer = lj.Trainer([up, follow])
    >>> state, _ = trainer.step(trainer.init(lj.Registry({"a": 0.0, "b": 0.0}), jax.random.key(0)))
    >>> state.params["b"].item()
    1.0
    """

    #: While the Trainer runs it: `call_loss` of this phase, which keeps its trace.
    traced_loss: Replayed | None = None

    def __init__(
        self,
        name: str,
        loss: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        *,
        trains: str | Sequence[str] = "*",
        every: int = 1,
    ) -> None:
        if not isinstance(name, str) or name in ("", "step", "weight") or name.startswith("val_"):
            raise ValueError(
                f"a phase needs a name other than 'step', 'weight' and 'val_...', but has {name!r}."
            )
        if not callable(loss):
            raise TypeError(f"loss must be a function (params, *batch), not {type(loss).__name__}.")
        self.name, self.loss, self.optimizer = name, loss, Optimizer(optimizer)
        self.trains = (trains,) if isinstance(trains, str) else tuple(trains)
        self.every = at_least("every", every, 1)

    def weights_of(self, weights: Registry) -> Registry:
        """Those of the trainable entries that it trains. A pattern may match only frozen ones."""
        if self.trains == ("*",):
            return weights
        return weights.select(*(n for n in weights if any(matches(n, g) for g in self.trains)))

    def check(self, params: Registry) -> None:
        try:
            names = matching(self.trains, params)
        except (KeyError, TypeError) as error:
            raise type(error)(f"the phase {self.name!r} trains nothing: {error.args[0]}") from None
        if not any(params.entry(name).trainable for name in names):
            raise ValueError(
                f"the phase {self.name!r} trains nothing: all that {list(self.trains)} matches is "
                "frozen or a Buffer."
            )

    def __repr__(self) -> str:
        return f"Phase({self.name!r}, trains={list(self.trains)}, every={self.every})"
