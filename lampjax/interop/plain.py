"""Rewriting a traced program into the few, flat primitives that the ONNX converter gets right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from lampjax.core import jaxprs
from lampjax.core.marks import mark_p

_IDENTITIES = {mark_p.name, "device_put", "optimization_barrier", "sharding_constraint", "stage"}


def plain(program: Any, args: Sequence[Any]) -> list[Any]:
    """The results of `program`, with no marks, inner calls, scans, branches or pooling."""
    return jaxprs.run(program, args, _equation)


def _equation(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if eqn.primitive.name in _IDENTITIES:
        return operands
    match eqn.primitive.name:
        case "scan":
            return _unrolled(eqn, operands)
        case "cond":
            return _selected(eqn, *operands)
        case "while":
            return _loop(eqn, operands)
        case "platform_index":  # `_selected` does not read it.
            return [0]
        case "stack":
            return [_stacked(operands, eqn.params["axis"])]
        case "unstack":
            x, axis = operands[0], eqn.params["axis"]
            return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]
        case "tile":
            x = operands[0]
            for axis, times in enumerate(eqn.params["reps"]):
                x = lax.concatenate([x] * times, axis)
            return [x]
        case "pad":
            return [_padded(operands[0], operands[1], eqn.params["padding_config"])]
        case "conv_general_dilated":
            return _convolution(eqn, *operands)
        case "reduce_window_max":
            return [_by_slices(eqn, operands[0], lax.max, -jnp.inf)]
        case "reduce_window_min":
            return [_by_slices(eqn, operands[0], lax.min, jnp.inf)]
        case "reduce_window_sum":
            return [_by_slices(eqn, operands[0], lax.add, 0)]
    if (inner := jaxprs.called(eqn)) is not None and not eqn.primitive.name.startswith("reduce"):
        return plain(inner, operands)
    return jaxprs.bind(eqn, operands)


def _unrolled(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    length, order = eqn.params["length"], -1 if eqn.params["reverse"] else 1
    if not isinstance(length, int):
        raise ValueError("it has a scan over the batch axis")
    consts, carry, xs = jaxprs.split_scan(eqn, operands)
    steps = []
    for i in range(length)[::order]:
        at = [lax.index_in_dim(x, i, keepdims=False) for x in xs]
        results = plain(eqn.params["jaxpr"], [*consts, *carry, *at])
        carry = results[: len(carry)]
        steps.append(results[len(carry) :])
    return [*carry, *(_stacked(ys[::order], 0) for ys in zip(*steps, strict=True))]


def _selected(eqn: core.JaxprEqn, index: Any, *args: Any) -> list[Any]:
    branches = eqn.params["branches"]
    if platforms := eqn.params.get("branches_platforms"):
        chosen = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
        return plain(branches[chosen], args)
    results = plain(branches[0], args)
    for i, branch in enumerate(branches[1:], 1):
        pairs = zip(plain(branch, args), results, strict=True)
        results = [
            lax.select(lax.eq(index, lax.full_like(index, i)), new, old) for new, old in pairs
        ]
    return results


def _loop(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    cond_consts, body_consts, init = jaxprs.split_while(eqn, operands)
    return lax.while_loop(
        lambda carry: plain(eqn.params["cond_jaxpr"], [*cond_consts, *carry])[0],
        lambda carry: plain(eqn.params["body_jaxpr"], [*body_consts, *carry]),
        init,
    )


def _stacked(xs: Sequence[Any], axis: int) -> jax.Array:
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)


def _padded(x: jax.Array, value: Any, padding: Sequence[tuple[int, int, int]]) -> jax.Array:
    """`lax.pad` by concatenation. The converter's own fails on a free batch size."""

    def edged(x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
        def block(n: int) -> list[jax.Array]:
            return [lax.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value, x.dtype)] * (n > 0)

        x = lax.concatenate([*block(max(low, 0)), x, *block(max(high, 0))], axis)
        if min(low, high) >= 0:
            return x
        return lax.slice_in_dim(x, max(-low, 0), x.shape[axis] + min(high, 0), axis=axis)

    for axis, (low, high, gap) in enumerate(padding):
        if gap:
            spread = edged(lax.expand_dims(x, [axis + 1]), axis + 1, 0, gap)
            x = spread.reshape(*x.shape[:axis], x.shape[axis] * (gap + 1), *x.shape[axis + 1 :])
        x = edged(x, axis, low, high - gap)
    return x


def _convolution(eqn: core.JaxprEqn, x: jax.Array, kernel: jax.Array) -> Sequence[Any]:
    """A transposed convolution as an ordinary one, over an input with zeros spread through it."""
    options = eqn.params
    if max(options["lhs_dilation"], default=1) > 1 or min(map(min, options["padding"])) < 0:
        padding, axes = [(0, 0, 0)] * x.ndim, options["dimension_numbers"].lhs_spec[2:]
        for i, axis in enumerate(axes):
            padding[axis] = (*options["padding"][i], options["lhs_dilation"][i] - 1)
        x = _padded(x, 0, padding)
        options = options | {"padding": ((0, 0),) * len(axes), "lhs_dilation": (1,) * len(axes)}
    return jaxprs.bind(eqn.replace(params=options), [x, kernel])


def _by_slices(
    eqn: core.JaxprEqn, x: jax.Array, combine: Callable[..., jax.Array], neutral: float
) -> jax.Array:
    """A window reduction, one axis at a time. The converter's pooling nodes fail to run."""
    if not jnp.issubdtype(x.dtype, jnp.floating) and neutral:
        neutral = jnp.iinfo(x.dtype).max if neutral > 0 else jnp.iinfo(x.dtype).min
    gaps = zip(eqn.params["padding"], eqn.params["base_dilation"], strict=True)
    padding = [(low, high, dilation - 1) for (low, high), dilation in gaps]
    x = _padded(x, neutral, padding)
    options = (eqn.params[f"window_{name}"] for name in ("dimensions", "strides", "dilation"))
    for axis, (size, stride, dilation) in enumerate(zip(*options, strict=True)):
        if size > 1 or stride > 1:
            span = x.shape[axis] - (size - 1) * dilation
            starts = range(0, size * dilation, dilation)
            x = functools.reduce(
                combine, [lax.slice_in_dim(x, i, i + span, stride, axis) for i in starts]
            )
    return x
