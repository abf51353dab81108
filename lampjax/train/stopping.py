"""Early stopping."""

import dataclasses
import math
from collections.abc import Mapping

from lampjax.core.errors import did_you_mean
from lampjax.core.shapes import at_least


@dataclasses.dataclass(frozen=True)
class Stopping:
    """Stops once `monitor` has not improved for `patience` epochs."""

    patience: int
    monitor: str
    mode: str

    def __post_init__(self) -> None:
        at_least("patience", self.patience, 0)

    def check(self, scores: Mapping[str, float]) -> None:
        if self.monitor not in scores:
            hint = did_you_mean(self.monitor, scores)
            raise KeyError(f"monitor is {self.monitor!r}, but an epoch has {list(scores)}.{hint}")

    def best_epoch(self, values: list[float]) -> int:
        """The first epoch with the best value. NaN is worse than any number."""
        sign = 1 if self.mode == "min" else -1
        costs = [math.inf if math.isnan(value) else sign * value for value in values]
        return costs.index(min(costs))

    def is_over(self, values: list[float]) -> bool:
        return bool(values) and len(values) - 1 - self.best_epoch(values) >= max(self.patience, 1)
