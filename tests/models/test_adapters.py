"""DoRA, trained tokens, and adapters on a tied output layer, against what PEFT computes."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import lampjax as lj
from lampjax import nn
from tests.models.cases import DATA, REAL, TEXT, TRAINED_ADAPTERS, weighing
from tests.nn.values import KEY, random_params


def load(name="llama-biases", **options):
    return lj.models.load(DATA / "cases" / name, **options)


def adapted(name):
    base = load(TRAINED_ADAPTERS[name][0])
    return base, *lj.models.load_adapter(DATA / "adapters" / name, *base)


def assert_same_logits(found, expected):
    is_real = REAL[..., None]
    tolerance = 3e-5 * np.abs(expected).max()
    assert_allclose(np.asarray(found) * is_real, expected * is_real, rtol=0, atol=tolerance)


@pytest.mark.long
@pytest.mark.parametrize("name", TRAINED_ADAPTERS)
def test_its_output_gradients_and_merge_are_those_of_peft(name, tmp_path):
    (base, _), model, params = adapted(name)
    expected = load_file(DATA / "adapters" / name / "expected.safetensors")

    def weighed(params):
        out = model(params, TEXT, REAL)
        return (out * weighing(TRAINED_ADAPTERS[name][0], out.shape)).sum(), out

    with jax.numpy_rank_promotion("raise"):
        grads, out = lj.jit(lj.grad(weighed, has_aux=True))(params)
    assert_same_logits(out, expected["output"])
    # Saving puts the gradients under the names, and in the layout, that PEFT has.
    lj.models.save_adapter(tmp_path, model, params.set({k: grads[k] for k in params.trainable}))
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert set(expected) == {"output"} | {f"gradient of {key}" for key in saved}
    for key, found in saved.items():
        wanted = expected[f"gradient of {key}"]
        assert_allclose(found, wanted, rtol=0, atol=3e-5 * np.abs(wanted).max(), err_msg=key)
    merged, params = lj.models.merge_adapter(model, params)
    assert_same_logits(jax.jit(merged)(params, TEXT, REAL), expected["output"])
    assert (merged.head is None) == name.startswith("tied")


@pytest.mark.parametrize("name", TRAINED_ADAPTERS)
def test_it_is_saved_with_the_tensors_that_peft_wrote(name, tmp_path):
    base, model, params = adapted(name)
    lj.models.save_adapter(tmp_path, model, params)
    assert lj.models.load_adapter(tmp_path, *base) == (model, params)
    folders = tmp_path, DATA / "adapters" / name
    ours, theirs = (load_file(x / "adapter_model.safetensors") for x in folders)
    theirs = {key: x for key, x in theirs.items() if "base_layer" not in key}
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    ours, theirs = (json.loads((x / "adapter_config.json").read_text()) for x in folders)
    for key in ("use_dora", "ensure_weight_tying", "modules_to_save", "trainable_token_indices"):
        assert bool(ours.get(key)) == bool(theirs[key])


def test_a_model_that_an_adapter_untied_is_saved_untied_and_takes_no_tied_adapter(tmp_path):
    _, model, params = adapted("untied-copy")
    lj.models.save(tmp_path, model, params)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    saved = lj.models.load(tmp_path)[1]
    assert_allclose(saved["head.weight"].T, load()[1]["tokens.weight"])
    assert_allclose(saved["tokens.weight"], params["tokens.weight"])
    with pytest.raises(ValueError, match="an earlier adapter untied them"):
        lj.models.load_adapter(DATA / "adapters" / "tied-tokens", model, params)


@pytest.mark.long
@pytest.mark.parametrize(
    "globs, options",
    [(["tokens", "*.query"], {"dora": True}), (["tokens"], {}), (["*.out"], {"token_ids": [5, 2]})],
)
def test_a_new_adapter_starts_as_the_base_and_its_loss_sees_it(globs, options, tmp_path):
    base, start = load("gpt2-generate")
    model, params = lj.models.add_adapter(base, start, *globs, key=KEY, rank=2, **options)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-6),
        nn.LoRA.fold(model, params).arrays(),
        start.arrays(),
    )
    moved = random_params(model)
    params = params.set({name: moved[name] for name in params.trainable})
    lj.models.save_adapter(tmp_path, model, params)
    _, merged = lj.models.merge_adapter(*lj.models.load_adapter(tmp_path, base, start))
    found, expected = jax.jit(lambda: (model.loss(params, TEXT), base.loss(merged, TEXT)))()
    assert_allclose(found, expected, rtol=1e-5)


def test_the_dropout_of_dora_spares_the_base_layer():
    layer = nn.LoRA(nn.Linear(4, 3), 2, dropout=0.5).as_dora()
    params, x = layer.init(KEY), np.ones((6, 4), np.float32)
    weight, bias = params["weight"].numpy(), params["bias"].numpy()
    params = params.set({"magnitude": np.linalg.norm(weight, axis=0)})
    found = jax.jit(lambda: lj.apply(layer, params, x, key=KEY, training=True)[0])()
    assert_allclose(found, x @ weight + bias, atol=1e-6)


def test_tokens_that_were_added_are_trained_without_the_rest_of_the_table(tmp_path):
    resized = lj.models.resize_vocabulary(*load(), 25, key=KEY)
    model, params = lj.models.add_adapter(*resized, key=KEY, token_ids=[23, 24])
    assert params.is_frozen("tokens.weight") and "tokens.token_rows" in params.trainable
    lj.models.save_adapter(tmp_path, model, params)
    other = lj.models.resize_vocabulary(*load(), 25, key=jax.random.key(1))
    assert lj.models.load_adapter(tmp_path, *other) == (model, params)
    with pytest.raises(IndexError, match="token 23 cannot be trained.*resize_vocabulary"):
        lj.models.add_adapter(*load(), key=KEY, token_ids=[23])
    with pytest.raises(ValueError, match="different ids"):
        lj.models.add_adapter(*load(), key=KEY, token_ids=[2, 2])


def test_a_copy_of_the_table_that_t5_does_not_look_tokens_up_in_is_refused(tmp_path):
    base = load("t5-generate")
    model, params = lj.models.add_adapter(*base, key=KEY)
    lj.models.save_adapter(tmp_path, model, params.unfreeze("tokens.*"))
    assert "tokens.weight" in lj.models.load_adapter(tmp_path, *base)[1].trainable
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"modules_to_save": ["shared"]}))
    with pytest.raises(ValueError, match="adapts shared apart from .*coder.embed_tokens"):
        lj.models.load_adapter(tmp_path, *base)


def test_a_lora_that_peft_would_not_apply_is_stored_as_a_whole_weight(tmp_path):
    base = load("siglip-match")
    model, params = lj.models.add_adapter(*base, "*.query", key=KEY, rank=2)
    params = params.set({"image.pooler.attention.query.lora_b": np.ones((2, 8))})
    lj.models.save_adapter(tmp_path, model, params)
    stored = load_file(path := tmp_path / "adapter_model.safetensors")
    pooler = "base_model.model.vision_model.head.attention"
    assert [key for key in stored if key.startswith(pooler)] == [f"{pooler}.in_proj_weight"]
    # PEFT does write such a LoRA, though nothing reads it.
    idle = {f"{pooler}.out_proj.lora_{x}.weight": np.ones((2, 2), "f4") for x in "AB"}
    save_file(stored | idle, path)
    again = lj.models.load_adapter(tmp_path, *base)
    assert nn.LoRA.fold(*again).arrays().keys() == base[1].arrays().keys()
    name = "image.pooler.attention.query.weight"
    assert_allclose(again[1][name], nn.LoRA.fold(model, params)[name])


def test_a_model_and_an_adapter_in_one_folder(tmp_path):
    base, model, params = adapted("dora")
    lj.models.save(tmp_path, *base)
    lj.models.save_adapter(tmp_path, model, params)
    with pytest.warns(UserWarning, match="holds an adapter beside the model"):
        assert lj.models.load(tmp_path) == base
    assert lj.models.load(tmp_path, ignore_options=["adapter"]) == base
    assert lj.models.load_adapter(tmp_path, *base) == (model, params)
