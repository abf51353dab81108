"""Each option of generation, and a checkpoint's own settings, against transformers."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj
from tests.models.cases import DATA

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.long
FOLDER, KEY = DATA / "cases" / "gpt2-generate", jax.random.key(0)
PROMPTS = [[5, 9, 2, 7, 11], [8], [4, 4, 4], [20, 6, 13, 6, 13, 2, 15], [19, 0]]


def their_completion(model, prompt, **options):
    """The new tokens, and their log-probabilities from a plain pass."""
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    text = model.generate(ids, attention_mask=mask, max_new_tokens=12, do_sample=False, **options)
    every = model(text).logits[0, len(prompt) - 1 : -1].log_softmax(-1).detach().numpy()
    tokens = text[0, len(prompt) :].tolist()
    return tokens, every[np.arange(len(tokens)), tokens]


def compare(folder, ours, theirs):
    """Checks that both libraries agree, and gives the tokens."""
    model, params = lj.models.load(folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    results = model.complete(params, PROMPTS, 12, slots=2, **ours)
    for prompt, x in zip(PROMPTS, results, strict=True):
        tokens, log_probs = their_completion(peer, prompt, **theirs)
        assert x.tokens.tolist() == tokens
        assert_allclose(x.log_probs, log_probs, atol=1e-4)
    return [x.tokens.tolist() for x in results]


def with_settings(folder, **settings):
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


@pytest.fixture(scope="module")
def plain():
    return compare(FOLDER, {}, {})


@pytest.mark.parametrize("size", [1, 3])
def test_no_repeat_ngram_size(size, plain):
    options = {"no_repeat_ngram_size": size}
    assert compare(FOLDER, options, options) != plain


def test_min_new_tokens(plain):
    stop = plain[0][1]
    ours, theirs = ({"min_new_tokens": 7, name: stop} for name in ("stop_id", "eos_token_id"))
    assert min(map(len, compare(FOLDER, ours, theirs))) == 8


def test_a_stop_sequence(plain):
    text = max(plain, key=lambda tokens: len(set(tokens)))
    sequence = text[1:3]

    def ends(ids, scores):
        prompt = next(x for x in PROMPTS if ids[0, : len(x)].tolist() == x)
        return torch.tensor([ids[0, len(prompt) :].tolist()[-2:] == sequence])

    assert compare(FOLDER, {"stop": [sequence]}, {"stopping_criteria": [ends]}) != plain


def test_process_sees_the_tokens_so_far(plain):
    def ours(logits, tokens):
        return (
            logits - 3.0 * (tokens[:, None] == jnp.arange(23)).sum(0) + logits[tokens[-1]] * logits
        )

    def theirs(ids, logits):
        return logits - 3.0 * ids[0].bincount(minlength=23) + logits[0, ids[0, -1]] * logits

    assert compare(FOLDER, {"process": ours}, {"logits_processor": [theirs]}) != plain


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_length": 8},
        {"num_beams": 3, "min_new_tokens": 4},
        {
            "num_beams": 4,
            "length_penalty": 2,
            "early_stopping": True,
            "no_repeat_ngram_size": 2,
        },
    ],
)
def test_a_checkpoints_settings_are_the_defaults(settings, plain, tmp_path):
    assert compare(with_settings(tmp_path, **settings), {}, {}) != plain
    model, params = lj.models.load(tmp_path)
    off = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "beams": 1}
    assert [x.tokens.tolist() for x in model.complete(params, PROMPTS, 12, slots=2, **off)] == plain


def test_its_settings_for_sampling_apply_with_a_key(plain, tmp_path):
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 15, "top_p": 0.97, "min_p": 0.3}
    model, params = lj.models.load(with_settings(tmp_path, **settings))
    assert [x.tokens.tolist() for x in model.complete(params, PROMPTS, 12, slots=2)] == plain
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    chances = peer.generate(torch.tensor(PROMPTS[:1]), **options).scores[0][0].softmax(-1).numpy()
    results = model.complete(params, PROMPTS[:1], 1, n=4000, slots=256, key=KEY)
    shares = np.bincount([x.tokens[0] for x in results], minlength=23) / 4000
    assert 1 < np.count_nonzero(chances) < 15
    assert ((shares > 0) == (chances > 0)).all()
    assert_allclose(shares, chances, atol=0.03)


def test_a_setting_that_is_not_implemented_is_named(tmp_path):
    model, params = lj.models.load(with_settings(tmp_path, encoder_repetition_penalty=1.5))
    with pytest.warns(UserWarning, match="encoder_repetition_penalty"):
        model.generate(params, [1], 0)
