"""A backward pass written by hand, for a function that keeps every other derivative.

`jax.custom_vjp` would rule out forward mode. Here the tangent is one primitive: transposing it
runs the hand-written pass, and anything else differentiates the forward pass as JAX normally does.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def with_backward(
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[[Any, Any], Any],
    inputs: Any,
    fixed: Any = None,
) -> Any:
    """The first result of `forward(inputs, fixed)`, which gives `(outputs, saved)`.

    `backward(saved, cotangents)` gives the gradients of `inputs`. Both are pytrees of floats,
    as `outputs` is; `fixed` holds the arrays that take no gradient. Close over no array.
    """

    @jax.custom_jvp
    def outputs_of(inputs: Any, fixed: Any) -> Any:
        return forward(inputs, fixed)[0]

    def rule(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        outputs, saved = forward(*primals)
        known, known_tree = jax.tree.flatten((*primals, saved))
        output_leaves, output_tree = jax.tree.flatten(outputs)
        given, input_tree = jax.tree.flatten(tangents[0])
        moving = [i for i, t in enumerate(given) if not isinstance(t, SymbolicZero)]

        def push(known: Sequence[Array], tangents: Sequence[Array], split: bool) -> list[Array]:
            inputs, fixed, _ = jax.tree.unflatten(known_tree, known)
            leaves = dict(enumerate(jax.tree.leaves(inputs)))

            def flat(*moved: Array) -> list[Array]:
                changed = leaves | dict(zip(moving, moved, strict=True))
                return jax.tree.leaves(
                    forward(jax.tree.unflatten(input_tree, changed.values()), fixed)[0]
                )

            at = [leaves[i] for i in moving]
            if split:
                return jax.linearize(flat, *at)[1](*tangents)
            return jax.jvp(flat, at, list(tangents))[1]

        def pull(known: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
            grads = backward(
                jax.tree.unflatten(known_tree, known)[2],
                jax.tree.unflatten(output_tree, cotangents),
            )
            return [jax.tree.leaves(grads)[i] for i in moving]

        types = tuple(jax.typeof(leaf) for leaf in output_leaves)
        linear_map = _LinearMap(push, pull, len(known), types)
        results = _tangent_p.bind(*known, *(given[i] for i in moving), linear_map=linear_map)
        return outputs, jax.tree.unflatten(output_tree, results)

    outputs_of.defjvp(rule, symbolic_zeros=True)
    return outputs_of(inputs, fixed)


@dataclasses.dataclass(frozen=True, repr=False)
class _LinearMap:
    """From tangents to tangents, given some known arrays, which come first among the operands."""

    #: With `split` true, it keeps the linear work apart, so that JAX can transpose that.
    push: Callable[[Sequence[Array], Sequence[Array], bool], list[Array]]
    pull: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    known: int
    types: tuple[Any, ...]

    def __call__(self, *operands: Array, split: bool) -> list[Array]:
        return self.push(operands[: self.known], operands[self.known :], split)


def _apply(*operands: Array, linear_map: _LinearMap) -> list[Array]:
    return linear_map(*operands, split=False)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear_map: _LinearMap) -> Any:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]

    def apply(*moved: Array) -> list[Array]:
        operands = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
        return linear_map(*operands.values(), split=True)

    return jax.jvp(apply, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Sequence[Any], *operands: Any, linear_map: _LinearMap) -> list[Any]:
    known = linear_map.known
    grads = linear_map.pull(operands[:known], [ad.instantiate_zeros(c) for c in cotangents])
    pairs = zip(operands[known:], grads, strict=True)
    return [None] * known + [grad if ad.is_undefined_primal(x) else None for x, grad in pairs]


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, linear_map: _LinearMap) -> Any:
    known, fronts = linear_map.known, [0] * len(linear_map.types)
    if None in axes[known:] or all(axis is None for axis in axes[:known]):
        # `pull` would give a shared weight one gradient for each example.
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
