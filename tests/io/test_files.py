"""Paths, permissions, and saves that fail or are killed."""

import os
import signal
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import lampjax as lj

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


def save_weights(path, x):
    lj.io.save(path, {"w": x})


either = pytest.mark.parametrize("save", [save_weights, lj.io.save_raw])
X = np.ones(3, "float32")


@pytest.mark.parametrize("name", ["重み 🙂.safetensors", "-x", "w" * 255])
@pytest.mark.parametrize("form", [str, os.fsencode, lambda path: path])
def test_any_path(tmp_path, name, form):
    save_weights(form(tmp_path / name), X)
    assert list(lj.io.load(form(tmp_path / name))) == ["w"]
    assert os.listdir(tmp_path) == [name]


@posix
@either
def test_links_and_permissions_are_kept(tmp_path, save):
    real, link, plain = tmp_path / "real", tmp_path / "link", tmp_path / "plain"
    link.symlink_to("real")
    save(link, X)
    plain.touch()
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    before = real.read_bytes()
    save(link, 2 * X)
    assert link.is_symlink() and real.read_bytes() != before
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


@posix
@either
def test_only_a_regular_file_is_replaced(tmp_path, save):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        save(tmp_path / "pipe", X)
    with pytest.raises(IsADirectoryError):
        save(tmp_path, X)
    with pytest.raises(FileNotFoundError, match="missing/w'"):
        save(tmp_path / "missing" / "w", X)
    with pytest.raises(TypeError, match="expected a path"):
        save(X, tmp_path / "w")
    assert os.listdir(tmp_path) == ["pipe"]


@posix
@either
def test_running_out_of_space_leaves_the_old_file(tmp_path, save):
    import resource

    path = tmp_path / "w"
    save(path, X)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            save(path, np.ones(2 * 10**7, "uint8"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(path)
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["w"]


def test_a_reader_during_saves_gets_one_whole_version(tmp_path):
    path, done = tmp_path / "w", threading.Event()
    versions = [lj.Registry({"w": np.full(n, n, "float32")}) for n in (10, 5000)]
    lj.io.save(path, versions[0])

    def write():
        while not done.is_set():
            for params in versions:
                lj.io.save(path, params)

    (writer := threading.Thread(target=write)).start()
    try:
        assert all(lj.io.load(path) in versions for _ in range(300))
    finally:
        done.set()
        writer.join()


SAVE_FOREVER = """
import sys, numpy as np, lampjax as lj
params = lj.Registry({"w": np.full(10**7, 2, "float32")})
while True:
    lj.io.save(sys.argv[1], params)
"""


@posix
def test_a_save_killed_midway_leaves_a_whole_file(tmp_path):
    path = tmp_path / "w"
    save_weights(path, X)

    def writing():
        return any(len(names) > 1 for _, _, names in os.walk(tmp_path))

    with subprocess.Popen([sys.executable, "-c", SAVE_FOREVER, path]) as child:
        while child.poll() is None and not writing():
            time.sleep(0.001)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    w = lj.io.load(path)["w"].numpy()
    assert np.array_equal(w, X) or np.array_equal(w, np.full(10**7, 2))
