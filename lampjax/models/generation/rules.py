"""The tokens that a checkpoint ends with, forces and suppresses."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Rules(NamedTuple):
    stop_ids: tuple[int, ...] = ()
    #: These are never generated, and the next never as the first free choice.
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    #: The token that must follow a prompt of one, and the one that must fill the last place.
    first_id: int | None = None
    last_id: int | None = None
    #: What an encoder-decoder puts after its start token. None is the likeliest of the `languages`.
    opening: tuple[int | None, ...] = ()
    languages: tuple[int, ...] = ()

    def applied(self, scores: Array, step: Array, is_last: Array, is_alone: Array) -> Array:
        """scores (rows, vocabulary) for new token `step`. Some rows' prompts are a token alone."""
        tokens = jnp.arange(scores.shape[1])[None]
        is_forced = is_alone[:, None] & (self.first_id is not None)
        for token, now in ((self.first_id, is_forced & (step == 0)), (self.last_id, is_last)):
            if token is not None:
                scores = jnp.where(now, jnp.where(tokens == token, 0, -jnp.inf), scores)
        for ids, when in ((self.suppressed, True), (self.suppressed_first, step == is_forced)):
            if ids:
                size = scores.shape[1]
                known = jnp.array([i for i in ids if -size <= i < size], int)
                listed = jnp.zeros(tokens.shape, bool).at[0, known].set(True)
                scores = jnp.where(when & listed, -jnp.inf, scores)
        return scores
