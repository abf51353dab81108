"""Recurrent cells, which run one step at a time inside the user's own loop."""

from collections.abc import Sequence

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable, in_dtype_of, optional, positive, with_features
from lampjax.ops import linear, stack, zeros
from lampjax.ops.recurrence import CELLS, cell_step
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable


class _Cell(Module):
    _kind: str

    def __init__(self, in_features: int, hidden: int, *, bias: bool = True) -> None:
        self.in_features = positive(self, "in_features", in_features)
        self.hidden = positive(self, "hidden", hidden)
        start, width = init.uniform(-(hidden**-0.5), hidden**-0.5), CELLS[self._kind].gates * hidden
        self.weight_ih = Parameter((in_features, width), init=start)
        self.weight_hh = Parameter((hidden, width), init=start)
        self.bias_ih, self.bias_hh = (Parameter(width, init=start) if bias else None for _ in "ih")

    def _step(self, params: Params, x: TensorLike, state: Sequence[TensorLike] | None) -> Variable:
        """Returns the next state, with its parts (h, and for an LSTM c) stacked on axis 0."""
        w_ih, w_hh = params[self.weight_ih], params[self.weight_hh]
        x = in_dtype_of(w_ih, with_features(self, x, self.in_features))
        shape = (*x.shape[:-1], self.hidden)
        if state is None:
            state = [zeros(shape, w_hh.dtype)] * CELLS[self._kind].states
        parts = [in_dtype_of(w_hh, as_variable(part)) for part in state]
        if wrong := [part.shape for part in parts if part.shape != shape]:
            raise ShapeError(f"{describe(self)} takes a state of shape {shape} but got {wrong[0]}.")
        from_input = linear(x, w_ih, optional(params, self.bias_ih))
        from_state = linear(parts[0], w_hh, optional(params, self.bias_hh))
        return cell_step(stack(parts), from_input, from_state, self._kind)


class GRUCell(_Cell):
    """One step of a [`GRU`][lj.nn.GRU], for a loop of your own.

    The columns of each entry are the reset gate, the update gate and the candidate, in PyTorch's
    order. The weights are the transposes of PyTorch's.

    Args:
        in_features: The length of the input's last axis.
        hidden: The length of the state's last axis.
        bias: Whether the cell has biases.

    Attributes:
        weight_ih: The weight for the input, of shape `(in_features, 3 * hidden)`.
        weight_hh: The weight for the state, of shape `(hidden, 3 * hidden)`.
        bias_ih: The bias for the input, of shape `(3 * hidden,)`, or None.
        bias_hh: The bias for the state, of shape `(3 * hidden,)`, or None.

    Examples:
        >>> cell = nn.GRUCell(3, 8)
        >>> cell(cell.init(jax.random.key(0)), np.ones((2, 3))).shape
        (2, 8)
    """

    _kind = "gru"

    def __call__(self, params: Params, x: TensorLike, state: TensorLike | None = None) -> Variable:
        """Advances the state by one step.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The input at this step, of shape `(..., in_features)`.
            state: The previous state, of shape `(..., hidden)`. The default is zeros.

        Returns:
            The next state, of shape `(..., hidden)`.

        Raises:
            ShapeError: If `x` or `state` has the wrong shape.
        """
        return self._step(params, x, None if state is None else [state])[0]


class LSTMCell(_Cell):
    """One step of an [`LSTM`][lj.nn.LSTM], for a loop of your own.

    The columns of each entry are the input gate, the forget gate, the candidate and the output
    gate, in PyTorch's order. The weights are the transposes of PyTorch's.

    Args:
        in_features: The length of the input's last axis.
        hidden: The length of the state's last axis.
        bias: Whether the cell has biases.

    Attributes:
        weight_ih: The weight for the input, of shape `(in_features, 4 * hidden)`.
        weight_hh: The weight for the state, of shape `(hidden, 4 * hidden)`.
        bias_ih: The bias for the input, of shape `(4 * hidden,)`, or None.
        bias_hh: The bias for the state, of shape `(4 * hidden,)`, or None.

    Examples:
        >>> cell = nn.LSTMCell(3, 8)
        >>> h, c = cell(cell.init(jax.random.key(0)), np.ones((2, 3)))
        >>> h.shape
        (2, 8)
    """

    _kind = "lstm"

    def __call__(
        self, params: Params, x: TensorLike, state: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Variable, Variable]:
        """Advances the state by one step.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The input at this step, of shape `(..., in_features)`.
            state: The previous pair `(h, c)`, each of shape `(..., hidden)`. The default is zeros.

        Returns:
            The next pair `(h, c)`, each of shape `(..., hidden)`.

        Raises:
            ShapeError: If `x` or a part of `state` has the wrong shape.
            TypeError: If `state` is not a pair.
        """
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"{describe(self)} takes its state as a pair (h, c).")
        both = self._step(params, x, state)
        return both[0], both[1]
