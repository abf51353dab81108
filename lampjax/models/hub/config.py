"""Reading a published config so that no option goes unnoticed."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

# A model is built before its weights are read, so without these limits a corrupt layer or label
# count in the config could make loading hang.
MAX_LAYERS, _MAX_LABELS = 1000, 10**7


class Config:
    """The options in one JSON file, with a record of the keys that have not been read yet.

    `finish` raises for any unread key that is not known to be harmless.
    """

    def __init__(self, where: str, options: Mapping[str, Any]) -> None:
        self.where, self.options, self.unread = where, options, set(options)
        #: The constructor's arguments that earlier options have read, which later options may use.
        self.arguments: dict[str, Any] = {}
        self._parts: list[Config] = []

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return self.options.get(name, default)

    def choice(self, name: str, *implemented: Any) -> Any:
        """Reads an option that must have one of the `implemented` values, by default the first."""
        if (value := self.get(name, implemented[0])) not in implemented:
            choices = " or ".join(map(repr, implemented))
            raise ValueError(
                f"{self.where} sets {name} to {value!r}, which lampjax does not implement. "
                f"It must be {choices}."
            )
        return value

    def size(self, name: str, default: int | None, maximum: float = math.inf) -> Any:
        """A positive integer. Null stands for the default."""
        if (value := self.get(name)) is None:
            return default
        if not _is_size(value):
            self.malformed(name, "a positive integer")
        if value > maximum:
            self.malformed(name, f"at most {maximum:,}")
        return value

    def sizes(self, name: str, default: list[int] | None, maximum: float = math.inf) -> list[int]:
        value = self.get(name, default)
        if not isinstance(value, list) or not all(map(_is_size, value)):
            self.malformed(name, "a list of positive integers")
        if sum(value) > maximum:
            self.malformed(name, f"at most {maximum:,} in all")
        return value

    def number(self, name: str, default: float | None, maximum: float = math.inf) -> Any:
        """A float of at least 0. Null stands for the default."""
        if (value := self.get(name)) is None:
            return default
        if type(value) not in (int, float) or not 0 <= value <= maximum or math.isinf(value):
            self.malformed(name, f"a number from 0 to {maximum}")
        return float(value)

    def ids(self, name: str) -> tuple[int, ...]:
        """Reads token ids, which the config may give as one id, a list or null."""
        value = self.get(name)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int for token in ids):
            self.malformed(name, "a token's id, or a list of them")
        return tuple(ids)

    def labels(self) -> list[str]:
        """The names of the classes, in order."""
        if (names := self.get("id2label")) is None:
            return [f"LABEL_{i}" for i in range(self.size("num_labels", 2, _MAX_LABELS))]
        if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
            self.malformed("id2label", "a name for each class from 0")
        return [str(names[str(i)]) for i in range(len(names))]

    def inside(self, name: str) -> "Config":
        """The options nested under `name`. The caller must call their `finish` separately."""
        if not isinstance(value := self.get(name) or {}, dict):
            self.malformed(name, "a JSON object")
        return Config(f"{self.where}: {name}", value)

    def part(self, name: str) -> "Config":
        """The options nested under `name`, which this config's `finish` also checks."""
        self._parts.append(self.inside(name))
        return self._parts[-1]

    def finish(
        self, harmless: Collection[str] = (), ignore_options: Collection[str] | None = None
    ) -> None:
        """Raises for the keys that were not read, unless they are `harmless` or ignored.

        If `ignore_options` is not None, the error also suggests that argument as the repair.
        """
        for part in self._parts:
            part.finish(harmless, ignore_options)
        ignored = {ignore_options} if isinstance(ignore_options, str) else set(ignore_options or ())
        if unknown := sorted(self.unread - set(harmless) - ignored):
            found = ", ".join(f"{name}={self.options[name]!r:.60}" for name in unknown)
            repair = (
                f" If they do not change what the model computes, pass ignore_options={unknown}."
            )
            raise ValueError(
                f"{self.where} has options that lampjax does not implement: {found}."
                + ("" if ignore_options is None else repair)
            )

    def malformed(self, name: str, expected: str) -> NoReturn:
        value = self.options.get(name)
        raise ValueError(f"{self.where}: {name} must be {expected} but is {value!r:.60}.")


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0
