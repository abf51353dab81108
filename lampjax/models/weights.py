"""Moving published tensors into a Registry so that none is missed, and none is left unexplained."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

from lampjax.core.convert import as_dtype, is_float
from lampjax.core.errors import ShapeError
from lampjax.models.source import Source
from lampjax.params import Module, Registry
from lampjax.params.spec import Entry

Convert: TypeAlias = Callable[[npt.NDArray[Any]], npt.NDArray[Any]]

_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
_LISTED = 12


class Weights:
    """The tensors of a checkpoint, without the base model's `prefix`, on their way to a model."""

    def __init__(self, source: Source, prefix: str) -> None:
        self.source = source.name
        self.arrays: dict[str, npt.NDArray[Any]] = {}
        self._published: dict[str, str] = {}
        self._routes: dict[str, tuple[str, Convert | None]] = {}
        for published, array in source.arrays().items():
            stem, dot, ending = published.removeprefix(prefix).rpartition(".")
            name = stem + dot + _OLD_ENDINGS.get(ending, ending)
            if (other := self._published.setdefault(name, published)) != published:
                raise ValueError(f"{self.source} has one weight twice: {other} and {published}.")
            self.arrays[name] = array

    def route(
        self, ours: str, theirs: str, weight: Convert | None = None, bias: Convert | None = None
    ) -> None:
        """The layer `ours` takes the tensors of the layer `theirs`, converted as given."""
        for ending, convert in {"weight": weight, "bias": bias}.items():
            self._routes[f"{ours}.{ending}"] = f"{theirs}.{ending}", convert
        for ending in ("running_mean", "running_var"):
            self._routes[f"{ours}.{ending}"] = f"{theirs}.{ending}", None

    def registry(self, model: Module, dtype: Any, spare: Iterable[str]) -> Registry:
        """The model's values. Tensors that match none of the regexes `spare` must all be used."""
        if not is_float(dtype := as_dtype(dtype)):
            raise TypeError(f"weights are loaded in a float dtype, not in {dtype}.")
        declared = model.parameters()
        views, problems, misshapen = {}, [], False
        for name, parameter in declared.items():
            theirs, convert = self._routes[name]
            if (array := self.arrays.get(theirs)) is None:
                problems.append(f"{theirs} is missing")
                continue
            views[name] = convert(array) if convert and array.ndim else array
            if not is_float(array.dtype) or array.dtype.itemsize < 2:
                problems.append(f"{self._published[theirs]} is quantised, to {array.dtype}")
            elif views[name].shape != parameter.shape:
                misshapen = True
                problems.append(
                    f"{self._published[theirs]} has shape {array.shape}, which does not give "
                    f"{name} its {parameter.shape}"
                )
        used, known = {self._routes[name][0] for name in declared}, re.compile("|".join(spare))
        problems += [
            f"{published} has no place in the model"
            for name, published in self._published.items()
            if name not in used and not known.fullmatch(name)
        ]
        if problems:
            more = [f"and {len(problems) - _LISTED} more"] if len(problems) > _LISTED else []
            raise (ShapeError if misshapen else ValueError)(
                f"the weights of {self.source} do not fit the {type(model).__name__} that its "
                "config.json describes:\n  " + "\n  ".join(problems[:_LISTED] + more)
            )
        # np.array copies: on CPU a device array may share its memory, which must not be the file's.
        return Registry.from_entries(
            (
                Entry(name, view.shape, dtype.name, declared[name].kind),
                jax.device_put(np.array(view, dtype, order="C")),
            )
            for name, view in views.items()
        )
