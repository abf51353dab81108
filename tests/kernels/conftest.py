import jax
import pytest

from lampjax.kernels.native import library

_without_native = jax.make_user_context(False)


@pytest.fixture
def jax_forms(monkeypatch):
    """As on a machine without the native kernels. What is traced meanwhile has its own caches."""
    monkeypatch.setattr(library, "status", lambda: library.LibraryStatus(None, "a test says so"))
    with _without_native(True):
        yield


@pytest.fixture(params=["native", "jax"])
def both_forms(request):
    if request.param == "jax":
        request.getfixturevalue("jax_forms")
