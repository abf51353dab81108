"""A quantized weight, stored as integers with scales."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lampjax.core.convert import widened
from lampjax.core.shapes import Shape
from lampjax.core.storage import TensorLike
from lampjax.core.types import KeyArray
from lampjax.nn.inputs import in_dtype_of
from lampjax.ops.integers import GROUP, as_floats, integer_linear
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.parameter import DerivedWeight
from lampjax.variable import Variable


class IntegerWeight(Module, DerivedWeight):
    """A quantized matrix, which `lj.models.quantize` puts in the place of a layer's Parameter.

    `params[weight]` gives the matrix in floats, so code that does not know about quantization still
    works. `multiply` is faster, and keeps no float matrix for the backward pass. The dtype of the
    scales counts as the matrix's dtype, and so decides the dtype in which the layer computes.
    """

    #: The integers keep the Parameter's name, so that patterns and sharding rules still match.
    _unnamed_field = "values"

    def __init__(self, original: Parameter, bits: int, is_table: bool = False) -> None:
        self.shape, self.bits, self.is_table = original.shape, bits, is_table
        *leading, rows, columns = original.shape

        def frozen(shape: Shape, start: init.InitMethod, dtype: DTypeLike | None) -> Parameter:
            declared = Parameter((*leading, *shape), init=start, trainable=False, dtype=dtype)
            return declared.changed(stack=original.stack)

        groups = math.ceil(rows / GROUP)
        packed_rows = rows if bits == 8 else groups * GROUP // 2
        self.values = frozen((packed_rows, columns), _random_bytes, "int8")
        bound = init.constant((columns if is_table else rows) ** -0.5)
        self.scale = frozen((rows, 1) if is_table else (1, columns), bound, original.dtype)
        if bits == 4:
            self.multipliers = frozen((groups, columns), init.constant(127), "int8")
            self.row_scale = frozen((groups * GROUP, 1), init.ones, original.dtype)

    @property
    def parts(self) -> list[Parameter]:
        """The Parameters that store the matrix, in the order of the fields of an IntegerMatrix."""
        further = [self.multipliers, self.row_scale] if self.bits == 4 else []
        return [self.values, self.scale, *further]

    def read_parts(self, params: Params) -> list[Variable]:
        return [params[part] for part in self.parts]

    def read(self, params: Params) -> Variable:
        return as_floats(self.read_parts(params), self.shape[-2])

    def read_rows(self, params: Params, ids: TensorLike) -> Variable:
        if not self.is_table:
            return super().read_rows(params, ids)
        return as_floats([params.rows(part, ids) for part in self.parts])

    def multiply(
        self, params: Params, x: Variable, bias: Variable | None = None, transposed: bool = False
    ) -> Variable:
        """x @ weight + bias, or the same with the weight's transpose."""
        x, outputs = as_input_of(params, self, x), self.shape[not transposed]
        return integer_linear(x, self.read_parts(params), bias, transposed, outputs)

    def named(self, arrays: Iterable[Any]) -> dict[str, Any]:
        """Pairs `arrays`, one for each of `parts`, with the names of those entries."""
        return {str(part.name): x for part, x in zip(self.parts, arrays, strict=True)}

    def floats(self, arrays: Mapping[Any, Any]) -> jax.Array:
        """Dequantizes the matrix from a Registry's `arrays`, exactly, in float32 or wider."""
        parts = [widened(jnp.asarray(arrays[part.name])) for part in self.parts]
        return as_floats(parts, self.shape[-2]).value

    def as_parameter(self) -> Parameter:
        """Returns the Parameter that would declare this matrix if it were not quantized."""
        return Parameter(self.shape, dtype=self.scale.dtype).changed(stack=self.values.stack)


def as_input_of(params: Params, weight: Parameter | IntegerWeight, x: Variable) -> Variable:
    """`in_dtype_of`, for a weight that may be stored as integers."""
    return in_dtype_of(params[weight.scale if isinstance(weight, IntegerWeight) else weight], x)


def _random_bytes(key: KeyArray, shape: Shape, dtype: DTypeLike) -> jax.Array:
    return jax.random.randint(key, shape, -127, 128, dtype)
