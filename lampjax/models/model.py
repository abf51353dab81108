"""The base class of all published architectures, and the metadata that saving a model needs."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from lampjax import nn
from lampjax.models.heads import as_labels
from lampjax.params import Module, Parameter, Params, init
from lampjax.params.module import describe, map_parameters, walk, with_fields
from lampjax.variable import Variable

#: The tasks whose heads have `labels`.
LABELLED = ("classify", "tag")
#: The tasks that give a logit for each token of the vocabulary.
PREDICTS_TOKENS = ("generate", "fill")


class Provenance:
    """Records how a model was made and where its weights came from, so that it can be saved.

    None of this affects what the model computes, so all instances compare as equal.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        #: The arguments of the model's constructor.
        self.arguments = {k: x for k, x in arguments.items() if k not in ("self", "__class__")}
        #: For a loaded model: its family's model_type, its folder or hub name, and the revision.
        self.model_type: str | None = None
        self.source: str | None = None
        self.revision: str | None = None
        #: The checkpoint's JSON files by name, so that `save` keeps the keys that lampjax ignores.
        self.files: dict[str, Any] = {}
        #: The entries that were initialised or enlarged after loading, and so need training.
        self.new_entries: tuple[str, ...] = ()
        #: The entries that differ from the checkpoint's, which an adapter stores even if frozen.
        self.changed: tuple[str, ...] = ()
        #: Whether an adapter untied an output layer that the checkpoint ties to the embeddings.
        self.is_untied = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Provenance)

    def __hash__(self) -> int:
        return 0


class Model(Module):
    """The base class of the architectures in `lj.models`.

    A model is an ordinary Module, so compile a call with `lj.jit` or `lj.predict`. Its `task`
    decides which head it has, and so what a call returns:

    | `task` | a call returns |
    |---|---|
    | `"features"` | the last hidden states, `(..., time, dim)` |
    | `"embed"` | one vector for each text, `(..., dim)` |
    | `"classify"` | logits `(..., classes)`, which `model.labels` names |
    | `"tag"` | logits `(..., time, classes)`, for each token |
    | `"answer"` | logits `(..., time, 2)`, for the start and the end of the answer's span |
    | `"fill"`, `"generate"` | logits `(..., time, vocabulary)`, for a masked or the next token |
    | `"match"` | logits `(images, texts)`, from CLIP or SigLIP |
    | `"project"` | the vector `(..., projection)` from one tower of CLIP or SigLIP |

    Whatever the task, `model.features` takes the same arguments as a call and returns the features.

    To add an architecture, subclass `Model` and [`register`][lj.models.register] a family for it.
    The constructor must take a `task`, and begin with `super().__init__(locals())`, so that `save`
    can write its arguments into a config.

    Args:
        arguments: The arguments of the subclass's constructor, by name. They must include `task`.

    Attributes:
        tasks: The tasks that the class implements. A subclass must set it.
        reads_text: Whether the first input is token ids, and not sound or images.
        block_pattern: The pattern that matches the model's blocks, in the form that `replace`
            takes. `load(..., remat=True)` uses it.
        head: The layers for the task, or None if the task needs none.

    Raises:
        ValueError: If the class lacks the task, if the task needs `labels` and there are none, or
            if it takes none and they are given.

    Examples:
        >>> model = lj.models.BERT(50, dim=8, layers=1, heads=2, task="tag", labels=["O", "NAME"])
        >>> model.task, model.labels
        ('tag', ('O', 'NAME'))
    """

    tasks: ClassVar[tuple[str, ...]]
    reads_text: ClassVar[bool] = True
    block_pattern: ClassVar[str] = "*blocks.*"
    head: Any

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._provenance, self._task = Provenance(arguments), arguments["task"]
        if self._task not in self.tasks:
            choices = ", ".join(map(repr, self.tasks))
            raise ValueError(f"{describe(self)} has no task {self._task!r}. It has {choices}.")
        labels = arguments.get("labels")
        if "labels" in arguments and (labels is None) == (self._task in LABELLED):
            needs = "needs labels, a count or names" if labels is None else "takes no labels"
            raise ValueError(f"{describe(self)}: the task {self._task!r} {needs}.")
        self._labels = None if labels is None else as_labels(labels)

    # A `cached_property`, unlike a `property`, lets a subclass assign a field of the same name.
    @functools.cached_property
    def task(self) -> str:
        """The name of the model's task, such as `"classify"`."""
        return self._task

    @functools.cached_property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the classes in the order of the logits, or None if the task has none."""
        last = getattr(self.head, "out", self.head) if self.task in LABELLED else None
        if isinstance(last, nn.Linear):  # A plain Linear from `replace` has no `labels`.
            return getattr(last, "labels", None) or as_labels(last.out_features)
        return self._labels

    def _apply_head(self, params: Params, states: Variable, real: Variable | None) -> Variable:
        """Applies the task's head to a text's hidden `states`. `real` marks the real tokens."""
        if self._task == "features":
            return states
        if self._task == "embed":
            return self.head(params, states, real)
        return self.head(params, states)


AnyModel = TypeVar("AnyModel", bound=Model)


def with_provenance(model: AnyModel, **values: Any) -> AnyModel:
    """A copy of `model` in which these fields of its provenance have new values."""
    provenance = copy.copy(model._provenance)
    vars(provenance).update(values)
    return with_fields(model, _provenance=provenance)


def provenance_of(model: Model) -> Provenance:
    return model._provenance


def vocabulary_layers(model: Model) -> list[nn.Embedding | nn.Linear | nn.LoRA]:
    """The token embeddings, and the output layer over the vocabulary unless that is tied."""
    named = (x for path, x in walk(model) if path.rpartition(".")[2] == "tokens")
    tables = [x for x in named if isinstance(x, nn.Embedding)]
    head = model.head if model.task in PREDICTS_TOKENS else None
    output = getattr(head, "out", head)
    return [*tables, output] if isinstance(output, nn.Linear | nn.LoRA) else [*tables]


def with_normal_init(layer: Module | None, std: float, residual_std: float | None = None) -> Any:
    """A copy of `layer` that initialises its matrices from a normal, and its biases to zero.

    If `residual_std` is given, a block's two output projections use it instead of `std`.
    """

    def with_init(parameter: Parameter) -> Parameter:
        name = str(parameter.name)
        if name.endswith("bias"):
            return parameter.changed(init=init.zeros)
        if residual_std is not None and name in ("attn.out.weight", "mlp.layers.1.weight"):
            return parameter.changed(init=init.normal(residual_std))
        return parameter.changed(init=init.normal(std)) if len(parameter.shape) > 1 else parameter

    return None if layer is None else map_parameters(layer, with_init)
