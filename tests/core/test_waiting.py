"""The notice of a long compilation."""

import io
import sys
import time

import jax
import pytest

from lampjax.core import waiting


class Terminal(io.StringIO):
    def isatty(self):
        return True


def compile_until(is_shown, seconds=20):
    def slow(x):
        deadline = time.monotonic() + seconds
        while not is_shown() and time.monotonic() < deadline:
            time.sleep(0.01)
        return x

    jax.jit(slow)(1.0)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.delenv("LAMPJAX_NOTICES")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(waiting, "_DELAY_SECONDS", 0.0)
    yield
    time.sleep(waiting._GAP_SECONDS + 2 * waiting._TICK_SECONDS)  # The next test starts a new wait.


def test_a_terminal_shows_it_and_then_erases_it(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    compile_until(terminal.getvalue)
    assert "JAX is compiling (" in terminal.getvalue()
    assert terminal.getvalue().endswith("\x1b[J")


def test_a_notebook_shows_it_in_one_output(monkeypatch):
    outputs = []

    class Output(list):
        def update(self, bundle, raw):
            self.append(bundle["text/plain"])

    def display(bundle, raw, display_id):
        outputs.append(Output([bundle["text/plain"]]))
        return outputs[-1]

    monkeypatch.setattr(waiting, "notebook_display", lambda: display)
    compile_until(lambda: outputs)
    (output,) = outputs
    assert output[0].startswith("JAX is compiling")
    assert output[-1].startswith("JAX was compiling for")


def test_a_log_gets_none(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    compile_until(log.getvalue, seconds=3 * waiting._TICK_SECONDS)
    assert not log.getvalue()
