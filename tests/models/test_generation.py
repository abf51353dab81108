import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from tests.models.make_references import DATA, IDS

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def gpt2():
    return lj.models.gpt2(DATA / "gpt2-untied")


def test_greedy_tokens_are_those_of_transformers(expected):
    model, params = lj.models.gpt2(DATA / "gpt2")
    assert_array_equal(model.generate(params, IDS, 10), expected["gpt2.greedy"])


def test_a_second_call_traces_and_compiles_nothing(gpt2, expected, caplog):
    model, params = gpt2
    greedy = model.generate(params, IDS, 10, key=KEY, temperature=0)
    assert_array_equal(greedy, expected["gpt2-untied.greedy"])
    (equal, params), key = lj.models.gpt2(DATA / "gpt2-untied"), jax.random.key(1)
    with jax.log_compiles():
        sampled = equal.generate(params, IDS, 10, key=key, temperature=5.0)
        assert not caplog.records
        jax.jit(lambda x: x)(1)
        assert caplog.records
    assert not np.array_equal(sampled, greedy)


def test_samples_follow_the_tempered_top_k_softmax(gpt2, expected):
    model, params = gpt2
    prompts = np.tile(IDS[0], (4000, 1))
    tokens = model.generate(params, prompts, 1, key=KEY, temperature=0.5, top_k=3).numpy()[:, -1]
    logits = expected["gpt2-untied"][0, -1]
    weights = np.exp(logits / 0.5) * (logits >= np.sort(logits)[-3])
    assert_allclose(np.bincount(tokens, minlength=23) / 4000, weights / weights.sum(), atol=0.03)
    assert len(set(tokens)) == 3


def test_padded_prompts_and_stop_id(gpt2, expected):
    model, params = gpt2
    ids = np.array([[0, 0, *IDS[0]], [*IDS[1], 0, 0]])
    mask = np.array([[0, 0] + [1] * 6, [1] * 6 + [0, 0]])
    greedy = expected["gpt2-untied.greedy"][:, 6:14]
    for stop in (22, *np.unique(greedy).tolist()):
        tokens = model.generate(params, ids, 8, mask=mask, stop_id=stop).numpy()
        assert_array_equal(tokens[:, :8], ids)
        assert_array_equal(tokens[:, 8:], np.where((greedy == stop).cumsum(1), stop, greedy))


def test_decode_remembers_the_padding_of_its_prompts(gpt2):
    model, params = gpt2
    decode, real = lj.jit(model.decode), np.array([[0, 1, 1], [1, 1, 0]])
    _, cache = decode(params, IDS[:, :3], model.init_cache(2, 4), real)
    logits, _ = decode(params, IDS[:, 3:4], cache)
    alone = jax.jit(model)(params, np.array([IDS[0, [1, 2, 3]], IDS[1, [0, 1, 3]]]))
    np.testing.assert_allclose(logits[:, 0], alone[:, -1], atol=1e-5)


def test_decode_in_pieces_equals_one_pass(gpt2, expected):
    model, params = gpt2
    decode, cache, pieces = lj.jit(model.decode), model.init_cache(2, 6), []
    for ids in np.split(IDS, 3, 1):
        logits, cache = decode(params, ids, cache)
        pieces.append(logits)
    assert_allclose(np.concatenate(pieces, 1), expected["gpt2-untied"], atol=2e-5)
    with pytest.raises(IndexError, match="overflows its cache"):
        decode(params, IDS[:, :2], cache)


def test_faults_never_become_plausible_tokens(gpt2):
    model, params = gpt2
    options = {"key": KEY, "temperature": 0}
    with pytest.raises(IndexError, match="id 23"):
        model.generate(params, np.full_like(IDS, 23), 10, **options)
    broken = params.set({"norm.bias": np.full(8, np.nan)})
    with pytest.raises(lj.NonFiniteError, match="NaN"):
        model.generate(broken, IDS, 10, **options)
    tokens = jax.jit(lambda ids: model.generate(params, ids, 1))(np.array([[1], [23]])).numpy()
    assert tokens[0, 1] >= 0 > tokens[1, 1]


def test_bad_options(gpt2):
    model, params = gpt2
    assert_array_equal(model.generate(params, IDS, 0), IDS)
    with pytest.raises(lj.ShapeError, match="16 positions.*6 tokens and 11 new"):
        model.generate(params, IDS, 11)
    for options in [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            model.generate(params, IDS, 1, key=KEY, **options)
    for options in [{"temperature": 5}, {"top_k": 10}, {"temperature": 5, "top_k": 10}]:
        with pytest.raises(ValueError, match="for sampling, which needs key="):
            model.generate(params, IDS, 1, **options)
    for greedy in [{"temperature": 0, "top_k": 10}, {"top_k": 1}]:
        assert_array_equal(model.generate(params, IDS, 1, **greedy), model.generate(params, IDS, 1))
    with pytest.raises(ValueError, match="max_new_tokens"):
        model.generate(params, IDS, -1)
    with pytest.raises(TypeError, match="random key"):
        model.generate(params, IDS, 1, key=0)
