"""Layers made of other layers."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.dropout import Dropout
from lampjax.nn.inputs import as_variable
from lampjax.nn.linear import Linear
from lampjax.nn.lora import side_by_side
from lampjax.ops.activations import relu, silu, swiglu, swish1
from lampjax.ops.lifting import lift
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable

#: A Module, called as `layer(params, x)`, or a function of `x` alone.
Stage: TypeAlias = Callable[..., Any]


def checked_stage(owner: Module, stage: object) -> Stage:
    """Returns `stage` if it is a layer or a function, and otherwise raises with a likely repair."""
    if isinstance(stage, type) and issubclass(stage, Module):
        name = stage.__name__
        raise TypeError(f"{describe(owner)} got the class {name}. Build the layer: {name}(...).")
    if not callable(stage):
        repair = " Unpack it with *." if isinstance(stage, list | tuple | Iterator) else ""
        kind = type(stage).__name__
        raise TypeError(f"{describe(owner)} takes layers and functions but got a {kind}.{repair}")
    return stage


def run_stage(stage: Stage, params: Params, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer or a function on `x`.

    A function of JAX's own, such as `jax.nn.silu`, gets the bare array and not a Variable.
    """
    x = as_variable(x) if hasattr(x, "shape") else x
    if isinstance(stage, Module):
        return stage(params, x, *args, **kwargs)
    inner = stage.func if isinstance(stage, functools.partial) else stage
    from_jax = str(getattr(inner, "__module__", None)).partition(".")[0] == "jax"
    return (lift(stage) if from_jax else stage)(x, *args, **kwargs)


class Sequential(Module):
    """Runs layers and functions one after another.

    Each layer is named by its position, so the entries are `0.weight`, `2.bias` and so on.
    `model[2]` is one layer and `model[:2]` is a shorter Sequential. Both keep those names, and take
    the Registry of the whole model. `len` and iteration work as for a tuple.

    Args:
        *layers: Modules, which are called as `layer(params, x)`, and functions of `x` alone, such
            as `lj.relu` or `jax.nn.silu`.

    Raises:
        TypeError: If an argument is a list or a layer's class, and not a built layer or a function.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 8), lj.relu, nn.Linear(8, 2))
        >>> params = model.init(jax.random.key(0))
        >>> list(params)
        ['0.bias', '0.weight', '2.bias', '2.weight']
        >>> model[:2](params, np.ones((5, 3))).shape
        (5, 8)
    """

    _unnamed_field = "layers"

    def __init__(self, *layers: Stage) -> None:
        self.layers = tuple(checked_stage(self, layer) for layer in layers)

    def __call__(self, params: Params, x: Any) -> Variable:
        """Passes `x` through each layer in turn.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The input of the first layer.

        Returns:
            The output of the last layer.
        """
        for layer in self.layers:
            x = run_stage(layer, params, x)
        return x

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        """Returns one layer, or a Sequential for a slice. Both take the whole model's Registry."""
        if not isinstance(index, slice):
            return self.layers[index]
        part = copy.copy(self)  # A new Sequential would renumber the weights' names from 0.
        vars(part).update(layers=self.layers[index], _lj_token=object())
        return part


class Residual(Module):
    """Adds a layer's output to its input, as `x + layer(x)` or `shortcut(x) + layer(x)`.

    Args:
        layer: A Module, or a function of `x`. Its entries are named `layer.*`.
        shortcut: A Module or a function that converts the input to the shape of the layer's output.
            Its entries are named `shortcut.*`. By default the input is added as it is.

    Examples:
        >>> block = nn.Residual(nn.MLP([4, 16, 4]))
        >>> block(block.init(jax.random.key(0)), np.ones((5, 4))).shape
        (5, 4)
    """

    def __init__(self, layer: Stage, *, shortcut: Stage | None = None) -> None:
        self.layer = checked_stage(self, layer)
        self.shortcut = None if shortcut is None else checked_stage(self, shortcut)

    def __call__(self, params: Params, x: TensorLike, *args: Any, **kwargs: Any) -> Variable:
        """Runs the layer, and adds the input or its shortcut.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The input of `layer` and of `shortcut`.
            *args: Further arguments for `layer`.
            **kwargs: Keyword arguments for `layer`.

        Returns:
            The sum, in the shape of the layer's output.

        Raises:
            ShapeError: If the two terms of the sum differ in shape.
        """
        x = as_variable(x)
        y = run_stage(self.layer, params, x, *args, **kwargs)
        if self.shortcut is not None:
            x = run_stage(self.shortcut, params, x)
        if (shape := getattr(y, "shape", type(y).__name__)) != x.shape:
            raise ShapeError(
                f"{describe(self)} adds its layer's output, {shape}, to shape {x.shape}. "
                "Make them the same, or pass a shortcut= layer that converts the input."
            )
        return x + y


class MLP(Module):
    """A multilayer perceptron: Linear layers, with an activation and dropout between them.

    Neither the activation nor dropout follows the last layer.

    Args:
        sizes: The numbers of features from the input to the output, such as `[64, 128, 10]`.
        activation: A function, or a Module, that follows each hidden layer. The default is ReLU.
        dropout: The dropout rate after each activation.
        bias: Whether the Linear layers have biases.

    Attributes:
        layers: The Linear layers. `layers.0.weight` has the shape `(sizes[0], sizes[1])`,
            `layers.0.bias` the shape `(sizes[1],)`, and so on.

    Raises:
        ValueError: If `sizes` has fewer than two numbers.

    Examples:
        >>> model = nn.MLP([3, 8, 2], activation=lj.gelu)
        >>> list(model.parameters())
        ['layers.0.weight', 'layers.0.bias', 'layers.1.weight', 'layers.1.bias']
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Stage = relu,
        dropout: float = 0.0,
        *,
        bias: bool = True,
    ) -> None:
        if not hasattr(sizes, "__len__") or len(sizes) < 2:
            raise ValueError(
                f"MLP takes a list of sizes from input to output, such as [64, 128, 10], but got "
                f"{sizes!r}."
            )
        self.layers = [Linear(*pair, bias) for pair in itertools.pairwise(sizes)]
        self.activation = checked_stage(self, activation)
        self.dropout = Dropout(dropout)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Passes `x` through the layers.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., sizes[0])`.

        Returns:
            The output, of shape `(..., sizes[-1])`.
        """
        for layer in self.layers[:-1]:
            x = self.dropout(params, run_stage(self.activation, params, layer(params, x)))
        return self.layers[-1](params, x)


class GatedMLP(Module):
    """The gated feed-forward layer of Llama and its kin, `down(activation(gate(x)) * up(x))`.

    Args:
        dim: The number of features of the input and of the output.
        hidden: The number of hidden features.
        activation: The function, or Module, for the gate. The default is SiLU, which gives SwiGLU.
        dropout: The dropout rate for the hidden features.
        bias: Whether the three Linear layers have biases.

    Attributes:
        gate: A Linear whose weight has the shape `(dim, hidden)`.
        up: A Linear whose weight has the shape `(dim, hidden)`.
        down: A Linear whose weight has the shape `(hidden, dim)`.

    Examples:
        >>> list(nn.GatedMLP(8, 16).parameters())
        ['gate.weight', 'up.weight', 'down.weight']
    """

    def __init__(
        self,
        dim: int,
        hidden: int,
        activation: Stage = swish1,
        dropout: float = 0.0,
        *,
        bias: bool = False,
    ) -> None:
        self.gate, self.up = Linear(dim, hidden, bias), Linear(dim, hidden, bias)
        self.down = Linear(hidden, dim, bias)
        self.activation = checked_stage(self, activation)
        self.dropout = Dropout(dropout)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        """Applies the layer to each vector along the last axis.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: An input of shape `(..., dim)`.

        Returns:
            The output, of shape `(..., dim)`.
        """
        gate, up = side_by_side(params, x, self.gate, self.up)
        is_swiglu = self.activation in (silu, swish1)
        hidden = swiglu(gate, up) if is_swiglu else up * run_stage(self.activation, params, gate)
        return self.down(params, self.dropout(params, hidden))
