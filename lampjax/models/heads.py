"""Heads: the layers that turn a model's hidden states into the result of a task."""

from collections.abc import Mapping, Sequence, Set
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from lampjax import nn
from lampjax.core.op import Floats, Mask, op
from lampjax.core.shapes import at_least
from lampjax.core.storage import TensorLike
from lampjax.nn.containers import Stage, run_stage
from lampjax.nn.inputs import optional, with_rank_of
from lampjax.params import Module, Parameter, Params, init
from lampjax.variable import Variable

#: A number of classes, or their names.
Labels: TypeAlias = int | Sequence[str]
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def as_labels(labels: Labels) -> tuple[str, ...]:
    if isinstance(labels, str | Set | Mapping):
        raise TypeError(f"labels is a count, or a list of names in order, but got {labels!r:.80}.")
    if not hasattr(labels, "__len__"):
        return tuple(f"LABEL_{i}" for i in range(at_least("labels", labels, 1)))
    names = tuple(map(str, labels))  # type: ignore[arg-type]
    at_least("the number of labels", len(names), 1)
    return names


class Classifier(nn.Linear):
    """A linear layer that also holds the name of each of its outputs.

    As the head of a model, it supplies `model.labels`, which `save` writes into the config.

    Args:
        in_features: The size of the input's last axis.
        labels: The names of the classes in order, or their number, which gives the names `LABEL_0`,
            `LABEL_1` and so on.
        bias: Whether to add a learned bias.

    Attributes:
        labels: The names of the classes, as a tuple.
        weight: The matrix, of shape `(in_features, classes)`.
        bias: The bias, of shape `(classes,)`, or None.

    Raises:
        TypeError: If `labels` is a string, a set or a dict.

    Examples:
        >>> head = lj.models.Classifier(8, ["no", "yes"])
        >>> head.out_features, head.labels
        (2, ('no', 'yes'))
    """

    def __init__(self, in_features: int, labels: Labels, bias: bool = True) -> None:
        self.labels = as_labels(labels)
        super().__init__(in_features, len(self.labels), bias)


class ClassifierHead(Module):
    """Dropout and a Classifier. With an `activation`, a dense layer comes first."""

    def __init__(
        self,
        in_features: int,
        labels: Labels,
        dropout: float = 0.0,
        *,
        bias: bool = True,
        activation: Stage | None = None,
        input_dropout: float = 0.0,
    ) -> None:
        self.in_features, self.activation = in_features, activation
        self.input_dropout = None if activation is None else nn.Dropout(input_dropout)
        self.dense = None if activation is None else nn.Linear(in_features, in_features)
        self.dropout = nn.Dropout(dropout)
        self.out = Classifier(in_features, labels, bias)

    def __call__(self, params: Params, x: TensorLike) -> Variable:
        for stage in (self.input_dropout, self.dense, self.activation, self.dropout):
            x = x if stage is None else run_stage(stage, params, x)
        return self.out(params, x)


def text_head(task: str, dim: int, labels: Labels | None, dropout: float) -> Module | None:
    """The usual head of a text model for `task`, or None if the task has no such head."""
    if task == "answer":
        return ClassifierHead(dim, ("start", "end"))
    if task == "embed":
        return Pooling()
    return None if labels is None else ClassifierHead(dim, labels, dropout)


class TokenLogits(Module):
    """The output layer over the vocabulary. If `tied`, its matrix is the token embeddings."""

    def __init__(self, dim: int, vocabulary: int, tied: bool, bias: bool = True) -> None:
        self.out = None if tied else nn.Linear(dim, vocabulary, bias)
        self.bias = Parameter((vocabulary,), init=init.zeros) if tied and bias else None

    def __call__(self, params: Params, x: Variable, tokens: nn.Embedding) -> Variable:
        if self.out is not None:
            return self.out(params, x)
        logits, bias = tokens.attend(params, x), optional(params, self.bias)
        return logits if bias is None else logits + with_rank_of(x, bias)


class MaskedTokenHead(TokenLogits):
    """The head of a masked language model: a dense layer and a norm come before the logits."""

    def __init__(
        self, dim: int, vocabulary: int, activation: Stage, eps: float, tied: bool
    ) -> None:
        self.dense, self.activation = nn.Linear(dim, dim), activation
        self.norm = nn.LayerNorm(dim, eps)
        super().__init__(dim, vocabulary, tied)

    def __call__(self, params: Params, x: TensorLike, tokens: nn.Embedding) -> Variable:
        x = self.norm(params, run_stage(self.activation, params, self.dense(params, x)))
        return super().__call__(params, x, tokens)


class Pooling(Module):
    """Pools a text's hidden states into one vector, as sentence-transformers does.

    The results of the pooling `modes` are concatenated and passed through `layers`. The vector is
    then cut to `truncate_dim` numbers, and is not normalised again.
    """

    def __init__(
        self,
        modes: Sequence[str] = ("mean",),
        layers: Sequence[Stage] = (),
        truncate_dim: int | None = None,
    ) -> None:
        self.modes, self.layers, self.truncate_dim = tuple(modes), tuple(layers), truncate_dim

    def __call__(self, params: Params, states: TensorLike, real: TensorLike | None) -> Variable:
        x = pooled(states, real, self.modes)
        for layer in self.layers:
            x = run_stage(layer, params, x)
        return x if self.truncate_dim is None else x[..., : self.truncate_dim]


@op(name="pool", widen=True)
def pooled(states: Floats, real: Mask | None, modes: Sequence[str]) -> Array:
    """Pools states (..., time, dim) over the `real` tokens. A row of only padding gives zeros."""
    real = jnp.ones(states.shape[:-1], bool) if real is None else real
    real, positions = real[..., None], real.cumsum(-1)[..., None]
    count = jnp.maximum(positions[..., -1:, :], 1).astype(states.dtype)
    weights = {
        "cls": positions == 1,
        "lasttoken": positions == positions[..., -1:, :],
        "mean": 1 / count,
        "mean_sqrt_len_tokens": count**-0.5,
        "weightedmean": positions / (count * (count + 1) / 2),
    }

    def pool(mode: str) -> Array:
        if mode == "max":
            return jnp.where(real.any(-2), jnp.where(real, states, -jnp.inf).max(-2), 0)
        return (jnp.where(real, states, 0) * weights[mode]).sum(-2)

    return jnp.concatenate([*map(pool, modes)], -1)
