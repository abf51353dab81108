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
    """The base of Repeat and Ensemble, whose entries have a leading axis for `n` copies."""

    n: int

    def _stacked_copy(self, layer: Module, n: int) -> Any:
        """Sets `self.n`, and copies `layer` with a leading axis of `n` on each Parameter."""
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
    """Runs `n` copies of a layer one after another, as one scan.

    The layer is compiled once, so the time to compile does not grow with `n`. Each copy has its own
    weights, dropout masks and Buffers. The copies have no separate names, so they are frozen
    together and have no `decode`. If you need either, use a list of layers.

    Args:
        layer: The Module to copy. Its output must have the shape of its input.
        n: The number of copies.
        remat: Whether the backward pass recomputes each copy instead of storing its activations
            (gradient checkpointing).

    Attributes:
        layer: The stacked layer. Each of its entries has a further leading axis of length `n`.

    Raises:
        ValueError: If `layer` has a sparse table.

    Examples:
        >>> blocks = nn.Repeat(nn.Linear(4, 4), 3)
        >>> blocks.init(jax.random.key(0))["layer.weight"].shape
        (3, 4, 4)
    """

    def __init__(self, layer: Module, n: int, remat: bool = False) -> None:
        self.layer, self.remat = self._stacked_copy(layer, n), remat

    def __call__(self, params: Params, x: TensorLike, *args: Any, **kwargs: Any) -> Variable:
        """Passes `x` through each copy in turn.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The input of the first copy.
            *args: Further arguments, which every copy gets.
            **kwargs: Keyword arguments, such as `causal=True`, which every copy gets.

        Returns:
            The output of the last copy, in the shape of `x`.

        Raises:
            ShapeError: If the layer changes the shape of its input.
        """
        layer = autodiff.remat(self.layer, prevent_cse=False) if self.remat else self.layer

        def step(params: Params, x: Variable, _: None) -> tuple[Variable, None]:
            y = layer(params, x, *args, **kwargs)
            if (shape := getattr(y, "shape", type(y).__name__)) != x.shape:
                raise ShapeError(
                    f"{describe(self)} feeds its layer's output, {shape}, back in, so it must have "
                    f"the input's shape, {x.shape}."
                )
            return y, None

        names = self.layer.parameters()
        return scan_entries(step, params, names, as_variable(x), length=self.n)[0]
