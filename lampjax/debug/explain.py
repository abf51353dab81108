"""`explain`: the op, layer, line and direction at which a computation goes wrong."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core import context
from lampjax.core.convert import is_inexact
from lampjax.core.errors import NonFiniteError
from lampjax.core.storage import Storage
from lampjax.core.tracing.jaxprs import Program
from lampjax.core.tracing.visitor import replay
from lampjax.core.types import PyTree
from lampjax.debug.nan_search import NanSearch, with_location
from lampjax.debug.origins import Labelled, Origin
from lampjax.debug.sites import Location, SiteRecorder
from lampjax.debug.tracing import Input, inputs_of, program_of
from lampjax.params.spec import Entry

Out = TypeVar("Out")

_ADVICE = {
    "log": "Keep its input above 0: clip it, or work with logarithms throughout.",
    "sqrt": "Keep its input above 0: clip it, or add a small number.",
    "rsqrt": "Keep its input above 0: clip it, or add a small number.",
    "div": "Keep the divisor away from 0: add a small number, or clip it.",
    "pow": "Keep the base above 0.",
    "exp": "It overflows. Subtract the maximum from its input first, or work with logarithms.",
    "convert_element_type": "The value is too large for the dtype. Scale it, or use a wider one.",
}
#: Primitives whose derivatives exist everywhere, so that only an overflow makes them non-finite.
_FAIL_ONLY_BY_OVERFLOW = (
    *("add", "add_any", "sub", "mul", "reduce_sum", "dot_general", "conv_general_dilated"),
    *("exp", "convert_element_type"),
)
_OVERFLOW = "If these inputs are huge, lower the learning rate, clip gradients or scale the data."
_NO_DERIVATIVE = (
    "This op has no finite derivative at its input. Discarding its output does not help, since "
    "0 * NaN is NaN. Make the input safe instead: add a small number, or replace the entries that "
    "are not used by 1."
)


def explain(
    f: Callable[..., Out],
    /,
    *args: PyTree,
    gradient: bool = True,
    argnums: int | Sequence[int] | None = None,
) -> Out:
    """Finds the op, layer and line at which a NaN, an infinity or a bad index begins.

    It runs `f(*args)` and then its gradient, op by op, with every check on. It follows each
    non-finite element from where it began, and reports only one that reaches the result or a
    gradient. A value that is discarded on the way, such as the `-inf` of a mask, is not reported.
    It sees inside loops, branches, `remat`, `vmap`, `jit` and custom derivatives.

    It needs real values, so call it outside `jit`, `grad` and `vmap`. It keeps every intermediate
    value, so it takes more time and memory than a compiled call.

    Args:
        f: The function to check. It is traced, as under `jit`. Python may branch on a boolean or an
            integer that a lampjax op gave, but cannot read a float with `.item()`.
        *args: The arguments of `f`. A Registry runs in inference mode, so to check a training pass,
            call `lj.apply` inside `f`.
        gradient: Whether to check the gradient too. It is the gradient of the result's sum or, if
            the result is a tuple, of its first item's sum. Pass False if `f` has a while loop,
            which has no gradient.
        argnums: The positions of the arguments to differentiate. By default these are all the
            Variables and trainable entries, and also bare float arrays and numbers unless one of
            the arguments is a Registry.

    Returns:
        The result of `f(*args)`, if nothing is wrong.

    Raises:
        NonFiniteError: If the result or a gradient is not finite. The message names the op or the
            input where that began, the layer, your line, and the forward or backward pass.
        IndexError: If an index is out of range, even if a later op discards what it read.
        TypeError: If an argument is being traced.

    Examples:
        >>> lj.explain(lambda x: lj.log(x).sum(), lj.Variable([1.0, -2.0]))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lampjax.core.errors.NonFiniteError: log gave NaN in the forward pass, which spoils ...
    """
    inputs, call = inputs_of(f, args)
    arrays = [x.array for x in inputs]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("lj.explain needs real values. Call it outside jit, grad and vmap.")
    recorder = SiteRecorder()
    try:
        with context.changed(asks_for_mode=False, on_cpu=jax.default_backend() == "cpu"):
            program, shapes = recorder.watch(program_of, call, arrays)
    except IndexError as error:
        if not recorder.stack:
            raise
        where = Location(*recorder.stack[-1]).described()
        raise with_location(error, where).with_traceback(error.__traceback__) from None
    recorder.record_primitives(program)
    search = NanSearch(recorder)
    values = [search.label_input(jnp.asarray(x.array), _named(x)) for x in inputs]
    results = search.run(program, values)
    _raise_if_non_finite(search, results, ["the result"] * len(results), "forward")

    wanted = _differentiated(inputs, argnums, len(args)) if gradient else []
    main = shapes[0] if isinstance(shapes, tuple) and shapes else shapes
    outputs = [i for i, x in enumerate(jax.tree.leaves(main)) if is_inexact(x.dtype)]
    if wanted and outputs:
        grads = search.run(_gradient(program, arrays, wanted, outputs), values)
        names = [f"the gradient of {_named(inputs[i])}" for i in wanted]
        _raise_if_non_finite(search, grads, names, "backward")
    return jax.tree.unflatten(jax.tree.structure(shapes), [jnp.asarray(x) for x, _ in results])


def _named(x: Input) -> str:
    if isinstance(x.holder, Entry):
        return f"the {'Buffer' if x.holder.kind == 'buffer' else 'parameter'} {x.name}"
    return f"the argument {x.name}"


def _differentiated(
    inputs: Sequence[Input], argnums: int | Sequence[int] | None, count: int
) -> list[int]:
    """The indices of the inputs whose gradients are checked. `f` was given `count` arguments."""
    numbers = [argnums] if isinstance(argnums, int) else argnums
    if numbers is not None and not all(-count <= i < count for i in numbers):
        raise TypeError(f"argnums is {argnums} but there are {count} positional arguments.")
    bare_is_data = numbers is None and any(isinstance(x.holder, Entry) for x in inputs)

    def wanted(x: Input) -> bool:
        if numbers is not None and not {x.argnum, x.argnum - count} & set(numbers):
            return False
        if not jnp.issubdtype(jax.typeof(x.array).dtype, jnp.inexact):
            return False
        if isinstance(x.holder, Entry):
            return x.holder.trainable
        return x.holder.needs_grad if isinstance(x.holder, Storage) else not bare_is_data

    return [i for i, x in enumerate(inputs) if wanted(x)]


def _gradient(
    program: Program, arrays: list[Any], wanted: list[int], outputs: list[int]
) -> Program:
    """Traces the gradient of the sum of some results of `program`, taking the same inputs.

    `outputs` holds the indices of the results to sum, and `wanted` holds the indices of the inputs
    to differentiate with respect to.
    """

    def gradient(*given: jax.Array) -> PyTree:
        def forward(primals: list[jax.Array]) -> list[jax.Array]:
            args = dict(enumerate(given)) | dict(zip(wanted, primals, strict=True))
            results = replay(program, list(args.values()))
            return [results[i] for i in outputs]

        results, pullback = jax.vjp(forward, [given[i] for i in wanted])
        return pullback([jnp.ones_like(result) for result in results])

    try:
        return jax.make_jaxpr(gradient)(*arrays)
    except (ValueError, NotImplementedError) as error:
        error.add_note("The forward pass is fine. To check only that, pass gradient=False.")
        raise


def _raise_if_non_finite(
    search: NanSearch, results: Sequence[Labelled], names: Sequence[str], direction: str
) -> None:
    for value, name in zip(results, names, strict=True):
        for label in search.ranked([value])[:1]:
            origin = search.origins[label]
            # An array of scores may rightly hold a mask's -inf, but a loss or a gradient may not.
            if not (origin.is_mask and direction == "forward" and np.size(value.array) > 1):
                raise NonFiniteError(
                    _report(origin, name, "backward" if origin.backward else direction)
                )


def _report(origin: Origin, spoils: str, direction: str) -> str:
    """The error message. `spoils` names the result or the gradient that is not finite."""
    location = origin.location or Location()
    if origin.primitive is None:
        reader = f" It is first read by {location.op}" if location.op else ""
        first = f"{origin.kind} in {origin.description} spoils {spoils} in the {direction} pass."
        return "\n".join([first + reader, *location.described()])
    lines = [
        f"{location.op} gave {origin.kind} in the {direction} pass, which spoils {spoils}.",
        *location.described(),
    ]
    if origin.mask:
        advice = (
            f"It was given {origin.mask.kind} from {origin.mask.description}. That is fine as a "
            "mask, but it becomes NaN if it hides a whole row, or is multiplied by 0."
        )
    elif direction == "backward" and origin.primitive not in _FAIL_ONLY_BY_OVERFLOW:
        advice = _NO_DERIVATIVE
    else:
        advice = _ADVICE.get(origin.primitive, _OVERFLOW if "inf" in origin.kind else "")
    return "\n".join([*lines, f"  {origin.description}", *textwrap.wrap(advice, 96)])
