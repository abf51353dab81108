"""Models and their weights, from checkpoints in the format of the transformers library."""

import contextlib
import warnings
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from lampjax import autodiff
from lampjax.core.convert import as_dtype, is_float
from lampjax.core.keys import check_key
from lampjax.core.types import KeyArray
from lampjax.models.families import timm
from lampjax.models.generation import Decoder
from lampjax.models.heads import Labels
from lampjax.models.hub import generation_config, sentence_files
from lampjax.models.hub.config import Config
from lampjax.models.hub.family import FAMILIES, Family, Names, Tensors
from lampjax.models.hub.options import HARMLESS
from lampjax.models.hub.source import (
    ADAPTER_CONFIG,
    CONFIG,
    FolderOrHubName,
    Source,
    read_json,
    reading,
)
from lampjax.models.hub.weights import (
    CheckpointTensors,
    TensorLocation,
    as_integers,
    locations_of,
    on_devices,
)
from lampjax.models.model import LABELLED, Model, provenance_of
from lampjax.models.quantizing import check_bits, integer_weights, with_integer_weights
from lampjax.params import Registry
from lampjax.params.module import with_fields
from lampjax.params.sharding import MeshLike, new_layouts


def load(
    source: FolderOrHubName,
    *,
    task: str | None = None,
    labels: Labels | None = None,
    key: KeyArray | None = None,
    dtype: DTypeLike = "float32",
    bits: int | None = None,
    revision: str | None = None,
    mesh: MeshLike | None = None,
    remat: bool = False,
    ignore_options: Collection[str] = (),
) -> tuple[Any, Registry]:
    """Loads a model and its weights from a checkpoint in the format of transformers.

    Files are read a piece at a time, so loading takes little more memory than the weights. Pickled
    weights are never opened. The model keeps its config's dropout rates, which apply in training
    passes, and the settings of its `generation_config.json`.

    | `model_type` in the config | class |
    |---|---|
    | `gpt2` | `GPT2` |
    | `llama`, `mistral`, `mixtral`, `qwen2`, `qwen3`, `qwen3_moe`, `smollm3` | `Llama` |
    | `gemma2`, `gemma3_text`, `phi3`, `olmo2`, `granite` | `Llama` |
    | `bert`, `distilbert`, `mpnet`, `modernbert` | `BERT`, `DistilBERT`, `MPNet`, `ModernBERT` |
    | `roberta`, `xlm-roberta` | `RoBERTa` |
    | `t5`, `whisper` | `T5` or `T5Encoder`, `Whisper` |
    | `vit`, `dinov2` | `ViT`, `DINOv2` |
    | `resnet`, and timm's `resnet18` to `resnet152` | `ResNet` |
    | `clip` | `CLIP` |
    | `clip_text_model`, `clip_vision_model` | `CLIPText`, `CLIPVision` |
    | `siglip` | `SigLIP` |
    | `siglip_text_model`, `siglip_vision_model` | `SigLIPText`, `SigLIPVision` |

    Every tensor of the checkpoint must be used, except for an unwanted head or pooler, and buffers
    such as stored causal masks. If the folder also holds an adapter, `load` warns and leaves the
    adapter out. All files from the hub come from one commit, and from the cache if the hub cannot
    be reached.

    Args:
        source: A Hugging Face name, which needs the `hub` extra, or a folder with `config.json` and
            either `model.safetensors` or its shards and their index.
        task: One of the tasks that [`Model`][lj.models.Model] lists. By default it is the task of
            the checkpoint's own head, or `"embed"` if the checkpoint has the files of
            sentence-transformers. `"embed"` pools, projects, normalises and truncates as those
            files say. Their prompts are text, for you to add before the tokenizer.
        labels: The number of classes, or their names, for a new head. The head is float32, and its
            entries are named `head.*`. The default task is then `"classify"`, or `"tag"` if that is
            the checkpoint's own.
        key: The random key for a new head. It is needed with `labels`, and for a task whose head
            the checkpoint lacks.
        dtype: The dtype of the weights, a float of at least 16 bits. Prefer `"bfloat16"` to
            `"float16"`, which T5 overflows and a CPU must widen.
        bits: 8 or 4 to store the matrices as integers, as [`quantize`][lj.models.quantize] does.
            They are rounded one at a time as they are read. `dtype` is then the dtype of the other
            entries and of the arithmetic.
        revision: A branch, tag or commit on the hub, by default `main`.
        mesh: A mesh or an `lj.Sharding`. Each weight is read straight into its shards.
        remat: Whether to turn on gradient checkpointing for every block. Training then computes
            each block twice, and stores far less.
        ignore_options: Unknown keys of the config to accept, because they are only notes or ways of
            training that you can do without. `"adapter"` silences the warning about an adapter.

    Returns:
        The model and its params.

    Raises:
        ValueError: If lampjax does not know or implement the family, the task or an option of the
            config, if a weight is missing, left over or quantised, or if a file that `save` wrote
            is damaged.
        ShapeError: If a weight has another shape than the config describes.
        FileNotFoundError: If the folder, the repository, the revision or a needed file does not
            exist.
        PermissionError: If the repository is gated, or the hub refuses your token.
        ConnectionError: If the hub fails or cannot be reached, and the cache knows nothing of a
            file.

    Examples:
        >>> name = "sentence-transformers/all-MiniLM-L6-v2"
        >>> model, params = lj.models.load(name)  # doctest: +SKIP
        >>> model.task  # doctest: +SKIP
        'embed'
    """
    dtype = _weight_dtype(dtype)
    if bits is not None:
        check_bits(bits)

    def open_files(files: Source) -> tuple[CheckpointReader, Model]:
        checkpoint = CheckpointReader(files, ignore_options)
        model = checkpoint.model(checkpoint.chosen_task(task, labels, key), labels)
        if model.task == "generate" and isinstance(model, Decoder):
            return checkpoint, checkpoint.with_rules(model)
        return checkpoint, model

    with reading(source, revision, CONFIG, open_files) as (checkpoint, model):
        model, params = checkpoint.read(model, dtype, bits, labels is not None, key, mesh)
    return autodiff.remat(model) if remat else model, params


def _weight_dtype(given: DTypeLike) -> np.dtype[Any]:
    dtype = as_dtype(given)
    if not is_float(dtype) or dtype.itemsize < 2:
        raise TypeError(
            f"weights are loaded in a float dtype of at least 16 bits, not in {dtype}. For smaller "
            'weights, pass bits=8 or bits=4, with dtype="bfloat16".'
        )
    return dtype


def _warn_of_an_adapter(source: Source, ignore_options: Collection[str]) -> None:
    """Warns if the checkpoint also holds an adapter.

    `load` does not apply that adapter, because the weights beside it may already include it.
    """
    path = None
    # Offline, the cache may not know whether the file exists. That must not stop the load.
    with contextlib.suppress(ConnectionError):
        path = None if "adapter" in ignore_options else source.optional(ADAPTER_CONFIG)
    if path is not None:
        warnings.warn(
            f"{source.name} holds an adapter beside the model. transformers would add it, and "
            f"load does not. To add it, use load_adapter({source.name!r}, model, params). To "
            'silence this, pass ignore_options=["adapter"].',
            stacklevel=2,
        )


def head_names(model: Model, family: Family) -> Names:
    if model.task == "embed":
        return sentence_files.names_of(model.head)
    return family.architecture(model.task).names


class CheckpointReader:
    """Reads one checkpoint. It checks the config before it downloads any weights."""

    def __init__(self, source: Source, ignore_options: Collection[str]) -> None:
        self.source = source
        self.ignored = [ignore_options] if isinstance(ignore_options, str) else [*ignore_options]
        options = read_json(source.path(CONFIG))
        if source.is_folder:
            # Opening the weights also checks the config for corruption, which would otherwise be
            # reported as an unknown option.
            with contextlib.suppress(FileNotFoundError):
                _ = source.tensors
        _warn_of_an_adapter(source, self.ignored)
        self.config = Config(f"{self.source.name}: config.json", options)
        self.classes = self.config.get("architectures") or []
        if not isinstance(self.classes, list) or not all(type(x) is str for x in self.classes):
            self.config.malformed("architectures", "a list of names")
        self.family = self._family()
        self.arguments = self.family.arguments(self.config)
        self.config.finish({*HARMLESS, *self.family.harmless.split()}, self.ignored)
        #: The task of the checkpoint's own head, or None if lampjax does not implement that head.
        self.stored_task = self.family.task_of(self.classes)

    def _family(self) -> Family:
        options = self.config.options
        if "model_type" not in options and {"architecture", "pretrained_cfg"} & options.keys():
            return timm.FAMILY
        found = options.get("model_type")
        if not (families := [x for x in FAMILIES if x.model_type == found]):
            supported = ", ".join(sorted({x.model_type for x in FAMILIES}))
            raise ValueError(
                f"{self.config.where} has model_type {found!r}, a family that lampjax does not "
                f"support. It supports {supported}, and timm's ResNets."
            )
        return next((x for x in families if x.task_of(self.classes)), families[0])

    def chosen_task(self, task: str | None, labels: Labels | None, key: KeyArray | None) -> str:
        name, tasks = self.source.name, self.family.tasks
        if task is None and labels is not None:
            task = self.stored_task if self.stored_task in LABELLED else "classify"
        if task is None and "embed" in tasks and self._is_for_embeddings():
            task = "embed"
        if (task := task or self.stored_task) is None or task not in tasks:
            has = f"the head of {self.classes[0]}" if task is None else f"no task {task!r}"
            lacking = ", which lampjax does not implement" if task is None else ""
            raise ValueError(
                f"{name} has {has}{lacking}. For {self.family.model_type}, pass one of these as "
                f"task: {', '.join(map(repr, tasks))}."
            )
        if labels is not None and task not in LABELLED:
            raise ValueError(f'labels are for the tasks "classify" and "tag", not for {task!r}.')
        if task in LABELLED and labels is None and task != self.stored_task:
            raise ValueError(
                f"{name} has no head for the task {task!r}. To start one, pass labels= (a count "
                "or names) and key=jax.random.key(...)."
            )
        if labels is not None and key is None:
            raise ValueError(
                "labels start a new head, which needs key=jax.random.key(...). For the "
                "checkpoint's own head, leave them out."
            )
        return task

    def _is_for_embeddings(self) -> bool:
        """Whether sentence-transformers saved the checkpoint.

        The config cannot tell, since it may still name a head that the weights no longer have.
        """
        if self.stored_task == "features":
            return bool(sentence_files.modules_of(self.source))
        if any(name.startswith(self.family.prefix) for name in self.source.tensors):
            return False
        # Tensor names without a prefix suggest an embedding model, so look for modules.json. Ignore
        # a connection error: GPT-2's names have no prefix either, and GPT-2 must load offline, when
        # the cache may not know whether modules.json exists.
        with contextlib.suppress(ConnectionError):
            return bool(sentence_files.modules_of(self.source))
        return False

    def model(self, task: str, labels: Labels | None) -> Model:
        files, head = {"config.json": self.config.options}, None
        tensors: Tensors = {}
        if labels is None and task == self.stored_task and task in LABELLED:
            labels = (
                timm.labels(self.config) if self.family is timm.FAMILY else self.config.labels()
            )
        if task == "embed":
            found = {name: self.source.optional(name) for name in sentence_files.KEPT}
            files |= {name: read_json(path) for name, path in found.items() if path}
            head, tensors = sentence_files.read_pooling(self.source, files, self.ignored)
        tensors = self.source.tensors | dict(tensors)
        self.weights = CheckpointTensors(self.source.name, tensors, self.family)
        arguments = self.arguments | self.family.inspect(self.weights.tensors)
        model = self.family.built(arguments, task, labels)
        provenance = provenance_of(model)
        provenance.source, provenance.revision = self.source.name, self.source.revision
        if self.family is not timm.FAMILY:
            provenance.model_type, provenance.files = self.family.model_type, files
        return model if head is None else with_fields(model, head=head)

    def with_rules(self, model: Any) -> Model:
        """`model` with the checkpoint's generation settings."""
        file = generation_config.FILE
        path = self.source.optional(file)
        from_file = read_json(path) if path else None
        options = generation_config.generation_options(self.config.options, from_file)
        provenance_of(model).files[file] = options
        config = Config(f"{self.source.name}: {file if path else 'config.json'}", options)
        rules = generation_config.rules_of(config, model.vocabulary, self.ignored)
        fields: dict[str, Any] = {"rules": rules}
        if hasattr(model, "start_id") and (start := config.ids("decoder_start_token_id")):
            fields["start_id"] = start[0]
        return with_fields(model, **fields)

    def read(
        self,
        model: Model,
        dtype: np.dtype[Any],
        bits: int | None,
        has_new_labels: bool,
        key: KeyArray | None,
        mesh: MeshLike | None,
    ) -> tuple[Model, Registry]:
        locations = self._locations(model)
        new_entries = self._new_entries(model.task, locations, has_new_labels)
        provenance_of(model).new_entries = new_entries
        if new_entries and key is None:
            raise ValueError(
                f"{self.source.name} has no head for the task {model.task!r}. To start one, load "
                "it with key=jax.random.key(...)."
            )
        stored = {name: location for name, location in locations.items() if name not in new_entries}
        described = f"the {type(model).__name__} that its config.json describes"
        views = self.weights.views(stored, self._spare(model, new_entries), described)
        model = model if bits is None else with_integer_weights(model, bits)
        declared, integers = model.parameters(), integer_weights(model)
        layouts = new_layouts(mesh, {name: x.shape for name, x in declared.items()})
        arrays = {}
        for name, view in views.items():
            if name in integers:
                for part, x in as_integers(name, view, dtype, integers[name]).items():
                    arrays[part] = on_devices(part, x, x.dtype, layouts.get(part))
            else:
                arrays[name] = on_devices(name, view, dtype, layouts.get(name))
        for name in new_entries:
            # A new head will be trained, and half precision is too coarse for its updates.
            wide = jax.numpy.promote_types(dtype, "float32")
            arrays[name] = declared[name].draw(check_key(key), name, wide, layouts.get(name))
        return model, Registry.from_entries(
            (declared[name].entry(name, x.dtype.name), x) for name, x in arrays.items()
        )

    def _locations(self, model: Model) -> dict[str, TensorLocation]:
        """Locates each entry by the names in published files or by the modules' names.

        It uses the set of names that matches more of the checkpoint's tensors.
        """
        families = [self.family, *[self.family.as_modules()] * bool(self.family.modules)]

        def stored(locations: dict[str, TensorLocation]) -> int:
            return sum(x.pieces()[0].tensor in self.weights.tensors for x in locations.values())

        return max((locations_of(model, x, head_names(model, x)) for x in families), key=stored)

    def _new_entries(
        self, task: str, locations: dict[str, TensorLocation], has_new_labels: bool
    ) -> tuple[str, ...]:
        """The entries to initialise: a new head, and a pooler for it if the checkpoint has none."""
        if task in (self.stored_task, "embed") and not has_new_labels:
            return ()
        head = [name for name in locations if name.startswith("head.") and locations[name].is_head]
        absent = [name for name, x in locations.items() if x.tensor not in self.weights.tensors]
        # If the stored task's head has the same tensor names as the requested task's head, the
        # tensors are present, but were trained for the stored task.
        stored_names = self.family.architectures[self.stored_task].names if self.stored_task else {}
        is_other_tasks_head = bool(head) and stored_names == self.family.architecture(task).names
        lacks_head = any(locations[name].is_head for name in absent)
        if not (has_new_labels or is_other_tasks_head or lacks_head):
            return ()
        before = [name for name in absent if locations[name].is_head or name.startswith("pooler.")]
        return tuple(dict.fromkeys([*head, *before]))

    def _spare(self, model: Model, new_entries: Collection[str]) -> list[str]:
        """Patterns for the tensors that may be left over, such as those of an unwanted head."""
        heads = self.family.architectures
        # A checkpoint for any task may still hold the "fill" head from its pretraining.
        unwanted = {self.stored_task, "fill"} - ({model.task} if not new_entries else set())
        layers = [x for task in heads.keys() & unwanted for x in heads[task].names.values()]
        others = [x for kind, x in self.family.other_heads.items() if kind in str(self.classes)]
        return [*self.family.spare, *others, *layers, *(f"{layer}.*" for layer in layers)]
