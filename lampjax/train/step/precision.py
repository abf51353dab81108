"""Mixed precision: which dtypes there are, and the loss scale that float16 needs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lampjax.core.convert import is_half
from lampjax.params import Registry

_GROW_AFTER = 2000
_LARGEST_SCALE = 2.0**24


def compute_dtype(precision: Any) -> str | None:
    """The name of the dtype to compute in, or None for that of the weights."""
    name = (
        precision if precision is None or isinstance(precision, str) else jnp.dtype(precision).name
    )
    if name not in (None, "float32", "bfloat16", "float16"):
        raise ValueError(f'precision is "bfloat16", "float16" or None, but got {precision!r}.')
    return None if name == "float32" else name


def check_master_weights(weights: Registry) -> None:
    for name, x in weights.arrays().items():
        if is_half(x.dtype):
            raise TypeError(
                f"{name} is {x.dtype}, in which small updates round to nothing. Train "
                f'params.astype("float32") with Trainer(..., precision="{x.dtype}").'
            )


class LossScale(NamedTuple):
    """The loss is multiplied by `scale`, so that small gradients survive in float16."""

    scale: jax.Array
    #: Steps since the scale last changed.
    streak: jax.Array
    #: Steps skipped because their gradients overflowed.
    skipped: jax.Array

    @staticmethod
    def start() -> "LossScale":
        return LossScale(jnp.float32(2.0**15), jnp.int32(0), jnp.int32(0))

    @property
    def can_shrink(self) -> jax.Array:
        """Whether the scale may be to blame for a non-finite gradient."""
        return self.scale > 1

    def after(self, overflowed: jax.Array) -> "LossScale":
        grow = self.streak + 1 >= _GROW_AFTER
        factor = jnp.where(overflowed, 0.5, jnp.where(grow, 2.0, 1.0)).astype(self.scale.dtype)
        return LossScale(
            jnp.minimum(self.scale * factor, _LARGEST_SCALE),
            jnp.where(overflowed | grow, 0, self.streak + 1),
            self.skipped + overflowed,
        )
