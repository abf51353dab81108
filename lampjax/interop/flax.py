"""Converting modules from and to Flax. Flax is imported only when one of these is called."""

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
    """Wraps a Flax module, of Linen or NNX, as a lampjax layer.

    The layer nests, freezes, saves and trains like any other. Linen's `params` collection and each
    `nnx.Param` become Parameters. Other variables, such as `batch_stats`, become Buffers, which are
    written only in training passes. What the module `sow`s is dropped.

    Random keys come from the pass. An argument or a field named `train`, `training`, `is_training`,
    `deterministic` or `use_running_average` follows the mode of the pass, unless you pass that
    argument yourself.

    Args:
        module: An instance of a Linen or NNX module. An NNX module's current values become the
            starting values, whatever key `init` is given.
        *example_inputs: For Linen, inputs on which the module is initialised to find its variables.
            NNX needs none.
        variables: For Linen, starting values such as trained weights, with all that `module.init`
            gives. By default the module's initializers draw them.
        **kwargs: For Linen, keyword arguments that go with the example inputs.

    Returns:
        A Module that is called as `layer(params, *inputs)`. To call another method than `__call__`,
        pass its name, as in `method="encode"`.

    Raises:
        TypeError: If `module` is not an instance of a Flax module, or if `variables` is given for
            NNX.
        ShapeError: If `variables` lacks the names and shapes that the module declares.
        ImportError: If `module` is not Linen's, and NNX cannot be imported with this version of
            JAX.

    Examples:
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
    """Wraps a lampjax model as a Flax Linen module.

    The variables keep their dotted names. Weights are in the collection `"params"`, Buffers in
    `"batch_stats"`, and frozen weights in `"frozen"`, where no optimizer sees them. Random keys
    come from the stream `"dropout"`.

    Args:
        model: The model, which is called as `model(params, *inputs)`.
        params: A Registry whose values and frozen flags the module's `init` should give. By default
            the model's init methods draw the values.

    Returns:
        A Linen module that takes and returns plain arrays. Call it with `train=True` for a training
        pass.

    Examples:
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
