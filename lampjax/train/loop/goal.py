"""How long a call of `fit` trains."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from lampjax.core.shapes import at_least
from lampjax.train.loop.record import Record
from lampjax.train.loop.runner import ALL
from lampjax.train.loop.source import length_of


def checked_length(epochs: int, steps: int | None) -> tuple[int | None, int | None]:
    """The epochs and the steps, of which one is None."""
    if steps is None:
        return at_least("epochs", epochs, 0), None
    if epochs != 1:
        raise ValueError(f"give epochs or steps, not both; got {epochs} and {steps}.")
    return None, at_least("steps", steps, 0)


@dataclasses.dataclass(frozen=True)
class Goal:
    epochs: int | None
    steps: int | None
    first_epoch: int
    first_position: int

    def steps_left(self, record: Record) -> int:
        """0 once it is reached, and less beyond it."""
        if self.epochs is None:
            return (self.steps or 0) - record.steps
        left = self.first_epoch + self.epochs - record.epoch
        return ALL if left > 0 else left - bool(record.position and record.steps)

    def total_steps(self, length: int | None) -> int | None:
        if self.epochs is None or length is None:
            return self.steps
        return max(0, self.epochs * length - self.first_position)

    def label(self, record: Record) -> str:
        number = record.epoch - self.first_epoch + bool(record.position)
        return f"epoch {max(1, number)}" + (f"/{self.epochs}" if self.epochs else "")


def count_updates(
    batches: Iterable[Any], *, epochs: int = 1, steps: int | None = None, accumulate: int = 1
) -> int:
    """How many updates `fit` makes from the top of an epoch, which is what a schedule counts.

    >>> lj.count_updates(lj.data.Batches(np.ones(50), size=10), epochs=3, accumulate=2)
    9
    """
    _, steps = checked_length(epochs, steps)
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
    # What an epoch leaves over makes an update of its own.
    return whole * -(-length // accumulate) + rest // accumulate
