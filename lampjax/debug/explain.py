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
from lampjax.core.tracing.visitor import replay
from lampjax.debug.blame import Origin, Value
from lampjax.debug.inquest import Inquest, located
from lampjax.debug.sites import Place, Recorder
from lampjax.debug.tracing import Input, inputs_of, program_of
from lampjax.params.spec import Entry

Out = TypeVar("Out")

_REPAIRS = {
    "log": "Keep its input above 0: clip it, or stay with logarithms throughout.",
    "sqrt": "Keep its input above 0: clip it, or add a small number.",
    "rsqrt": "Keep its input above 0: clip it, or add a small number.",
    "div": "Keep the divisor away from 0: add a small number, or clip it.",
    "pow": "Keep the base above 0.",
    "exp": "It overflows. Take the maximum off its input first, or stay with logarithms.",
    "convert_element_type": "The value is too large for the dtype. Scale it, or use a wider one.",
}
#: Primitives that go wrong only by overflow.
_GROWING = (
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
    *args: Any,
    gradient: bool = True,
    argnums: int | Sequence[int] | None = None,
) -> Out:
    """Runs `f(*args)` and its gradient with every check on. Returns `f`'s value if all is well.

    Otherwise it raises IndexError for a bad index, or NonFiniteError for the NaN or infinity that
    spoils the result, naming the op, the layer, your line and the direction. One that is discarded
    on the way, such as the -inf of a mask, is not blamed.

    The gradient is that of the result's sum or, for a tuple, of its first item's. It is taken with
    respect to the float arguments in `argnums`. By default those are all of them, except that
    bare arrays beside a Registry count as data.

    >>> lj.explain(lambda x: lj.log(x).sum(), lj.Variable([1.0, -2.0]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    lampjax.core.errors.NonFiniteError: log gave NaN in the forward pass, which spoils the result...
    """
    inputs, call = inputs_of(f, args)
    arrays = [x.array for x in inputs]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("lj.explain needs real values. Call it outside jit, grad and vmap.")
    recorder = Recorder()
    try:
        with context.changed(asks_for_mode=False, on_cpu=jax.default_backend() == "cpu"):
            program, shapes = recorder.watch(program_of, call, arrays)
    except IndexError as error:
        if not recorder.open:
            raise
        where = Place(*recorder.open[-1]).described()
        raise located(error, where).with_traceback(error.__traceback__) from None
    recorder.remember(program)
    inquest = Inquest(recorder)
    values = [inquest.entering(jnp.asarray(x.array), _named(x)) for x in inputs]
    results = inquest.run(program, values)
    _raise_if_spoiled(inquest, results, ["the result"] * len(results), "forward")

    wanted = _differentiated(inputs, argnums, len(args)) if gradient else []
    main = shapes[0] if isinstance(shapes, tuple) and shapes else shapes
    outputs = [i for i, x in enumerate(jax.tree.leaves(main)) if is_inexact(x.dtype)]
    if wanted and outputs:
        grads = inquest.run(_gradient(program, arrays, wanted, outputs), values)
        names = [f"the gradient of {_named(inputs[i])}" for i in wanted]
        _raise_if_spoiled(inquest, grads, names, "backward")
    return jax.tree.unflatten(jax.tree.structure(shapes), [jnp.asarray(x) for x, _ in results])


def _named(x: Input) -> str:
    if isinstance(x.holder, Entry):
        return f"the {'Buffer' if x.holder.kind == 'buffer' else 'parameter'} {x.name}"
    return f"the argument {x.name}"


def _differentiated(
    inputs: Sequence[Input], argnums: int | Sequence[int] | None, count: int
) -> list[int]:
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


def _gradient(program: Any, arrays: list[Any], wanted: list[int], outputs: list[int]) -> Any:
    """A program with the same inputs, for the gradient of the sum of those outputs."""

    def gradient(*given: Any) -> Any:
        def forward(primals: list[Any]) -> list[Any]:
            args = dict(enumerate(given)) | dict(zip(wanted, primals, strict=True))
            results = replay(program, list(args.values()))
            return [results[i] for i in outputs]

        results, pullback = jax.vjp(forward, [given[i] for i in wanted])
        return pullback([jnp.ones_like(result) for result in results])

    try:
        return jax.make_jaxpr(gradient)(*arrays)
    except (ValueError, NotImplementedError) as error:
        error.add_note("The forward pass is sound. To check that alone, pass gradient=False.")
        raise


def _raise_if_spoiled(
    inquest: Inquest, results: Sequence[Value], names: Sequence[str], direction: str
) -> None:
    for value, name in zip(results, names, strict=True):
        for label in inquest.ranked([value])[:1]:
            origin = inquest.origins[label]
            # Masked scores are a sound result. An infinite loss or gradient is not.
            if not (origin.is_mask and direction == "forward" and np.size(value.array) > 1):
                raise NonFiniteError(
                    _report(origin, name, "backward" if origin.backward else direction)
                )


def _report(origin: Origin, spoils: str, direction: str) -> str:
    place = origin.place or Place()
    if origin.primitive is None:
        reader = f" It is first read by {place.op}" if place.op else ""
        first = f"{origin.kind} in {origin.facts} spoils {spoils} in the {direction} pass.{reader}"
        return "\n".join([first, *place.described()])
    lines = [
        f"{place.op} gave {origin.kind} in the {direction} pass, which spoils {spoils}.",
        *place.described(),
    ]
    if origin.mask:
        repair = (
            f"It was given {origin.mask.kind} from {origin.mask.facts}. As a mask that is sound, "
            "but not if it hides a whole row, or is multiplied by 0."
        )
    elif direction == "backward" and origin.primitive not in _GROWING:
        repair = _NO_DERIVATIVE
    else:
        repair = _REPAIRS.get(origin.primitive, _OVERFLOW if "inf" in origin.kind else "")
    return "\n".join([*lines, f"  {origin.facts}", *textwrap.wrap(repair, 96)])
