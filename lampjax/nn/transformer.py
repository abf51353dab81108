"""Transformer blocks."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from jax.typing import DTypeLike

from lampjax.core.convert import is_traced
from lampjax.core.errors import ShapeError
from lampjax.core.storage import TensorLike
from lampjax.nn.attention import MultiHeadAttention
from lampjax.nn.cache import KeyValueCache
from lampjax.nn.containers import MLP, Stage, checked_stage, run_stage
from lampjax.nn.dropout import Dropout
from lampjax.nn.experts import Experts, Routing
from lampjax.nn.inputs import as_factor, positive, with_features
from lampjax.nn.normalization import LayerNorm, NormLike, new_norm
from lampjax.ops.activations import gelu
from lampjax.ops.attention import Causal
from lampjax.params import Module, Params
from lampjax.params.module import describe
from lampjax.variable import Variable


class _Block(Module):
    """The base of the blocks: residual branches with norms, whose parts a user may supply."""

    dim: int
    norm_first: bool
    attn: MultiHeadAttention
    mlp: Stage
    dropout: Dropout
    residual_scale = 1.0

    def init_cache(
        self, batch: int | Sequence[int], length: int, dtype: DTypeLike = "float32"
    ) -> KeyValueCache:
        """Makes an empty cache for `decode`.

        Args:
            batch: The batch size, or the shape of the batch axes.
            length: The number of tokens for which the cache has room.
            dtype: The float dtype of the keys and values.

        Returns:
            A cache whose `position` is 0.
        """
        return self.attn.init_cache(batch, length, dtype)

    def _attention(
        self, given: MultiHeadAttention | None, heads: int | None, rate: float, **options: Any
    ) -> Any:
        if given is not None:
            self._check_unused("attention", options)
            if heads not in (None, getattr(given, "heads", heads)):
                raise ValueError(
                    f"{describe(self)} got {heads} heads, and an attention with {given.heads}."
                )
            return checked_stage(self, given)
        if heads is None:
            raise TypeError(f"{describe(self)} needs a number of heads, or a built attention=.")
        own = options.pop("attention_dropout")
        return MultiHeadAttention(self.dim, heads, rate if own is None else own, **options)

    def _mlp(self, given: Stage | None, hidden: int | None, activation: Stage | None) -> Stage:
        if given is not None:
            self._check_unused("mlp", {"hidden": hidden, "activation": activation})
            return checked_stage(self, given)
        sizes = [self.dim, 4 * self.dim if hidden is None else hidden, self.dim]
        return MLP(sizes, gelu if activation is None else activation)

    def _check_unused(self, part: str, options: dict[str, Any]) -> None:
        if unused := [name for name, value in options.items() if value is not None]:
            raise ValueError(
                f"{describe(self)} got a built {part}, so {' and '.join(unused)} would have no "
                f"effect. Set that on the {part}."
            )

    def _branch_input(self, params: Params, norm: Any, x: Variable) -> Variable:
        """Returns the input of a branch, which is normalised in a pre-norm block."""
        return norm(params, x) if self.norm_first and norm is not None else x

    def _add_branch(
        self, params: Params, norm: Any, x: Variable, branch: Variable, output_norm: Any = None
    ) -> Variable:
        """Adds the output of a branch to `x`. In a post-norm block, the sum is then normalised."""
        if branch.shape != x.shape:
            raise ShapeError(
                f"{describe(self)} adds each part's output to its input, {x.shape}, but one gave "
                f"shape {branch.shape}."
            )
        branch = self.dropout(
            params, branch if output_norm is None else output_norm(params, branch)
        )
        is_plain = not is_traced(self.residual_scale) and self.residual_scale == 1
        x = x + (branch if is_plain else self.residual_scale * branch)
        return x if self.norm_first or norm is None else norm(params, x)

    def _branch(
        self,
        params: Params,
        norm: Any,
        part: Stage,
        x: TensorLike,
        *args: Any,
        output_norm: Any = None,
        **options: Any,
    ) -> Variable:
        """Runs `part` as one residual branch, with its norms and dropout."""
        x = with_features(self, x, self.dim)
        y = run_stage(part, params, self._branch_input(params, norm, x), *args, **options)
        return self._add_branch(params, norm, x, y, output_norm)

    def _decode_branch(
        self,
        params: Params,
        norm: Any,
        x: TensorLike,
        cache: KeyValueCache,
        output_norm: Any = None,
        **options: Any,
    ) -> tuple[Variable, KeyValueCache]:
        """Runs the self-attention branch through a cache."""
        x = with_features(self, x, self.dim)
        y, cache = self.attn.decode(params, self._branch_input(params, norm, x), cache, **options)
        return self._add_branch(params, norm, x, y, output_norm), cache


class TransformerBlock(_Block):
    """A transformer block, which computes `x + attn(norm1(x))` and then `x + mlp(norm2(x))`.

    By default it is pre-norm, with LayerNorm and an MLP with GELU. To change a part further, build
    it and pass it as `attention` or `mlp`. Build it anew for each block, since a part that two
    blocks hold has tied weights.

    Args:
        dim: The number of features of the input and of the output.
        heads: The number of attention heads. It may be left out if `attention` is given.
        hidden: The number of hidden features of the MLP. The default is `4 * dim`.
        dropout: The dropout rate for the output of each branch and, unless `attention_dropout` is
            given, for the attention weights.
        activation: The activation of the MLP. The default is GELU.
        norm_first: Whether each norm comes at the start of its branch (pre-norm). If false, it
            follows the residual sum (post-norm).
        eps: The epsilon of the norms. By default each norm has its own default.
        attention_dropout: The dropout rate for the attention weights. The default is `dropout`.
        context_dim: The number of features of the context. The default is `dim`.
        key_heads: The number of heads of the keys and values. The default is `heads`.
        norm: The kind of norm: a class, a function of the width that builds a norm, a built norm to
            copy, or None for no norm.
        output_norm: A kind of norm for the output of each branch, before it is added to `x`.
        residual_scale: A factor for the output of each branch, before it is added to `x`.
        attention: A built MultiHeadAttention, in the place of `heads`, `attention_dropout`,
            `context_dim` and `key_heads`.
        mlp: A built layer, such as a GatedMLP or an Experts, in the place of `hidden` and
            `activation`.

    Attributes:
        norm1: The norm of the attention branch, or None.
        attn: The MultiHeadAttention.
        norm2: The norm of the MLP branch, or None.
        mlp: The feed-forward layer, by default an `MLP([dim, hidden, dim])`.
        output_norm1: The `output_norm` of the attention branch, or None.
        output_norm2: The `output_norm` of the MLP branch, or None.

    Raises:
        TypeError: If neither `heads` nor `attention` is given.
        ValueError: If a part is given built, together with an option that is meant for that part.

    Examples:
        >>> attention = nn.MultiHeadAttention(8, 2, bias=False, rotary=nn.Rotary())
        >>> mlp = nn.GatedMLP(8, 24)
        >>> llama = nn.TransformerBlock(8, norm=nn.RMSNorm, attention=attention, mlp=mlp)
        >>> llama(llama.init(jax.random.key(0)), np.ones((3, 5, 8)), causal=True).shape
        (3, 5, 8)
    """

    def __init__(
        self,
        dim: int,
        heads: int | None = None,
        hidden: int | None = None,
        dropout: float = 0.0,
        *,
        activation: Stage | None = None,
        norm_first: bool = True,
        eps: float | None = None,
        attention_dropout: float | None = None,
        context_dim: int | None = None,
        key_heads: int | None = None,
        norm: NormLike | None = LayerNorm,
        output_norm: NormLike | None = None,
        residual_scale: float = 1.0,
        attention: MultiHeadAttention | None = None,
        mlp: Stage | None = None,
    ) -> None:
        self.dim, self.norm_first = positive(self, "dim", dim), norm_first
        self.residual_scale = as_factor(self, "residual_scale", residual_scale)

        def built(kind: NormLike | None) -> Any:
            return None if kind is None else new_norm(self, kind, dim, eps)

        self.norm1 = built(norm)
        self.attn = self._attention(
            attention,
            heads,
            dropout,
            attention_dropout=attention_dropout,
            context_dim=context_dim,
            key_heads=key_heads,
        )
        self.output_norm1, self.norm2 = built(output_norm), built(norm)
        self.mlp = self._mlp(mlp, hidden, activation)
        self.output_norm2, self.dropout = built(output_norm), Dropout(dropout)

    @overload
    def __call__(
        self,
        params: Params,
        x: TensorLike,
        context: TensorLike | KeyValueCache | None = None,
        *,
        with_routing: Literal[False] = False,
        **options: Any,
    ) -> Variable: ...
    @overload
    def __call__(
        self,
        params: Params,
        x: TensorLike,
        context: TensorLike | KeyValueCache | None = None,
        *,
        with_routing: Literal[True],
        **options: Any,
    ) -> tuple[Variable, Routing | None]: ...
    def __call__(
        self,
        params: Params,
        x: TensorLike,
        context: TensorLike | KeyValueCache | None = None,
        *,
        mask: TensorLike | None = None,
        causal: Causal = False,
        with_routing: bool = False,
        **options: Any,
    ) -> Variable | tuple[Variable, Routing | None]:
        """Runs the block on whole sequences.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Sequences of shape `(..., time, dim)`.
            context: Sequences of shape `(..., context_time, context_dim)`, or their cache. The
                block's one attention then reads the context instead of `x`. For both kinds of
                attention, use a [`DecoderBlock`][lj.nn.DecoderBlock].
            mask: Booleans that broadcast to `(..., heads, queries, keys)`, true where a query may
                attend.
            causal: Whether to hide the keys after each query. With a context, pass `"start"` or
                `"end"` to say which ends of the two sequences are aligned.
            with_routing: Whether to return the routing of the `mlp` too.
            **options: The other keywords of a call of
                [`MultiHeadAttention`][lj.nn.MultiHeadAttention]: `bias`, `positions`, `segments`
                and `context_segments`.

        Returns:
            The output, of shape `(..., time, dim)`. With `with_routing`, a pair
            `(output, routing)`, where the routing is None unless the `mlp` is an Experts.

        Raises:
            ValueError: If `causal=True` is passed with a context.
        """
        if context is not None and causal and not isinstance(causal, str):
            raise ValueError(
                f"{describe(self)} has one attention, which reads the context instead of x, so "
                "causal=True would hide the later part of the context. For a decoder, use "
                'nn.DecoderBlock. If the two are one sequence, pass causal="start" or "end".'
            )
        options |= {"mask": mask, "causal": causal, "output_norm": self.output_norm1}
        x = self._branch(params, self.norm1, self.attn, x, context, **options)
        if with_routing and isinstance(self.mlp, Experts):
            y, routing = self.mlp.routed(params, self._branch_input(params, self.norm2, x))
            return self._add_branch(params, self.norm2, x, y, self.output_norm2), routing
        x = self._branch(params, self.norm2, self.mlp, x, output_norm=self.output_norm2)
        return (x, None) if with_routing else x

    def decode(
        self, params: Params, x: TensorLike, cache: KeyValueCache, **options: TensorLike | None
    ) -> tuple[Variable, KeyValueCache]:
        """Runs the block causally on the next tokens, with a cache of the earlier tokens.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The next tokens, of shape `(..., time, dim)`.
            cache: The cache from `init_cache` or from the previous call.
            **options: The `mask` and `bias` of
                [`MultiHeadAttention.decode`][lj.nn.MultiHeadAttention.decode].

        Returns:
            The output, of shape `(..., time, dim)`, and the cache with the new tokens.

        Raises:
            IndexError: If the cache overflows. Under plain `jax.jit` the output is NaN instead.
        """
        x, cache = self._decode_branch(params, self.norm1, x, cache, self.output_norm1, **options)
        return self._branch(params, self.norm2, self.mlp, x, output_norm=self.output_norm2), cache


class DecoderBlock(_Block):
    """The decoder block of an encoder-decoder: causal self-attention, cross-attention and an MLP.

    Each of the three is a residual branch with a norm, as in a
    [`TransformerBlock`][lj.nn.TransformerBlock].

    Args:
        dim: The number of features of the input and of the output.
        heads: The number of attention heads. It may be left out if `attention` is given.
        hidden: The number of hidden features of the MLP. The default is `4 * dim`.
        dropout: The dropout rate for the output of each branch and, unless `attention_dropout` is
            given, for the attention weights.
        activation: The activation of the MLP. The default is GELU.
        norm_first: Whether each norm comes at the start of its branch (pre-norm). If false, it
            follows the residual sum (post-norm).
        eps: The epsilon of the norms. By default each norm has its own default.
        attention_dropout: The dropout rate for the attention weights. The default is `dropout`.
        context_dim: The number of features of the context. The default is `dim`.
        key_heads: The number of heads of the keys and values. The default is `heads`.
        norm: The kind of norm: a class, a function of the width that builds a norm, or a built norm
            to copy.
        attention: A built MultiHeadAttention for the self-attention.
        cross_attention: A built MultiHeadAttention for the attention to the context.
        mlp: A built layer, such as a GatedMLP, in the place of `hidden` and `activation`.

    Attributes:
        norm1: The norm of the self-attention branch.
        attn: The MultiHeadAttention from `x` to itself.
        norm2: The norm of the cross-attention branch.
        cross_attn: The MultiHeadAttention from `x` to the context.
        norm3: The norm of the MLP branch.
        mlp: The feed-forward layer, by default an `MLP([dim, hidden, dim])`.

    Raises:
        TypeError: If neither `heads` nor `attention` is given.
        ValueError: If a part is given built, together with an option that is meant for that part.

    Examples:
        >>> block = nn.DecoderBlock(8, 2, context_dim=6)
        >>> block(block.init(jax.random.key(0)), np.ones((3, 5, 8)), np.ones((3, 9, 6))).shape
        (3, 5, 8)
    """

    def __init__(
        self,
        dim: int,
        heads: int | None = None,
        hidden: int | None = None,
        dropout: float = 0.0,
        *,
        activation: Stage | None = None,
        norm_first: bool = True,
        eps: float | None = None,
        attention_dropout: float | None = None,
        context_dim: int | None = None,
        key_heads: int | None = None,
        norm: NormLike = LayerNorm,
        attention: MultiHeadAttention | None = None,
        cross_attention: MultiHeadAttention | None = None,
        mlp: Stage | None = None,
    ) -> None:
        self.dim, self.norm_first = positive(self, "dim", dim), norm_first
        shared = {"attention_dropout": attention_dropout, "key_heads": key_heads}
        self.norm1 = new_norm(self, norm, dim, eps)
        self.attn = self._attention(attention, heads, dropout, **shared)
        self.norm2 = new_norm(self, norm, dim, eps)
        if heads is None and cross_attention is None:
            heads = self.attn.heads
        self.cross_attn = self._attention(
            cross_attention, heads, dropout, context_dim=context_dim, **shared
        )
        self.norm3 = new_norm(self, norm, dim, eps)
        self.mlp = self._mlp(mlp, hidden, activation)
        self.dropout = Dropout(dropout)

    def __call__(
        self,
        params: Params,
        x: TensorLike,
        context: TensorLike | KeyValueCache,
        *,
        mask: TensorLike | None = None,
        context_mask: TensorLike | None = None,
        causal: Causal = True,
        context_segments: TensorLike | None = None,
        **options: TensorLike | None,
    ) -> Variable:
        """Runs the block on whole sequences.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Sequences of shape `(..., time, dim)`.
            context: Sequences of shape `(..., context_time, context_dim)`, such as an encoder's
                output, or their cache from `context_cache`.
            mask: Booleans for the self-attention that broadcast to `(..., heads, time, time)`, true
                where a query may attend.
            context_mask: Booleans for the cross-attention that broadcast to
                `(..., heads, time, context_time)`.
            causal: Whether the self-attention hides the keys after each query.
            context_segments: For packed rows, the numbers of the texts in the context, of shape
                `(..., context_time)`. Pass `segments` too. Each text then reads the part of the
                context that has its number.
            **options: The `bias`, `positions` and `segments` of the self-attention, as in a call of
                [`MultiHeadAttention`][lj.nn.MultiHeadAttention].

        Returns:
            The output, of shape `(..., time, dim)`.

        Raises:
            TypeError: If `context` is None.
        """
        x = self._branch(params, self.norm1, self.attn, x, mask=mask, causal=causal, **options)
        numbers = {"segments": options.get("segments"), "context_segments": context_segments}
        packing = {name: value for name, value in numbers.items() if value is not None}
        return self._cross_attention_and_mlp(params, x, context, context_mask, **packing)

    def context_cache(
        self, params: Params, context: TensorLike, *, mask: TensorLike | None = None
    ) -> KeyValueCache:
        """Computes the keys and values of a context once, so that many calls can reuse them.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            context: Sequences of shape `(..., context_time, context_dim)`.
            mask: Booleans of shape `(..., 1, 1, context_time)`, false for padding. The cache keeps
                the mask. By default there is no padding.

        Returns:
            A cache to pass in the place of `context`.

        Raises:
            ShapeError: If `mask` differs between heads or between queries.
        """
        return self.cross_attn.context_cache(params, context, mask=mask)

    def decode(
        self,
        params: Params,
        x: TensorLike,
        cache: KeyValueCache,
        context: TensorLike | KeyValueCache,
        *,
        context_mask: TensorLike | None = None,
        **options: TensorLike | None,
    ) -> tuple[Variable, KeyValueCache]:
        """Runs the block on the next tokens, with a cache of the earlier tokens.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: The next tokens, of shape `(..., time, dim)`.
            cache: The cache of the self-attention, from `init_cache` or from the previous call.
            context: The result of `context_cache`. The context itself also works, but its keys and
                values are then computed again at each call.
            context_mask: Booleans for the cross-attention that broadcast to
                `(..., heads, time, context_time)`, true where a query may attend.
            **options: The `mask` and `bias` of
                [`MultiHeadAttention.decode`][lj.nn.MultiHeadAttention.decode].

        Returns:
            The output, of shape `(..., time, dim)`, and the cache with the new tokens.

        Raises:
            IndexError: If the cache overflows. Under plain `jax.jit` the output is NaN instead.
        """
        x, cache = self._decode_branch(params, self.norm1, x, cache, **options)
        return self._cross_attention_and_mlp(params, x, context, context_mask), cache

    def _cross_attention_and_mlp(
        self,
        params: Params,
        x: Variable,
        context: TensorLike | KeyValueCache,
        mask: TensorLike | None,
        **packing: TensorLike,
    ) -> Variable:
        if context is None:
            raise TypeError(f"{describe(self)} needs a context. Without one, use TransformerBlock.")
        x = self._branch(params, self.norm2, self.cross_attn, x, context, mask=mask, **packing)
        return self._branch(params, self.norm3, self.mlp, x)
