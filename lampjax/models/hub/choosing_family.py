"""Choosing the family to save a model as: one whose config, read back, builds the same layers."""

import json
from typing import Any

import numpy as np

from lampjax import nn
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import FAMILIES, Family
from lampjax.models.model import Model, provenance_of
from lampjax.models.quantizing import with_float_weights
from lampjax.params import Module, Parameter
from lampjax.params.fields import identity
from lampjax.params.module import children, describe, fields_of, path_of, walk, with_fields

# These fields affect only training or generation, so changing them does not prevent a save.
_NOT_COMPARED = ("dropout", "labels", "pad_id", "rules", "start_id")


def family_of(model: Model) -> Family:
    """The family whose config can describe `model`, so that transformers computes the same."""
    model = with_float_weights(model)
    families = [family for family in FAMILIES if family.model is type(model)]
    families = [family for family in families if model.task in family.tasks]
    own = [family for family in families if family.model_type == provenance_of(model).model_type]
    differences = []
    for family in own or families:
        arguments = provenance_of(model).arguments
        written = json.loads(json.dumps(family.config(arguments), default=as_json))
        decided = {name: arguments[name] for name in family.inspect({})}
        try:
            read = family.arguments(Config("its config.json", written)) | decided
            rebuilt = family.built(read, model.task, model.labels and len(model.labels))
        except ValueError:  # The model has an option that this family refuses.
            differences.append("its settings")
            continue
        if model.task == "embed":
            rebuilt = with_fields(rebuilt, head=model.head)
        if (difference := _difference(model, rebuilt)) is None:
            return family
        differences.append(difference)
    reason = (
        f"no config describes {differences[0]}"
        if differences
        else "no family has its class and task"
    )
    raise ValueError(
        f"{describe(model)} cannot be saved for transformers, which would compute something else: "
        f"{reason}. To keep a changed model, use lj.io.save."
    )


def _difference(model: Module, rebuilt: Module) -> str | None:
    """Names the first part in which the two models differ, or returns None if they are alike."""
    ours, theirs = ({"": x} | dict(walk(x)) for x in (model, rebuilt))
    for path in ours | theirs:
        if (
            path not in ours
            or path not in theirs
            or _comparable(ours[path]) != _comparable(theirs[path])
        ):
            return f"its {path}" if path else "its settings"
    return None


def _comparable(x: Module | Parameter) -> Any:
    """A layer's or Parameter's settings that affect what it computes, excluding sublayers."""
    if isinstance(x, Parameter):
        return x.name, x.stored_shape
    if isinstance(x, nn.Dropout):
        return None
    parts = {path.removeprefix(path_of(x)).lstrip(".").split(".")[0] for path, _ in children(x)}
    settings = {
        name: identity(value) if callable(value) else value
        for name, value in fields_of(x).items()
        if name not in (*parts, *_NOT_COMPARED, x._unnamed_field) and not name.startswith("_")
    }
    return type(x).__call__, settings


def as_json(x: Any) -> Any:
    """Converts NumPy numbers for `json.dumps`, since a user may pass them as sizes."""
    return np.asarray(x).tolist()
