"""How a checkpoint generates: its settings, and the tokens it ends with, forces and suppresses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Rules(NamedTuple):
    stop_ids: tuple[int, ...] = ()
    #: Tokens that are never generated, and tokens that are never the first unforced token.
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    #: The token that is forced after a one-token prompt, and the token that is forced at the limit.
    first_id: int | None = None
    last_id: int | None = None
    #: The tokens after an encoder-decoder's start token. None means the likeliest of `languages`.
    opening: tuple[int | None, ...] = ()
    languages: tuple[int, ...] = ()
    #: (name, value) for each option of generation that the checkpoint sets.
    defaults: tuple[tuple[str, Any], ...] = ()
    #: The checkpoint's settings that would change its tokens, and that lampjax does not implement.
    unimplemented: tuple[str, ...] = ()

    def applied(self, scores: Array, count: Array, is_last: Array, is_alone: Array) -> Array:
        """The scores (rows, vocabulary), after forcing and suppressing tokens.

        The other arguments are (rows, 1): how many new tokens a row has, whether its next token
        must be its last, and whether its prompt is a single token.
        """
        tokens = jnp.arange(scores.shape[1])[None]
        is_forced = is_alone & (self.first_id is not None)
        for token, now in ((self.first_id, is_forced & (count == 0)), (self.last_id, is_last)):
            if token is not None:
                scores = jnp.where(now, jnp.where(tokens == token, 0, -jnp.inf), scores)
        for ids, when in ((self.suppressed, True), (self.suppressed_first, count == is_forced)):
            if ids:
                size = scores.shape[1]
                known = jnp.array([i for i in ids if -size <= i < size], int)
                listed = jnp.zeros(tokens.shape, bool).at[0, known].set(True)
                scores = jnp.where(when & listed, -jnp.inf, scores)
        return scores
