"""An optax optimizer as the Trainer runs it, and the refusal of those that it cannot."""

import functools
import numbers
import types
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr

from lampjax.core.convert import is_float
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation
from lampjax.core.tracing.outline import Outline, outline_of
from lampjax.core.tracing.visitor import Visitor
from lampjax.params import Registry
from lampjax.train.optim import states
from lampjax.train.optim.states import OptState

#: The loss of the same batch at other weights, for a line search.
ValueFunction = Callable[[Registry], jax.Array]
_FROM_ANY_OPERAND = {"add", "sub", "mul", "neg", "copy"}
#: The gradients whose non-finite elements make the same elements of a value non-finite.
_Sources = frozenset[str]
_NONE: _Sources = frozenset()


class TracedUpdate(NamedTuple):
    #: (gradients, state, weights) -> (updates, state)
    program: ClosedJaxpr
    evaluates_loss: bool

    @property
    def is_cheap_to_repeat(self) -> bool:
        """Whether it is arithmetic that XLA fuses, which takes less time than storing it."""
        names = {eqn.primitive.name for eqn in jaxprs.equations(self.program)}
        costly = names & {"dot_general", "cond", "scan", "while", "sort"}
        return not (self.evaluates_loss or self.program.effects or costly)

    def shows_bad_gradients(self, weights: Registry) -> bool:
        """Whether a non-finite gradient is sure to leave a non-finite weight behind.

        Such a weight stays non-finite, so one look at the weights, even many steps on, stands for a
        check of every gradient. That holds for SGD and Adam, but not after clipping or a sign.
        """
        if self.evaluates_loss:
            return False
        grads = [frozenset([name]) for name in weights]
        others = [_NONE] * (len(self.program.in_avals) - len(grads))
        updates = _Propagation().run(self.program, grads + others)
        return all(name in sources for name, sources in zip(weights, updates, strict=False))


class _Propagation(Visitor[_Sources]):
    def constant(self, value: object) -> _Sources:
        return _NONE

    def primitive(self, eqn: Equation, operands: list[_Sources]) -> Sequence[_Sources]:
        name = eqn.primitive.name
        if name in _FROM_ANY_OPERAND or (name == "integer_pow" and eqn.params["y"] > 0):
            return [_NONE.union(*operands)]
        if name == "select_n":
            return [frozenset.intersection(*operands[1:])]
        to_float = name == "convert_element_type" and is_float(eqn.params["new_dtype"])
        return [operands[0]] if name == "div" or to_float else [_NONE] * len(eqn.outvars)


class Optimizer:
    def __init__(self, given: optax.GradientTransformation) -> None:
        if not (hasattr(given, "init") and hasattr(given, "update")):
            raise TypeError(f"optimizer must be one such as optax.adam(1e-3), not {given!r}.")
        self.optax = optax.with_extra_args_support(given)
        self._outlines: dict[Hashable, Outline] = {}

    def init(self, weights: Registry) -> OptState:
        return self.optax.init(weights)

    def update(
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
        calls: list[None] = []

        def value_fn(*args: object, **kwargs: object) -> jax.Array:
            calls.append(None)
            return jnp.zeros(())

        def update(grads: Registry, state: OptState, weights: Registry) -> object:
            return self.update(grads, state, weights, jnp.zeros(()), value_fn)

        return TracedUpdate(jax.make_jaxpr(update)(weights, state, weights), bool(calls))

    def outline(self, weights: Registry, state: OptState) -> Outline:
        """What its update computes now. Tracing is slow, and only the user's code can change."""
        key = jax.tree.structure((weights, state)), jax.dtypes.canonicalize_dtype(float)
        if key not in self._outlines or not _is_all_optax(self.optax, set()):
            self._outlines[key] = outline_of(self.traced(weights, state).program)
        return self._outlines[key]

    def check(self, weights: Registry) -> None:
        """Raises unless the Trainer can train these weights with it."""
        state = jax.eval_shape(self.init, weights)
        if reason := states.refusal(state):
            raise ValueError(
                f"the Trainer cannot run {reason}. Use it in a loop of your own, with lj.backprop."
            )
        has_moments = {name for _, _, held in states.per_weight(state) for name in held}
        may_be_raw = states.is_masked(state) and len(has_moments) < len(weights)
        if may_be_raw and (raw := self._given_their_gradients(weights)):
            raise ValueError(
                f"the optimizer adds their raw gradients to {', '.join(raw)}, which makes the loss "
                "rise: optax.masked hands on what it leaves out. To keep them as they are, "
                "freeze them: params.freeze(...). To train them otherwise, use optax.partition."
            )

    def _given_their_gradients(self, weights: Registry) -> list[str]:
        """The entries that are updated by just their gradient, one too small to be clipped."""
        small = 2.0**-30

        def is_raw() -> list[jax.Array]:
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), weights)
            grads = jax.tree.map(lambda x: x + small, zeros)
            loss = jnp.zeros(())
            updates, _ = self.update(grads, self.init(zeros), zeros, loss, lambda _: loss)
            return [(x.ravel()[:1] == small).any() for x in updates.arrays().values()]

        flags = jax.jit(is_raw).lower().compile()()  # It runs also if the caller is being traced.
        return [name for name, raw in zip(weights, flags, strict=True) if np.asarray(raw)]


def _is_all_optax(x: object, seen: set[int]) -> bool:
    """Whether it is made of nothing but optax's and JAX's functions, and constants."""
    if id(x) in seen or isinstance(x, numbers.Number | str | jax.Array | np.dtype | type | None):
        return True
    seen.add(id(x))
    if isinstance(x, tuple | list | dict):
        parts = [*(x.values() if isinstance(x, dict) else x)]
    elif isinstance(x, functools.partial):
        parts = [x.func, *x.args, *x.keywords.values()]
    elif isinstance(x, types.FunctionType) and x.__globals__.get("__name__", "").startswith(
        ("optax.", "jax.")
    ):
        parts = [cell.cell_contents for cell in x.__closure__ or ()]
    else:
        return False
    return all(_is_all_optax(part, seen) for part in parts)
