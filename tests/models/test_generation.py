import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from lampjax import nn
from tests.models.cases import inputs
from tests.models.make_references import DATA, IDS

KEY = jax.random.key(0)


@pytest.fixture(params=["here", "as on a GPU"])
def both_loops(request):
    if request.param != "here":
        request.getfixturevalue("as_on_a_gpu")


@pytest.fixture(scope="module")
def gpt2():
    return lj.models.load(DATA / "gpt2-untied")


def test_greedy_tokens_are_those_of_transformers(expected):
    model, params = lj.models.load(DATA / "gpt2")
    assert_array_equal(model.generate(params, IDS, 10), expected["gpt2.greedy"])


def test_a_second_call_traces_and_compiles_nothing(gpt2, expected, caplog):
    model, params = gpt2
    greedy = model.generate(params, IDS, 10, key=KEY, temperature=0)
    assert_array_equal(greedy, expected["gpt2-untied.greedy"])
    (equal, params), key = lj.models.load(DATA / "gpt2-untied"), jax.random.key(1)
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


@pytest.mark.usefixtures("both_loops")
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


@pytest.mark.usefixtures("both_loops")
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


@pytest.fixture(scope="module")
def llama():
    return lj.models.load(DATA / "cases" / "llama-generate")


def test_samples_follow_the_nucleus(gpt2, expected):
    model, params = gpt2
    chances = np.asarray(jax.nn.softmax(expected["gpt2-untied"][0, -1] / 2))
    order = np.argsort(-chances)
    nucleus = order[: np.searchsorted(chances[order].cumsum(), 0.6) + 1]
    prompts = np.tile(IDS[0], (4000, 1))
    tokens = model.generate(params, prompts, 1, key=KEY, temperature=2, top_p=0.6).numpy()[:, -1]
    assert 1 < len(nucleus) < 23
    assert set(tokens) == set(nucleus)
    found = np.bincount(tokens, minlength=23)[nucleus] / 4000
    assert_allclose(found, chances[nucleus] / chances[nucleus].sum(), atol=0.03)
    narrowest = model.generate(params, prompts, 1, key=KEY, temperature=2, top_p=1e-6)
    assert set(narrowest.numpy()[:, -1]) == {order[0]}


@pytest.mark.usefixtures("both_loops")
def test_a_stream_is_the_new_tokens_up_to_the_stop(llama):
    model, params = llama
    options = {"key": KEY, "temperature": 1.5}
    whole = model.generate(params, [5, 9, 2], 12, stop_id=[], **options).tolist()[3:]
    assert list(model.stream(params, [5, 9, 2], 12, stop_id=[], **options)) == whole
    stops = [whole[4], whole[7]]
    end = min(map(whole.index, stops)) + 1
    streamed = list(model.stream(params, [5, 9, 2], 12, stop_id=stops, **options))
    assert streamed == whole[:end]
    assert {type(token) for token in streamed} == {int}
    with pytest.raises(ValueError, match="top_p"):
        model.stream(params, [5, 9, 2], 12, top_p=0.5)


def test_a_chat_compiles_a_few_times_and_each_turn_is_right(compilations):
    model = lj.models.Llama(23, 600, 8, 1, 2, 8, init_std=0.5)
    params, ids, turns = model.init(KEY), [], []
    compilations.clear()
    for turn in range(20):
        ids += np.random.default_rng(turn).integers(23, size=3 + turn).tolist()
        reply = list(model.stream(params, ids, 4 + turn % 5))
        assert model.generate(params, ids, len(reply)).tolist() == ids + reply
        turns += range(len(ids) - 1, len(ids) - 1 + len(reply))
        ids += reply
    assert len(ids) > 300
    assert len(compilations) == 3
    likeliest = jax.jit(model)(params, np.array(ids)).numpy().argmax(-1)
    assert_array_equal(np.array(ids)[1:][turns], likeliest[turns])


class Recurrent(lj.models.Decoder):
    """A decoder of a user's own, whose cache is one vector."""

    def __init__(self):
        self.vocabulary = 4
        self.tokens, self.mix = nn.Embedding(4, 6), nn.Linear(6, 6)

    def init_cache(self, batch, length, dtype):
        return lj.zeros((batch, 6))

    def decode(self, params, ids, cache, mask):
        def step(params, h, given):
            new = lj.tanh(self.mix(params, h) + self.tokens(params, given[0]))
            h = lj.where(given[1][:, None], new, h)
            return h, self.tokens.attend(params, -h)

        cache, logits = lj.scan(step, params, cache, (ids.T, mask.T))
        return logits.transpose(0, 1), cache


@pytest.mark.usefixtures("both_loops")
def test_enough_beams_find_the_likeliest_text_of_a_decoder_of_ones_own():
    model = Recurrent()
    params, prompts = model.init(KEY), [[1, 2, 0], [3]]
    found = model.generate(params, prompts, 3, beams=16)
    for prompt, row in zip(prompts, found, strict=True):
        texts = np.array([[*prompt, *new] for new in itertools.product(range(4), repeat=3)])
        logits, _ = model.decode(params, texts, model.init_cache(64, 0, float), texts >= 0)
        losses = lj.softmax_cross_entropy(logits[:, -4:-1], texts[:, -3:], reduction="none")
        assert_array_equal(row, texts[losses.numpy().sum(1).argmin()])


def test_a_decoder_prompt_replaces_the_opening():
    model, params = lj.models.load(DATA / "cases" / "whisper-generate")
    sound = inputs("whisper-generate")["input_features"]
    found = model.generate(params, sound, 3, decoder_ids=[0, 17, 20, 22], stop_id=[]).numpy()
    assert found[:, :4].tolist() == [[0, 17, 20, 22]] * 2
    logits = np.array(jax.jit(model)(params, sound, found))[:, 3:-1]
    logits[..., model.rules.suppressed] = logits[:, 0, 3] = -np.inf
    assert_array_equal(found[:, 4:], logits.argmax(-1))
    with pytest.raises(lj.ShapeError, match="one for each source"):
        model.generate(params, sound, 3, decoder_ids=[[0], [0], [0]])
    with pytest.raises(lj.ShapeError, match="swapaxes"):
        model.generate(params, sound.swapaxes(1, 2), 3)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"beams": 2, "key": KEY}, ValueError, "do not sample"),
        ({"beams": 0}, ValueError, "beams"),
        ({"length_penalty": 2}, ValueError, "needs beams"),
        ({"top_p": 0, "key": KEY}, ValueError, "top_p must be above 0"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"stop_id": [3, 23]}, IndexError, "stop_id 23"),
        ({"stop_id": "</s>"}, TypeError, "stop_id"),
        ({"decoder_ids": [0]}, TypeError, "no encoder"),
        ({"mask": [[1, 1], [1, 0]]}, ValueError, "need no mask"),
    ],
)
def test_more_bad_options(llama, options, error, message):
    with pytest.raises(error, match=message):
        llama[0].generate(llama[1], [[1, 2], [3]], 2, **options)


def test_bad_prompts(llama):
    model, params = llama
    with pytest.raises(lj.ShapeError, match="at least one token"):
        model.generate(params, [[1, 2], []], 2)
    with pytest.raises(TypeError, match="tokenizer"):
        model.generate(params, ["Hi", "Hello"], 2)
    with pytest.raises(TypeError, match="input_ids"):
        model.generate(params, {"input_ids": [1, 2]}, 2)
    model, params = lj.models.load(DATA / "cases" / "llama-classify")
    with pytest.raises(ValueError, match='task="generate"'):
        model.generate(params, [1, 2], 2)
