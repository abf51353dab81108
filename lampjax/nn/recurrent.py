"""Recurrent layers.

Entries have PyTorch's names (`weight_ih_l0`, `bias_hh_l1_reverse`) and gate order. Weights are
(in, gates * hidden), which is the transpose of PyTorch's.
"""

from typing import TypeAlias

from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable, in_dtype_of, optional, positive, with_features
from lampjax.ops.joining import concatenate, stack
from lampjax.ops.recurrence import CELLS, recurrence
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable

_States: TypeAlias = tuple[TensorLike, ...] | None


class _Recurrent(Module):
    def __init__(
        self, cell: str, in_features: int, hidden: int, layers: int, bidirectional: bool, bias: bool
    ) -> None:
        self.cell = cell
        self.in_features = positive(self, "in_features", in_features)
        self.hidden = positive(self, "hidden", hidden)
        self.layers = positive(self, "layers", layers)
        self.bidirectional = bool(bidirectional)
        start, width = init.uniform(-(hidden**-0.5), hidden**-0.5), CELLS[cell].gates * hidden
        for layer in range(layers):
            inputs = hidden * (1 + self.bidirectional) if layer else in_features
            for suffix in self._suffixes(layer):
                for name, rows in (("ih", inputs), ("hh", hidden)):
                    setattr(self, f"weight_{name}{suffix}", Parameter((rows, width), init=start))
                for name in ("ih", "hh"):
                    declared = Parameter((width,), init=start) if bias else None
                    setattr(self, f"bias_{name}{suffix}", declared)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _run(
        self, params: Params, x: TensorLike, lengths: TensorLike | None, state: _States
    ) -> tuple[Variable, list[Variable]]:
        x = with_features(self, x, self.in_features)
        if x.ndim < 2:
            raise ShapeError(f"{describe(self)} takes (..., time, features) but got {x.shape}.")
        *batch, time, _ = x.shape
        if lengths is not None and (given := as_variable(lengths).shape) != tuple(batch):
            raise ShapeError(
                f"{describe(self)} takes one length for each sequence of x {x.shape}, in shape "
                f"{tuple(batch)}, but got shape {given}."
            )
        starts = self._initial_states(state, batch)
        ends: list[Variable] = []
        for layer in range(self.layers):
            directions: list[Variable] = []
            for suffix in self._suffixes(layer):
                w_ih, w_hh = (params[getattr(self, f"weight_{n}{suffix}")] for n in ("ih", "hh"))
                b_ih, b_hh = (
                    optional(params, getattr(self, f"bias_{n}{suffix}")) for n in ("ih", "hh")
                )
                start = None if starts is None else in_dtype_of(w_ih, starts[len(ends)])
                x, reverse = in_dtype_of(w_ih, x), bool(directions)
                packed = recurrence(x, start, lengths, w_ih, w_hh, b_ih, b_hh, self.cell, reverse)
                directions.append(packed[..., :time, :])
                ends.append(packed[..., time:, :])
            x = concatenate(directions, -1) if self.bidirectional else directions[0]
        end = stack(ends)
        return x, [end[..., i, :] for i in range(CELLS[self.cell].states)]

    def _initial_states(self, state: _States, batch: list[int]) -> Variable | None:
        """Checks the initial state, and stacks its parts (h, and for an LSTM c) on axis -2."""
        if state is None:
            return None
        shape = (self.layers * (1 + self.bidirectional), *batch, self.hidden)
        parts = [as_variable(part) for part in state]
        for part in parts:
            if part.shape != shape:
                raise ShapeError(
                    f"{describe(self)} takes a state of shape (layers * directions, ..., hidden), "
                    f"here {shape}, but got {part.shape}."
                )
        return stack(parts, -2)


class _OneState(_Recurrent):
    """The base of RNN and GRU, whose state is one array and not a pair."""

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        lengths: TensorLike | None = None,
        state: TensorLike | None = None,
    ) -> tuple[Variable, Variable]:
        """Runs the layer over whole sequences.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Sequences of shape `(..., time, in_features)`.
            lengths: The number of real steps in each sequence, as integers of shape `(...)`. The
                steps after those are never read, and their outputs are 0. By default all steps are
                real.
            state: The initial state, of shape `(layers * directions, ..., hidden)`. The default is
                zeros.

        Returns:
            A pair `(outputs, state)`. The outputs are those of the top layer, of shape
            `(..., time, directions * hidden)`. The state is the one after each sequence's real
            steps, of shape `(layers * directions, ..., hidden)`.

        Raises:
            ShapeError: If `x`, `lengths` or `state` has the wrong shape.
        """
        outputs, (end,) = self._run(params, x, lengths, None if state is None else (state,))
        return outputs, end


class RNN(_OneState):
    """A plain recurrent layer, whose step is `h = tanh(x @ weight_ih + h @ weight_hh + biases)`.

    Further layers have entries that end in `_l1`, `_l2` and so on, and their `weight_ih` has
    `directions * hidden` rows. The entries of the backward direction end in `_reverse`. These are
    PyTorch's names, but the weights are the transposes of PyTorch's.

    Args:
        in_features: The length of the input's last axis.
        hidden: The length of the state's last axis.
        layers: The number of stacked layers. Each reads the outputs of the layer below.
        bidirectional: Whether each layer also reads the sequence backwards, with weights of its
            own. The outputs of the two directions are concatenated.
        nonlinearity: `"tanh"` or `"relu"`.
        bias: Whether the layer has biases.

    Attributes:
        weight_ih_l0: The first layer's weight for the input, of shape `(in_features, hidden)`.
        weight_hh_l0: Its weight for the state, of shape `(hidden, hidden)`.
        bias_ih_l0: Its bias for the input, of shape `(hidden,)`, or None.
        bias_hh_l0: Its bias for the state, of shape `(hidden,)`, or None.

    Examples:
        >>> rnn = nn.RNN(3, 8)
        >>> sorted(rnn.parameters())
        ['bias_hh_l0', 'bias_ih_l0', 'weight_hh_l0', 'weight_ih_l0']
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        layers: int = 1,
        bidirectional: bool = False,
        *,
        nonlinearity: str = "tanh",
        bias: bool = True,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'RNN: nonlinearity is "tanh" or "relu", but got {nonlinearity!r}.')
        super().__init__(nonlinearity, in_features, hidden, layers, bidirectional, bias)


class GRU(_OneState):
    """A recurrent layer of gated recurrent units.

    The columns of each entry are the reset gate, the update gate and the candidate, in PyTorch's
    order.

    Further layers have entries that end in `_l1`, `_l2` and so on, and their `weight_ih` has
    `directions * hidden` rows. The entries of the backward direction end in `_reverse`. These are
    PyTorch's names, but the weights are the transposes of PyTorch's.

    Args:
        in_features: The length of the input's last axis.
        hidden: The length of the state's last axis.
        layers: The number of stacked layers. Each reads the outputs of the layer below.
        bidirectional: Whether each layer also reads the sequence backwards, with weights of its
            own. The outputs of the two directions are concatenated.
        bias: Whether the layer has biases.

    Attributes:
        weight_ih_l0: The first layer's weight for the input, of shape `(in_features, 3 * hidden)`.
        weight_hh_l0: Its weight for the state, of shape `(hidden, 3 * hidden)`.
        bias_ih_l0: Its bias for the input, of shape `(3 * hidden,)`, or None.
        bias_hh_l0: Its bias for the state, of shape `(3 * hidden,)`, or None.

    Examples:
        >>> gru = nn.GRU(3, 8)
        >>> outputs, state = gru(gru.init(jax.random.key(0)), np.ones((2, 5, 3)), lengths=[5, 2])
        >>> outputs.shape, state.shape, bool((state[0, 1] == outputs[1, 1]).numpy().all())
        ((2, 5, 8), (1, 2, 8), True)
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        layers: int = 1,
        bidirectional: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__("gru", in_features, hidden, layers, bidirectional, bias)


class LSTM(_Recurrent):
    """A recurrent layer with long short-term memory, whose state is a pair `(h, c)`.

    The columns of each entry are the input gate, the forget gate, the candidate and the output
    gate, in PyTorch's order.

    Further layers have entries that end in `_l1`, `_l2` and so on, and their `weight_ih` has
    `directions * hidden` rows. The entries of the backward direction end in `_reverse`. These are
    PyTorch's names, but the weights are the transposes of PyTorch's.

    Args:
        in_features: The length of the input's last axis.
        hidden: The length of the state's last axis.
        layers: The number of stacked layers. Each reads the outputs of the layer below.
        bidirectional: Whether each layer also reads the sequence backwards, with weights of its
            own. The outputs of the two directions are concatenated.
        bias: Whether the layer has biases.

    Attributes:
        weight_ih_l0: The first layer's weight for the input, of shape `(in_features, 4 * hidden)`.
        weight_hh_l0: Its weight for the state, of shape `(hidden, 4 * hidden)`.
        bias_ih_l0: Its bias for the input, of shape `(4 * hidden,)`, or None.
        bias_hh_l0: Its bias for the state, of shape `(4 * hidden,)`, or None.

    Examples:
        >>> lstm = nn.LSTM(3, 8)
        >>> outputs, (h, c) = lstm(lstm.init(jax.random.key(0)), np.ones((2, 5, 3)))
        >>> outputs.shape, h.shape
        ((2, 5, 8), (1, 2, 8))
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        layers: int = 1,
        bidirectional: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__("lstm", in_features, hidden, layers, bidirectional, bias)

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        lengths: TensorLike | None = None,
        state: tuple[TensorLike, TensorLike] | None = None,
    ) -> tuple[Variable, tuple[Variable, Variable]]:
        """Runs the layer over whole sequences.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Sequences of shape `(..., time, in_features)`.
            lengths: The number of real steps in each sequence, as integers of shape `(...)`. The
                steps after those are never read, and their outputs are 0. By default all steps are
                real.
            state: The initial pair `(h, c)`, each of shape `(layers * directions, ..., hidden)`.
                The default is zeros.

        Returns:
            `(outputs, (h, c))`. The outputs are those of the top layer, of shape
            `(..., time, directions * hidden)`. The pair is the state after each sequence's real
            steps, and each part has the shape `(layers * directions, ..., hidden)`.

        Raises:
            ShapeError: If `x`, `lengths` or a part of `state` has the wrong shape.
            TypeError: If `state` is not a pair.
        """
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"{describe(self)} takes its state as a pair (h, c).")
        outputs, (h, c) = self._run(params, x, lengths, state)
        return outputs, (h, c)
