"""Saving what did not come from a checkpoint as it is, and adapters."""

import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import lampjax as lj
from lampjax import nn
from tests.models.cases import DATA
from tests.models.ours import BUILT, adapted
from tests.nn.values import KEY, random_params


def load(name, **options):
    return lj.models.load(DATA / "cases" / name, **options)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("model_type", BUILT)
def test_a_model_built_by_hand_finds_its_family(model_type, tmp_path):
    model = BUILT[model_type]()
    lj.models.save(tmp_path, model, params := random_params(model))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == model_type
    again, loaded = lj.models.load(tmp_path)
    assert (type(again), again.task, again.labels) == (type(model), model.task, model.labels)
    assert loaded == params


def test_half_precision_and_shards_take_the_place_of_an_earlier_save(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("{}")
    model, params = load("llama-generate")
    lj.models.save(tmp_path, model, params)
    with monkeypatch.context() as patch:
        patch.setattr("lampjax.models.hub.saving.SHARD_BYTES", 1000)
        lj.models.save(tmp_path, model, half := params.astype("bfloat16"))
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert lj.models.load(tmp_path) == (model, half.astype("float32"))
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    lj.models.save(tmp_path, model, params)
    kept = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert files_in(tmp_path).keys() == kept


def test_a_lora_is_folded_without_rounding_it_away(tmp_path):
    model, params = lj.models.add_adapter(*load("gpt2-generate", dtype="bfloat16"), key=KEY)
    name = "blocks.0.attn.query"
    params = params.set({f"{name}.lora_b": np.full((8, 8), 1e-4)})
    lj.models.save(tmp_path, model, params)
    old, a, b = (
        params[f"{name}.{x}"].numpy().astype(float) for x in ("weight", "lora_a", "lora_b")
    )
    assert_allclose(lj.models.load(tmp_path)[1][f"{name}.weight"].numpy() - old, a @ b, atol=2e-7)


def test_a_new_layer_as_head_and_a_model_inside_another(tmp_path):
    class Outer(lj.Module):
        def __init__(self):
            self.inner = load("resnet-classify")[0].replace("head", lambda x: nn.Linear(8, 5))
            self.other = nn.Linear(5, 1)

    params = random_params(model := Outer())
    lj.models.save(tmp_path, model.inner, params)
    again, loaded = lj.models.load(tmp_path)
    assert again.labels == tuple(f"LABEL_{i}" for i in range(5))
    assert loaded == params.under("inner")
    with pytest.raises(TypeError, match="got Outer"):
        lj.models.save(tmp_path, model, params)


@pytest.mark.parametrize(
    "glob, layer",
    [
        ("blocks.0.norm1", nn.LayerNorm(8, eps=0.1)),
        ("blocks.0.mlp", nn.MLP([8, 6, 8], lj.relu)),
        ("blocks.0.attn", nn.MultiHeadAttention(8, 4)),
        ("tokens", nn.Embedding(30, 8)),
    ],
)
def test_a_model_that_no_config_describes_is_refused(glob, layer, tmp_path):
    model = load("bert-tag")[0].replace(glob, lambda _: layer)
    with pytest.raises(ValueError, match=f"no config describes its {glob}"):
        lj.models.save(tmp_path, model, random_params(model))
    assert not files_in(tmp_path)


def test_a_llama_keeps_its_dropout(tmp_path):
    model = lj.models.Llama(vocabulary=8, dim=8, layers=1, heads=2, hidden=8, dropout=0.25)
    lj.models.save(tmp_path, model, model.init(KEY))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "llama"
    assert lj.models.load(tmp_path)[0].blocks == model.blocks


def test_bad_calls(tmp_path):
    model, params = load("llama-generate")
    with pytest.raises(KeyError, match="params lack"):
        lj.models.save(tmp_path, model, params.select("blocks.*"))
    with pytest.raises(ValueError, match="without LoRA"):
        lj.models.save_adapter(tmp_path, model, params)
    lj.models.save_adapter(tmp_path, *(tuned := lj.models.add_adapter(model, params, key=KEY)))
    with pytest.raises(KeyError, match="Llama lacks .*lora_a"):
        lj.models.save(tmp_path, model, tuned[1])
    with pytest.raises(FileExistsError, match="holds an adapter"):
        lj.models.save(tmp_path, *tuned)
    with pytest.raises(FileNotFoundError, match="load_adapter"):
        lj.models.load(tmp_path)
    with pytest.raises(ValueError, match="which this model lacks"):
        lj.models.load_adapter(tmp_path, *load("llama-biases"))
    with pytest.raises(ValueError, match="does not replace"):
        lj.models.load_adapter(tmp_path, *lj.models.add_adapter(model, params, "*.key", key=KEY))


@pytest.mark.parametrize(
    "name", ["gpt2-generate", "bert-fill", "dinov2-features", "whisper-untied"]
)
def test_an_adapter_comes_back_with_all_that_was_trained(name, tmp_path):
    (model, params), options = adapted(name)
    lj.models.save_adapter(tmp_path, model, params)
    other_key = {"key": jax.random.key(1)} if options else {}
    again, loaded = lj.models.load_adapter(tmp_path, *load(name, **options, **other_key))
    assert list(loaded.trainable) == list(params.trainable)
    folded = nn.LoRA.fold(again, loaded)
    for key, x in nn.LoRA.fold(model, params).items():
        assert_allclose(folded[key], x, atol=1e-6)


def test_an_adapter_with_the_names_of_transformers_4(tmp_path):
    shutil.copytree(folder := DATA / "adapters" / "vit-classify", tmp_path, dirs_exist_ok=True)
    renamed = {
        key.replace("vit.layers", "vit.encoder.layer")
        .replace("q_proj", "attention.query")
        .replace("mlp.fc2", "output.dense"): x
        for key, x in load_file(folder / "adapter_model.safetensors").items()
    }
    save_file(renamed, tmp_path / "adapter_model.safetensors")
    base = load("vit-classify")
    assert lj.models.load_adapter(tmp_path, *base) == lj.models.load_adapter(folder, *base)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"lora_bias": True}, "lora_bias"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 5}, "rank 5"),
        ({}, "classifier.dense.bias has no place.*"),
    ],
)
def test_other_kinds_of_adapter_are_refused(options, message, tmp_path):
    shutil.copytree(DATA / "adapters" / "roberta-classify", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    with pytest.raises(ValueError, match=message):
        lj.models.load_adapter(tmp_path, *load("roberta-fill"))
