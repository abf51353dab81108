"""The notebooks, and what only a real kernel shows: live curves, completion and cell names."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

FOLDER = Path(__file__).parents[1] / "notebooks"
# For each notebook, a pattern for what it prints and a test of the numbers in that.
RESULTS = {
    "1_variables_and_gradients": (r"step 7: loss (\S+)", lambda loss: abs(loss - 0.1028) < 1e-3),
    "2_training_and_freezing_a_cnn": (r"unchanged: True\naccuracy.*: (\S+)", lambda a: a > 0.9),
    "3_hunting_a_nan": (r"(?s)sqrt gave inf in the backward.*NaN in row (\d+)", lambda r: r == 70),
    "4_ragged_text_and_a_sparse_table": (r"held-out accuracy (\S+)", lambda a: a > 0.7),
    "5_fine_tuning_with_lora": (r"held-out loss (\S+) before, (\S+) after", lambda a, b: b < a),
    "6_a_physics_informed_fit": (r"damping (\S+) ", lambda found: abs(found - 0.4) < 0.02),
    "7_syntax_trees": (
        r"held-out accuracy (\S+); by the root alone (\S+)",
        lambda a, b: a > b + 0.1,
    ),
    "8_ppo_over_eight_seeds": (r"return (\S+) at first, (\S+) at", lambda a, b: b > 150 > 5 * a),
    "9_a_diffusion_model": (r"real points: samples (\S+), noise (\S+)", lambda a, b: a < 0.55 < b),
}
MARKS = {
    "5_fine_tuning_with_lora": [pytest.mark.download, pytest.mark.slow],
    "6_a_physics_informed_fit": [pytest.mark.slow],
    "8_ppo_over_eight_seeds": [pytest.mark.slow],
    "9_a_diffusion_model": [pytest.mark.slow],
}


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.long
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=MARKS.get(path.stem, []))
        for path in sorted(FOLDER.glob("*.ipynb"))
    ],
)
def test_it_runs_from_any_folder(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    try:
        nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    except nbclient.exceptions.CellExecutionError as error:
        if error.ename == "ConnectionError":
            pytest.skip(f"offline: {error.evalue}")
        raise
    pattern, is_right = RESULTS[path.stem]
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert is_right(*map(float, re.search(pattern, printed).groups()))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", RESULTS)
def test_it_is_saved_with_a_picture_and_nothing_private(name):
    path = FOLDER / f"{name}.ipynb"
    saved = outputs(nbformat.read(path, as_version=4))
    assert any("image/png" in output.get("data", {}) for output in saved)
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in saved)
    texts = "".join(o.get("text", "") + o.get("data", {}).get("text/html", "") for o in saved)
    assert not re.search(r"/(tmp|home|root|Users)/|site-packages|ipykernel", texts)
    assert path.stat().st_size < 200_000


MODEL_CELL = """\
class Model(lj.Module):
    def __init__(self):
        self.hidden = nn.Linear(2, 1)

    def __call__(self, params, x):
        return {}

model = Model()
"""
FIT_CELL = """
trainer = lj.Trainer(lambda params, x: (model(params, x) ** 2).mean(), optax.sgd(0.1))
state = trainer.init(params, jax.random.key(1))
state, history = trainer.fit(state, [(x,)], epochs=3, on_epoch=lambda *_: time.sleep(0.6))
"""


@pytest.fixture
def client(tmp_path):
    manager, client = start_new_kernel(cwd=tmp_path)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_session_in_a_kernel(client):
    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=300)
        return reply["content"], [message["content"] for message in messages]

    def completions(code):
        return " ".join(client.complete(code, reply=True, timeout=120)["content"]["matches"])

    run("import time, jax, optax, numpy as np, lampjax as lj; from lampjax import nn")
    run(MODEL_CELL.format("lj.log(0 * self.hidden(params, x))"))
    run("params, x = model.init(jax.random.key(0)), np.ones((4, 2))")
    failed, _ = run("lj.explain(model, params, x)")
    assert "at In[2]:6: return lj.log(0 * self.hidden(params, x))" in failed["evalue"]

    # The class is defined anew, and the old Registry still fits it.
    run(MODEL_CELL.format("self.hidden(params, x)"))
    reply, messages = run(FIT_CELL)
    assert reply["status"] == "ok"
    frames = [message for message in messages if "transient" in message]
    assert len({frame["transient"]["display_id"] for frame in frames}) == 1
    assert len({f["data"]["text/html"].partition("<svg")[2] for f in frames} - {""}) >= 2
    assert not any(message.get("name") == "stderr" for message in messages)

    assert "hidden.weight" in completions('params["hid')
    assert "freeze" in completions("params.fre")
    assert "hidden" in completions("model.hid")
