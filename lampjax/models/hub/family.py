"""Families: a model class, and the tables that map it to checkpoints for loading and saving."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from lampjax.core.types import NumpyArray
from lampjax.models.heads import Labels
from lampjax.models.hub.config import Config
from lampjax.models.hub.options import COMMON, Arguments, Option
from lampjax.models.model import Model

Tensors: TypeAlias = Mapping[str, NumpyArray]
#: From lampjax's names of layers or entries to a checkpoint's names. See `Family.names`.
Names: TypeAlias = Mapping[str, str]


class Architecture(NamedTuple):
    """Describes how transformers stores a family's head for one task.

    Attributes:
        classes: The names of the classes in transformers that have this head, separated by spaces.
            `load` recognises them all, and `save` writes the first.
        names: A mapping from the head's layers in lampjax to their names in the checkpoint. The
            family's prefix does not apply to them.
        prefix: The prefix of the base model's tensors for this task, if it differs from the
            family's.

    Examples:
        >>> lj.models.Architecture("BagForClassification", {"head": "classifier"}).names
        {'head': 'classifier'}
    """

    classes: str
    names: Names = {}
    prefix: str | None = None


def _no_arguments(tensors: Tensors) -> dict[str, Any]:
    """The default for a family's `inspect`, for when the config decides every argument.

    Args:
        tensors: The checkpoint's tensors by name, without the family's prefix.

    Returns:
        The constructor's arguments that the tensors decide, which by default are none.
    """
    return {}


def _no_fillers(model: Model) -> Tensors:
    """The default for a family's `fillers`, for when transformers needs no extra tensors.

    Args:
        model: The model that is being saved.

    Returns:
        The extra tensors by their full names, which by default are none.
    """
    return {}


@dataclasses.dataclass(frozen=True)
class Family:
    """A model class, and the tables that map it to the checkpoints of one `model_type`.

    `load`, `save` and the adapter functions all read the same tables, in one direction or the
    other. Pass a family to [`register`][lj.models.register] to use it. To make a variant of an
    existing family, use `dataclasses.replace`.

    Attributes:
        model_type: The `model_type` in the family's configs.
        model: The subclass of `Model` to build.
        options: The rows that map config keys to the constructor's arguments, made with the
            functions of `lj.models.options`. They are read in order. A key that no row reads is an
            error, unless `harmless` lists it.
        names: A mapping from lampjax's names of layers, or of single entries, to the checkpoint's.
            Each `*` stands for an index. Layers that map to the same name are the parts of one
            fused layer, in this order. If the checkpoint's name has one more `*`, each item along
            the entry's first axis, such as an expert, is a tensor of its own. Matrices and kernels
            are transposed from PyTorch's layout.
        architectures: The `Architecture` of each task. The first is assumed if a config names no
            class.
        prefix: The text before each of `names` in a checkpoint that has a head, such as `"bert."`.
        harmless: Config keys that do not affect what the model computes, separated by spaces.
        spare: Patterns for tensors that a checkpoint may hold and that nothing reads.
        other_heads: Heads that lampjax does not implement and always leaves out, as a mapping from
            a part of the class's name in transformers to a pattern for the head's tensors.
        copies: Tied tensors that may be stored twice, as a mapping from the copy's name to the
            original's.
        untransposed: Patterns for lampjax's layers whose matrices are stored as `(in, out)`, and
            not in PyTorch's usual layout.
        modules: Replacements for entries of `names`, where a module in transformers has another
            name than its tensors have in files. Adapters use the modules' names.
        unadaptable: Patterns for lampjax's layers on which a LoRA has no effect in PEFT.
        inspect: A function from the checkpoint's tensors to the constructor's arguments that the
            config does not decide, such as whether there is a pooler.
        fillers: A function from a model to the tensors, by their full names, that transformers
            expects and the model lacks.

    Examples:
        >>> from lampjax.models import Architecture, Family, options
        >>> family = Family(
        ...     "tiny",
        ...     lj.models.Llama,
        ...     options=[options.size("hidden_size", "dim", 64)],
        ...     names={"tokens": "embeddings", "blocks.*.attn.query": "layers.*.q"},
        ...     architectures={"generate": Architecture("TinyForCausalLM", {"head": "lm_head"})},
        ... )
        >>> family.tasks, family.config({"dim": 8})
        (('generate',), {'hidden_size': 8})
    """

    model_type: str
    model: type[Model]
    options: Sequence[Option]
    names: Names
    architectures: Mapping[str, Architecture]
    prefix: str = ""
    harmless: str = ""
    spare: Sequence[str] = ()
    other_heads: Mapping[str, str] = dataclasses.field(default_factory=dict)
    copies: Names = dataclasses.field(default_factory=dict)
    untransposed: Sequence[str] = ()
    modules: Names = dataclasses.field(default_factory=dict)
    unadaptable: Sequence[str] = ()
    inspect: Callable[[Tensors], dict[str, Any]] = _no_arguments
    fillers: Callable[[Any], Tensors] = _no_fillers

    def arguments(self, config: Config) -> dict[str, Any]:
        """Reads the constructor's arguments from a config. Only lampjax calls this method.

        Args:
            config: The reader of a `config.json`, which records the keys that were read.

        Returns:
            The arguments by name.
        """
        for row in (*COMMON, *self.options):
            config.arguments |= row.read(config)
        return dict(config.arguments)

    def config(self, arguments: Arguments) -> dict[str, Any]:
        """Turns the constructor's arguments into config keys. Only lampjax calls this method.

        Args:
            arguments: All of the constructor's arguments, by name.

        Returns:
            The keys that `options` writes, with their values.
        """
        return {k: x for row in self.options for k, x in row.write(arguments).items()}

    @property
    def tasks(self) -> tuple[str, ...]:
        """The model's tasks that transformers has a class for, which can be loaded and saved."""
        stored = {*self.architectures, *["embed"] * ("features" in self.architectures)}
        return tuple(task for task in self.model.tasks if task in stored)

    def as_modules(self) -> "Family":
        """Applies the `modules` table to `names`. Only lampjax calls this method.

        Returns:
            A copy of the family that names layers as the modules of transformers do. Adapters and
            some files use those names.
        """
        return dataclasses.replace(self, names={**self.names, **self.modules})

    def task_of(self, classes: Sequence[str]) -> str | None:
        """Finds the task of a checkpoint's own head. Only lampjax calls this method.

        Args:
            classes: The `architectures` list of the checkpoint's config.

        Returns:
            The task, or None if the family lacks that head. An empty list gives the first task in
            `architectures`.
        """
        found = (t for t, x in self.architectures.items() if {*classes} & {*x.classes.split()})
        return next(found, None) if classes else next(iter(self.architectures))

    def architecture(self, task: str) -> Architecture:
        """Looks up how a task's head is stored. Only lampjax calls this method.

        Args:
            task: One of `tasks`.

        Returns:
            The task's `Architecture`. A model for `"embed"` is stored as one for `"features"`.
        """
        return self.architectures["features" if task == "embed" else task]

    def prefix_for(self, task: str) -> str:
        """Finds the prefix of the base model's tensors. Only lampjax calls this method.

        Args:
            task: One of `tasks`.

        Returns:
            The prefix, which is empty for `"features"` and `"embed"`.
        """
        return (
            "" if task in ("features", "embed") else self.architecture(task).prefix or self.prefix
        )

    def unprefixed(self, name: str) -> str:
        """Removes the base model's prefix from a name. Only lampjax calls this method.

        Args:
            name: The name of a tensor in a checkpoint for any task.

        Returns:
            The name without its prefix, or unchanged if it has none.
        """
        prefixes = (self.prefix, *(x.prefix for x in self.architectures.values()))
        return next((name.removeprefix(x) for x in prefixes if x and name.startswith(x)), name)

    def built(self, arguments: Arguments, task: str, labels: Labels | None) -> Model:
        """Constructs the family's model. Only lampjax calls this method.

        Args:
            arguments: The constructor's arguments, by name.
            task: The model's task, unless `arguments` has one.
            labels: The number of classes or their names, or None to pass no `labels`.

        Returns:
            The model.
        """
        named = {} if labels is None else {"labels": labels}
        build: Callable[..., Model] = self.model
        return build(**{"task": task, **arguments, **named})


def under(ours: str, theirs: str, names: Names) -> dict[str, str]:
    """Puts the prefix `ours` before each key of `names`, and `theirs` before each value."""
    return {f"{ours}.{a}": f"{theirs}.{b}" for a, b in names.items()}


def projections(ours: str, theirs: str) -> dict[str, str]:
    """Maps the query, key, value and output layers of the attention `ours` to a checkpoint's.

    `theirs` has the checkpoint's four names in that order, separated by spaces.
    """
    parts = (f"{ours}.{part}" for part in ("query", "key", "value", "out"))
    return dict(zip(parts, theirs.split(), strict=True))


FAMILIES: list[Family] = []


def register(family: Family) -> Family:
    """Adds a family to those that `load`, `save` and the adapter functions know.

    Args:
        family: The family. It replaces an earlier one that has the same `model_type` and a model
            class of the same name.

    Returns:
        The same family.
    """

    def key(x: Family) -> tuple[str, str]:
        return x.model_type, x.model.__qualname__

    FAMILIES[:] = [*(x for x in FAMILIES if key(x) != key(family)), family]
    return family
