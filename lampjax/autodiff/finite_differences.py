"""`check_grad`: derivatives against finite differences."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.autodiff.arguments import Arguments
from lampjax.core.convert import is_inexact
from lampjax.core.storage import unwrap
from lampjax.core.types import NumpyArray, PyTree


def check_grad(
    f: Callable[..., PyTree], *args: PyTree, order: int = 1, rtol: float = 1e-4, atol: float = 1e-6
) -> bool:
    """Checks the gradient of `f` against finite differences.

    The arguments are converted to float64. Each array in them is moved along three random
    directions, which are the same in every run. The slope of a random weighted sum of the outputs
    is then compared with the slope that the gradient predicts.

    Args:
        f: A function that returns floats, in any shape or pytree.
        *args: The arguments at which to check. Everything in them that [`lj.grad`][lj.grad] would
            differentiate is checked.
        order: The highest derivative to check. With 2, the gradient of the gradient is checked too.
        rtol: The tolerance, relative to the slope from finite differences.
        atol: The absolute tolerance, which is added to the relative one.

    Returns:
        True, so that the call can follow `assert`. A failed check raises.

    Raises:
        AssertionError: If a derivative differs. The message names the input and gives both slopes.
        TypeError: If the arguments have nothing to differentiate, or `f` returns no floats.

    Examples:
        >>> lj.check_grad(lambda x: (x * x).sum(), lj.Variable([1.0, 2.0]), order=2)
        True
    """
    if order < 1:
        raise ValueError(f"order must be at least 1 but is {order}.")
    arguments = Arguments(args, range(len(args))).require_some()
    paths, structure = jax.tree.flatten_with_path(arguments.primals)
    labels = [f"input {path[0].idx}{jax.tree_util.keystr(path[1:])}" for path, _ in paths]

    def outputs(leaves: list[jax.Array]) -> list[jax.Array]:
        out, _ = arguments.call(f, jax.tree.unflatten(structure, leaves))
        return [y for y in map(jnp.asarray, jax.tree.leaves(unwrap(out))) if is_inexact(y.dtype)]

    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        point = [
            jnp.asarray(np.asarray(x), jnp.promote_types(x.dtype, jnp.float64)) for _, x in paths
        ]
        function: Callable[[list[jax.Array]], Any] = outputs
        for level in range(1, order + 1):
            scalar = _projected(function, point, rng)
            function = jax.grad(scalar)
            for i, gradient in enumerate(function(point)):
                for _ in range(3):
                    direction = _random_like(point[i], rng)
                    exact = float(np.sum(np.asarray(gradient) * direction).real)
                    numeric = _slope(scalar, point, i, direction)
                    if not abs(exact - numeric) <= atol + rtol * abs(numeric):
                        raise AssertionError(
                            f"the derivative of order {level} along a direction of {labels[i]} is "
                            f"{exact:.8g}, but finite differences give {numeric:.8g}."
                        )
    return True


def _random_like(x: jax.Array, rng: np.random.Generator) -> NumpyArray:
    real = rng.standard_normal(x.shape)
    return real + 1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else real


def _projected(
    f: Callable[[list[jax.Array]], Any], point: list[jax.Array], rng: np.random.Generator
) -> Callable[[list[jax.Array]], jax.Array]:
    """A scalar function: the sum of all the outputs of `f`, with fixed random weights."""
    weights = [_random_like(y, rng) for y in f(point)]
    if not weights:
        raise TypeError("the function returns no floats, so it has no gradient to check.")
    return lambda x: jnp.stack(
        [(y * w).real.sum() for y, w in zip(f(x), weights, strict=True)]
    ).sum()


def _slope(
    f: Callable[[list[jax.Array]], jax.Array], point: list[jax.Array], i: int, direction: NumpyArray
) -> float:
    """The central difference of `f` at `point`, as input `i` moves along `direction`."""
    step = 1e-6

    def at(offset: float) -> float:
        return float(f([*point[:i], point[i] + offset * direction, *point[i + 1 :]]))

    return (at(step) - at(-step)) / (2 * step)
