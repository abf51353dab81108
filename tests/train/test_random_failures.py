"""One failure at a random moment of a random set-up. The rerun must end as an unbroken run does."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.train.problems import assert_identical, csv_rows, tensorboard_steps
from tests.train.random_run import FAILURES, SIGNALS, RandomRun

pytestmark = pytest.mark.cpu


def logs(folder):
    return csv_rows(folder / "log.csv"), tensorboard_steps(folder / "board")


def fail(run, seed, folder, moment):
    if run.failure in ("kill", "SIGTERM"):
        command = [
            sys.executable,
            "-m",
            "tests.train.random_run",
            seed,
            folder,
            run.failure,
            moment,
        ]
        done = subprocess.run([*map(str, command)], cwd=Path(__file__).parents[2], timeout=300)
        assert done.returncode == -SIGNALS[run.failure]
        return
    error = KeyboardInterrupt if run.failure == "Ctrl-C" else OSError
    with pytest.raises(error), run.failing_at(moment):
        run.train(folder)


@pytest.mark.parametrize("seed", range(len(FAILURES)))
def test_the_rerun_ends_bit_identical_with_each_step_logged_once(seed, tmp_path, ctrl_c_raises):
    run = RandomRun(seed, FAILURES[seed % len(FAILURES)])
    with run.failing_at(None):
        expected, expected_history = run.train(tmp_path / "unbroken")
    # A loader's last batches may be read ahead, and never asked for.
    moments = 1 + np.random.default_rng(seed).choice(run.moments - 5, 3, replace=False)
    for moment in moments[: 1 if run.failure in ("kill", "SIGTERM") else None]:
        fail(run, seed, folder := tmp_path / str(moment), moment)
        state, history = run.train(folder)
        assert_identical(state, expected)
        assert (history, history.steps) == (expected_history, expected_history.steps)
        assert logs(folder) == logs(tmp_path / "unbroken")
    steps = [int(row["step"]) for row in logs(folder)[0]]
    assert steps == sorted(set(steps)) == [step for step, _ in history.rows]
