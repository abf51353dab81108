"""Where each entry is in a checkpoint's tensors, and copying entries out of and into them."""

import collections
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from lampjax import nn
from lampjax.core.convert import is_float
from lampjax.core.errors import ShapeError
from lampjax.core.shapes import Shape
from lampjax.core.types import NumpyArray
from lampjax.io.files import copied, pieces
from lampjax.models.hub.family import Family, Names, Tensors
from lampjax.models.quantizing import with_float_weights
from lampjax.nn.experts import Matrices
from lampjax.nn.integers import IntegerWeight
from lampjax.nn.lora import ADAPTER_ENTRIES
from lampjax.ops.integers import rounded_to_integers
from lampjax.params import Module
from lampjax.params.globs import matches
from lampjax.params.module import describe, walk

_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
_MAX_PROBLEMS_SHOWN = 12
_ROUNDED_AT_ONCE = 2**21


class TensorLocation(NamedTuple):
    """Where an entry is stored in a checkpoint: it is `tensor.transpose(axes)[..., part]`.

    `shape` is the shape of the whole tensor after that transpose. `is_head` says that the tensor
    belongs to the head, so its name takes no prefix.
    """

    tensor: str
    axes: tuple[int, ...]
    shape: Shape
    part: slice
    is_head: bool
    #: In a result of `pieces`, the index along the entry's first axis.
    item: tuple[int, ...] = ()

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[i] for i in np.argsort(self.axes))

    def view(self, tensor: NumpyArray) -> NumpyArray:
        """The view of `tensor` that holds the entry."""
        return tensor.transpose(self.axes)[..., self.part] if self.shape else tensor

    def pieces(self) -> list["TensorLocation"]:
        """One location for each tensor that the entry is stored in.

        A `*` in the name means that each item along the entry's first axis has its own tensor.
        """
        if "*" not in self.tensor:
            return [self]
        one = self._replace(axes=tuple(i - 1 for i in self.axes[1:]), shape=self.shape[1:])
        return [
            one._replace(tensor=self.tensor.replace("*", str(i)), item=(i,))
            for i in range(self.shape[0])
        ]


class StackedViews:
    """An entry that is stored in several tensors, viewed as one stack without copying them."""

    def __init__(self, views: Sequence[NumpyArray]) -> None:
        self.views, self.shape = views, (len(views), *views[0].shape)
        self.ndim = len(self.shape)

    def __iter__(self) -> Iterator[NumpyArray]:
        return iter(self.views)

    def __getitem__(self, at: tuple[slice, ...]) -> "StackedViews":
        return StackedViews([view[at[1:]] for view in self.views[at[0]]])


def locations_of(model: Module, family: Family, head: Names) -> dict[str, TensorLocation]:
    """The location of each entry, by name. Adapters' entries and integers' scales have none."""
    model = with_float_weights(model)
    rules = [(_pattern(ours), theirs) for ours, theirs in {**head, **family.names}.items()]
    layers, fused = dict(walk(model)), collections.defaultdict(list)
    for name, declared in model.parameters().items():
        layer, _, ending = name.rpartition(".")
        if ending in ADAPTER_ENTRIES:
            continue
        found = next(_renamed(rules, name), None) or next(_renamed(rules, layer, ending), None)
        if found is None or declared.stack:
            raise ValueError(
                f"{describe(model)} has an entry {name}, for which a checkpoint of "
                f"{family.model_type} has no place. To keep a changed model, use lj.io.save."
            )
        axes = tuple(range(len(declared.shape)))
        is_matrix = ending == "weight" and len(axes) > 1
        is_kept = any(matches(layer, glob) for glob in family.untransposed)
        if isinstance(layers.get(layer), Matrices):
            axes = (*axes[:-2], *axes[:-3:-1])
        elif is_matrix and not is_kept and not isinstance(layers.get(layer), nn.Embedding):
            axes = (*axes[2:], 1, 0)  # PyTorch has (out, in, *kernel).
        fused[found[1]].append((found[0], name, axes, declared.shape))
    locations = {}
    for tensor, parts in fused.items():
        start, total = 0, sum(math.prod(shape[-1:]) for *_, shape in parts)
        for rule, name, axes, shape in sorted(parts):
            part = slice(start, start := start + math.prod(shape[-1:]))
            whole = (*shape[:-1], total) if shape else ()
            locations[name] = TensorLocation(tensor, axes, whole, part, rule < len(head))
    return locations


def _pattern(ours: str) -> re.Pattern[str]:
    return re.compile(re.escape(ours).replace(r"\*", r"(\d+)"))


def _renamed(
    rules: Sequence[tuple[re.Pattern[str], str]], name: str, *ending: str
) -> Iterator[tuple[int, str]]:
    for i, (ours, theirs) in enumerate(rules):
        if match := ours.fullmatch(name):
            yield i, ".".join([theirs.replace("*", "{}").format(*match.groups(), "*"), *ending])


def full_name(location: TensorLocation, prefix: str) -> str:
    return location.tensor if location.is_head else prefix + location.tensor


def joined(parts: Iterable[tuple[TensorLocation, NumpyArray]]) -> NumpyArray:
    """The tensor that holds these entries, in the widest of their dtypes."""
    locations, arrays = zip(*parts, strict=True)
    whole = np.empty(locations[0].stored_shape, jax.numpy.result_type(*(x.dtype for x in arrays)))
    for location, array in zip(locations, arrays, strict=True):
        location.view(whole)[...] = array[location.item]
    return whole


def are_equal(a: NumpyArray, b: NumpyArray) -> bool:
    return a.shape == b.shape and all(np.array_equal(a[part], b[part]) for part in pieces(a, b))


class CheckpointTensors:
    """A checkpoint's tensors, by their names without the base model's prefix."""

    def __init__(self, source: str, tensors: Tensors, family: Family) -> None:
        self.source, self._copies = source, family.copies
        self.tensors: dict[str, NumpyArray] = {}
        self._published: dict[str, str] = {}
        for published, array in tensors.items():
            stem, dot, ending = family.unprefixed(published).rpartition(".")
            name = stem + dot + _OLD_ENDINGS.get(ending, ending)
            if (other := self._published.setdefault(name, published)) != published:
                raise ValueError(f"{source} has one weight twice: {other} and {published}.")
            self.tensors[name] = array

    def views(
        self, locations: Mapping[str, TensorLocation], spare: Collection[str], model: str
    ) -> Any:
        """A view into the files for each entry.

        Raises if a tensor is missing or misshapen, or if one is left over that is neither a tied
        copy nor matched by a pattern in `spare`. `model` describes the model in that error.
        """
        wanted_pieces = [
            (name, x) for name, location in locations.items() for x in location.pieces()
        ]
        used, left = {location.tensor for _, location in wanted_pieces}, dict(self.tensors)
        for pair in self._copies.items():  # Either of two tied tensors may be the one stored.
            for stored, wanted in (pair, pair[::-1]):
                if stored in left.keys() - used and wanted in used - left.keys():
                    left[wanted] = left.pop(stored)
        views, problems, misshapen = collections.defaultdict(list), [], False
        for name, location in wanted_pieces:
            published = self._published.get(location.tensor, location.tensor)
            if (array := left.get(location.tensor)) is None:
                problems.append(f"{published} is missing")
            elif not is_float(array.dtype) or array.dtype.itemsize < 2:
                problems.append(f"{published} is quantised, to {array.dtype}")
            elif array.shape != location.stored_shape:
                misshapen = True
                problems.append(f"{published} has shape {array.shape}, not {location.stored_shape}")
            else:
                views[name].append(location.view(array))
        for name, array in left.items():
            if name in used or any(matches(name, glob) for glob in spare):
                continue
            if (tied := left.get(self._copies.get(name, ""))) is None:
                problems.append(f"{self._published[name]} has no place in the model")
            elif not are_equal(array, tied):
                problems.append(
                    f"{name} differs from {self._copies[name]}, to which it is tied: set "
                    "tie_word_embeddings to false"
                )
        if problems := list(dict.fromkeys(problems)):
            more = (
                [f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more"]
                if len(problems) > _MAX_PROBLEMS_SHOWN
                else []
            )
            raise (ShapeError if misshapen else ValueError)(
                f"the weights of {self.source} do not fit {model}:\n  "
                + "\n  ".join(problems[:_MAX_PROBLEMS_SHOWN] + more)
            )
        return {
            k: StackedViews(x) if "*" in locations[k].tensor else x[0] for k, x in views.items()
        }


def on_devices(
    name: str, view: Any, dtype: np.dtype[Any], sharding: NamedSharding | None
) -> jax.Array:
    """Copies `view` to the devices, in `dtype`.

    It is copied on the host first, because on a CPU JAX may keep NumPy's memory, which must not be
    the mapped file.
    """

    def converted(part: NumpyArray | StackedViews) -> NumpyArray:
        if isinstance(part, StackedViews):
            array = copied(np.broadcast_to(np.zeros((), dtype), part.shape))
            for i, item in enumerate(part.views):
                array[i] = converted(item)
            return array
        with np.errstate(over="ignore"):
            array = copied(part, dtype)
        overflows = (np.isinf(array[at]) & ~np.isinf(part[at]) for at in pieces(part))
        if dtype == np.float16 and part.dtype != dtype and any(map(np.any, overflows)):
            raise ValueError(f'{name} holds numbers too large for float16. Use dtype="bfloat16".')
        return array

    if sharding is None:
        return jax.device_put(converted(view))
    return jax.make_array_from_callback(view.shape, sharding, lambda at: converted(view[at]))


def as_integers(name: str, view: Any, dtype: np.dtype[Any], weight: IntegerWeight) -> Tensors:
    """Quantises `view` into the host arrays of `weight`, one float matrix at a time."""

    def rounded(part: Any) -> Any:
        floats = on_devices(name, part, dtype, None)
        return jax.device_get(rounded_to_integers(floats, weight.bits, weight.is_table))

    def together(join: Any, parts: Iterable[Any]) -> Tensors:
        return weight.named(map(join, zip(*map(rounded, parts), strict=True)))

    if len(view.shape) > 2:
        return together(np.stack, view.views if isinstance(view, StackedViews) else view)
    if weight.bits == 4:
        return weight.named(rounded(view))
    # Token embeddings are large, so quantize them in slices to save memory. At 8 bits the result is
    # the same, because each row of a table, or each column of a Linear, has its own scale.
    axis = 0 if weight.is_table else 1
    step = max(_ROUNDED_AT_ONCE * view.shape[axis] // view.size, 1)
    slabs = np.split(view, range(step, view.shape[axis], step), axis)
    return together(lambda parts: np.concatenate(parts, axis), slabs)
