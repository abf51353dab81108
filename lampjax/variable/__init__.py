"""Variable and Constant: operators and methods. Most methods are the op of the same name."""

import builtins
import collections
import operator
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike

from lampjax import ops
from lampjax.core import columns, shapes
from lampjax.core.convert import is_inexact, to_array
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor
from lampjax.core.storage import Storage, TensorLike, detach, wrap
from lampjax.core.tracing.marks import compiling
from lampjax.core.types import NumpyArray
from lampjax.display.tensor import tensor_html
from lampjax.ops.arithmetic import conj, imag, invert, operator_op, real
from lampjax.ops.lifting import array_method, with_array_fallback
from lampjax.ops.subscript import getitem
from lampjax.ops.updating import At
from lampjax.variable import array_compat, jax_interop
from lampjax.variable.methods import (
    Operator,
    array_attribute,
    as_method,
    as_reduction,
    operator_of,
    operator_pair,
)

_equal = operator_op(jnp.equal, "equal", Tensor)
_not_equal = operator_op(jnp.not_equal, "not_equal", Tensor)
_less = operator_op(jnp.less, "less")
_less_equal = operator_op(jnp.less_equal, "less_equal")
_greater = operator_op(jnp.greater, "greater")
_greater_equal = operator_op(jnp.greater_equal, "greater_equal")
_and = operator_op(jnp.bitwise_and, "and")
_or = operator_op(jnp.bitwise_or, "or")
_xor = operator_op(jnp.bitwise_xor, "xor")
_left_shift = operator_op(jnp.left_shift, "left_shift")
_right_shift = operator_op(jnp.right_shift, "right_shift")

#: A repr shows every entry of a tensor of up to this size.
_MAX_SHOWN = 200


class _ConstantNote:
    """Remembers the last few parameters that were read as Constants, for error messages.

    It is the static part of a Constant's pytree, so JAX prints it when pytree structures differ.
    """

    def __init__(self) -> None:
        self.entries: collections.deque[str] = collections.deque(maxlen=3)

    def __repr__(self) -> str:
        names = " or ".join(map(repr, dict.fromkeys(reversed(self.entries))))
        return names and (
            f" (a frozen entry or a Buffer, such as {names}, is read as a Constant; "
            "x.with_grad() makes it a Variable, through which no gradient reaches the entry)"
        )

    def __reduce__(self) -> str:
        return "CONSTANT_NOTE"


CONSTANT_NOTE = _ConstantNote()


class Variable(Storage):
    """An immutable tensor, which is a pytree around one `jax.Array`.

    A Variable has Python's operators, NumPy's indexing, the methods of `jax.Array`, and many ops as
    methods, so that `x.relu()` is `lj.relu(x)`. A method that `jax.Array` also has gives the
    array's result, or raises if the call is ambiguous. Unlike in JAX, an index out of range raises
    `IndexError`. The functions of `jax.numpy` accept a Variable, and return plain arrays.

    There is no tape. Gradients come from differentiating a function, as [`lj.grad`][lj.grad] does.

    Args:
        data: A JAX or NumPy array, a nested list, a number or a Variable.
        dtype: The dtype to convert to. Naming a float dtype accepts any rounding. None infers the
            dtype from the data, and makes 64-bit data 32-bit unless JAX's x64 mode is on.

    Raises:
        ValueError: If no dtype is named and 32 bits would overflow, or would change a value that
            must be exact, such as a large id or a timestamp.

    Examples:
        >>> x = lj.Variable([1.0, 2.0])
        >>> (2 * x + 1).numpy()
        array([3., 5.], dtype=float32)
    """

    __slots__ = ()
    __jax_array__ = property(jax_interop.jax_array)
    __array_ufunc__ = jax_interop.array_ufunc
    __array_function__ = jax_interop.array_function
    # This makes pandas hand an operator over to the Variable on its right.
    __pandas_priority__: ClassVar[int] = 5000

    def __init__(self, data: TensorLike, dtype: DTypeLike | None = None) -> None:
        array = to_array(data, dtype)
        object.__setattr__(self, "_value", array if self.needs_grad else detach(array))
        if not isinstance(data, Storage):
            columns.note_role(self, "data")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; compute a new one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(),)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._value.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.ndim

    @property
    def size(self) -> int:
        """The total number of entries."""
        return self._value.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the entries."""
        return self._value.dtype

    @property
    def device(self) -> Any:
        """The device that holds the array, its sharding if several do, or None while tracing."""
        return None if isinstance(self._value, jax.core.Tracer) else self._value.device

    @property
    def T(self) -> "Variable":
        """The tensor with its axes in reverse order."""
        return ops.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> "Variable":
        """The tensor with its last two axes swapped, which transposes each matrix of a batch."""
        return ops.transpose(self, -2, -1)

    @property
    def real(self) -> "Variable":
        """The real part of each entry."""
        return real(self)

    @property
    def imag(self) -> "Variable":
        """The imaginary part of each entry, which is 0 for a real tensor."""
        return imag(self)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The same as `shape`."""
        return self.shape

    def get_input_shape(self) -> tuple[int, ...]:
        """The same as `shape`, as a method.

        For the shapes that a value was computed from, use [`lj.wengert`][lj.wengert].
        """
        return self.shape

    def get_output_shape(self) -> tuple[int, ...]:
        """The same as `shape`, as a method."""
        return self.shape

    def options(self) -> dict[str, Any]:
        """Reports the dtype and the device.

        Returns:
            A dict with the keys `"dtype"` and `"device"`.
        """
        return {"dtype": self.dtype, "device": self.device}

    def detached(self) -> "Constant":
        """Stops the gradient.

        Returns:
            A Constant with the same values.

        Examples:
            >>> lj.Variable([1.0, 2.0]).detached()
            Constant([1., 2.], dtype=float32)
        """
        return Constant(self)

    def with_grad(self) -> "Variable":
        """Turns a Constant back into a Variable, so that it can be differentiated.

        No gradient reaches whatever the Constant was computed from.

        Returns:
            A Variable with the same values.
        """
        return wrap(self.value)

    def check_shape(self, *pattern: int | EllipsisType | None) -> "Variable":
        """Asserts that the shape fits a pattern. Under `jit` this costs nothing at run time.

        Args:
            *pattern: The expected length of each axis. None matches any length, and one `...`
                matches any number of axes.

        Returns:
            This Variable, so that calls can be chained.

        Raises:
            ShapeError: If the shape does not fit.

        Examples:
            >>> lj.Variable(np.ones((2, 5, 3))).check_shape(None, ..., 3).shape
            (2, 5, 3)
        """
        shapes.check_shape(self.shape, pattern)
        return self

    def numpy(self) -> NumpyArray:
        """Fetches the values to the host. A traced Variable has no values to fetch.

        Returns:
            A read-only NumPy array with the same shape and dtype.
        """
        return np.asarray(self._value)

    def to_mat(self) -> npt.NDArray[np.float64]:
        """Converts the values to a NumPy matrix of floats.

        Returns:
            A float64 array with two axes. A scalar or a vector becomes one row.

        Raises:
            ShapeError: If the tensor has more than two axes.
        """
        return self._matrix("to_mat").astype(np.float64)

    def to_long_mat(self) -> npt.NDArray[np.int64]:
        """Converts the values to a NumPy matrix of integers, truncating floats toward 0.

        Returns:
            An int64 array with two axes. A scalar or a vector becomes one row.

        Raises:
            ShapeError: If the tensor has more than two axes.
            ValueError: If a value is NaN or does not fit in int64.
        """
        matrix = self._matrix("to_long_mat")
        if not (np.abs(matrix.astype(np.float64)) <= 2.0**63).all():
            raise ValueError("to_long_mat: a value is NaN or does not fit in int64.")
        return matrix.astype(np.int64)

    def _matrix(self, name: str) -> NumpyArray:
        if self.ndim > 2:
            raise ShapeError(
                f"{name}: shape {self.shape} has more than two axes. Reshape it first."
            )
        return np.atleast_2d(self.numpy())

    def item(self, *index: int) -> Any:
        """Reads one entry as a Python number.

        Args:
            *index: The entry's position in the flattened tensor, or its position along each axis. A
                tensor with one entry needs none.

        Returns:
            A Python float, int, bool or complex number.

        Raises:
            TypeError: If a gradient is being taken through this Variable, since a Python number
                would drop out of it. To only look at the value, use `x.detached().item()`.
        """
        return self._for_python().item(*index)

    def tolist(self) -> Any:
        """Reads the entries as Python numbers.

        Returns:
            Nested lists with one level for each axis, or a single number for a scalar.

        Raises:
            TypeError: If a gradient is being taken through this Variable. To only look at the
                values, use `x.detached().tolist()`.
        """
        return self._for_python().tolist()

    def _for_python(self) -> Any:
        """The array, for `item` and `tolist`. Raises if reading it would drop a gradient."""
        x = self.value
        if isinstance(x, jax.core.Tracer) and is_inexact(x.dtype) and not compiling():
            x.item(0)  # Under vmap this raises JAX's own error, which fits that case better.
            raise TypeError(
                "a Python number has no gradient, so this term would be dropped from it. Compute "
                "with ops, such as lj.exp for math.exp. To only look, use x.detached().item()."
            )
        return x

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        return np.array(self._value, dtype=dtype, copy=copy)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self._value.__array_namespace__(api_version=api_version)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Exports a copy, since PyTorch could write into memory that it shares."""
        return (self._value if copy is False else self._value.copy()).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._value.__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self._value)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self._value.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self._value)

    def __format__(self, spec: str) -> str:
        if not spec or isinstance(self._value, jax.core.Tracer):
            return str(self)
        return format(self.item(), spec)

    def __repr__(self) -> str:
        name, x = type(self).__name__, self._value
        if isinstance(x, jax.core.Tracer):
            return f"{name}(traced, shape={x.shape}, dtype={x.dtype})"
        if not isinstance(x, jax.Array):
            return f"{name}({x!r})"
        text = "deleted" if x.is_deleted() else _format_entries(x, prefix=f"{name}(")
        shape = f", shape={x.shape}" if x.size > _MAX_SHOWN or not x.size else ""
        return f"{name}({text}{shape}, dtype={x.dtype})"

    def _repr_html_(self) -> str:
        return tensor_html(type(self).__name__, self._value)

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator["Variable"]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(ops.any(self == value))

    @property
    def at(self) -> At:
        """Indexed updates, such as `x.at[index].set(values)`, which return a new Variable.

        The methods are JAX's: `get`, `set`, `add`, `subtract`, `multiply`, `divide`, `power`,
        `min`, `max` and `apply`. Unlike in JAX, an index out of range raises `IndexError`. With a
        `mode=` or a `fill_value=`, JAX's rules apply instead, and a `fill_value` alone implies
        `mode="fill"`. Writing floats into integers raises `TypeError`.

        Examples:
            >>> lj.zeros(3).at[[0, 2, 0]].add(1.0).tolist()
            [2.0, 0.0, 1.0]
        """
        return At(self)

    def take(self, indices: TensorLike, axis: int | None = None, **options: Any) -> "Variable":
        """The same as `jax.Array.take`, except that an index out of range raises `IndexError`.

        To get JAX's handling of such an index instead, pass a `mode` or a `fill_value`.
        """
        if options.get("mode") not in (None, "fill"):
            return array_method("take")(self, indices, axis, **options)
        x = self.flatten() if axis is None else self
        index = (*[builtins.slice(None)] * shapes.as_axis(axis or 0, x.ndim), indices)
        if options.get("mode") is None and options.get("fill_value") is None:
            return x[index]
        return x.at[index].get(**options | {"mode": "fill"})

    def block_until_ready(self) -> "Variable":
        """The same as `jax.Array.block_until_ready`, and returns this Variable."""
        return jax.block_until_ready(self)

    def __getitem__(self, index: Any) -> "Variable":
        return getitem(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(
            f"a {type(self).__name__} is immutable. Compute a new one: x.at[index].set(value)."
        )

    __eq__: Operator = operator_of(_equal)  # type: ignore[assignment]
    __ne__: Operator = operator_of(_not_equal)  # type: ignore[assignment]
    __hash__: ClassVar[None] = None  # type: ignore[assignment]
    __lt__: Operator = operator_of(_less)
    __le__: Operator = operator_of(_less_equal)
    __gt__: Operator = operator_of(_greater)
    __ge__: Operator = operator_of(_greater_equal)
    __add__, __radd__ = operator_pair(ops.add)
    __sub__, __rsub__ = operator_pair(ops.subtract)
    __mul__, __rmul__ = operator_pair(ops.multiply)
    __truediv__, __rtruediv__ = operator_pair(ops.divide)
    __floordiv__, __rfloordiv__ = operator_pair(ops.floor_divide)
    __mod__, __rmod__ = operator_pair(ops.remainder)
    __divmod__, __rdivmod__ = operator_pair(
        lambda x, y: (ops.floor_divide(x, y), ops.remainder(x, y))
    )
    __pow__, __rpow__ = operator_pair(ops.pow)
    __matmul__, __rmatmul__ = operator_pair(ops.matmul)
    __and__, __rand__ = operator_pair(_and)
    __or__, __ror__ = operator_pair(_or)
    __xor__, __rxor__ = operator_pair(_xor)
    __lshift__, __rlshift__ = operator_pair(_left_shift)
    __rshift__, __rrshift__ = operator_pair(_right_shift)
    __neg__ = ops.negative
    __abs__ = ops.abs
    __invert__ = invert

    def __round__(self, ndigits: int = 0) -> "Variable":
        return ops.round(self, ndigits)

    def __pos__(self) -> "Variable":
        return self

    # These ops also take the arguments of jax.Array's methods.
    all = as_reduction(ops.all)
    any = as_reduction(ops.any)
    argmax = as_reduction(array_compat.with_x64_index(ops.argmax))
    argmin = as_reduction(array_compat.with_x64_index(ops.argmin))
    max = as_reduction(ops.max)
    mean = as_reduction(array_compat.with_x64_floats(ops.mean))
    min = as_reduction(ops.min)
    std = as_reduction(array_compat.with_x64_floats(ops.std))
    sum = as_reduction(ops.sum)
    var = as_reduction(array_compat.with_x64_floats(ops.var))
    astype = as_method(with_array_fallback("astype", lambda args: len(args) == 1)(ops.cast))
    clip = as_method(array_compat.clip)
    cumsum = as_method(array_compat.cumsum)
    flatten = as_method(ops.flatten)
    reshape = as_method(ops.reshape)
    round = as_method(ops.round)
    transpose = as_method(array_compat.transpose)
    view = as_method(ops.view)

    # These forward to the jax.Array inside.
    argpartition = array_method("argpartition")
    argsort = array_method("argsort")
    byteswap = array_method("byteswap")
    choose = array_method("choose")
    compress = array_method("compress")
    copy = array_method("copy")
    cumprod = array_method("cumprod")
    diagonal = array_method("diagonal")
    dot = array_method("dot")
    nonzero = array_method("nonzero")
    prod = array_method("prod")
    ptp = array_method("ptp")
    ravel = array_method("ravel")
    repeat = array_method("repeat")
    searchsorted = array_method("searchsorted")
    sort = array_method("sort")
    swapaxes = array_method("swapaxes")
    to_device = array_method("to_device")
    trace = array_method("trace")
    addressable_data = array_attribute("addressable_data")
    addressable_shards = array_attribute("addressable_shards")
    committed = array_attribute("committed")
    copy_to_host_async = array_attribute("copy_to_host_async")
    delete = array_attribute("delete")
    devices = array_attribute("devices")
    global_shards = array_attribute("global_shards")
    is_deleted = array_attribute("is_deleted")
    is_fully_addressable = array_attribute("is_fully_addressable")
    is_fully_replicated = array_attribute("is_fully_replicated")
    is_ready = array_attribute("is_ready")
    itemsize = array_attribute("itemsize")
    nbytes = array_attribute("nbytes")
    sharding = array_attribute("sharding")
    tobytes = array_attribute("tobytes")
    weak_type = array_attribute("weak_type")

    # Each of these methods is the lampjax op of the same name.
    conj = conjugate = conj
    abs = ops.abs
    assign = ops.assign
    atan = ops.atan
    binary_cross_entropy_with_logits_loss = ops.binary_cross_entropy_with_logits_loss
    bmm = ops.bmm
    cast = ops.cast
    cat = ops.cat
    col_sum = ops.col_sum
    cos = ops.cos
    cross_entropy = ops.cross_entropy
    dropout = ops.dropout
    elu = ops.elu
    erf = ops.erf
    euclidean_distance = ops.euclidean_distance
    exp = ops.exp
    expand = ops.expand
    expand_as = ops.expand_as
    expand_dims = ops.expand_dims
    flatten_last_dimensions = ops.flatten_last_dimensions
    flip = ops.flip
    floor = ops.floor
    gelu = ops.gelu
    index_add = ops.index_add
    index_select = ops.index_select
    isfinite = ops.isfinite
    isnan = ops.isnan
    l1_loss = ops.l1_loss
    l2_norm = ops.l2_norm
    leaky_relu = ops.leaky_relu
    log = ops.log
    log1p = ops.log1p
    log_softmax = ops.log_softmax
    logsumexp = ops.logsumexp
    make_boolean_mask = ops.make_boolean_mask
    mask_fill = ops.mask_fill
    mask_select = ops.mask_select
    matmul = ops.matmul
    maximum = ops.maximum
    minimum = ops.minimum
    mm = ops.mm
    mse_loss = ops.mse_loss
    nll_loss = ops.nll_loss
    normalize = ops.normalize
    one_hot = ops.one_hot
    pad = ops.pad
    permute = ops.permute
    pow = ops.pow
    relu = ops.relu
    repeat_interleave = ops.repeat_interleave
    replicate = ops.replicate
    row_sum = ops.row_sum
    scatter_add = ops.scatter_add
    select = ops.select
    sigmoid = ops.sigmoid
    sign = ops.sign
    silu = ops.silu
    sin = ops.sin
    slice = ops.slice
    softmax = ops.softmax
    softplus = ops.softplus
    split = ops.split
    sqrt = ops.sqrt
    square = ops.square
    squared_frobenius = ops.squared_frobenius
    squeeze = ops.squeeze
    swish1 = ops.swish1
    t = ops.t
    tan = ops.tan
    tanh = ops.tanh
    top_k = ops.top_k
    unsqueeze = ops.unsqueeze
    variance = ops.variance
    zip_backward = ops.zip_backward


class _ReprWithNote(type):
    """Adds `CONSTANT_NOTE` to the repr of the class Constant.

    JAX prints that repr when it expects a Variable in a pytree and finds a Constant.
    """

    def __repr__(cls) -> str:
        return f"{super().__repr__()}{CONSTANT_NOTE!r}"


class Constant(Variable, metaclass=_ReprWithNote):
    """A Variable through which no gradient flows.

    The gradient is stopped both when a Constant is built and when its value is read. An op gives a
    Constant if all its Variable inputs are Constants and no input is a JAX array.

    Args:
        data: A JAX or NumPy array, a nested list, a number or a Variable.
        dtype: The dtype to convert to. None infers it, as [`lj.Variable`][lj.Variable] does.

    Examples:
        >>> lj.grad(lambda x: x * lj.Constant(x))(3.0).item()
        3.0
    """

    __slots__ = ()
    needs_grad: ClassVar[bool] = False


def _format_entries(x: jax.Array, prefix: str) -> str:
    """Formats the entries. Of a large tensor, only the corners are fetched from the device."""
    if x.size > _MAX_SHOWN:
        edge = 3 if x.ndim <= 2 else 1
        # Fetch one more entry per axis than is shown, so that NumPy prints "..." in its place.
        corners = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.r_[:n] for n in x.shape]
        if x.ndim > 6:
            return "[...]"
        shown = np.asarray(x[np.ix_(*corners)])
        return np.array2string(shown, separator=", ", prefix=prefix, threshold=0, edgeitems=edge)
    return np.array2string(np.asarray(x), separator=", ", prefix=prefix, threshold=_MAX_SHOWN)


def _register(cls: type[Variable]) -> None:
    jax_interop.register_with_primitives(cls)
    key, note = jax.tree_util.GetAttrKey("value"), None if cls.needs_grad else CONSTANT_NOTE
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda x: ([(key, x._value)], note),
        lambda _, leaves: wrap(next(iter(leaves)), cls.needs_grad),
        lambda x: ((x._value,), note),
    )


_register(Variable)
_register(Constant)
