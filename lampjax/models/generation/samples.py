"""What the host knows of each text that it was asked for."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt


class Completion(NamedTuple):
    """One result of [`complete`][lj.models.Decoder.complete].

    Attributes:
        tokens: The new tokens, up to and including the token or the sequence that stopped them.
        log_probs: The model's log-probability of each, before any temperature, penalty or filter.
        stopped: True if the text came to a stop token or sequence, and False if it reached
            `max_new_tokens`.
    """

    tokens: npt.NDArray[np.int32]
    log_probs: npt.NDArray[np.floating[Any]]
    stopped: bool


@dataclasses.dataclass(eq=False)
class Sample:
    #: Its place among the results, and that of its prompt among the prompts.
    number: int
    prompt_number: int
    prompt: npt.NDArray[np.int32]
    #: How many new tokens it may have.
    limit: int
    #: The new tokens so far.
    tokens: npt.NDArray[np.int32] = dataclasses.field(default_factory=lambda: np.zeros(0, "int32"))
    log_probs: npt.NDArray[Any] = dataclasses.field(default_factory=lambda: np.zeros(0, "float32"))
    #: None until it is finished.
    result: Completion | None = None

    @property
    def text(self) -> npt.NDArray[np.int32]:
        return np.concatenate([self.prompt, self.tokens])

    def repeating_last(self, places: Any) -> Any:
        """Its new tokens at `places`, where those beyond the end have the last token."""
        return self.tokens[np.minimum(places, len(self.tokens) - 1)]

    def finish(self, stopped: bool) -> None:
        self.result = Completion(self.tokens, self.log_probs, stopped)
