"""One step of a recurrent layer, for a loop of one's own. Gates are in the layers' order."""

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
        """The parts of the next state, stacked."""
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
    """x (..., in_features) and the state (..., hidden), by default zeros, give the next state.

    >>> cell = nn.GRUCell(3, 8)
    >>> cell(cell.init(jax.random.key(0)), np.ones((2, 3))).shape
    (2, 8)
    """

    _kind = "gru"

    def __call__(self, params: Params, x: TensorLike, state: TensorLike | None = None) -> Variable:
        return self._step(params, x, None if state is None else [state])[0]


class LSTMCell(_Cell):
    """As `GRUCell`, but its state is a pair `(h, c)`.

    >>> cell = nn.LSTMCell(3, 8)
    >>> h, c = cell(cell.init(jax.random.key(0)), np.ones((2, 3)))
    >>> h.shape
    (2, 8)
    """

    _kind = "lstm"

    def __call__(
        self, params: Params, x: TensorLike, state: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Variable, Variable]:
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"{describe(self)} takes its state as a pair (h, c).")
        both = self._step(params, x, state)
        return both[0], both[1]
