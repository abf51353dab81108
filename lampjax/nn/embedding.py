"""Lookup tables."""

import jax.numpy as jnp
from jax import Array, lax

from lampjax.core.op import Floats, Inexact, Mask, op
from lampjax.core.shapes import at_least
from lampjax.core.storage import TensorLike
from lampjax.nn.inputs import as_variable, in_dtype_of, positive, with_features
from lampjax.nn.integers import IntegerWeight
from lampjax.ops.linear import project
from lampjax.params import LookupParameter, Module, Parameter, Params
from lampjax.params.init import InitMethod, normal
from lampjax.variable import Variable

_UNIT_NORMAL = normal(1.0)


class Embedding(Module):
    """A table of learned vectors, which are looked up by id.

    Args:
        rows: The number of vectors, such as the size of a vocabulary.
        dim: The length of each vector.
        sparse: Whether the Trainer updates only the rows that a batch looked up. A step then takes
            no longer for a larger table, but the Trainer refuses `attend`.
        init: The init method of the table. The default is the standard normal distribution.
        pad_id: The id of a row that starts at zero and gets no gradient from being looked up. By
            default no row is special.

    Attributes:
        weight: The table, a Parameter of shape `(rows, dim)`.

    Raises:
        IndexError: If `pad_id` is not below `rows`.

    Examples:
        >>> table = nn.Embedding(100, 8)
        >>> params = table.init(jax.random.key(0))
        >>> vectors = table(params, [[4, 2, 4]])
        >>> vectors.shape, table.attend(params, vectors).shape
        ((1, 3, 8), (1, 3, 100))
    """

    weight: Parameter | IntegerWeight

    def __init__(
        self,
        rows: int,
        dim: int,
        sparse: bool = False,
        *,
        init: InitMethod = _UNIT_NORMAL,
        pad_id: int | None = None,
    ) -> None:
        self.rows, self.dim = positive(self, "rows", rows), positive(self, "dim", dim)
        weight = (LookupParameter if sparse else Parameter)((rows, dim), init=init)
        self.pad_id = None if pad_id is None else at_least("Embedding: pad_id", pad_id, 0)
        if self.pad_id is not None and self.pad_id >= rows:
            raise IndexError(f"Embedding: pad_id {pad_id} is not among the {rows} rows.")
        self.weight = weight.changed(zero_row=self.pad_id)

    def __call__(self, params: Params, ids: TensorLike) -> Variable:
        """Looks up the vector of each id.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            ids: Integers of any shape, each from 0 to `rows - 1`.

        Returns:
            The vectors, of shape `(*ids.shape, dim)`.

        Raises:
            IndexError: If an id is out of range. Under plain `jax.jit` its vector is NaN instead.
        """
        return self._detach_padding(params.rows(self.weight, ids), ids)

    def _detach_padding(self, vectors: Variable, ids: TensorLike) -> Variable:
        if self.pad_id is None:
            return vectors
        return _stop_gradient_where(vectors, as_variable(ids) == self.pad_id)

    def attend(self, params: Params, x: TensorLike) -> Variable:
        """Multiplies `x` by the transposed table, as an output layer with tied weights does.

        This reads every row, so the Trainer refuses it for a sparse table.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            x: Vectors of shape `(..., dim)`.

        Returns:
            The dot product of each vector with each row, of shape `(..., rows)`.

        Raises:
            ShapeError: If the last axis of `x` does not have length `dim`.
        """
        x = with_features(self, x, self.dim)
        if isinstance(self.weight, IntegerWeight):
            return self.weight.multiply(params, x, transposed=True)
        table = params[self.weight]
        return _attend(in_dtype_of(table, x), table)


@op(name="hold_padding")
def _stop_gradient_where(vectors: Inexact, is_padding: Mask) -> Array:
    return jnp.where(is_padding[..., None], lax.stop_gradient(vectors), vectors)


@op(name="attend")
def _attend(x: Floats, table: Floats) -> Array:
    dtype = jnp.result_type(x, table)
    return project(x.astype(dtype), table.astype(dtype), transposed=True)
