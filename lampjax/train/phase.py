"""A phase: one loss and optimizer among several that share a step."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import optax

from lampjax.core.shapes import at_least
from lampjax.core.tracing.visitor import Replayed
from lampjax.params import Registry
from lampjax.params.globs import matches, matching
from lampjax.train.optim.optimizer import Optimizer

#: `loss(params, *batch)`, which returns a scalar or `(scalar, metrics)`.
LossFunction: TypeAlias = Callable[..., Any]


class Phase:
    """One loss with its own optimizer, for a Trainer that has several, as for a GAN.

    Each step runs the Trainer's phases in order, on the same batch, and a phase sees the updates of
    the phases before it. If one phase fails, the whole step is undone.

    Args:
        name: The name of this phase's loss in the History. It cannot be "step" or "weight", or
            start with "val_".
        loss: A function `loss(params, *batch)`, as for [`lj.Trainer`][lj.Trainer].
        optimizer: The optax optimizer that minimises this loss.
        trains: One or more glob patterns, such as `"critic.*"`, for the entries that this phase
            updates. The default is every trainable entry.
        every: The phase runs in the steps whose number, counted from 0, is a multiple of this. In
            other steps its loss is NaN.

    Raises:
        ValueError: If `name` is reserved, or `every` is below 1.
        TypeError: If `loss` is not a function, or `optimizer` is not an optax optimizer.

    Examples:
        >>> up = lj.Phase("up", lambda p: -p["a"], optax.sgd(1.0), trains="a")
        >>> gap = lj.Phase("gap", lambda p: (p["b"] - p["a"]) ** 2, optax.sgd(0.5), trains="b")
        >>> trainer = lj.Trainer([up, gap])
        >>> state = trainer.init(lj.Registry({"a": 0.0, "b": 0.0}), jax.random.key(0))
        >>> state, losses = trainer.step(state)
        >>> state.params["b"].item()
        1.0
    """

    #: `call_loss` for this phase, with its trace cached. It is set only on the copies that
    #: `with_trace_cache` makes.
    traced_loss: Replayed | None = None

    def __init__(
        self,
        name: str,
        loss: LossFunction,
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
        """Selects the entries that this phase trains. Only lampjax calls this.

        Args:
            weights: All the trainable entries. A pattern need not match any of them, since it may
                match only frozen entries.

        Returns:
            The entries of `weights` that `trains` matches.
        """
        if self.trains == ("*",):
            return weights
        return weights.select(*(n for n in weights if any(matches(n, g) for g in self.trains)))

    def check(self, params: Registry) -> None:
        """Checks that this phase has something to train. Only lampjax calls this.

        Args:
            params: All the model's entries.

        Raises:
            KeyError: If a pattern in `trains` matches no entry.
            ValueError: If every entry that `trains` matches is frozen or a Buffer.
        """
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
