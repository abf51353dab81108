"""Declarations, which say what a weight is and how it starts. Its value lives in a Registry."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from lampjax import ops
from lampjax.core.convert import (
    as_dtype,
    check_keeps_imaginary,
    is_float,
    is_traced,
    narrow,
    to_array,
    to_numpy,
    to_operand,
)
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape, as_shape
from lampjax.core.storage import TensorLike, unwrap
from lampjax.core.types import KeyArray, NumpyArray
from lampjax.params.functions import comparable, portable
from lampjax.params.init import Initializer, InitMethod, constant, uniform, zeros
from lampjax.params.quick_init import quick_draw
from lampjax.params.spec import Entry
from lampjax.variable import Variable

_SMALL_UNIFORM = uniform(-0.05, 0.05)


class Parameter:
    """Declares a weight of a Module: its shape, and how it starts.

    A Parameter is immutable and holds no trained value. Assign it in a Module's `__init__`, and
    read its value in `__call__` as `params[self.weight]`.

    Args:
        shape: The weight's shape. It may be left out if there is a `value`.
        init: The init method: one from `lj.init`, or any function of `(key, shape, dtype)`. The
            default is uniform on `[-0.05, 0.05)`.
        value: The starting value itself, in place of `init`. It may be traced.
        trainable: If False, the entry starts out frozen. See
            [`Registry.freeze`][lj.Registry.freeze].
        dtype: The weight's dtype. None is the dtype given to `model.init`, or else float32. In that
            last case a float64 `value` stays float64 in x64 mode. A complex start stays complex,
            and a `value` of integers that is not trainable keeps its dtype.

    Attributes:
        name: The full dotted name in its model, or None until a Module holds the Parameter.

    Raises:
        TypeError: If there is neither a shape nor a value, or a trainable weight has an integer
            dtype.
        ShapeError: If `value` does not have the given `shape`.

    Examples:
        >>> lj.Parameter((3, 2), init=lj.init.he_normal())
        Parameter((3, 2), init=he_normal())
    """

    kind: ClassVar[str] = "parameter"
    shape: Shape
    init: InitMethod
    value: NumpyArray | None
    trainable: bool
    dtype: np.dtype[Any] | None
    #: The full dotted name, or None until the Parameter is part of a Module.
    name: str | None = None
    #: The digest of the names and shapes of the whole model that the Parameter belongs to.
    layout: str | None = None
    #: Leading axes that the stored value has beyond `shape`, one for each enclosing `nn.Repeat`.
    stack: Shape = ()
    #: A factor that the model applies to the value, such as a LoRA's alpha / rank.
    scale: float | None = None
    #: A row that starts at zero whatever the init method, as an Embedding's padding row does.
    zero_row: int | None = None
    #: Shared by all copies of one declaration. Parameters with the same token are tied.
    token: object

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        *,
        init: InitMethod = _SMALL_UNIFORM,
        value: TensorLike | None = None,
        trainable: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        what = type(self).__name__
        dtype = None if dtype is None else as_dtype(dtype)
        start: Any = None if value is None else _starting_value(value, dtype)
        if start is None and shape is None:
            raise TypeError(f"a {what} needs a shape or a value.")
        shape = as_shape(shape if shape is not None else np.shape(start))
        if any(length < 0 for length in shape):
            raise ShapeError(f"a {what} cannot have shape {shape}.")
        if start is not None and start.shape != shape:
            raise ShapeError(f"a {what} of shape {shape} got a value of shape {start.shape}.")
        if not callable(init):
            raise TypeError(f"init must be callable as (key, shape, dtype), but got {init!r}.")
        if dtype is not None and start is not None:
            check_keeps_imaginary(start.dtype, dtype)
        if dtype is None and start is not None and not is_float(start.dtype):
            keeps_dtype = not trainable or start.dtype.kind == "c"
            dtype = to_operand(start).dtype if keeps_dtype else None
        if trainable and dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"a {what} of dtype {dtype} has no gradient. Use lj.Buffer.")
        if is_traced(start):
            init, start = constant(start), None
        vars(self).update(
            shape=shape, init=init, value=start, trainable=trainable, dtype=dtype, token=object()
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"a {type(self).__name__} is an immutable declaration. Values and flags change in the "
            "Registry: params.set(...), params.freeze(...)."
        )

    def changed(self, **fields: Any) -> Self:
        """Copies the declaration with some attributes changed. Only lampjax itself calls this.

        Args:
            **fields: The new values of attributes, such as `name`.

        Returns:
            A copy that is tied to this declaration: in one model, the two share one entry.
        """
        new = object.__new__(type(self))
        vars(new).update(vars(self), **fields)
        return new

    def __copy__(self) -> Self:
        return self.changed()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"init": portable(self.init)}

    @property
    def stored_shape(self) -> Shape:
        """The shape in a Registry: one axis for each enclosing `nn.Repeat`, and then `shape`."""
        return self.stack + self.shape

    def entry(self, name: str, dtype: str) -> Entry:
        """Describes the Registry entry for this declaration. Only lampjax itself calls this.

        Args:
            name: The entry's full name.
            dtype: The name of its value's dtype.

        Returns:
            The entry's name, shape, dtype, kind, frozen flag and scale.
        """
        frozen = not self.trainable and self.kind != "buffer"
        return Entry(name, self.stored_shape, dtype, self.kind, frozen, self.scale)

    def _identity(self) -> tuple[Any, ...]:
        value = None if self.value is None else fingerprint(self.value)
        place = (self.name, self.layout, self.stack, self.scale)
        start = (comparable(self.init), value, self.zero_row)
        return (type(self), self.shape, start, self.trainable, str(self.dtype), place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.name, self.shape))

    def __repr__(self) -> str:
        start = "value=..." if self.value is not None else f"init={_method_name(self.init)}"
        frozen = "" if self.trainable or self.kind == "buffer" else ", trainable=False"
        dtype = "" if self.dtype is None else f", dtype={self.dtype}"
        return f"{type(self).__name__}({self.stored_shape}, {start}{frozen}{dtype})"

    def draw(
        self,
        key: KeyArray,
        name: str,
        dtype: DTypeLike | None,
        sharding: NamedSharding | None = None,
    ) -> jax.Array:
        """Makes a starting value. Only lampjax itself calls this; use `model.init`.

        Args:
            key: The random key of the whole model.
            name: The entry's full name, which is folded into the key. So the value does not depend
                on the model's other Parameters.
            dtype: The dtype to use if the declaration has none. None is as for `model.init`.
            sharding: How to split the value over devices. None puts it on one device.

        Returns:
            An array of shape `stored_shape`.
        """
        dtype = dtype if self.dtype is None else self.dtype
        if dtype is None:
            is_wide = self.value is not None and self.value.dtype == np.float64
            dtype = as_dtype(float if is_wide else "float32")
        if self.value is not None:
            whole = np.broadcast_to(self.value, self.stored_shape)
            if sharding is None:
                return to_array(whole, dtype)
            return jax.make_array_from_callback(
                whole.shape, sharding, lambda part: whole[part].astype(dtype)
            )
        name_hash = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4")
        arguments = key, name_hash, self.init, self.stack, self.shape, np.dtype(dtype)
        if sharding is None and (drawn := quick_draw(*arguments)) is not None:
            if self.zero_row is not None:
                drawn[(slice(None),) * len(self.stack) + (self.zero_row,)] = 0
            return jax.device_put(drawn, key.sharding if key.committed else None)
        try:
            given = (*arguments, self.zero_row)
            # Compile lampjax's own init methods, unless their arguments are traced. Compile any
            # other init method only if there is a sharding, so that the array is created directly
            # in its shards.
            if self.init.is_static if isinstance(self.init, Initializer) else sharding is not None:
                return _compiled_draw(sharding)(*given)
            return _draw(*given) if sharding is None else jax.device_put(_draw(*given), sharding)
        except (TypeError, ValueError) as error:
            error.add_note(f"while initialising {name!r}, {self!r}")
            raise


class Buffer(Parameter):
    """Declares state that a layer writes and no optimizer trains, such as a running mean.

    Read it as `params[self.buffer]`, which gives a Constant. Write it in a pass with
    [`params.update`][lj.Scope.update].

    Args:
        shape: The Buffer's shape. It may be left out if there is a `value`.
        init: The init method. The default is zeros.
        value: The starting value itself, in place of `init`. Integers and booleans keep their
            dtype.
        dtype: The Buffer's dtype, which may be an integer. None is as for a
            [`Parameter`][lj.Parameter].

    Examples:
        >>> lj.Buffer(value=0)
        Buffer((), value=..., dtype=int32)
    """

    kind = "buffer"

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        *,
        init: InitMethod = zeros,
        value: TensorLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(shape, init=init, value=value, trainable=False, dtype=dtype)


class LookupParameter(Parameter):
    """Declares a sparse table, of which the Trainer updates only the rows that a step reads.

    Read it with [`params.rows(table, ids)`][lj.Scope.rows]. In a training step of the Trainer,
    reading the whole table raises a `ValueError`. `nn.Embedding(..., sparse=True)` declares its
    table in this way.

    Args:
        shape: The table's shape, `(rows, ...)`. It may be left out if there is a `value`.
        init: The init method. The default is uniform on `[-0.05, 0.05)`.
        value: The starting value itself, in place of `init`.
        trainable: If False, the table starts out frozen.
        dtype: The table's dtype. None is as for a [`Parameter`][lj.Parameter].
    """

    kind = "lookup"


class DerivedWeight:
    """The base class of a weight that is computed from several entries, as a quantized matrix is.

    It takes a Parameter's place in a layer, which reads it in the same way.
    """

    def read(self, params: Any) -> Variable:
        """Computes the value of `params[weight]`."""
        raise NotImplementedError

    def read_rows(self, params: Any, ids: TensorLike) -> Variable:
        """Computes the value of `params.rows(weight, ids)`."""
        return ops.lookup(self.read(params), ids)


def fingerprint(array: NumpyArray) -> tuple[Any, ...]:
    """A hashable key that is equal for arrays with the same dtype, shape and bits."""
    return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest()


def _starting_value(value: TensorLike, dtype: np.dtype[Any] | None) -> Any:
    if is_traced(value):
        return unwrap(value)
    start = np.array(to_numpy(value))
    if dtype is None:
        # Check that the value can be narrowed to 32 bits, but keep it at full precision, since
        # `model.init` may ask for float64.
        narrow(start)
    start.flags.writeable = False
    return start


def _method_name(init: InitMethod) -> str:
    return getattr(init, "__name__", None) or repr(init)


def _draw(
    key: KeyArray,
    name_hash: NumpyArray,
    init: InitMethod,
    stack: Shape,
    shape: Shape,
    dtype: Any,
    zero_row: int | None,
) -> jax.Array:
    key = jax.random.fold_in(jax.random.fold_in(key, name_hash[0]), name_hash[1])

    def one(key: KeyArray) -> jax.Array:
        value = unwrap(init(key, shape, dtype))
        is_complex = jnp.iscomplexobj(value if hasattr(value, "dtype") else to_operand(value))
        value = to_array(value, jnp.promote_types(dtype, "complex64") if is_complex else dtype)
        if value.shape != shape:
            raise ShapeError(f"the init method gave shape {value.shape} instead of {shape}.")
        if zero_row is None:
            return value
        return jnp.where(jax.lax.broadcasted_iota(int, shape, 0) == zero_row, 0, value)

    if not stack:
        return one(key)
    keys = jax.random.split(key, int(np.prod(stack)))
    each = jax.vmap(one)(keys) if isinstance(init, Initializer) else jnp.stack([*map(one, keys)])
    return each.reshape(stack + shape)


@functools.cache
def _compiled_draw(sharding: Any) -> Any:
    return jax.jit(_draw, static_argnums=(2, 3, 4, 5, 6), out_shardings=sharding)
