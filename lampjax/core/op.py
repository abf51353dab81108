"""The `@op` decorator, which converts, checks, compiles and records every op.

An op's *body* is a function on plain JAX arrays, whose annotations say which arguments are tensors:

    @op(widen=True)
    def softmax(x: Floats, axis: int = -1) -> Array: ...

Callers may pass any `TensorLike` for those, and get a Variable back. Every other argument is an
*option*. Options are static, with lists turned into tuples, unless they are traced or named `key`.
"""

import contextlib
import functools
import inspect
import re
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, ParamSpec, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core import columns, context
from lampjax.core.bounds import checked_jit
from lampjax.core.convert import is_float, is_half, to_array, to_operand, widened
from lampjax.core.errors import ShapeError
from lampjax.core.storage import Storage, unwrap, wrap

if TYPE_CHECKING:
    from lampjax.variable import Variable

P = ParamSpec("P")

#: A tensor of any dtype.
Tensor: TypeAlias = Annotated[Any, "tensor"]
#: A non-empty list of tensors.
Tensors: TypeAlias = Annotated[Any, "tensors"]
#: A tensor of any dtype but a complex one, whose numbers have no order.
Reals: TypeAlias = Annotated[Any, "reals"]
#: A tensor of real floats. Integers and booleans take the dtype of the op's other floats.
Floats: TypeAlias = Annotated[Any, "floats"]
#: Floats, or complex numbers.
Inexact: TypeAlias = Annotated[Any, "inexact"]
#: An int or a tensor of integers. An op with an Index argument raises if its `check_index` fails.
Index: TypeAlias = Annotated[Any, "index"]
#: A tensor of booleans.
Mask: TypeAlias = Annotated[Any, "mask"]
#: A tensor that the op reads only part of. A large NumPy array, such as a memory-mapped file,
#: reaches the body unconverted, so that only the part that is read gets copied.
Source: TypeAlias = Annotated[Any, "source"]
#: An option that is either a number or a tensor of numbers. It does not affect the result's dtype.
Numbers: TypeAlias = Annotated[Any, "numbers"]

#: The static part of a call: the operands' names, and each option's name, type and value. The type
#: keeps 1, 1.0 and True apart in the cache.
_StaticArgs: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, type, Any], ...]]
_OPERATORS = ("add", "subtract", "multiply", "divide")
_LARGE_BYTES = 1 << 20
# JAX reports wrong shapes as TypeError or ValueError, in these words.
_JAX_SHAPE_ERROR = re.compile(
    r"incompatible shapes|same shape|cannot reshape|cannot concatenate|array of dimension"
    r"|cannot broadcast|size of label|must have shape",
    re.IGNORECASE,
)


@overload
def op(body: Callable[P, Any], /) -> "Callable[P, Variable]": ...
@overload
def op(
    *,
    widen: bool | Literal["later"] = False,
    rounds: bool = True,
    jit: bool = True,
    checks: bool | str = False,
    name: str | None = None,
) -> "Callable[[Callable[P, Any]], Callable[P, Variable]]": ...
def op(
    body: Any = None,
    /,
    *,
    widen: bool | Literal["later"] = False,
    rounds: bool = True,
    jit: bool = True,
    checks: bool | str = False,
    name: str | None = None,
) -> Any:
    """Turns a function on plain arrays into an op. Use it as `@op`, or as `@op(...)` with options.

    Args:
        body: The function.
        widen: If True, half precision is computed in float32 and rounded once at the end. With
            "later", the body gets half precision as it is, for a kernel that widens it while
            reading.
        rounds: False leaves a widened result in float32. Losses do so, since three digits cannot
            show whether a model still improves.
        jit: False for a body that needs concrete values or takes a function.
        checks: True for a body that checks values although it takes no Index. It may instead name
            an optional argument, so that only calls with that argument pay for checks.
        name: The op's name in messages. The default is the body's name.

    Returns:
        The op, or without `body`, a decorator.
    """
    if body is None:
        return functools.partial(op, widen=widen, rounds=rounds, jit=jit, checks=checks, name=name)
    call = _Op(body, name or body.__name__, widen, rounds, jit, checks).call

    @functools.wraps(body)
    def wrapper(*args: Any, **kwargs: Any) -> "Variable":
        return call(args, kwargs)

    _describe_for_callers(wrapper, inspect.signature(body))
    return wrapper


def _describe_for_callers(wrapper: Any, of_body: inspect.Signature) -> None:
    """Makes `help()` show what a caller passes and gets, and not the arrays that the body sees."""
    names = {"return": "Variable"}
    for p in of_body.parameters.values():
        if kind := _kind(p.annotation):
            is_list = kind == "tensors" and p.kind is not p.VAR_POSITIONAL
            optional = " | None" if type(None) in typing.get_args(p.annotation) else ""
            names[p.name] = ("list[TensorLike]" if is_list else "TensorLike") + optional
    parameters = [
        p.replace(annotation=names.get(name, p.annotation))
        for name, p in of_body.parameters.items()
    ]
    wrapper.__signature__ = of_body.replace(parameters=parameters, return_annotation="Variable")
    # Variable is not defined yet, so use forward references, which `typing.get_type_hints` later
    # resolves in the `lampjax` module.
    later = {name: typing.ForwardRef(text, module="lampjax") for name, text in names.items()}
    wrapper.__annotations__ = wrapper.__annotations__ | later


def _kind(annotation: Any) -> str | None:
    """The label of a tensor annotation, such as "floats" for `Floats | None`, or else None."""
    for candidate in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(candidate) is Annotated:
            return candidate.__metadata__[0]
    return None


def _hashable(option: Any) -> Any:
    """An option in a hashable form, with arrays and lists turned into numbers and tuples."""
    if isinstance(option, Storage | jax.Array | np.ndarray | np.generic):
        option = np.asarray(option).tolist()
    if isinstance(option, list | tuple | range):
        return tuple(_hashable(item) for item in option)
    return option


class _Op:
    """The implementation of one op.

    `call` runs on every call. For a jitted op, `run` normally runs only while JAX traces the op.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        name: str,
        widen: bool | Literal["later"],
        rounds: bool,
        jit: bool,
        checks: bool | str,
    ) -> None:
        self.body, self.name, self.jit = body, name, jit
        self.widen, self.rounds = widen, rounds
        self.signature = inspect.signature(body)
        parameters = self.signature.parameters.values()
        kinds = {p.name: kind for p in parameters if (kind := _kind(p.annotation))}
        self.kinds = {name: kind for name, kind in kinds.items() if kind != "numbers"}
        self.numbers = kinds.keys() - self.kinds.keys()
        self.optional = {p.name for p in parameters if type(None) in typing.get_args(p.annotation)}
        self.positional = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        if self.rest is not None and self.rest in self.kinds:
            self.kinds[self.rest] = "tensors"
        self.checked_argument = checks if isinstance(checks, str) else None
        has_checks = bool(checks) or "index" in self.kinds.values()
        self.always_checks = has_checks and self.checked_argument is None

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        return self.compile(jax.jit)

    @functools.cached_property
    def compiled_with_checks(self) -> Callable[..., Any]:
        return self.compile(functools.partial(checked_jit, jit=jax.jit))

    def compile(self, jit: Callable[..., Any]) -> Callable[..., Any]:
        def run(static: _StaticArgs, *operands: Any) -> Any:
            return self.run(static, *operands)

        run.__name__ = run.__qualname__ = self.name
        return jit(run, static_argnums=0, inline=True)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments as pairs of name and value."""
        if not kwargs and len(args) <= len(self.positional):
            return zip(self.positional, args, strict=False)
        named = dict(zip(self.positional, args, strict=False), **kwargs)
        if self.rest or len(named) < len(args) + len(kwargs):
            return self.signature.bind(*args, **kwargs).arguments.items()
        return named.items()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Variable":
        """Splits the arguments into traced operands and static options, and runs the op.

        The result is a Constant if some operand is a Constant and none can carry a gradient.
        """
        names: list[str] = []
        operands: list[Any] = []
        options: list[tuple[str, type, Any]] = []
        has_constant = has_variable = has_wide_int = on_host = False
        try:
            for name, value in self.named(args, kwargs):
                kind = None if value is None and name in self.optional else self.kinds.get(name)
                if kind == "tensors":
                    if not isinstance(value, list | tuple):
                        raise TypeError(f"{name} is a list of tensors, not {type(value).__name__}.")
                    operand: Any = [to_operand(item) for item in value]
                elif kind and isinstance(value, Storage):
                    operand = value.value
                elif kind == "source" and _is_large(value):
                    operand, on_host = value, True
                elif kind or (name in self.numbers and np.ndim(value)):
                    operand = to_operand(value)
                    has_wide_int |= type(value) is int and not 0 <= value < 128
                elif name == "key" or _is_traced(value):
                    operand = unwrap(value)
                else:
                    options.append((name, type(value), _hashable(value)))
                    continue
                names.append(name)
                operands.append(operand)
                if isinstance(value, Storage):
                    has_variable |= value.needs_grad
                    has_constant |= not value.needs_grad
                elif name != "key" and not has_variable:
                    has_variable, constant = _gradient_sources(value)
                    has_constant |= constant
            if has_wide_int:
                operands = [
                    _int_without_overflow(x, self.kinds[name], operands) if type(x) is int else x
                    for name, x in zip(names, operands, strict=True)
                ]
            static = (tuple(names), tuple(options))
            observer = context.current().observer
            checks = self.always_checks or self.checked_argument in names
            if observer is not None:
                result = observer.op(self.name, lambda: self.run(static, *operands), operands)
            elif not self.jit or on_host or (checks and _any_traced(operands)):
                result = self.run(static, *operands)
            else:
                result = (self.compiled_with_checks if checks else self.compiled)(static, *operands)
            if self.name in columns.DIFFERENCES:
                columns.check_difference(*args, *kwargs.values())
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise self.explained(error, names, operands) from None
        variable = wrap(result, has_variable or not has_constant)
        if getattr(result, "shape", ())[-1:] == (1,):
            columns.note_prediction(variable, self.name, args)
        return variable

    def run(self, static: _StaticArgs, *operands: Any) -> Any:
        """Checks and converts the operands as their annotations say, and calls the body."""
        names, options = static
        given = dict(zip(names, operands, strict=True))
        tensors = {
            name: x if kind == "source" and _is_large(x) else jax.tree.map(jnp.asarray, x)
            for name, x in given.items()
            if (kind := self.kinds.get(name))
        }
        floats = [x for x in jax.tree.leaves(tensors) if is_float(x.dtype)]
        dtype = jnp.result_type(*floats or [jnp.float32])
        # Half precision can round integers above 256, so compute in float32 if an operand other
        # than an index holds such integers.
        if is_half(dtype):
            numbers = {name: x for name, x in tensors.items() if self.kinds[name] != "index"}
            if any(map(_is_long_integer, jax.tree.leaves(numbers))):
                tensors, dtype = jax.tree.map(widened, tensors), np.dtype(np.float32)
        tensors = {name: self.checked(name, x, dtype) for name, x in tensors.items()}
        rounds = self.widen and self.rounds and is_half(dtype)
        if self.widen is True:
            tensors = jax.tree.map(widened, tensors)
        arguments = given | tensors | {name: value for name, _, value in options}
        leading = []
        if self.rest is not None and self.rest in arguments:
            leading = [*map(arguments.pop, self.positional), *arguments.pop(self.rest)]
        # The user's `jax_numpy_rank_promotion` setting should apply to operators such as `x + y`,
        # but not to broadcasts inside an op such as a layer norm.
        with (
            contextlib.nullcontext()
            if self.name in _OPERATORS
            else jax.numpy_rank_promotion("allow")
        ):
            result = to_array(self.body(*leading, **arguments))
        return result.astype(dtype) if rounds and is_float(result.dtype) else result

    def checked(self, name: str, x: Any, float_dtype: Any) -> Any:
        """Checks the tensor `x` against its annotation, which may convert integers to floats."""
        match self.kinds[name]:
            case "tensors" if not x:
                raise ValueError(f"{name} is empty; it needs at least one tensor.")
            case "floats" | "reals" if x.dtype.kind == "c":
                raise TypeError(f"{name} is complex, and must be real. Take its .real or abs().")
            case "floats" | "inexact" if not jnp.issubdtype(x.dtype, jnp.inexact):
                return x.astype(jnp.float32 if self.widen and is_half(float_dtype) else float_dtype)
            case "index" if not jnp.issubdtype(x.dtype, jnp.integer):
                if x.size:
                    raise TypeError(f"{name} must hold integers but has dtype {x.dtype}.")
                return x.astype(int)
            case "mask" if x.dtype != bool:
                raise TypeError(
                    f"{name} must be boolean but has dtype {x.dtype}. "
                    f"Make one with a comparison, such as {name} == 0 or {name} != 0."
                )
        return x

    def explained(self, error: Exception, names: list[str], operands: list[Any]) -> Exception:
        """`error` with the op's name and operands in its message. A wrong shape is a ShapeError."""
        message = str(error)
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            return error
        if message.startswith(f"{self.name}: "):
            return error
        kind: type[Exception] = ValueError
        if isinstance(error, ShapeError) or _JAX_SHAPE_ERROR.search(message):
            kind = ShapeError
        elif isinstance(error, IndexError | TypeError):
            kind = IndexError if isinstance(error, IndexError) else TypeError
        got = ", ".join(
            f"{name}={_describe(x)}"
            for name, x in zip(names, operands, strict=True)
            if name in self.kinds
        )
        message = f"{self.name}: {message.rstrip('.')}." + (f" Got {got}." if got else "")
        return kind(message).with_traceback(error.__traceback__)


def _gradient_sources(value: Any) -> tuple[bool, bool]:
    """Whether `value` holds anything that may carry a gradient, and whether it holds a Constant."""
    if not isinstance(value, list | tuple):
        return isinstance(value, jax.Array), False
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Storage))
    constants = [x for x in leaves if isinstance(x, Storage) and not x.needs_grad]
    return sum(isinstance(x, Storage | jax.Array) for x in leaves) > len(constants), bool(constants)


def _int_without_overflow(number: int, kind: str, operands: list[Any]) -> Any:
    """Converts a Python int if it would overflow the dtype that JAX would give it.

    For example, JAX would wrap 300 round to 44 when the other operand is a uint8 tensor.
    """
    dtypes = [x.dtype for x in operands if hasattr(x, "dtype")]
    if kind in ("floats", "inexact") or (
        kind != "index" and any(dtype.kind not in "biu" for dtype in dtypes)
    ):
        return number if abs(number) < 2**31 else to_operand(float(number))
    limits = [jnp.iinfo(dtype) for dtype in (*dtypes, jnp.result_type(int)) if dtype.kind in "iu"]
    if all(limit.min <= number <= limit.max for limit in limits):
        return number
    return to_operand(np.asarray(number))


def _is_long_integer(x: Any) -> bool:
    """Whether `x` has an integer dtype that half precision cannot hold exactly."""
    return x.dtype.kind in "iu" and x.dtype.itemsize > 1 and not getattr(x, "weak_type", False)


def _is_large(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.nbytes > _LARGE_BYTES


def _is_traced(value: Any) -> bool:
    return isinstance(value.value if isinstance(value, Storage) else value, jax.core.Tracer)


def _any_traced(operands: list[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands))


def _describe(x: Any) -> str:
    if isinstance(x, list):
        return f"[{', '.join(map(_describe, x[:8]))}{', ...' if len(x) > 8 else ''}]"
    return f"{x.dtype}{tuple(x.shape)}" if hasattr(x, "shape") else repr(x)
