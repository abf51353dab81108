"""Checkpoints in their other forms, and those that must be refused."""

import json
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lampjax as lj
from tests.models.make_references import DATA

ONE = np.ones(1, np.float32)


def load(family, folder=None, **options):
    task = "features" if family == "bert" else None  # Its head is that of pretraining.
    return lj.models.load(folder or DATA / family, task=task, **options)


def without(part):
    return lambda arrays: {name: x for name, x in arrays.items() if part not in name}


def old_gpt2(arrays):
    extra = {"h.0.attn.bias": ONE, "h.0.attn.masked_bias": ONE}
    return {name.removeprefix("transformer."): x for name, x in arrays.items()} | extra


def old_bert(arrays):
    return {"bert.embeddings.position_ids": np.arange(16)} | {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in arrays.items()
    }


def both_tables(arrays):
    return arrays | {"lm_head.weight": arrays["transformer.wte.weight"].copy()}


@pytest.mark.parametrize(
    "family, change, options",
    [
        ("gpt2", old_gpt2, {"n_ctx": 16, "pruned_heads": {}, "max_length": 20}),
        ("gpt2", both_tables, {}),
        ("gpt2", lambda arrays: without("wte")(both_tables(arrays)), {}),
        ("bert", old_bert, {"gradient_checkpointing": False}),
        (
            "bert",
            lambda arrays: without("cls.")(arrays) | {"classifier.weight": ONE},
            {"architectures": ["BertForSequenceClassification"]},
        ),
    ],
)
def test_other_spellings_give_the_same_model(family, change, options, edited):
    assert load(family, str(edited(family, change, **options))) == load(family)


def test_shards(edited, monkeypatch):
    folder = edited("bert")
    arrays = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(arrays)}
    for shard in set(shards.values()):
        save_file({n: x for n, x in arrays.items() if shards[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert load("bert", folder) == load("bert")
    # The hub's cache, as `hf download` leaves it.
    cached, commit = folder / "cache" / "models--some--bert", "0" * 40
    shutil.copytree(folder, cached / "snapshots" / commit, ignore=shutil.ignore_patterns("cache"))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    assert load("bert", "some/bert") == load("bert")
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="part-1.safetensors"):
        load("bert", folder)


def test_dtypes(edited):
    folder = edited("gpt2", lambda arrays: {n: x.astype(jnp.bfloat16) for n, x in arrays.items()})
    half = load("gpt2", dtype="bfloat16")[1]
    assert {entry.dtype for entry in half.entries} == {"bfloat16"}
    assert load("gpt2", folder)[1] == half.astype("float32")


def test_a_bert_may_lack_its_pooler(edited):
    model, params = load("bert", edited("bert", without("pooler")))
    with pytest.raises(ValueError, match="without a pooler"):
        model.pool(params, np.ones((1, 2, 8)))


@pytest.mark.parametrize(
    "family, name, value",
    [
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "mish"),
        ("gpt2", "model_type", "mamba"),
        ("gpt2", "n_layer", "2"),
        ("gpt2", "n_layer", 10**9),
        ("bert", "num_hidden_layers", 10**9),
        ("resnet", "depths", [1, 10**9]),
        ("gpt2", "attn_pdrop", 2),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("bert", "pruned_heads", {"0": [1]}),
        ("bert", "quantization_config", {"bits": 8}),
        ("resnet", "hidden_act", "gelu"),
        ("resnet", "layer_type", "wide"),
        ("resnet", "depths", 3),
        ("resnet", "id2label", {"1": "cat"}),
    ],
)
def test_options_are_never_ignored(family, name, value, edited):
    with pytest.raises(ValueError, match=name):
        load(family, edited(family, **{name: value}))


def test_an_unknown_option_can_be_waived_by_name(edited):
    folder = edited("gpt2", trained_by="me")
    assert load("gpt2", folder, ignore_options=["trained_by"]) == load("gpt2")


@pytest.mark.parametrize(
    "family, change, options, message",
    [
        ("gpt2", dict, {"n_layer": 1}, "h.1.attn.c_attn.bias has no place"),
        ("gpt2", dict, {"n_layer": 3}, "h.2.ln_1.weight is missing"),
        ("gpt2", dict, {"vocab_size": 24}, r"\(23, 8\).*\(24, 8\)"),
        ("gpt2", lambda a: a | {"lm_head.weight": ONE}, {}, "differs from wte"),
        ("gpt2", lambda a: a | {"ln_f.bias": ONE}, {}, "twice"),
        ("gpt2", lambda a: {n: x.astype(np.int8) for n, x in a.items()}, {}, "quantised"),
        ("bert", lambda a: a | {"classifier.weight": ONE}, {}, "classifier.weight has no place"),
        ("resnet", lambda a: a | {"resnet.extra": ONE}, {}, "resnet.extra has no place"),
        ("resnet", without("running_var"), {}, "running_var is missing"),
    ],
)
def test_weights_must_fit_the_config(family, change, options, message, edited):
    with pytest.raises(ValueError, match=message):
        load(family, edited(family, change, **options))


def test_bad_folders(edited, tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub name"):
        load("gpt2", str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match="no config.json"):
        load("gpt2", tmp_path)
    weights = edited("gpt2") / "model.safetensors"
    with pytest.raises(NotADirectoryError, match="Pass the folder"):
        load("gpt2", weights)
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ValueError, match="damaged"):
        load("gpt2", tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="convert them to safetensors"):
        load("gpt2", tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="config.json is not valid JSON"):
        load("gpt2", tmp_path)


def test_without_the_hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConnectionError, match="pass a folder"):
        load("gpt2", "distilbert/distilgpt2")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"lampjax\[hub\]"):
        load("gpt2", "distilbert/distilgpt2")
