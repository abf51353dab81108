"""Adapters on a model whose output layer is tied to its token embeddings.

PEFT adapts the two as separate modules, and keeps them equal only if asked to. In lampjax the model
stays tied if the adapter treats both alike, and otherwise gets an output layer of its own.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from lampjax.models.hub import peft
from lampjax.models.hub.family import Family
from lampjax.models.hub.weights import are_equal
from lampjax.models.model import PREDICTS_TOKENS, AnyModel, Model, provenance_of, with_provenance
from lampjax.nn.integers import IntegerWeight
from lampjax.params.module import with_fields


class VocabularyModules(NamedTuple):
    """What transformers calls the layers over the vocabulary, without the base model's prefix."""

    table: str | None
    output: str | None
    #: Other modules that share the token embeddings, as T5's encoder and decoder do.
    other_lookups: list[str]

    @staticmethod
    def of(model: Model, family: Family) -> "VocabularyModules":
        table, head = family.names.get("tokens"), family.architecture(model.task).names
        output = head.get("head.out", head.get("head")) if model.task in PREDICTS_TOKENS else None
        copies = [x for x, original in family.copies.items() if original == f"{table}.weight"]
        modules = [name.removesuffix(".weight") for name in copies]
        return VocabularyModules(table, output, [x for x in modules if x.endswith(".embed_tokens")])


def is_tied(model: Model) -> bool:
    return model.task in PREDICTS_TOKENS and bool(provenance_of(model).arguments.get("tied"))


def untied(model: Any, arrays: dict[str, Array], family: Family) -> tuple[Any, dict[str, Array]]:
    """An equivalent model whose output layer has its own copy of the token embeddings."""
    arguments = provenance_of(model).arguments | {"tied": False}
    head = family.built(
        {k: x for k, x in arguments.items() if k != "labels"}, model.task, None
    ).head
    output, path = (head.out, "head.out") if model.task == "fill" else (head, "head")
    table, weight = arrays["tokens.weight"], model.tokens.weight
    if isinstance(weight, IntegerWeight):
        table = weight.floats(arrays).astype(arrays[str(weight.scale.name)].dtype)
    arrays = arrays | {f"{path}.weight": table.T}
    if "head.bias" in arrays:
        arrays[f"{path}.bias"] = arrays.pop("head.bias")
    head = with_fields(model.head, out=output, bias=None) if model.task == "fill" else output
    # The output layer starts as a copy of the embeddings. If they differ from the checkpoint's,
    # mark the output layer as changed too, so that an adapter stores it.
    differs = "tokens.weight" in (*provenance_of(model).new_entries, *provenance_of(model).changed)
    changed = (*provenance_of(model).changed, *[f"{path}.weight"] * differs)
    model = with_provenance(model, arguments=arguments, is_untied=True, changed=changed)
    return with_fields(model, head=head), arrays


def resolve_ties(
    model: AnyModel, arrays: dict[str, Array], family: Family, adapter: peft.StoredAdapter
) -> tuple[AnyModel, dict[str, Array]]:
    """Unties the model if that is needed to compute what PEFT does with `adapter`.

    It also edits `adapter`, so that exactly one tensor is left for each of the model's entries.
    """
    table, output, other_lookups = VocabularyModules.of(model, family)
    if table is None:
        return model, arrays
    _drop_other_lookups(model, adapter, table, other_lookups)
    if output is None or not (is_tied(model) or provenance_of(model).is_untied):
        return model, arrays
    inputs, outputs = adapter.tensors_of(table), adapter.tensors_of(output)
    ids = adapter.token_ids(table, is_table=True)
    shares_rows = ids is not None and adapter.token_ids(output) in (None, ids)
    stays_tied = _have_one_weight(adapter, table, output) and _have_one_lora(adapter, table, output)
    stays_tied &= shares_rows or peft.ROWS not in inputs | outputs
    if stays_tied and is_tied(model):
        if "weight" in outputs:
            adapter.put(table, "weight", inputs.get("weight", outputs["weight"]))
        adapter.drop(output, "weight", *peft.FACTORS, peft.ROWS)
        return model, arrays
    if shares_rows or (stays_tied and (inputs or outputs)):
        cause = "also trains them apart" if is_tied(model) else "an earlier adapter untied them"
        raise ValueError(
            f"{adapter.source} shares what it trained between {table} and {output}, but {cause}. "
            "Pass the base model, or merge the adapter with PEFT and load the result."
        )
    # PEFT loads a weight that is not in modules_to_save into the matrix that both modules share.
    shared = [x for x in (table, output) if not adapter.is_copied(x)]
    for weight in [x["weight"] for x in map(adapter.tensors_of, shared) if "weight" in x][:1]:
        for module in shared:
            adapter.put(module, "weight", weight)
    return untied(model, arrays, family) if is_tied(model) else (model, arrays)


def _have_one_weight(adapter: peft.StoredAdapter, table: str, output: str) -> bool:
    if not (adapter.is_copied(table) or adapter.is_copied(output)):
        return True
    first, second = (adapter.tensors_of(module).get("weight") for module in (table, output))
    return (
        adapter.keeps_ties and first is not None and second is not None and are_equal(first, second)
    )


def _have_one_lora(adapter: peft.StoredAdapter, table: str, output: str) -> bool:
    inputs, outputs = adapter.tensors_of(table), adapter.tensors_of(output)
    found = [inputs.get(x) for x in peft.TABLE_FACTORS[::-1]], [*map(outputs.get, peft.FACTORS)]
    if all(x is None for pair in found for x in pair):
        return True
    is_alike = adapter.rank_and_scale(table) == adapter.rank_and_scale(output)
    are_transposes = all(
        a is not None and b is not None and np.array_equal(a.T, b)
        for a, b in zip(*found, strict=True)
    )
    # DoRA cannot stay tied: the embeddings and the output layer each get their own magnitude
    # vector, along different axes.
    return adapter.keeps_ties and is_alike and are_transposes and not adapter.is_dora


def _drop_other_lookups(
    model: Model, adapter: peft.StoredAdapter, table: str, other_lookups: list[str]
) -> None:
    """Drops the adapter's duplicate tensors for the other modules that share the embeddings.

    lampjax has one table for all of them, so this raises unless the adapter treats them alike.
    """
    own = adapter.tensors_of(table)
    for lookup in other_lookups:
        is_left_out = adapter.is_copied(table) and "weight" not in adapter.tensors_of(lookup)
        # T5's config always says tied, so PEFT would also put the trained rows on an untied output
        # layer.
        has_other_rows = peft.ROWS in own and not provenance_of(model).arguments.get("tied")
        if is_left_out or has_other_rows or peft.TABLE_FACTORS[0] in own:
            raise ValueError(
                f"{adapter.source} adapts {table} apart from the other modules that share it, such "
                f"as {lookup}, where lampjax has one table. Merge the adapter with PEFT."
            )
        adapter.drop(lookup, *[peft.ROWS] * (peft.ROWS in own))
