"""Rewriting a traced program with only the primitives that the ONNX converter handles correctly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lampjax.core.tracing import jaxprs
from lampjax.core.tracing.jaxprs import Equation, Program, Scan, While
from lampjax.core.tracing.marks import mark_p
from lampjax.core.tracing.visitor import Visitor

_IDENTITIES = {mark_p.name, "device_put", "optimization_barrier", "sharding_constraint", "stage"}


def plain(program: Program, args: Sequence[Any]) -> list[Any]:
    """Runs `program` on `args`, replacing its marks, inner calls, scans, branches and pooling."""
    return _Plain().run(program, args)


class _Plain(Visitor[Any]):
    def primitive(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name in _IDENTITIES:
            return operands
        match eqn.primitive.name:
            case "platform_index":  # Any index will do: `cond` below always takes the CPU's branch.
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
        return jaxprs.bind(eqn, operands)

    def scan(self, eqn: Equation, loop: Scan) -> Sequence[Any]:
        length, order = loop.options["length"], -1 if loop.options["reverse"] else 1
        if not isinstance(length, int):
            raise ValueError("it has a scan over the batch axis")
        carry, steps = loop.carry, []
        for i in range(length)[::order]:
            at = [lax.index_in_dim(x, i, keepdims=False) for x in loop.xs]
            results = self.run(loop.body, [*loop.consts, *carry, *at])
            carry = results[: len(carry)]
            steps.append(results[len(carry) :])
        return [*carry, *(_stacked(ys[::order], 0) for ys in zip(*steps, strict=True))]

    def cond(
        self, eqn: Equation, branches: Sequence[Program], index: Any, args: list[Any]
    ) -> Sequence[Any]:
        if platforms := eqn.params.get("branches_platforms"):
            chosen = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return self.run(branches[chosen], args)
        results = self.run(branches[0], args)
        for i, branch in enumerate(branches[1:], 1):
            pairs = zip(self.run(branch, args), results, strict=True)
            results = [
                lax.select(lax.eq(index, lax.full_like(index, i)), new, old) for new, old in pairs
            ]
        return results

    def while_loop(self, eqn: Equation, loop: While) -> Sequence[Any]:
        return lax.while_loop(
            lambda carry: self.run(loop.test, [*loop.test_consts, *carry])[0],
            lambda carry: self.run(loop.body, [*loop.body_consts, *carry]),
            loop.carry,
        )


def _stacked(xs: Sequence[Any], axis: int) -> jax.Array:
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)


def _padded(x: jax.Array, value: Any, padding: Sequence[tuple[int, int, int]]) -> jax.Array:
    """Does `lax.pad` by concatenation, since the converter's padding fails on a free batch size."""

    def edged(x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
        def block(n: int) -> list[jax.Array]:
            shape = (*x.shape[:axis], n, *x.shape[axis + 1 :])
            return [lax.full(shape, value, x.dtype)] if n > 0 else []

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


def _convolution(eqn: Equation, x: jax.Array, kernel: jax.Array) -> Sequence[Any]:
    """Rewrites a transposed convolution as an ordinary one, with zeros between input cells."""
    options = eqn.params
    if max(options["lhs_dilation"], default=1) > 1 or min(map(min, options["padding"])) < 0:
        padding, axes = [(0, 0, 0)] * x.ndim, options["dimension_numbers"].lhs_spec[2:]
        for i, axis in enumerate(axes):
            padding[axis] = (*options["padding"][i], options["lhs_dilation"][i] - 1)
        x = _padded(x, 0, padding)
        options = options | {"padding": ((0, 0),) * len(axes), "lhs_dilation": (1,) * len(axes)}
    return jaxprs.bind(eqn.replace(params=options), [x, kernel])


def _by_slices(
    eqn: Equation, x: jax.Array, combine: Callable[..., jax.Array], neutral: float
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
