"""The host's record of each text that is being generated, and its final result."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lampjax.core.types import NumpyArray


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
    """One text to generate. A prompt has several if `complete` is given `n`."""

    #: The sample's index among the results, and its prompt's index among the prompts.
    number: int
    prompt_number: int
    prompt: npt.NDArray[np.int32]
    #: The maximum number of new tokens.
    limit: int
    #: The new tokens so far.
    tokens: npt.NDArray[np.int32] = dataclasses.field(default_factory=lambda: np.zeros(0, "int32"))
    log_probs: NumpyArray = dataclasses.field(default_factory=lambda: np.zeros(0, "float32"))
    #: None until the sample is finished.
    result: Completion | None = None

    @property
    def text(self) -> npt.NDArray[np.int32]:
        return np.concatenate([self.prompt, self.tokens])

    def repeating_last(self, places: Any) -> Any:
        """The new tokens at the indices `places`. An index past the end gives the last token."""
        return self.tokens[np.minimum(places, len(self.tokens) - 1)]

    def finish(self, stopped: bool) -> None:
        self.result = Completion(self.tokens, self.log_probs, stopped)
