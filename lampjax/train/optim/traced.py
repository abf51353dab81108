"""An optimizer's update as a traced program, whose hyperparameters are arguments.

A learning rate or a decay is a Python number inside an optax optimizer, so JAX would compile it
into the step as a constant. As an argument, it can change without a new compilation.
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
from lampjax.core.types import NumpyArray, PyTree
from lampjax.params import Registry

#: A float among an update's constants: the name of its dtype, and its value.
Hyperparam: TypeAlias = tuple[str, float]
#: For each phase, the arrays that a compiled step takes in place of its optimizer's constants.
HyperparamArrays: TypeAlias = list[list[jax.Array]]
_PROPAGATE_FROM_ANY_OPERAND = {"add", "sub", "mul", "neg", "copy"}
#: For a value in the update, the names of the gradients that propagate to it: a non-finite element
#: in such a gradient always makes the same element of the value non-finite.
_Sources = frozenset[str]
_NONE: _Sources = frozenset()


class TracedUpdate:
    """`update(grads, state, weights, loss, value_fn)`, traced for these shapes."""

    def __init__(self, update: Callable[..., Any], weights: Registry, state: PyTree) -> None:
        #: Whether the update calls `value_fn`, as a line search does. The traced program then has a
        #: zero in place of that call, and cannot be used for training.
        self.evaluates_loss = False

        def value_fn(*args: object, **kwargs: object) -> jax.Array:
            self.evaluates_loss = True
            return jnp.zeros(())

        self._inputs = jax.tree.map(_as_shape, (weights, state, weights, np.zeros((), float)))
        trace = jax.make_jaxpr(lambda *args: update(*args, value_fn), return_shape=True)
        #: (gradients, state, weights, loss) -> (updates, state)
        self.program, results = trace(*self._inputs)
        self._names, self._results = [*weights], jax.tree.structure(results)
        #: The `hyperparams` as device arrays, for each Placement that has used them.
        self.placed: dict[object, list[jax.Array]] = {}
        self._with_hyperparams = jax.jit(self._run, inline=True)

    @functools.cached_property
    def hyperparams(self) -> list[Hyperparam]:
        """The distinct constants that can become arguments, in the order of their first use."""
        if self.evaluates_loss:
            return []
        atoms = (atom for eqn in jaxprs.equations(self.program) for atom in eqn.invars)
        literals = (atom.val for atom in atoms if isinstance(atom, core.Literal))
        constants = *self.program.consts, *literals
        return [*filter(None, dict.fromkeys(map(_as_hyperparam, constants)))]

    @property
    def on_host(self) -> list[NumpyArray]:
        """The `hyperparams` as NumPy scalars."""
        return [np.array(value, dtype) for dtype, value in self.hyperparams]

    def __call__(self, given: Mapping[Hyperparam, jax.Array], *args: PyTree) -> PyTree:
        """Runs the program on `args`, with the `given` arrays in place of those constants."""
        return self._with_hyperparams([given.get(x) for x in self.hyperparams], *args)

    def _run(self, arrays: list[jax.Array | None], *args: PyTree) -> PyTree:
        given = {n: x for n, x in zip(self.hyperparams, arrays, strict=True) if x is not None}
        results = _WithHyperparams(given).run(self.program, jax.tree.leaves(args))
        return jax.tree.unflatten(self._results, results)

    @functools.cached_property
    def outline(self) -> Outline:
        """The program's Outline, whose key does not depend on the values of the `hyperparams`.

        Its `numbers` do include those values, so that a checkpoint can compare them.
        """
        arrays = [jax.ShapeDtypeStruct((), dtype) for dtype, _ in self.hyperparams]
        outline = outline_of(self._with_hyperparams.trace(arrays, *self._inputs).jaxpr)
        written = [*map(as_written, self.on_host)]
        return dataclasses.replace(outline, numbers=written + outline.numbers)

    @functools.cached_property
    def is_cheap_to_repeat(self) -> bool:
        """Whether XLA fuses the whole update, so that recomputing it is faster than storing it."""
        names = {eqn.primitive.name for eqn in jaxprs.equations(self.program)}
        costly = names & {"dot_general", "cond", "scan", "while", "sort"}
        return not (self.evaluates_loss or self.program.effects or costly)

    @functools.cached_property
    def propagates_non_finite(self) -> bool:
        """Whether a non-finite gradient is sure to make its weight non-finite.

        Such a weight stays non-finite. So one check of the weights, even many steps later, replaces
        a check of every gradient. That holds for SGD and Adam, but not after clipping or a sign.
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


def _as_hyperparam(constant: Any) -> Hyperparam | None:
    """The constant as a Hyperparam, or None if it is to stay a constant.

    0 and 1 stay constants, so that the compiler can drop the arithmetic that they make needless.
    """
    if isinstance(constant, jax.core.Tracer) or np.ndim(constant):
        return None
    dtype = jax.typeof(constant).dtype
    is_setting = is_float(dtype) and np.isfinite(value := float(constant)) and value not in (0, 1)
    return (dtype.name, float(np.array(value, dtype))) if is_setting else None


class _WithHyperparams(Rewrite):
    """Runs a program with arrays in place of some of its constants."""

    def __init__(self, given: Mapping[Hyperparam, jax.Array]) -> None:
        self._given = given

    def constant(self, value: Any) -> Any:
        return self._given.get(_as_hyperparam(value), value)  # type: ignore[arg-type]

    def enters(self, eqn: Equation) -> bool:
        return eqn.primitive.name in ("jit", "cond")

    def visit(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name == "pow" and isinstance(eqn.invars[1], core.Literal):
            # Keep an exponent constant, since XLA has much faster forms for some exponents.
            operands[1] = eqn.invars[1].val
        return super().visit(eqn, operands)


class _Propagation(Visitor[_Sources]):
    """Finds the `_Sources` of each value in an update."""

    def constant(self, value: object) -> _Sources:
        return _NONE

    def primitive(self, eqn: Equation, operands: list[_Sources]) -> Sequence[_Sources]:
        name = eqn.primitive.name
        if name in _PROPAGATE_FROM_ANY_OPERAND or (name == "integer_pow" and eqn.params["y"] > 0):
            return [_NONE.union(*operands)]
        if name == "select_n":
            return [frozenset.intersection(*operands[1:])]
        to_float = name == "convert_element_type" and is_float(eqn.params["new_dtype"])
        return [operands[0]] if name == "div" or to_float else [_NONE] * len(eqn.outvars)
