"""The geometry that convolutions and pooling share: strides, dilation and padding."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from lampjax.core.errors import ShapeError
from lampjax.kernels.reference.taps import Pads

#: One number that applies to every spatial axis, or a number for each axis.
Sizes: TypeAlias = int | Sequence[int]
#: "valid", "same", or the number of cells to add on both sides.
Padding: TypeAlias = str | Sizes


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """Checks the option `name`, and expands it to one integer for each of `axes` spatial axes."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * axes
    if len(values) != axes or any(isinstance(v, bool) or not isinstance(v, int) for v in values):
        pair = " or a (height, width) pair" if axes == 2 else ""
        advice = " To pad two sides differently, call lj.pad first." * (name == "padding")
        raise TypeError(f"{name} is an integer{pair}, but got {value!r}.{advice}")
    if min(values) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value!r}.")
    return values


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """The extent of a dilated kernel along each axis."""
    return tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))


def resolve_padding(
    padding: Padding, lengths: Sequence[int], span: Sequence[int], stride: Sequence[int]
) -> Pads:
    """The padding before and after each axis. Raises if no window fits in the padded input."""
    if padding == "same":
        totals = [
            max((-(-n // s) - 1) * s + k - n, 0)
            for n, k, s in zip(lengths, span, stride, strict=True)
        ]
        pads = tuple((total // 2, total - total // 2) for total in totals)
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(f'padding is "valid", "same" or a number of cells, but got {padding!r}.')
    else:
        cells = per_axis("padding", 0 if padding == "valid" else padding, len(lengths), least=0)
        pads = tuple((c, c) for c in cells)
    padded = tuple(n + sum(pad) for n, pad in zip(lengths, pads, strict=True))
    if any(n < k for n, k in zip(padded, span, strict=True)):
        raise ShapeError(
            f"a window of {tuple(span)} does not fit in the padded input's {padded}. "
            "Use more padding or a smaller window, and put the channels last."
        )
    return pads
