"""Flax both ways. Flax is imported at the first call."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from lampjax.interop.bridge import FlaxLayer
from lampjax.params import Module, Registry

if TYPE_CHECKING:
    from flax import linen


def from_flax(
    module: Any, *example_inputs: Any, variables: Mapping[str, Any] | None = None, **kwargs: Any
) -> FlaxLayer:
    """A Linen or NNX module as a layer, called as `layer(params, *inputs)`.

    Weights become Parameters and other state Buffers. Dropout draws from the pass's key, and flags
    named train, training, is_training, deterministic or use_running_average follow its mode.

    A Linen module is initialised on the example inputs and keywords, unless `variables` gives its
    values. An NNX module keeps the weights that it has, and needs no example.

    >>> from flax import linen
    >>> layer = lj.interop.from_flax(linen.Dense(2), np.ones((1, 3)))
    >>> params = layer.init(jax.random.key(0))
    >>> list(params), layer(params, np.ones((5, 3))).shape
    (['bias', 'kernel'], (5, 2))
    """
    from flax import linen

    if isinstance(module, linen.Module):
        from lampjax.interop.linen_layer import LinenLayer

        return LinenLayer(module, example_inputs, kwargs, variables)
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"from_flax got a {type(module).__name__}, which is not a Linen module, and NNX of "
            f"Flax {sys.modules['flax'].__version__} cannot be imported with jax {jax.__version__}."
            ' It works with jax 0.10.2 to 0.12.1: pip install "jax<=0.12.1".'
        ) from error
    if not isinstance(module, nnx.Module):
        raise TypeError(f"from_flax takes an instance of a Linen or NNX module, not {module!r}.")
    if variables is not None:
        raise TypeError("variables= is for Linen. Put an NNX module's in with nnx.update first.")
    from lampjax.interop.nnx_layer import NNXLayer

    return NNXLayer(module)


def to_flax(model: Module, params: Registry | None = None) -> "linen.Module":
    """`model` as a Linen module, called with `train=True` for a training pass.

    Its variables keep their dotted names: weights in "params", Buffers in "batch_stats" and frozen
    weights in "frozen". Keys come from the "dropout" stream. Given `params`, the module's `init`
    returns their values.

    >>> module = lj.interop.to_flax(nn.Linear(3, 2))
    >>> variables = module.init(jax.random.key(0), np.ones((1, 3)))
    >>> list(variables["params"]), module.apply(variables, np.ones((5, 3))).shape
    (['bias', 'weight'], (5, 2))
    """
    from lampjax.interop.linen_module import Lampjax

    if not isinstance(model, Module) or not isinstance(params, Registry | None):
        raise TypeError(
            "to_flax takes an lj.Module and, if any, its Registry, but got "
            f"{type(model).__name__} and {type(params).__name__}."
        )
    if params is None:
        return Lampjax(model, jax.eval_shape(model.init, jax.random.key(0)).entries)
    return Lampjax(model, tuple(map(params.entry, model.parameters().values())), params.arrays)
