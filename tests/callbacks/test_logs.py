"""The CSV and TensorBoard logs."""

import contextlib
import csv
import json
import resource
import time
import types

import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import lampjax as lj
from lampjax.callbacks import CSV, Every, TensorBoard
from lampjax.train import History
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


def call(log, rows, first=0, name=None, resumed=0, killed=False, after_each=lambda step: None):
    """Drives a log as `fit` does, through `rows`, which gives each step's measures.

    The steps up to `resumed` come from a checkpoint.
    """
    run = types.SimpleNamespace(leads=True, name=name, history=History(), step=first)

    def go_to(step):
        run.history.steps.extend({"loss": np.zeros(step - run.step)})
        run.history.add(rows[step], step)
        run.step = step

    for step in (step for step in rows if step <= resumed):
        go_to(step)
    log.on_start(run)
    for step in (step for step in rows if step > resumed):
        go_to(step)
        log.on_pause(run)
        after_each(step)
    if not killed:
        log.on_end(run, None)
    return run


def losses(*steps, plus=0.5):
    return {step: {"loss": step + plus} for step in steps}


def in_csv(path):
    return {
        int(row.pop("step")): {name: float(x) for name, x in row.items() if x}
        for row in csv_rows(path)
    }


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Board:
    """A folder with TensorBoard's reader open on it, as the server of --load_fast=false has."""

    def __init__(self, folder):
        self.folder, self.reader, self.files = folder, EventAccumulator(str(folder)), {}

    def call(self, rows, **options):
        return call(TensorBoard(self.folder), rows, after_each=self.reload, **options)

    def reload(self, step=None):
        before, self.files = self.files, files_in(self.folder)
        assert all(self.files[name].startswith(content) for name, content in before.items())
        self.reader.Reload()

    def assert_shows(self, rows):
        self.reload()
        expected = {}
        for step, measures in rows.items():
            for tag, value in measures.items():
                expected.setdefault(tag, []).append((step, value))
        for reader in (self.reader, EventAccumulator(str(self.folder)).Reload()):
            shown = {
                tag: [(x.step, x.tensor_proto.float_val[0]) for x in reader.Tensors(tag)]
                for tag in reader.Tags()["tensors"]
            }
            assert {tag: points for tag, points in shown.items() if points} == expected
        # The default server ignores restarts. A step supersedes its tag's points from there on.
        shown = {}
        for path in sorted(self.folder.iterdir()):
            for event in LegacyEventFileLoader(str(path)).Load():
                for x in event.summary.value:
                    earlier = [point for point in shown.get(x.tag, []) if point[0] < event.step]
                    shown[x.tag] = [*earlier, (event.step, x.simple_value)]
        assert shown == expected


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


@pytest.fixture
def board(tmp_path):
    (tmp_path / "board").mkdir()
    return Board(tmp_path / "board")


WHOLE = losses(2, 4, 6, 8)
#: The calls, and the rows that a log must end with.
STORIES = {
    "resumed": (
        [
            {"rows": losses(2, 4, 6), "name": "a", "killed": True},
            {"rows": WHOLE, "name": "a", "resumed": 2},
        ],
        WHOLE,
    ),
    "killed before its first checkpoint": (
        [{"rows": losses(2, 4), "name": "a", "killed": True}, {"rows": WHOLE, "name": "a"}],
        WHOLE,
    ),
    "resumed with other rounding": (
        [
            {"rows": losses(2) | losses(4, 6, plus=0.25), "name": "a", "killed": True},
            {"rows": WHOLE, "name": "a", "resumed": 2},
        ],
        WHOLE,
    ),
    "resumed for fewer steps": (
        [
            {"rows": WHOLE, "name": "a", "killed": True},
            {"rows": losses(2, 4), "name": "a", "resumed": 2},
        ],
        losses(2, 4),
    ),
    "resumed in the middle of a row": (
        [
            {"rows": losses(2), "name": "a", "killed": True},
            {"rows": {2: {"loss": 2.5, "size": 1.0}} | losses(4), "name": "a", "resumed": 2},
        ],
        {2: {"loss": 2.5, "size": 1.0}} | losses(4),
    ),
    "a second call with a new measure": (
        [{"rows": losses(2, 4)}, {"rows": {6: {"f1": 1.0, "loss": 3.0}}, "first": 4}],
        losses(2, 4) | {6: {"f1": 1.0, "loss": 3.0}},
    ),
    "a second call from the best state": (
        [{"rows": WHOLE}, {"rows": losses(6, plus=0.0), "first": 4}],
        losses(2, 4) | losses(6, plus=0.0),
    ),
    "the first of two finished calls again": (
        [
            {"rows": losses(2, 4), "name": "a"},
            {"rows": losses(6, 8), "first": 4, "name": "b"},
            {"rows": losses(2, 4), "name": "a", "resumed": 4},
        ],
        WHOLE,
    ),
    "an unrelated run": ([{"rows": losses(2, 4, 9, plus=0.0)}, {"rows": WHOLE}], WHOLE),
    "resumed after an unrelated run": (
        [
            {"rows": losses(2, 4), "name": "a", "killed": True},
            {"rows": losses(2, 3, 9, plus=9.0), "name": "b"},
            {"rows": WHOLE, "name": "a", "resumed": 4},
        ],
        WHOLE,
    ),
}


@pytest.mark.parametrize(("calls", "expected"), STORIES.values(), ids=STORIES)
def test_an_open_tensorboard_shows_each_step_once(board, calls, expected):
    for options in calls:
        board.call(**options)
    board.assert_shows(expected)


@pytest.mark.parametrize("is_one_object", [False, True])
@pytest.mark.parametrize(("calls", "expected"), STORIES.values(), ids=STORIES)
def test_a_csv_has_each_step_once_and_no_value_is_lost(path, calls, expected, is_one_object):
    def values(rows):
        return {(step, *cell) for step, measures in rows.items() for cell in measures.items()}

    log = CSV(path)
    for options in calls:
        call(log if is_one_object else CSV(path), **options)
    assert [int(row["step"]) for row in csv_rows(path)] == list(expected)
    assert in_csv(path) == expected
    logged = set().union(*(values(options["rows"]) for options in calls))
    files = list(path.parent.iterdir())
    assert set().union(*(values(in_csv(file)) for file in files)) == logged
    assert (files == [path]) == (logged == values(expected))


def test_running_a_cell_again_keeps_each_earlier_run_in_a_numbered_copy(path):
    contents = []
    for epochs in (5, 2, 2):
        run(epochs=epochs, callbacks=[CSV(path)])
        contents.append(path.read_bytes())
    assert files_in(path.parent) == dict(
        zip(["log.1.csv", "log.2.csv", "log.csv"], contents, strict=True)
    )
    assert list(in_csv(path)) == [3, 6]


def test_a_resume_after_a_kill_at_any_byte_completes_the_csv(path):
    rows = {step: {"loss": step / 7, "counts": np.arange(2)} for step in (8, 10, 12)}
    call(CSV(path), rows, name="a")
    whole = path.read_bytes()
    for size in range(whole.index(b"\n10,"), len(whole)):
        path.write_bytes(whole[:size])
        call(CSV(path), rows, name="a", resumed=8)
        assert path.read_bytes() == whole


@pytest.mark.parametrize("lost_bytes", [1, 10, 30, 40])
def test_a_resume_after_a_kill_inside_an_event_shows_all(board, lost_bytes):
    call(TensorBoard(board.folder), losses(2, 4, 6), name="a")
    (file,) = board.folder.iterdir()
    file.write_bytes(file.read_bytes()[:-lost_bytes])
    board.reload()
    board.call(WHOLE, name="a", resumed=2)
    board.assert_shows(WHOLE)
    assert tensorboard_steps(board.folder) == {"loss": [2, 4, 6, 8]}


def test_a_write_that_met_a_full_disk_is_made_up_for(path, board):
    for log in (CSV(path), TensorBoard(board.folder)):
        run = call(log, losses(2, 4, 6), killed=True)
        run.history.add(WHOLE[8], 8)
        with disk_full_at(log.path.stat().st_size + 3), pytest.raises(OSError) as caught:
            log.on_pause(run)
        assert path.read_bytes().endswith(b".5\r\n")
        board.reload()
        log.on_end(run, caught.value)
    assert in_csv(path) == WHOLE
    board.assert_shows(WHOLE)


def test_old_rows_stay_if_the_disk_has_no_room_for_their_copy(path):
    call(CSV(path), WHOLE)
    before = files_in(path.parent)
    with disk_full_at(20), pytest.raises(OSError):
        call(CSV(path), losses(1))
    assert files_in(path.parent) == before


def test_a_log_that_is_deleted_during_the_run_is_written_again(tmp_path):
    for log in (CSV(tmp_path / "log.csv"), TensorBoard(tmp_path / "board")):
        call(log, WHOLE, after_each=lambda step, log=log: step == 4 and log.path.unlink())
    assert in_csv(tmp_path / "log.csv") == WHOLE
    Board(tmp_path / "board").assert_shows(WHOLE)


def test_an_event_file_without_restarts_from_a_clock_that_was_ahead_is_continued(board):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    tomorrow = (int(time.time()) + 86400) * 10**6
    with (board.folder / f"events.out.tfevents.{tomorrow}.lampjax-a").open("wb") as file:
        RecordWriter(file).write(Event(file_version="brain.Event:2").SerializeToString())
        for step, value in ((2, 2.5), (4, 0.0)):
            event = Event(step=step, summary={"value": [{"tag": "loss", "simple_value": value}]})
            RecordWriter(file).write(event.SerializeToString())
    board.reload()
    board.call(WHOLE, name="a", resumed=2)
    board.assert_shows(WHOLE)


def test_a_row_is_appended_without_reading_or_rewriting_the_log(path, board, monkeypatch):
    for log in (CSV(path), TensorBoard(board.folder)):

        def forbid(step, log=log):
            monkeypatch.setattr(log, "_open", None)
            monkeypatch.setattr(log, "_rewrite", None, raising=False)

        call(log, WHOLE, after_each=forbid)
    assert in_csv(path) == WHOLE


def test_values_that_are_not_finite_or_very_long_are_recognised_on_resume(path, board):
    rows = {1: {"a": np.nan, "b": -np.inf, "c": 1e300, "matrix": np.zeros((200, 200))}}
    for resumed in (0, 1):
        call(CSV(path), rows, name="a", resumed=resumed)
        board.call(rows, name="a", resumed=resumed)
    matrix = json.dumps([[0.0] * 200] * 200)
    assert path.read_text() == f'step,a,b,c,matrix\n1,nan,-inf,1e+300,"{matrix}"\n'
    assert sorted(path.parent.iterdir()) == [board.folder, path]
    assert tensorboard_steps(board.folder) == {"a": [1], "b": [1], "c": [1]}


FORMULAS = ["=1+1", "+1", "-log p", "@SUM(A1)", "\t=1", "\r=1", "\n=1", " =1", "＝1", "'=1+1"]


def test_a_name_is_never_a_formula_and_keeps_its_column(path):
    plain = ["a-b", "'quoted'", 'a,"b"\nc', "größe ", "Step"]
    measures = {name: float(i) for i, name in enumerate([*FORMULAS, "a;=1", *plain])}
    call(CSV(path), {1: measures}, name="a", killed=True)
    call(CSV(path), {1: measures, 2: measures}, name="a", resumed=1)
    call(CSV(path), {3: measures}, first=2)
    header = [*(f"'{name}" for name in FORMULAS), "a;'=1", *plain]
    expected = dict(zip(header, measures.values(), strict=True))
    assert in_csv(path) == {1: expected, 2: expected, 3: expected}
    assert list(path.parent.iterdir()) == [path]


SAVED_AGAIN = {
    "without the apostrophe": "step,loss,=x\r\n10,0.5,1.0\r\n20,0.25,\r\n",
    "a byte order mark": "\ufeffstep,loss,'=x\n10,0.5,1\n20,0.25,\n",
    "old Mac line ends": "step,loss,'=x\r10,0.5,1\r20,0.25,",
    "semicolons": "step;loss;'=x\r\n10,0;0,500;1\r\n20;2,5E-01;\r\n",
    "tabs": "step\tloss\t'=x\n10\t0,5\t1\n20\t0.25\t\n",
    "quotes": '"step","loss","=x"\n"10","0,5","1"\n"20","0,25",""\n',
    "steps as floats": "step,loss,=x\n10.0,0.5,1\n2.00E+01,0.25,\n",
    "empty rows and columns": "\n,step,loss,=x,,\n,10,0.5,1,,\n,,,,,\n,20,0.25,,,\n,,,,,\n\n",
    "padding": " step , loss , =x \n 10 , 0.5 , 1 \n 20 , 0.25 , \n",
    "no empty last cells": "step,loss,=x\n10,0.5,1\n20,0.25\n",
    "sorted and reordered": "loss,step,=x\n0.25,20,\n0.5,10,1\n",
}


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("text", SAVED_AGAIN.values(), ids=SAVED_AGAIN)
def test_a_log_that_a_spreadsheet_saved_is_continued(path, text, is_resumed):
    path.write_bytes(text.encode())
    last = {30: {"loss": 0.125, "=x": 2.0}}
    if is_resumed:
        rows = {10: {"loss": 0.5, "=x": 1.0}, 20: {"loss": 0.25}} | last
        call(CSV(path), rows, name="a", resumed=20)
    else:
        call(CSV(path), last, first=20)
    assert list(in_csv(path).items()) == [
        (10, {"loss": 0.5, "'=x": 1}),
        (20, {"loss": 0.25}),
        (30, {"loss": 0.125, "'=x": 2}),
    ]
    assert path.with_name("log.1.csv").read_bytes() == text.encode()


@pytest.mark.parametrize("when", ["before a resume", "during the run"])
def test_a_users_column_stays_and_rounded_values_are_restored(path, when):
    def save(step=2):
        if step == 2:
            path.write_text("step;loss;my notes\n1;0,333;a, b\n2;0,667;\n")

    rows = {step: {"loss": step / 3} for step in (1, 2, 3)}
    if when == "during the run":
        call(CSV(path), rows, after_each=save)
    else:
        save()
        call(CSV(path), rows, name="a", resumed=2)
    assert list(csv.reader(path.read_text().splitlines())) == [
        ["step", "loss", "my notes"],
        ["1", str(1 / 3), "a, b"],
        ["2", str(2 / 3), ""],
        ["3", "1.0", ""],
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"x,y\n1,2\n", "'x,y', has no column 'step'"),
        (b"\x89PNG\r\n", "not UTF-8"),
        ("step,loss\n1,2\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_a_file_that_is_no_log_is_left_alone(path, content, words):
    path.write_bytes(content)
    with pytest.raises(FileExistsError, match=f"log.csv is not a log.*{words}"):
        run(callbacks=[CSV(path)])
    assert files_in(path.parent) == {"log.csv": content}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"step,loss\n1,2\nmean,2\n", "line 3: the step 'mean'"),
        (b"step;loss\n1.000;2\n", "line 2: the step '1.000'"),
        (b"step,loss\n1.5,2\n", "line 2: the step '1.5'"),
        (b"step,loss\n1,2\n\n1,3\n", "line 4: the step '1' came before"),
        (b"step,loss,loss\n1,2,3\n", "two columns named 'loss'"),
    ],
)
def test_an_unclear_log_is_not_continued_but_a_new_run_sets_it_aside(path, content, words):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=words):
        call(CSV(path), losses(2000), first=1000)
    assert files_in(path.parent) == {"log.csv": content}
    call(CSV(path), WHOLE)
    assert (in_csv(path), path.with_name("log.1.csv").read_bytes()) == (WHOLE, content)
