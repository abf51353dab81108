"""Lookup tables."""

import math

import jax.numpy as jnp
from jax import Array

from lampjax.core.op import Floats, op
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import in_dtype_of, positive, with_features
from lampjax.params import LookupParameter, Module, Parameter, Params
from lampjax.params.init import InitMethod, normal
from lampjax.variable import Variable

_UNIT_NORMAL = normal(1.0)


class Embedding(Module):
    """A table of vectors: ids of any shape give (..., dim).

    With `sparse`, the Trainer updates only the rows that a batch looked up.

    >>> table = nn.Embedding(100, 8)
    >>> params = table.init(jax.random.key(0))
    >>> vectors = table(params, [[4, 2, 4]])
    >>> vectors.shape, table.attend(params, vectors).shape
    ((1, 3, 8), (1, 3, 100))
    """

    def __init__(
        self, rows: int, dim: int, sparse: bool = False, *, init: InitMethod = _UNIT_NORMAL
    ) -> None:
        self.rows, self.dim = positive(self, "rows", rows), positive(self, "dim", dim)
        self.weight = (LookupParameter if sparse else Parameter)((rows, dim), init=init)

    def __call__(self, params: Params, ids: TensorLike) -> Variable:
        return params.rows(self.weight, ids)

    def attend(self, params: Params, x: TensorLike) -> Variable:
        """The dot product of x (..., dim) with every row: the logits of a tied output layer."""
        table = params[self.weight]
        return _attend(in_dtype_of(table, with_features(self, x, self.dim)), table)


@op(name="attend")
def _attend(x: Floats, table: Floats) -> Array:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return jnp.einsum("nd,vd->nv", rows, table).reshape(*x.shape[:-1], len(table))
