"""Layers that pass messages along the edges of a graph."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import as_number
from lampjax.core.errors import ShapeError
from lampjax.core.op import Floats, Index, Mask, op
from lampjax.core.padded import LayerNodes
from lampjax.core.storage import TensorLike
from lampjax.core.tracing.marks import mark
from lampjax.nn.inputs import as_variable, in_dtype_of, optional, positive
from lampjax.ops.linear import linear
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe
from lampjax.variable import Variable


class _GraphLayer(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = positive(self, "in_features", in_features)
        self.out_features = positive(self, "out_features", out_features)
        self.weight = Parameter((in_features, out_features), init=init.glorot_uniform())
        self.bias = Parameter((out_features,), init=init.zeros) if bias else None

    def _messages(self, params: Params, x: TensorLike) -> Variable:
        x, weight = as_variable(x), params[self.weight]
        if x.ndim < 2 or x.shape[-1] != self.in_features:
            raise ShapeError(
                f"{describe(self)} takes shape (..., nodes, {self.in_features}) but got shape "
                f"{x.shape}."
            )
        return linear(in_dtype_of(weight, x), weight)


class GraphConv(_GraphLayer):
    """The graph convolution of Kipf and Welling.

    Node `r` sums `x[s] @ weight / sqrt(degree[s] * degree[r])` over its edges from nodes `s`. A
    node's degree is the number of edges that reach it, or the sum of their weights. A node with no
    edge to itself is given one.

    Args:
        in_features: The number of features of each node in the input.
        out_features: The number of features of each node in the output.
        bias: Whether to add a learned bias.

    Attributes:
        weight: A Parameter of shape `(in_features, out_features)`.
        bias: A Parameter of shape `(out_features,)`, or None.

    Examples:
        >>> layer = nn.GraphConv(3, 8)
        >>> layer(layer.init(jax.random.key(0)), np.ones((4, 3)), [0, 1, 2], [1, 2, 3]).shape
        (4, 8)
    """

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        senders: TensorLike,
        receivers: TensorLike,
        *,
        weights: TensorLike | None = None,
        mask: TensorLike | None = None,
    ) -> Variable:
        """Passes messages once along the edges `senders[i] -> receivers[i]`.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The features of the nodes, of shape `(..., nodes, in_features)`.
            senders: The node at which each edge starts. The shape is `(edges,)`, or `(..., edges)`
                with the batch axes of `x` if the graphs differ. An undirected graph lists each edge
                both ways.
            receivers: The node at which each edge ends, in either of those shapes.
            weights: A number for each edge, which multiplies its message. The default is 1.
            mask: A boolean for each edge, false for padding. By default all edges count.

        Returns:
            The new features of the nodes, of shape `(..., nodes, out_features)`.

        Raises:
            ShapeError: If `x` or an array of edges has the wrong shape.
            IndexError: If an edge names a node that does not exist. Under plain `jax.jit` the
                output for that graph is NaN instead.
        """
        messages, bias = self._messages(params, x), optional(params, self.bias)
        y = _graph_conv(messages, senders, receivers, weights, mask, bias)
        return in_dtype_of(messages, y)


class GraphAttention(_GraphLayer):
    """A graph attention layer, in which each node takes a weighted mean over its senders.

    With `h = x @ weight`, a head scores the edge from `s` to `r` as
    `leaky_relu(h[s] @ sender_score + h[r] @ receiver_score)`. Node `r` averages `h[s]` by the
    softmax of the scores of its edges. A node with no edge to itself is given one.

    Args:
        in_features: The number of features of each node in the input.
        out_features: The number of features of each node in the output, for all heads together.
        heads: The number of heads, which divide `out_features` among them.
        bias: Whether to add a learned bias.
        negative_slope: The slope of the leaky ReLU below zero.

    Attributes:
        weight: A Parameter of shape `(in_features, out_features)`.
        bias: A Parameter of shape `(out_features,)`, or None.
        sender_score: A Parameter of shape `(heads, out_features / heads)`.
        receiver_score: A Parameter of shape `(heads, out_features / heads)`.

    Raises:
        ValueError: If `heads` does not divide `out_features`.

    Examples:
        >>> layer = nn.GraphAttention(3, 8, heads=2)
        >>> layer(layer.init(jax.random.key(0)), np.ones((4, 3)), [0, 1, 2], [1, 2, 3]).shape
        (4, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        heads: int = 1,
        bias: bool = True,
        *,
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.heads = positive(self, "heads", heads)
        self.negative_slope = as_number(negative_slope, "GraphAttention: negative_slope")
        if out_features % heads:
            raise ValueError(
                f"{describe(self)}: {out_features} features do not divide into {heads} heads."
            )
        self.sender_score = Parameter((heads, out_features // heads), init=init.glorot_uniform())
        self.receiver_score = Parameter((heads, out_features // heads), init=init.glorot_uniform())

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        senders: TensorLike,
        receivers: TensorLike,
        *,
        mask: TensorLike | None = None,
    ) -> Variable:
        """Passes messages once along the edges `senders[i] -> receivers[i]`.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The features of the nodes, of shape `(..., nodes, in_features)`.
            senders: The node at which each edge starts. The shape is `(edges,)`, or `(..., edges)`
                with the batch axes of `x` if the graphs differ. An undirected graph lists each edge
                both ways.
            receivers: The node at which each edge ends, in either of those shapes.
            mask: A boolean for each edge, false for padding. By default all edges count.

        Returns:
            The new features of the nodes, of shape `(..., nodes, out_features)`.

        Raises:
            ShapeError: If `x` or an array of edges has the wrong shape.
            IndexError: If an edge names a node that does not exist. Under plain `jax.jit` the
                output for that graph is NaN instead.
        """
        messages, bias = self._messages(params, x), optional(params, self.bias)
        scores = params[self.sender_score], params[self.receiver_score]
        return _graph_attention(
            messages, senders, receivers, mask, *scores, bias, self.negative_slope
        )


def _checked_edges(
    x: Array, senders: Array, receivers: Array, mask: Array | None, weights: Array | None, name: str
) -> tuple[Array, Array, Array, Array]:
    """Checks the arrays of edges.

    Returns the senders and the receivers, both safe to index with; the mask of the real edges; and
    for each graph, whether all of its node indices were in range.
    """
    given = [a for a in (senders, receivers, mask, weights) if a is not None]
    batch = x.shape[:-2]
    if senders.ndim == 0 or any(
        a.shape not in (senders.shape[-1:], batch + senders.shape[-1:]) for a in given
    ):
        raise ShapeError(
            f"senders, receivers, mask and weights must each be (edges,), or {batch} + (edges,) "
            "for graphs that differ."
        )
    real = jnp.ones(senders.shape[-1], bool) if mask is None else mask
    senders, known_sender = check_index(jnp.where(real, senders, 0), x.shape[-2], name, "node")
    receivers, known = check_index(jnp.where(real, receivers, 0), x.shape[-2], name, "node")
    return senders, receivers, real, (known_sender & known).all(-1)[..., None, None]


def _lacks_loop(senders: Array, receivers: Array, real: Array, nodes: int) -> Array:
    """For each node, whether it has no edge to itself."""
    loops = (real & (senders == receivers)).astype(int)
    return jax.ops.segment_sum(loops, receivers, nodes) == 0


@op(widen=True, name="graph_conv")
def _graph_conv(
    x: Floats,
    senders: Index,
    receivers: Index,
    weights: Floats | None,
    mask: Mask | None,
    bias: Floats | None,
) -> Array:
    senders, receivers, real, valid = _checked_edges(
        x, senders, receivers, mask, weights, "graph_conv"
    )
    weights = jnp.where(real, 1 if weights is None else weights, 0).astype(x.dtype)

    def one_graph(x: Array, senders: Array, receivers: Array, real: Array, weights: Array) -> Array:
        added_loops = _lacks_loop(senders, receivers, real, len(x)).astype(x.dtype)
        degree = added_loops.at[receivers].add(weights)
        scale = jnp.where(degree == 0, 0, lax.rsqrt(jnp.where(degree == 0, 1, degree)))[:, None]
        x = x * scale
        sent = jnp.where(real[:, None], x[senders], 0) * weights[:, None]
        return (x * added_loops[:, None]).at[receivers].add(sent) * scale

    each = jnp.vectorize(one_graph, signature="(n,f),(e),(e),(e),(e)->(n,f)")
    x = mark(x, LayerNodes(is_result=False))
    y = poison(each(x, senders, receivers, real, weights), valid)
    return mark(y if bias is None else y + bias, LayerNodes(is_result=True))


@op(widen=True, name="graph_attention")
def _graph_attention(
    x: Floats,
    senders: Index,
    receivers: Index,
    mask: Mask | None,
    sender_score: Floats,
    receiver_score: Floats,
    bias: Floats | None,
    slope: float,
) -> Array:
    senders, receivers, real, valid = _checked_edges(
        x, senders, receivers, mask, None, "graph_attention"
    )

    def one_graph(x: Array, senders: Array, receivers: Array, real: Array) -> Array:
        h, nodes = x.reshape(len(x), *sender_score.shape), jnp.arange(len(x))
        real = jnp.append(real, _lacks_loop(senders, receivers, real, len(x)))[:, None]
        senders, receivers = jnp.append(senders, nodes), jnp.append(receivers, nodes)
        scores = (h * sender_score).sum(-1)[senders] + (h * receiver_score).sum(-1)[receivers]
        scores = jnp.where(real, jax.nn.leaky_relu(scores, slope), -jnp.inf)
        top = jax.ops.segment_max(lax.stop_gradient(scores), receivers, len(x))
        shares = jnp.exp(scores - top[receivers])[..., None]
        total = jax.ops.segment_sum(shares, receivers, len(x))
        sent = shares * jnp.where(real[..., None], h[senders], 0)
        return (jax.ops.segment_sum(sent, receivers, len(x)) / total).reshape(x.shape)

    each = jnp.vectorize(one_graph, signature="(n,f),(e),(e),(e)->(n,f)")
    x = mark(x, LayerNodes(is_result=False))
    y = poison(each(x, senders, receivers, real), valid)
    return mark(y if bias is None else y + bias, LayerNodes(is_result=True))
