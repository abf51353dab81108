"""`complete`, and the engine beneath it, against one plain pass over each finished text."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lampjax as lj
from lampjax import nn
from lampjax.models.generation import chat, decoder, engine, programs, sizes
from tests.models.cases import DATA, DECODERS, inputs

KEY = jax.random.key(0)
long = pytest.mark.long


@pytest.fixture(scope="module")
def llama():
    model = lj.models.Llama(23, 600, 16, 2, 4, 16, key_heads=2, init_std=0.5)
    return model, model.init(KEY)


def random_prompts(seed, count, longest, vocabulary=23):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, longest + 1, count)
    return [rng.integers(vocabulary, size=length).tolist() for length in lengths]


def plain_log_probs(model, params, prompts, results):
    """For each text, the distribution of each of its new tokens, from a pass without a cache."""
    texts = [[*prompt, *x.tokens] for prompt, x in zip(prompts, results, strict=True)]
    width = max(map(len, texts))
    logits = jax.jit(model)(params, np.array([x + [0] * (width - len(x)) for x in texts]))
    every = np.asarray(jax.nn.log_softmax(logits.value.astype(float)))
    return [x[len(p) - 1 : len(t) - 1] for x, p, t in zip(every, prompts, texts, strict=True)]


def check(model, params, prompts, results, greedy=True, atol=1e-4):
    for x, every in zip(results, plain_log_probs(model, params, prompts, results), strict=True):
        assert_allclose(x.log_probs, every[np.arange(len(every)), x.tokens], atol=atol)
        if greedy:
            assert_allclose(x.log_probs, every.max(1), atol=atol)


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        assert (a.tokens.tolist(), a.stopped) == (b.tokens.tolist(), b.stopped)
        assert_allclose(a.log_probs, b.log_probs, atol=1e-4)


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_each_result_is_that_of_its_prompt_alone(llama, on_a_gpu, request):
    if on_a_gpu:
        request.getfixturevalue("as_on_a_gpu")
    model, params = llama
    for seed in range(4):
        prompts = random_prompts(seed, 21, 70)
        limits = np.random.default_rng(seed).integers(0, 40, 21)
        results = model.complete(params, prompts, limits, slots=3, stop_id=5, stop=[[7, 7]])
        check(model, params, prompts, results)
        for x, limit in zip(results, limits, strict=True):
            ends = (x.tokens == 5) | (x.tokens == 7) & (np.concatenate([[-1], x.tokens[:-1]]) == 7)
            assert not ends[:-1].any()
            assert x.stopped == ends[-1:].any()
            assert len(x.tokens) <= limit if x.stopped else len(x.tokens) == limit
        assert {x.stopped for x in results} == {False, True}


def test_a_sample_depends_on_its_key_and_number_alone(llama):
    model, params = llama
    prompts, limits = random_prompts(0, 5, 40), [30, 2, 17, 9, 25]
    options = {"n": 3, "key": KEY, "temperature": 1.5, "top_p": 0.95, "stop_id": 5}
    results = model.complete(params, prompts, limits, slots=4, **options)
    check(model, params, [x for x in prompts for _ in range(3)], results, greedy=False)
    assert len({x.tokens.tobytes() for x in results}) > 10
    assert_same(model.complete(params, prompts, limits, slots=1, **options), results)
    assert_same(model.complete(params, prompts[:2], limits[:2], slots=4, **options), results[:6])
    other = model.complete(params, prompts, limits, slots=4, **options | {"key": jax.random.key(1)})
    assert [x.tokens.tolist() for x in other] != [x.tokens.tolist() for x in results]


@long
def test_generate_and_stream_give_the_same_samples_also_inside_jit(llama):
    model, params = llama
    prompts = np.random.default_rng(0).integers(23, size=(3, 5))
    options = {"key": KEY, "min_p": 0.05, "stop": [[3, 4], [9]], "no_repeat_ngram_size": 2}
    results = model.complete(params, prompts, 12, slots=2, **options)
    expected = np.array([np.pad(x.tokens, (0, 12 - len(x.tokens)), "edge") for x in results])
    assert_array_equal(model.generate(params, prompts, 12, **options)[:, 5:], expected)
    streamed = np.stack(list(model.stream(params, prompts, 12, **options)), 1)
    assert_array_equal(streamed, expected[:, : max(len(x.tokens) for x in results)])
    inside = jax.jit(lambda params, ids: model.generate(params, ids, 12, **options))
    assert_array_equal(inside(params, prompts)[:, 5:], expected)


def test_new_weights_prompts_and_numbers_compile_nothing(llama, compilations):
    model, params = llama
    others = model.init(jax.random.key(1))
    keys = list(jax.random.split(KEY))

    def complete(params, seed, count):
        banned = np.arange(23) == seed
        options = {"key": keys[seed], "temperature": 1 + seed, "stop_id": 4 + seed, "slots": 6}
        options["process"] = lambda logits, tokens: jnp.where(banned, -jnp.inf, logits)
        prompts = random_prompts(seed, count, 20 + 50 * seed)
        results = model.complete(params, prompts, 20 + 30 * seed, **options)
        assert all(seed not in x.tokens for x in results)

    compilations.clear()
    complete(params, 0, 9)
    assert 0 < len(compilations) <= 3
    compilations.clear()
    complete(others, 1, 31)
    assert not compilations


@pytest.mark.parametrize("slots", [pytest.param(1, marks=long), 3])
def test_a_text_that_fills_its_row_goes_on_in_a_larger_cache(llama, slots, monkeypatch):
    model, params = llama
    prompts, limits = random_prompts(1, 4, 20), [200, 5, 130, 60]
    options = {"key": KEY, "slots": slots, "repetition_penalty": 1.1}
    expected = model.complete(params, prompts, limits, **options)
    rooms, make = [], programs.empty_on_host
    monkeypatch.setattr(
        programs, "empty_on_host", lambda *args: rooms.append(args[2]) or make(*args)
    )
    for name in ("_LARGEST_USUAL_LIMIT", "_FIRST_TOKENS", "_ROOM_FOR_A_CHAT", "_ROOM_FOR_A_BATCH"):
        monkeypatch.setattr(sizes, name, 32)
    assert_same(model.complete(params, prompts, limits, **options), expected)
    assert min(rooms) == 64 < max(rooms)


def test_a_chat_reads_only_what_is_new(llama, monkeypatch):
    model, params = llama
    read, program = [], programs.read
    monkeypatch.setattr(
        programs, "read", lambda *args: read.append(args[-1].sum()) or program(*args)
    )

    def turn(params, ids):
        read.clear()
        results = model.complete(params, [ids], 6)
        check(model, params, [ids], results)
        return sum(read), results[0].tokens.tolist()

    first = np.random.default_rng(0).integers(23, size=40).tolist()
    reply = turn(params, first)[1]
    assert turn(params, [*first, *reply, 1, 2, 3])[0] == 4
    edited = [*first[:30], (first[30] + 1) % 23, *first[31:]]
    assert turn(params, edited)[0] == 10
    assert turn(params, edited)[0] == 1
    others = model.init(jax.random.key(1))
    assert turn(others, edited)[0] == 40
    assert chat._last
    del others
    gc.collect()
    assert not chat._last


def test_streams_may_overlap_or_be_left_unfinished(llama):
    model, params = llama
    prompts = [[1, 2, 3, 4], [1, 2, 3, 9]]
    expected = [model.generate(params, x, 8).tolist()[4:] for x in prompts]
    streams = [model.stream(params, x, 8) for x in prompts]
    assert_array_equal(np.transpose(list(zip(*streams, strict=True))), expected)
    stream = model.stream(params, prompts[0], 8)
    begun = prompts[0] + list(itertools.islice(stream, 3))
    stream.close()
    assert model.generate(params, begun, 5).tolist()[4:] == expected[0]


def test_ctrl_c_keeps_what_is_finished_and_a_bar_counts_it(llama, monkeypatch, capsys):
    model, params = llama
    prompts = random_prompts(0, 21, 30)
    monkeypatch.setattr(decoder, "_PROGRESS_DELAY", 0)
    expected = model.complete(params, prompts, 9, slots=3, progress=False)
    assert not capsys.readouterr().err
    model.complete(params, prompts, 9, slots=3)
    assert "21/21" in capsys.readouterr().err
    calls, step = itertools.count(), engine._Round._step

    def interrupted(self):
        if next(calls) == 3:
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(engine._Round, "_step", interrupted)
    with pytest.raises(KeyboardInterrupt, match=r"9 of 21 texts were finished") as caught:
        model.complete(params, prompts, 9, slots=3)
    pairs = [pair for pair in zip(caught.value.results, expected, strict=True) if pair[0]]
    assert len(pairs) == 9
    assert_same(*zip(*pairs, strict=True))


@pytest.mark.parametrize(
    ("prompts", "limits", "options", "error", "message"),
    [
        ([[1], [2], []], 2, {}, lj.ShapeError, "prompt 2 is empty"),
        ([[1], [2] * 599], 2, {}, lj.ShapeError, "600 positions, too few for prompt 1"),
        ([[1], [2, 23]], 2, {}, IndexError, "prompt 1 has the id 23"),
        ([1, 2], 2, {}, lj.ShapeError, r"pass \[ids\]"),
        ([[1], [2]], [2], {}, lj.ShapeError, "one for each of the 2 prompts"),
        ([[1], [2]], [2, -1], {}, ValueError, "max_new_tokens"),
        ([[1]], 2, {"n": 2}, ValueError, "same text 2 times"),
        ([[1]], 2, {"slots": 0}, ValueError, "slots"),
        ([[1]], 2, {"stop_id": [[12, 0]]}, TypeError, r"stop=\[\["),
        ([[1]], 2, {"stop": [12, 0]}, TypeError, "list of sequences"),
        ([[1]], 2, {"stop": ["\n"]}, TypeError, "tokenizer"),
        ([[1]], 2, {"min_p": 2, "key": KEY}, ValueError, "min_p"),
        ([[1]], 2, {"do_sample": True}, TypeError, "Use key="),
        ([[1]], 2, {"process": lambda x, _: x[:2]}, lj.ShapeError, "process gets"),
        ([[1]], 2, {"process": lambda x, _: x > 0}, TypeError, "gave booleans"),
        ([{"input_ids": [1]}], 2, {}, TypeError, "whole outputs"),
    ],
)
def test_bad_input_is_refused_before_any_work(
    llama, prompts, limits, options, error, message, monkeypatch
):
    monkeypatch.delattr(programs, "read")
    with pytest.raises(error, match=message):
        llama[0].complete(llama[1], prompts, limits, **options)


class Own(lj.models.Decoder):
    """The manual's decoder. Its cache has one position for all rows."""

    def __init__(self):
        self.vocabulary = 23
        self.tokens = nn.Embedding(23, 8)
        attention = nn.MultiHeadAttention(8, 2, rotary=nn.Rotary())
        self.block = nn.TransformerBlock(8, attention=attention)

    def init_cache(self, batch, length, dtype):
        return self.block.init_cache(batch, length, dtype)

    def decode(self, params, ids, cache, mask):
        x = self.tokens(params, ids)
        x, cache = self.block.decode(params, x, cache, mask=mask[:, None, None, :])
        return self.tokens.attend(params, x), cache

    def __call__(self, params, ids):
        return self.decode(params, ids, self.init_cache(*ids.shape, "float32"), ids >= 0)[0]


@pytest.mark.parametrize("mistake", ["positions", pytest.param("mask", marks=long)])
def test_a_decoder_that_reads_its_padding_is_refused(mistake):
    class Wrong(Own):
        def decode(self, params, ids, cache, mask):
            if mistake == "mask":
                return super().decode(params, ids, cache, mask | True)
            places = cache.position + jnp.arange(ids.shape[1])
            return super().decode(params, (ids + places[None]) % 23, cache, mask)

    model = Wrong()
    with pytest.raises(ValueError, match="has padding before it"):
        model.generate(model.init(KEY), [1, 2, 3], 4)


def test_prompts_as_tokenizers_give_them(llama):
    model, params = llama
    prompts = random_prompts(0, 4, 9)
    expected = model.complete(params, prompts, 3, slots=3)
    for given in (np.array([*map(np.array, prompts)], object), [np.array([x]) for x in prompts]):
        assert_same(model.complete(params, given, 3, slots=3), expected)
    assert_same(model.complete(params, [np.array(prompts[:1])] * 3, 3, slots=3), expected[:1] * 3)


def test_a_decoder_of_ones_own():
    model, prompts = Own(), random_prompts(0, 9, 50)
    params = model.init(KEY)
    results = model.complete(params, prompts, range(3, 30, 3), slots=2, key=KEY, temperature=3)
    assert [len(x.tokens) for x in results] == [*range(3, 30, 3)]
    check(model, params, prompts, results, greedy=False)


@long
@pytest.mark.parametrize("name", ["gpt2-generate", "qwen2-windows", "llama-dynamic", *DECODERS])
def test_every_family_gives_what_it_gives_one_prompt(name):
    model, params = lj.models.load(DATA / "cases" / name)
    prompts, options = random_prompts(0, 7, 15), {"stop_id": []}
    results = model.complete(params, prompts, [9, 2, 8, 9, 4, 7, 9], slots=3, **options)
    for prompt, x in zip(prompts, results, strict=True):
        assert_same([x], model.complete(params, [prompt], len(x.tokens), **options))


@pytest.mark.parametrize("name", ["t5-generate", pytest.param("whisper-generate", marks=long)])
def test_an_encoder_decoder(name):
    model, params = lj.models.load(DATA / "cases" / name)
    sources = random_prompts(0, 5, 12)
    if name == "whisper-generate":
        sources = np.random.default_rng(0).normal(
            size=(5, *inputs(name)["input_features"][0].shape)
        )
    results = model.complete(params, sources, [7, 2, 6, 7, 4], slots=2, key=KEY, stop_id=[])
    for source, x in zip(sources, results, strict=True):
        opening = model.generate(params, source, 0).tolist()
        logits = jax.jit(model)(params, np.asarray(source), np.append(opening, x.tokens[:-1]))
        every = jax.nn.log_softmax(logits.value[len(opening) - 1 :])
        assert_allclose(x.log_probs, every[np.arange(len(every)), x.tokens], atol=1e-4)


@long
def test_beams_in_few_slots(llama):
    model, params = llama
    prompts, options = random_prompts(2, 6, 20), {"beams": 3, "stop_id": 5}
    results = model.complete(params, prompts, [9, 3, 12, 1, 7, 12], slots=2, **options)
    check(model, params, prompts, results, greedy=False)
    for prompt, limit, x in zip(prompts, [9, 3, 12, 1, 7, 12], results, strict=True):
        assert_same([x], model.complete(params, [prompt], limit, **options))


@long
@pytest.mark.parametrize("form", ["adapter", "integers", "bfloat16", "x64"])
def test_other_forms_of_weights(form):
    with jax.enable_x64(form == "x64"):
        model = lj.models.Llama(23, 600, 32, 2, 4, 64, key_heads=2, init_std=0.2)
        params, prompts = model.init(KEY), random_prompts(0, 7, 40)
        if form == "integers":
            model, params = lj.models.quantize(model, params, bits=4)
        if form in ("adapter", "integers"):
            model, params = lj.models.add_adapter(model, params, "*.query", key=KEY, rank=2)
            params = jax.tree.map(lambda x: x + 0.1 if x.dtype == "float32" else x, params)
        if form in ("bfloat16", "x64"):
            params = jax.tree.map(lambda x: x.astype(form.replace("x", "float")), params)
        results = model.complete(params, prompts, 12, slots=3)
        check(model, params, prompts, results, atol={"bfloat16": 0.15, "x64": 1e-6}.get(form, 1e-4))


@pytest.mark.parametrize("splits_heads", [pytest.param(False, marks=long), True])
def test_on_a_mesh(llama, splits_heads, compilations):
    model, params = llama
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))

    def placed(name, x):
        is_split = splits_heads and name.endswith(("query.weight", "key.weight", "value.weight"))
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*(None, "model") * is_split)))

    sharded = params.set({name: placed(name, x) for name, x in params.arrays().items()})
    prompts = random_prompts(0, 9, 40)
    compilations.clear()
    results = model.complete(sharded, prompts, range(4, 13), slots=4)
    assert len(compilations) <= 4
    check(model, params, prompts, results)
