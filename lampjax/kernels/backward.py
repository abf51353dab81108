"""Gives a function a hand-written backward pass, and keeps forward mode and higher derivatives.

`jax.custom_vjp` would rule out forward mode. Here a custom JVP rule computes the tangent with one
primitive. Transposing that primitive, as reverse mode does, runs the hand-written pass. Any other
use of it differentiates the forward pass in JAX's usual way.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lampjax.core.types import PyTree


# With `jit`, a kernel is traced and differentiated once for all the layers that call it.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def with_backward(
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[..., Any],
    options: Hashable,
    arrays: tuple[PyTree, ...],
) -> PyTree:
    """Runs `forward`, with gradients from `backward`. `Implementation` describes both."""

    @jax.custom_jvp
    def result_of(arrays: tuple[PyTree, ...]) -> PyTree:
        return forward(options, *arrays)[0]

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        result, saved = forward(options, *primals[0])
        known, known_tree = jax.tree.flatten((primals[0], saved))
        results, result_tree = jax.tree.flatten(result)
        given, array_tree = jax.tree.flatten(tangents[0])
        moving = [i for i, t in enumerate(given) if _moves(t)]

        def push(known: Sequence[Array], tangents: Sequence[Array], split: bool) -> list[Array]:
            def flat(*leaves: Array) -> list[Array]:
                return jax.tree.leaves(forward(options, *jax.tree.unflatten(array_tree, leaves))[0])

            f, at = of_some(flat, known[: len(given)], moving)
            return jax.linearize(f, *at)[1](*tangents) if split else jax.jvp(f, at, [*tangents])[1]

        def pull(known: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
            arrays, saved = jax.tree.unflatten(known_tree, known)
            grads = backward(options, arrays, saved, jax.tree.unflatten(result_tree, cotangents))
            # Flattening drops a None gradient, which would shift the later indices. So the input
            # array stands in as a placeholder.
            aligned = jax.tree.leaves(
                jax.tree.map(lambda x, g: x if g is None else g, arrays, grads)
            )
            return [aligned[i] for i in moving]

        linear_map = _LinearMap(push, pull, len(known), tuple(map(jax.typeof, results)))
        moved = _tangent_p.bind(*known, *(given[i] for i in moving), linear_map=linear_map)
        return result, jax.tree.unflatten(result_tree, moved)

    result_of.defjvp(rule, symbolic_zeros=True)
    return result_of(arrays)


def jvp_of_some(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` for a primitive's JVP rule, in which some of the tangents are symbolic zeros."""
    moving = [i for i, t in enumerate(tangents) if _moves(t)]
    return jax.jvp(*of_some(f, primals, moving), [tangents[i] for i in moving])


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero | SymbolicZero) and tangent.dtype != jax.dtypes.float0


def of_some(
    f: Callable[..., Any], args: Sequence[Any], chosen: Sequence[int]
) -> tuple[Callable[..., Any], list[Any]]:
    """Returns `f` as a function of only the arguments at the indices `chosen`, and their values."""

    def narrowed(*some: Any) -> Any:
        return f(*(dict(enumerate(args)) | dict(zip(chosen, some, strict=True))).values())

    return narrowed, [args[i] for i in chosen]


@dataclasses.dataclass(frozen=True, repr=False)
class _LinearMap:
    """The linear map from a kernel's input tangents to its output tangents.

    The primitive's operands are `known` arrays (the inputs and the saved values), then the
    tangents.
    """

    #: (known, tangents, split) -> the output tangents. With `split`, it uses `jax.linearize`, which
    #: separates the linear operations so that JAX can transpose them.
    push: Callable[[Sequence[Array], Sequence[Array], bool], list[Array]]
    #: (known, cotangents) -> the gradients. This is the hand-written backward pass.
    pull: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    known: int
    #: The shapes and dtypes of the results.
    types: tuple[Any, ...]

    def __call__(self, *operands: Array, split: bool) -> list[Array]:
        return self.push(operands[: self.known], operands[self.known :], split)


def _apply(*operands: Array, linear_map: _LinearMap) -> list[Array]:
    return linear_map(*operands, split=False)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear_map: _LinearMap) -> Any:
    return jvp_of_some(functools.partial(linear_map, split=True), primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, linear_map: _LinearMap) -> list[Any]:
    known = linear_map.known
    grads = linear_map.pull(operands[:known], [ad.instantiate_zeros(c) for c in cotangents])
    pairs = zip(operands[known:], grads, strict=True)
    return [None] * known + [grad if ad.is_undefined_primal(x) else None for x, grad in pairs]


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, linear_map: _LinearMap) -> Any:
    known, fronts = linear_map.known, [0] * len(linear_map.types)
    if None in axes[known:] or all(axis is None for axis in axes[:known]):
        # Differentiate the forward pass instead. Mapping `pull` would give a weight that the
        # examples share a separate gradient for each example, and not their sum.
        return jax.vmap(functools.partial(linear_map, split=True), tuple(axes))(*operands), fronts
    known_axes, tangent_axes = list(axes[:known]), list(axes[known:])

    def push(known: Sequence[Array], tangents: Sequence[Array], split: bool) -> list[Array]:
        mapped = jax.vmap(lambda k, t: linear_map.push(k, t, split), (known_axes, tangent_axes))
        return mapped(list(known), list(tangents))

    def pull(known: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        return jax.vmap(linear_map.pull, (known_axes, 0), tangent_axes)(list(known), cotangents)

    size = operands[known].shape[tangent_axes[0]]
    types = tuple(jax.core.ShapedArray((size, *t.shape), t.dtype) for t in linear_map.types)
    return _tangent_p.bind(*operands, linear_map=_LinearMap(push, pull, known, types)), fronts


_tangent_p = core.Primitive("lampjax_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_apply)
_tangent_p.def_abstract_eval(lambda *operands, linear_map: linear_map.types)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_apply))
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batch
