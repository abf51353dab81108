"""Many layers of one kind, compiled once."""

from typing import Any

from lampjax import autodiff
from lampjax.autodiff.control import scan_entries
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable, positive
from lampjax.params import Module, Parameter, Params
from lampjax.params.module import describe, map_parameters
from lampjax.variable import Variable


class Stacked(Module):
    """A layer whose entries have a leading axis, for `n` copies of it."""

    n: int

    def _stacking(self, layer: Module, n: int) -> Any:
        kind = type(self).__name__
        if not isinstance(layer, Module):
            raise TypeError(f"{kind} takes a Module but got {type(layer).__name__}.")
        self.n = positive(self, "n", n)

        def stacked(parameter: Parameter) -> Parameter:
            if parameter.kind == "lookup":
                raise ValueError(f"{kind} cannot stack a sparse table. Build it with sparse=False.")
            return parameter.changed(stack=(self.n, *parameter.stack))

        return map_parameters(layer, stacked)

    def _stack(self) -> tuple[int, ...]:
        return (self.n,)


class Repeat(Stacked):
    """`n` layers like `layer`, one after another, as one scan over stacked entries.

    Each has its own values, keys and Buffers. The output must have the input's shape. Further
    arguments go to every layer. With `remat`, the backward pass computes each layer again.

    >>> blocks = nn.Repeat(nn.Linear(4, 4), 3)
    >>> blocks.init(jax.random.key(0))["layer.weight"].shape
    (3, 4, 4)
    """

    def __init__(self, layer: Module, n: int, remat: bool = False) -> None:
        self.layer, self.remat = self._stacking(layer, n), remat

    def __call__(self, params: Params, x: TensorLike, *args: Any, **kwargs: Any) -> Variable:
        layer = autodiff.remat(self.layer, prevent_cse=False) if self.remat else self.layer

        def one(params: Params, x: Variable, _: None) -> tuple[Variable, None]:
            y = layer(params, x, *args, **kwargs)
            if (shape := getattr(y, "shape", type(y).__name__)) != x.shape:
                raise ShapeError(
                    f"{describe(self)} feeds its layer's output, {shape}, back in, so it must have "
                    f"the input's shape, {x.shape}."
                )
            return y, None

        names = self.layer.parameters()
        return scan_entries(one, params, names, as_variable(x), length=self.n)[0]
