"""Settings shared by the tests and the doctests."""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

# Tracing makes millions of small objects. By default, collecting takes a quarter of the time.
gc.set_threshold(100_000, 20, 100)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Neither the tests nor the programs that they start touch the user's cache of compiled programs.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
os.environ["LAMPJAX_NOTICES"] = "0"
# The tests spend their time compiling. Set this to 0 to run them on fully optimised code.
if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1":
    jax.config.update("jax_disable_most_optimizations", True)
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower code generator.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
jax.config.update("jax_num_cpu_devices", 4)
# Accelerators multiply float32 matrices at lower precision unless told otherwise.
jax.config.update("jax_default_matmul_precision", "highest")

import lampjax as lj  # noqa: E402  (the device count must be set first)
from lampjax.core import devices  # noqa: E402
from lampjax.core.context import Gpu  # noqa: E402
from lampjax.train import programs  # noqa: E402

DETERMINISTIC = "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def pytest_configure(config):
    if DETERMINISTIC:
        config.addinivalue_line(
            "filterwarnings", "ignore:lampjax will not use cuDNN:RuntimeWarning"
        )


def pytest_runtest_setup(item):
    if DETERMINISTIC and item.get_closest_marker("cudnn"):
        pytest.skip("cuDNN's attention fails its check under the deterministic flag")
    is_slow = item.get_closest_marker("slow") or item.get_closest_marker("long")
    if is_slow and not item.config.getoption("--slow"):
        pytest.skip("it runs with --slow")
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("it is about the code for CPUs")


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, lj=lj, nn=lj.nn, np=np, optax=optax)


@pytest.fixture(autouse=True)
def _no_programs_of_other_tests():
    programs.shared_cache.clear()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The Trainer and generation work as on a GPU. Without one, only cuDNN is left out."""
    if devices.local_gpu() is None:
        monkeypatch.setattr(devices, "gpu_among", lambda given: Gpu(0) if list(given) else None)
        monkeypatch.setattr(devices, "local_gpu", lambda: Gpu(0))


@pytest.fixture
def compilations():
    """A list that gains the name of each program that XLA compiles."""
    names = []
    lj.kernel_report()  # Loading the native kernels compiles a small test of them, once.

    def note(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
