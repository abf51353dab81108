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


def checked_stage(owner: Module, stage: Any) -> Stage:
    if isinstance(stage, type) and issubclass(stage, Module):
        name = stage.__name__
        raise TypeError(f"{describe(owner)} got the class {name}. Build the layer: {name}(...).")
    if not callable(stage):
        repair = " Unpack it with *." if isinstance(stage, list | tuple | Iterator) else ""
        kind = type(stage).__name__
        raise TypeError(f"{describe(owner)} takes layers and functions but got a {kind}.{repair}")
    return stage


def run_stage(stage: Stage, params: Params, x: Any, *args: Any, **kwargs: Any) -> Any:
    """`stage` on `x`. JAX's own functions, such as `jax.nn.silu`, are given the bare array."""
    x = as_variable(x) if hasattr(x, "shape") else x
    if isinstance(stage, Module):
        return stage(params, x, *args, **kwargs)
    inner = stage.func if isinstance(stage, functools.partial) else stage
    from_jax = str(getattr(inner, "__module__", None)).partition(".")[0] == "jax"
    return (lift(stage) if from_jax else stage)(x, *args, **kwargs)


class Sequential(Module):
    """Layers and functions, one after another. Each is named by its position.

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
        for layer in self.layers:
            x = run_stage(layer, params, x)
        return x

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        """One layer, or a run of them. Either takes the registry of the whole model."""
        if not isinstance(index, slice):
            return self.layers[index]
        part = copy.copy(self)  # A newly built Sequential would rename the weights from 0.
        vars(part).update(layers=self.layers[index], _lj_token=object())
        return part


class Residual(Module):
    """x + layer(x), or shortcut(x) + layer(x). Further arguments go to `layer`.

    >>> block = nn.Residual(nn.MLP([4, 16, 4]))
    >>> block(block.init(jax.random.key(0)), np.ones((5, 4))).shape
    (5, 4)
    """

    def __init__(self, layer: Stage, *, shortcut: Stage | None = None) -> None:
        self.layer = checked_stage(self, layer)
        self.shortcut = None if shortcut is None else checked_stage(self, shortcut)

    def __call__(self, params: Params, x: TensorLike, *args: Any, **kwargs: Any) -> Variable:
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
    """Linear layers through `sizes`, with the activation and dropout after all but the last.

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
        for layer in self.layers[:-1]:
            x = self.dropout(params, run_stage(self.activation, params, layer(params, x)))
        return self.layers[-1](params, x)


class GatedMLP(Module):
    """down(activation(gate(x)) * up(x)), on (..., dim). With the default, SiLU, it is SwiGLU.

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
        gate, up = side_by_side(params, x, self.gate, self.up)
        is_swiglu = self.activation in (silu, swish1)
        hidden = swiglu(gate, up) if is_swiglu else up * run_stage(self.activation, params, gate)
        return self.down(params, self.dropout(params, hidden))
