"""The CSV and TensorBoard logs."""

import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.callbacks import CSV, Every, TensorBoard
from tests.train.problems import KEY, csv_rows, fit, tensorboard_steps


def loss(params, goal):
    """The weight is the step's number, as long as the goal is beyond it."""
    distance = abs(params["w"] - goal)
    hit = lj.metrics.accuracy(0.5 - distance, np.ones(1, int))
    return distance.mean(), {"closeness": -distance.mean(), "hit": hit}


TRAINER = lj.Trainer(loss, optax.sgd(1.0))
FAR = [(np.full(1, 99.0),)]


def run(batches=FAR * 3, state=None, **options):
    return fit(TRAINER, state or TRAINER.init(lj.Registry({"w": 0.0}), KEY), batches, **options)


def test_logs_have_each_step_once_over_a_failure_and_a_second_call(tmp_path):
    def script(fails_at=None):
        def odd(state, history):
            if state.step == fails_at:
                raise OSError
            return {'a "name", <b>': state.step, "array": np.eye(2)}

        logs = [CSV(tmp_path / "new" / "log.csv"), TensorBoard(tmp_path / "board"), Every(2, odd)]
        options = {"epochs": 2, "callbacks": logs, "checkpoint": tmp_path / "run"}
        run(state=run(**options)[0], **options)

    for fails_at in (6, 10):
        with pytest.raises(OSError):
            script(fails_at)
    for _ in range(2):
        script()
        rows = csv_rows(tmp_path / "new" / "log.csv")
        assert [int(row["step"]) for row in rows] == [2, 3, 4, 6, 8, 9, 10, 12]
        assert (rows[3]["loss"], rows[3]['a "name", <b>'], rows[0]["loss"]) == ("95.0", "6.0", "")
        assert rows[0]["array"] == "[[1.0, 0.0], [0.0, 1.0]]"
        steps = tensorboard_steps(tmp_path / "board")
        assert (steps["loss"], steps['a "name", <b>']) == ([3, 6, 9, 12], [2, 4, 6, 8, 10, 12])


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    (path := tmp_path / "data.csv").write_text("x,y\n1,2\n")
    with pytest.raises(FileExistsError, match="not a log"):
        run(callbacks=[CSV(path)])
    assert path.read_text() == "x,y\n1,2\n"
