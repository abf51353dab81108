"""Wraps an optax optimizer for the Trainer, and rejects those that the Trainer cannot run."""

import functools
import types
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lampjax.params import Registry
from lampjax.params.functions import held_by
from lampjax.train.optim import states
from lampjax.train.optim.states import OptState
from lampjax.train.optim.traced import Hyperparam, TracedUpdate

#: The loss of the same batch at other weights, for a line search.
ValueFunction = Callable[[Registry], jax.Array]
_CONSTANTS = int | float | complex | np.generic | str | jax.Array | np.dtype | type | None


class Optimizer:
    """An optax optimizer, with a cache of its traced updates."""

    def __init__(self, given: optax.GradientTransformation) -> None:
        if not (hasattr(given, "init") and hasattr(given, "update")):
            raise TypeError(f"optimizer must be one such as optax.adam(1e-3), not {given!r}.")
        self.optax = optax.with_extra_args_support(given)
        self._traces: dict[Hashable, TracedUpdate] = {}

    def with_fresh_traces(self) -> "Optimizer":
        """An Optimizer with an empty cache, if it has user code that may have changed.

        An optimizer made only of optax's own code cannot have changed, so it keeps its traces.
        """
        return self if all(map(_is_of_optax, held_by([self.optax]))) else Optimizer(self.optax)

    def init(self, weights: Registry) -> OptState:
        return self.optax.init(weights)

    def update(
        self,
        grads: Registry,
        state: OptState,
        weights: Registry,
        value: jax.Array,
        value_fn: ValueFunction,
        hyperparams: Mapping[Hyperparam, jax.Array],
    ) -> tuple[Registry, OptState]:
        """The updates and the new state. `hyperparams` has arrays to replace constants with."""
        traced = self.traced(weights, state)
        if traced.evaluates_loss:
            return self._update(grads, state, weights, value, value_fn)
        return traced(hyperparams, grads, state, weights, value.astype(float))

    def _update(
        self,
        grads: Registry,
        state: OptState,
        weights: Registry,
        value: jax.Array,
        value_fn: ValueFunction,
    ) -> tuple[Registry, OptState]:
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
        updates, state = self.optax.update(grads, state, weights, **extras)
        for name, x in updates.arrays().items():
            if jnp.ndim(x) and jnp.ndim(x) < weights.arrays()[name].ndim:
                raise ValueError(
                    f"the optimizer turns a gradient of shape {weights.arrays()[name].shape} for "
                    f"{name} into an update of shape {x.shape}, so it seems to want a gradient for "
                    "each example. The Trainer has only their mean. Use a loop of your own."
                )
        return updates, state

    def traced(self, weights: Registry, state: OptState) -> TracedUpdate:
        """The traced update, which is cached by the shapes of the weights and the state."""
        leaves, structure = jax.tree.flatten((weights, state))
        key = structure, *map(jax.typeof, leaves), jnp.result_type(float)
        if key not in self._traces:
            self._traces[key] = TracedUpdate(self._update, weights, state)
        return self._traces[key]

    def check(self, weights: Registry, state: OptState) -> None:
        """Raises if the Trainer cannot use this optimizer. `state` is its initial state."""
        if reason := states.refusal(state):
            raise ValueError(
                f"the Trainer cannot run {reason}. Use it in a loop of your own, with lj.backprop."
            )
        has_moments = {name for _, _, held in states.per_weight(state) for name in held}
        may_be_raw = states.is_masked(state) and len(has_moments) < len(weights)
        if may_be_raw and (raw := self._given_their_gradients(weights)):
            raise ValueError(
                f"the optimizer adds their raw gradients to {', '.join(raw)}, which makes the loss "
                "rise: optax.masked passes on unchanged the gradients outside its mask. To keep "
                "those weights fixed, freeze them: params.freeze(...). To train them with another "
                "optimizer, use optax.partition."
            )

    def _given_their_gradients(self, weights: Registry) -> list[str]:
        """The names of the entries whose update is their raw gradient, as `optax.masked` leaves it.

        To find them, it runs one update with a gradient so small that clipping cannot change it.
        """
        small = 2.0**-30

        def is_raw() -> list[jax.Array]:
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), weights)
            grads = jax.tree.map(lambda x: x + small, zeros)
            loss = jnp.zeros(())
            updates, _ = self._update(grads, self.init(zeros), zeros, loss, lambda _: loss)
            return [(x.ravel()[:1] == small).any() for x in updates.arrays().values()]

        # Compiling ahead of time gives real values even while the caller is being traced.
        flags = jax.jit(is_raw).lower().compile()()
        return [name for name, raw in zip(weights, flags, strict=True) if np.asarray(raw)]


def _is_of_optax(x: object) -> bool:
    """Whether `x` is a function from optax or JAX, a constant, or a plain container."""
    if isinstance(x, types.FunctionType):
        return x.__globals__.get("__name__", "").startswith(("optax.", "jax."))
    return isinstance(x, _CONSTANTS | tuple | list | dict | functools.partial)
