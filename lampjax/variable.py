"""Variable and Constant: operators and methods. Each method is the op of the same name."""

import numbers
import operator
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from lampjax import ops
from lampjax.core import display, shapes
from lampjax.core.convert import is_inexact, to_array
from lampjax.core.errors import ShapeError
from lampjax.core.op import Tensor
from lampjax.core.storage import Storage, TensorLike, detach, is_variable, wrap
from lampjax.core.tracing.marks import compiling
from lampjax.ops.arithmetic import conj, imag, invert, operator_op, real
from lampjax.ops.subscript import getitem

_equal = operator_op(jnp.equal, "equal", Tensor)
_not_equal = operator_op(jnp.not_equal, "not_equal", Tensor)
_less = operator_op(jnp.less, "less")
_less_equal = operator_op(jnp.less_equal, "less_equal")
_greater = operator_op(jnp.greater, "greater")
_greater_equal = operator_op(jnp.greater_equal, "greater_equal")
_and = operator_op(jnp.bitwise_and, "and")
_or = operator_op(jnp.bitwise_or, "or")
_xor = operator_op(jnp.bitwise_xor, "xor")

_SHOWN = 200


class Variable(Storage):
    """An immutable tensor: a pytree around one `jax.Array`.

    `data` is an array, a nested list, a number or a Variable.

    >>> x = lj.Variable([1.0, 2.0])
    >>> (2 * x + 1).numpy()
    array([3., 5.], dtype=float32)
    """

    __slots__ = ()
    # These make NumPy and pandas hand an operator over to the Variable on their right. JAX does so
    # because there is no __jax_array__, with which `array @ variable` would skip every check.
    __array_ufunc__: ClassVar[None] = None
    __pandas_priority__: ClassVar[int] = 5000

    def __init__(self, data: TensorLike, dtype: Any = None) -> None:
        array = to_array(data, dtype)
        object.__setattr__(self, "_value", array if self.needs_grad else detach(array))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; compute a new one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(),)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def device(self) -> Any:
        """The device (or, if spread over several, the sharding); None while tracing."""
        return None if isinstance(self._value, jax.core.Tracer) else self._value.device

    @property
    def T(self) -> "Variable":
        """The axes in reverse order."""
        return ops.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> "Variable":
        """Each matrix of a batch transposed."""
        return ops.transpose(self, -2, -1)

    @property
    def real(self) -> "Variable":
        return real(self)

    @property
    def imag(self) -> "Variable":
        return imag(self)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape."""
        return self.shape

    def get_input_shape(self) -> tuple[int, ...]:
        """The shape. `lj.wengert` has the shapes that a value was computed from."""
        return self.shape

    def get_output_shape(self) -> tuple[int, ...]:
        """The shape."""
        return self.shape

    def options(self) -> dict[str, Any]:
        """The `dtype` and the `device`."""
        return {"dtype": self.dtype, "device": self.device}

    def detached(self) -> "Constant":
        """The same numbers, through which no gradient flows."""
        return Constant(self)

    def with_grad(self) -> "Variable":
        """The same numbers as a Variable. What a Constant was computed from stays cut off."""
        return wrap(self.value)

    def check_shape(self, *pattern: int | EllipsisType | None) -> "Variable":
        """Returns this Variable, or raises ShapeError. None is any length, `...` any axes."""
        shapes.check_shape(self.shape, pattern)
        return self

    def numpy(self) -> npt.NDArray[Any]:
        return np.asarray(self._value)

    def to_mat(self) -> npt.NDArray[np.float64]:
        """A float64 NumPy matrix. A scalar or a vector becomes one row."""
        return self._matrix("to_mat").astype(np.float64)

    def to_long_mat(self) -> npt.NDArray[np.int64]:
        """An int64 NumPy matrix, with floats truncated. A scalar or a vector becomes one row."""
        matrix = self._matrix("to_long_mat")
        if not (np.abs(matrix.astype(np.float64)) <= 2.0**63).all():
            raise ValueError("to_long_mat: a value is NaN or does not fit in int64.")
        return matrix.astype(np.int64)

    def _matrix(self, name: str) -> npt.NDArray[Any]:
        if self.ndim > 2:
            raise ShapeError(f"{name}: shape {self.shape} is no matrix. Reshape or index it first.")
        return np.atleast_2d(self.numpy())

    def item(self) -> Any:
        return self._as_data().item()

    def tolist(self) -> Any:
        return self._as_data().tolist()

    def _as_data(self) -> Any:
        x = self.value
        if isinstance(x, jax.core.Tracer) and is_inexact(x.dtype) and not compiling():
            x.item(0)  # Under vmap, JAX has its own error.
            raise TypeError(
                "a Python number has no gradient, so this term would be dropped from it. Compute "
                "with ops, such as lj.exp for math.exp. To only look, use x.detached().item()."
            )
        return x

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.array(self._value, dtype=dtype, copy=copy)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`np.mean(x)` and the like, on NumPy copies. Otherwise they would call our methods."""
        reads_values = func not in (np.shape, np.ndim, np.size, np.result_type)

        def bare(x: Any) -> Any:
            if not is_variable(x):
                return x
            return x.numpy() if reads_values else x._value

        args, kwargs = jax.tree.map(bare, (args, kwargs), is_leaf=is_variable)
        return func(*args, **kwargs)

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
        text = "deleted" if x.is_deleted() else _numbers(x, prefix=f"{name}(")
        shape = f", shape={x.shape}" if x.size > _SHOWN or not x.size else ""
        return f"{name}({text}{shape}, dtype={x.dtype})"

    def _repr_html_(self) -> str:
        return display.tensor_html(type(self).__name__, self._value)

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator["Variable"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Variable":
        return getitem(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(
            f"a {type(self).__name__} is immutable. Compute a new one with lj.where, "
            "lj.index_fill or x.value.at[index].set(value)."
        )

    def __eq__(self, other: object) -> "Variable":  # type: ignore[override]
        return _equal(self, other) if _is_tensor(other) else NotImplemented

    def __ne__(self, other: object) -> "Variable":  # type: ignore[override]
        return _not_equal(self, other) if _is_tensor(other) else NotImplemented

    __add__ = ops.add
    __sub__ = ops.subtract
    __mul__ = ops.multiply
    __truediv__ = ops.divide
    __neg__ = ops.negative
    __floordiv__ = ops.floor_divide
    __mod__ = ops.remainder
    __pow__ = ops.pow
    __matmul__ = ops.matmul
    __abs__ = ops.abs
    __invert__ = invert
    __lt__ = _less
    __le__ = _less_equal
    __gt__ = _greater
    __ge__ = _greater_equal
    __and__ = __rand__ = _and
    __or__ = __ror__ = _or
    __xor__ = __rxor__ = _xor

    def __radd__(self, other: TensorLike) -> "Variable":
        return ops.add(other, self)

    def __rsub__(self, other: TensorLike) -> "Variable":
        return ops.subtract(other, self)

    def __rmul__(self, other: TensorLike) -> "Variable":
        return ops.multiply(other, self)

    def __rtruediv__(self, other: TensorLike) -> "Variable":
        return ops.divide(other, self)

    def __rfloordiv__(self, other: TensorLike) -> "Variable":
        return ops.floor_divide(other, self)

    def __rmod__(self, other: TensorLike) -> "Variable":
        return ops.remainder(other, self)

    def __rpow__(self, other: TensorLike) -> "Variable":
        return ops.pow(other, self)

    def __rmatmul__(self, other: TensorLike) -> "Variable":
        return ops.matmul(other, self)

    def __round__(self, ndigits: int = 0) -> "Variable":
        return ops.round(self, ndigits)

    def __pos__(self) -> "Variable":
        return self

    astype = ops.cast
    abs = ops.abs
    all = ops.all
    any = ops.any
    argmax = ops.argmax
    argmin = ops.argmin
    assign = ops.assign
    atan = ops.atan
    binary_cross_entropy_with_logits_loss = ops.binary_cross_entropy_with_logits_loss
    bmm = ops.bmm
    cast = ops.cast
    cat = ops.cat
    clip = ops.clip
    conj = conj
    col_sum = ops.col_sum
    cos = ops.cos
    cross_entropy = ops.cross_entropy
    cumsum = ops.cumsum
    dropout = ops.dropout
    elu = ops.elu
    erf = ops.erf
    euclidean_distance = ops.euclidean_distance
    exp = ops.exp
    expand = ops.expand
    expand_as = ops.expand_as
    expand_dims = ops.expand_dims
    flatten = ops.flatten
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
    max = ops.max
    maximum = ops.maximum
    mean = ops.mean
    min = ops.min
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
    reshape = ops.reshape
    round = ops.round
    row_sum = ops.row_sum
    scatter_add = ops.scatter_add
    select = ops.select
    sigmoid = ops.sigmoid
    sign = ops.sign
    sin = ops.sin
    slice = ops.slice
    softmax = ops.softmax
    softplus = ops.softplus
    split = ops.split
    sqrt = ops.sqrt
    square = ops.square
    squared_frobenius = ops.squared_frobenius
    squeeze = ops.squeeze
    std = ops.std
    sum = ops.sum
    swish1 = ops.swish1
    t = ops.t
    tan = ops.tan
    tanh = ops.tanh
    top_k = ops.top_k
    transpose = ops.transpose
    unsqueeze = ops.unsqueeze
    var = ops.var
    variance = ops.variance
    view = ops.view
    zip_backward = ops.zip_backward


class Constant(Variable):
    """A Variable through which no gradient flows. It stops it when built and when read.

    >>> lj.grad(lambda x: x * lj.Constant(x))(3.0).item()
    3.0
    """

    __slots__ = ()
    needs_grad: ClassVar[bool] = False


def _is_tensor(x: object) -> bool:
    return isinstance(x, numbers.Number | list | tuple) or hasattr(x, "__array__")


def _numbers(x: jax.Array, prefix: str) -> str:
    """The entries as text. Of a large tensor, only the corners leave the device."""
    if x.size > _SHOWN:
        edge = 3 if x.ndim <= 2 else 1
        # One entry more than is shown makes NumPy print its "...".
        corners = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.r_[:n] for n in x.shape]
        if x.ndim > 6:
            return "[...]"
        shown = np.asarray(x[np.ix_(*corners)])
        return np.array2string(shown, separator=", ", prefix=prefix, threshold=0, edgeitems=edge)
    return np.array2string(np.asarray(x), separator=", ", prefix=prefix, threshold=_SHOWN)


def _register(cls: type[Variable]) -> None:
    key = jax.tree_util.GetAttrKey("value")
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda x: ([(key, x._value)], None),
        lambda _, leaves: wrap(next(iter(leaves)), cls.needs_grad),
        lambda x: ((x._value,), None),
    )


_register(Variable)
_register(Constant)
