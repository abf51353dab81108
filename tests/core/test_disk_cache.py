"""The cache of compiled programs, in new processes whose cache folder is a temporary one."""

import os
import subprocess
import sys

import pytest

from lampjax.core import disk_cache

# Only the cache's own module is imported, and every program is worth keeping.
START = f"""
import importlib.util, os, sys, jax
spec = importlib.util.spec_from_file_location("disk_cache", {disk_cache.__file__!r})
spec.loader.exec_module(cache := importlib.util.module_from_spec(spec))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
cache.keep_programs_on_disk()
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))

def run(factor=3.0):
    hits.clear()
    jax.clear_caches()
    assert float(jax.jit(lambda x: factor * x)(2.0)) == 2 * factor
    return "hit" if any(hits) else "miss"
"""


def started(home, code, **variables):
    environment = os.environ | {"XDG_CACHE_HOME": str(home), "JAX_ENABLE_COMPILATION_CACHE": "1"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-W", "error::UserWarning", "-c", START + code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment | variables, **pipes)


def output_of(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "cache" not in errors
    return out.split()


@pytest.mark.long
def test_damage_and_a_full_disk_cost_only_time(tmp_path):
    code = """
import glob, resource, signal
print(run(), run(), run(4.0))
for damage in (lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:99] + b"?" + x[100:]):
    for path in glob.glob(jax.config.jax_compilation_cache_dir + "/*lambda*"):
        with open(path, "r+b") as file:
            content = damage(file.read())
            file.seek(0), file.truncate(), file.write(content)
    print(run(), run())
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
print(run(5.0), run(5.0))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
print(run(5.0), run(5.0), run())
"""
    expected = "miss hit miss " + "miss hit " * 3 + "miss miss miss hit hit"
    assert output_of(started(tmp_path, code)) == expected.split()
    assert {x.stat().st_mode & 0o777 for x in tmp_path.rglob("*") if x.is_dir()} == {0o700}


@pytest.mark.long
def test_two_processes_share_it_and_a_folder_of_the_users_own_takes_over(tmp_path):
    code = "[run(float(i)) for i in range(2, 8)]; print('done')"
    assert [*map(output_of, [started(tmp_path, code) for _ in range(2)])] == [["done"]] * 2
    code = f"""
print(run())
jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "own")!r})
print(run())  # It is not in their folder. JAX has its own options back from the next program on.
print(run(9.0), run(9.0), jax.config.jax_persistent_cache_enable_xla_caches != "none")
"""
    assert output_of(started(tmp_path, code)) == ["hit", "miss", "miss", "hit", "True"]


@pytest.mark.parametrize("problem", ["turned off", "set up", "shared", "not a folder"])
def test_it_stays_out_of_the_way(problem, tmp_path, monkeypatch):
    values = {"jax_enable_compilation_cache": problem != "turned off"}
    values["jax_compilation_cache_dir"] = "theirs" if problem == "set up" else None
    monkeypatch.setattr(type(disk_cache.jax.config), "values", values)
    monkeypatch.setattr(disk_cache._CacheManager, "start", lambda self: pytest.fail("it started"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if problem == "shared":
        (tmp_path / "lampjax").mkdir()
        (tmp_path / "lampjax").chmod(0o777)
    elif problem == "not a folder":
        (tmp_path / "lampjax").touch()
    disk_cache.keep_programs_on_disk()
    assert not [*tmp_path.glob("*/*")]


def test_the_programs_that_were_used_longest_ago_go_first(tmp_path):
    for age in range(6):
        file = tmp_path / f"programs-{age % 2}" / f"{age}-cache"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(bytes(10))
        os.utime(file, (1000 - age if age < 5 else 2000, 1000 - age))
    for limits, left in (((45, 9), "0125"), ((99, 2), "05")):
        disk_cache.trim(tmp_path, *limits)
        assert sorted(x.name[0] for x in tmp_path.glob("*/*")) == [*left]


def test_the_tests_leave_the_users_cache_alone():
    assert not disk_cache.jax.config.jax_enable_compilation_cache
    assert os.environ["JAX_ENABLE_COMPILATION_CACHE"] == "false"
