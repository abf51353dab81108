"""An optimizer's update as a traced program, whose numbers are arguments.

A learning rate or a decay is a Python number inside an optax optimizer, so JAX would write it into
the compiled step. As an argument, it can change without a new compilation.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from lampjax.core.convert import is_float
from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation
from lampjax.core.tracing.outline import Outline, as_written, outline_of
from lampjax.core.tracing.visitor import Rewrite, Visitor
from lampjax.params import Registry

#: A float among an update's constants: the name of its dtype, and its value.
Number: TypeAlias = tuple[str, float]
_FROM_ANY_OPERAND = {"add", "sub", "mul", "neg", "copy"}
#: The gradients whose non-finite elements make the same elements of a value non-finite.
_Sources = frozenset[str]
_NONE: _Sources = frozenset()


class TracedUpdate:
    """`update(grads, state, weights, loss, value_fn)`, traced for such weights and such a state."""

    def __init__(self, update: Callable[..., Any], weights: Registry, state: Any) -> None:
        #: Whether it calls `value_fn`, as a line search does. The program then has a stand-in.
        self.evaluates_loss = False

        def value_fn(*args: object, **kwargs: object) -> jax.Array:
            self.evaluates_loss = True
            return jnp.zeros(())

        self._inputs = jax.tree.map(_as_shape, (weights, state, weights, np.zeros((), float)))
        trace = jax.make_jaxpr(lambda *args: update(*args, value_fn), return_shape=True)
        #: (gradients, state, weights, loss) -> (updates, state)
        self.program, results = trace(*self._inputs)
        self._names, self._results = [*weights], jax.tree.structure(results)
        #: For each Placement that it has run on, its `numbers` as arrays there.
        self.placed: dict[object, list[jax.Array]] = {}
        self._with_numbers = jax.jit(self._run, inline=True)

    @functools.cached_property
    def numbers(self) -> list[Number]:
        """The distinct constants that may be arguments, in the order of their first use."""
        if self.evaluates_loss:
            return []
        atoms = (atom for eqn in jaxprs.equations(self.program) for atom in eqn.invars)
        literals = (atom.val for atom in atoms if isinstance(atom, core.Literal))
        return [*filter(None, dict.fromkeys(map(_as_number, (*self.program.consts, *literals))))]

    @property
    def on_host(self) -> list[Any]:
        """Its `numbers` as NumPy scalars."""
        return [np.array(value, dtype) for dtype, value in self.numbers]

    def __call__(self, given: Mapping[Number, jax.Array], *args: Any) -> Any:
        """Runs the program on `args`, with the `given` arrays in place of those numbers."""
        return self._with_numbers([given.get(number) for number in self.numbers], *args)

    def _run(self, arrays: list[Any], *args: Any) -> Any:
        given = {n: x for n, x in zip(self.numbers, arrays, strict=True) if x is not None}
        results = _WithNumbers(given).run(self.program, jax.tree.leaves(args))
        return jax.tree.unflatten(self._results, results)

    @functools.cached_property
    def outline(self) -> Outline:
        """Its key is the same whatever the `numbers` are, and its own numbers include those."""
        arrays = [jax.ShapeDtypeStruct((), dtype) for dtype, _ in self.numbers]
        outline = outline_of(self._with_numbers.trace(arrays, *self._inputs).jaxpr)
        written = [*map(as_written, self.on_host)]
        return dataclasses.replace(outline, numbers=written + outline.numbers)

    @functools.cached_property
    def is_cheap_to_repeat(self) -> bool:
        """Whether it is arithmetic that XLA fuses, which takes less time than storing it."""
        names = {eqn.primitive.name for eqn in jaxprs.equations(self.program)}
        costly = names & {"dot_general", "cond", "scan", "while", "sort"}
        return not (self.evaluates_loss or self.program.effects or costly)

    @functools.cached_property
    def shows_bad_gradients(self) -> bool:
        """Whether a non-finite gradient is sure to leave a non-finite weight behind.

        Such a weight stays non-finite, so one look at the weights, even many steps on, stands for a
        check of every gradient. That holds for SGD and Adam, but not after clipping or a sign.
        """
        if self.evaluates_loss:
            return False
        grads = [frozenset([name]) for name in self._names]
        others = [_NONE] * (len(self.program.in_avals) - len(grads))
        updates = _Propagation().run(self.program, grads + others)
        return all(name in sources for name, sources in zip(self._names, updates, strict=False))


def _as_shape(x: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _as_number(constant: Any) -> Number | None:
    """0 and 1 stay constants, since the compiler drops the arithmetic that they make needless."""
    if isinstance(constant, jax.core.Tracer) or np.ndim(constant):
        return None
    dtype = jax.typeof(constant).dtype
    is_setting = is_float(dtype) and np.isfinite(value := float(constant)) and value not in (0, 1)
    return (dtype.name, float(np.array(value, dtype))) if is_setting else None


class _WithNumbers(Rewrite):
    def __init__(self, given: Mapping[Number, jax.Array]) -> None:
        self._given = given

    def constant(self, value: Any) -> Any:
        return self._given.get(_as_number(value), value)  # type: ignore[arg-type]

    def enters(self, eqn: Equation) -> bool:
        return eqn.primitive.name in ("jit", "cond")

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name == "pow" and isinstance(eqn.invars[1], core.Literal):
            operands[1] = eqn.invars[1].val  # A known exponent may have a much quicker form.
        return super().visit(eqn, operands)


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
