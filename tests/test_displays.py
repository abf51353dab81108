import html.parser
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from lampjax import nn
from lampjax.display.plot import curves_html
from lampjax.display.stats import histogram, stats_of
from lampjax.params.spec import Entry

KEY = jax.random.key(0)
HOSTILE = '<u onclick="x">&</u>'
TAGS = (
    "b details div g i path rect span style summary svg table tbody td text th thead title tr tspan"
)


class Page(html.parser.HTMLParser):
    """What a browser would show of a display, which must be small and have only known tags."""

    def __init__(self, shown):
        super().__init__()
        self.source = shown if isinstance(shown, str) else shown._repr_html_()
        self.text = ""
        assert len(self.source.encode()) < 200_000
        self.feed(re.sub("<style>.*?</style>", "", self.source))

    def handle_starttag(self, tag, attrs):
        assert tag in TAGS.split()
        assert not any(name.startswith("on") for name, _ in attrs)
        assert not any(re.search("nan|inf", value) for _, value in attrs if value)
        self.text += " "

    def handle_data(self, data):
        self.text += data


def registry(arrays):
    return lj.Registry.from_entries((Entry(n, x.shape, x.dtype.name), x) for n, x in arrays.items())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (50, 100), (2, 1, 30, 3)])
def test_every_dtype_and_shape(dtype, shape):
    x = lj.Variable(np.ones(shape), dtype)
    for page in (Page(x), Page(lj.Registry({"x": x}))):
        assert str(shape) in page.text
        assert dtype in page.text


def test_range_and_counts_are_exact_for_a_large_tensor():
    x = np.zeros((3000, 1000), np.float32)
    x[1234, 567], x[2999, 998], x[7, 7:10], x[2001, 1] = -7, 9, np.nan, np.inf
    page = Page(lj.Constant(x))
    for fact in ("Constant", "range -7 to 9", "3 NaN, 1 inf", str(jax.devices()[0])):
        assert fact in page.text
    (spoiled,) = re.findall('fill="#e8388fff" d="(.*?)"', page.source)
    assert re.findall(r"M(\d+) (\d+)", spoiled) == [("0", "0"), ("0", "42")]


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_statistics_match_float64(scale):
    x = (np.random.default_rng(0).normal(size=600_000) * scale).astype(np.float32)
    x[::1000] = np.nan
    stats, finite = stats_of(x), x[np.isfinite(x)].astype(np.float64)
    assert (stats.nans, stats.low, stats.high) == (600, finite.min(), finite.max())
    np.testing.assert_allclose(stats.rms, np.sqrt(np.mean(finite**2)), rtol=1e-4)
    counts = histogram(x, stats)
    want = np.histogram(finite, 16)[0] / finite.size
    np.testing.assert_allclose(counts / counts.sum(), want, atol=0.02)


def test_values_that_cannot_be_read():
    params, seen = lj.Registry({"w": [1.0, 2.0]}), []
    jax.eval_shape(lambda p: seen.extend([Page(p), Page(p["w"]), Page(repr(p))]), params)
    assert ["traced" in page.text for page in seen] == [True, True, False]
    assert "no values" in Page(jax.eval_shape(lambda p: p, params)).text
    assert "'decay'" in Page(params.labels({"w": "decay"})).text
    assert "True" in repr(params.mask("w"))
    assert "0 entries" in Page(lj.Registry({})).text
    assert "key" in Page(lj.Variable(KEY)).text
    params["w"].value.delete()
    assert "deleted" in Page(params).text


def test_a_registry_shows_flags_and_a_vanishing_gradient():
    values = {"a": [1e-9, -1e-9], "b": [1e-3, 1e-3], "c": [1.0, 1.0], "n": [1]}
    page = Page(lj.Registry(values).freeze("c"))
    assert re.findall("trainable|frozen|buffer", page.text)[1:] == [
        *("trainable", "trainable", "frozen", "buffer")
    ]
    assert re.findall(r'width:(\d+)px"', page.source) == ["2", "41", "60", "60"]


def test_a_thousand_entries_all_show_and_more_keep_their_nans():
    rng = np.random.default_rng(0)
    arrays = {
        f"encoder.blocks.{i}.attention.query.weight": rng.normal(size=(8, 8)).astype(np.float32)
        for i in range(3000)
    }
    thousand = dict(list(arrays.items())[:1000])
    assert re.findall(r"encoder\S+", Page(registry(thousand)).text) == list(thousand)
    arrays["encoder.blocks.1500.attention.query.weight"][0] = np.nan
    page = Page(registry(arrays))
    assert "blocks.1500." in page.text
    assert "8 NaN" in page.text
    assert len(repr(registry(arrays)).splitlines()) < 20


def test_a_module_shows_its_tree_init_methods_and_ties():
    layer = nn.Linear(4, 4, bias=False)
    model = nn.Sequential(layer, lj.relu, nn.Residual(layer))
    assert repr(model).splitlines() == [
        "Sequential",
        "  0: Linear(in_features=4, out_features=4)",
        "    weight: Parameter((4, 4), init=uniform(-0.5, 0.5))",
        "  1: relu",
        "  2: Residual",
        "    layer: Linear(in_features=4, out_features=4)",
        "      weight: tied to 0.weight",
    ]
    for fact in ("16 parameters", "uniform(-0.5, 0.5)", "relu", "tied to 0.weight"):
        assert fact in Page(model).text


def test_large_models_and_graphs_stay_small():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(1000)))
    assert "6,000 parameters" in Page(model).text
    assert "6,000 parameters" in Page(lj.summary(model)).text
    assert len(repr(model).splitlines()) < 50

    def f(x):
        return sum([x * i for i in range(100)][::-1])

    assert "201 steps" in Page(lj.wengert(f, lj.Variable(1.0))).text


def test_users_text_stays_text():
    class Holder(lj.Module):
        def __init__(self):
            self.label = HOSTILE
            self.parts = {HOSTILE: nn.Linear(2, 2)}

        def __call__(self, params, x):
            return self.parts[HOSTILE](params, x)

    Holder.__name__ = HOSTILE
    model, x = Holder(), np.ones(2)
    params = model.init(KEY)
    for shown in (
        model,
        params,
        params.labels({"*": HOSTILE}),
        lj.summary(model, x),
        lj.wengert(model, params, x),
        curves_html({HOSTILE: [1.0]}, HOSTILE),
    ):
        assert HOSTILE in Page(shown).text


def test_curves():
    page = Page(curves_html({"loss": [3, 2], "accuracy": [0.5], "val_loss": [4, 3]}, "epoch"))
    assert page.source.count("<svg") == 2
    assert "No values" in Page(curves_html({"loss": []}, "epoch")).text
    for values in ([np.nan], [0, 0], [1, np.inf, 2], [-1e308, 1e308], [1e-300, 1], jnp.ones(2)):
        assert "loss" in Page(curves_html({"loss": values}, "epoch")).text


def test_a_long_curve_keeps_its_spike():
    values = np.ones(1_000_000)
    values[654_321] = 2
    page = Page(curves_html({"loss": values}, "step"))
    assert len(page.source) < 10_000
    assert len(set(re.findall(r"L[\d.]+ ([\d.]+)", page.source))) == 2


def test_close_values_are_told_apart():
    page = Page(lj.Variable([1.00001, 1.00002, 1.00002]))
    assert page.text.count("1.00001") == 2 and page.text.count("1.00002") == 3
    assert "0.3333 " in Page(lj.Variable([1 / 3, 2.0])).text
    ramp = Page(lj.Variable(1 + 1e-5 * np.arange(400).reshape(20, 20)))
    assert ramp.source.count("<path") > 10


@pytest.mark.parametrize("n", [11, 50, 100, 1000])
@pytest.mark.parametrize("flip", [False, True])
def test_a_square_matrix_is_square_and_keeps_its_diagonal(n, flip):
    source = Page(lj.Variable(1 - np.eye(n, k=1) if flip else np.eye(n, k=1))).source
    width, height = re.search(r'<svg width="(\d+)" height="(\d+)"', source).groups()
    assert width == height
    line = re.search(rf'fill="#3b8bf0{"00" if flip else "ff"}" d="([^"]*)"', source)[1]
    assert min(n, 64) - 1 <= line.count("M") <= 2 * min(n, 64)


def test_a_long_vector_is_a_line_with_its_spikes():
    x = np.zeros(100_000)
    x[12_345] = 7
    page = Page(lj.Variable(x))
    assert "index" in page.text
    heights = set(re.findall(r"L[\d.]+ ([\d.]+)", page.source))
    assert len(heights) == 2
