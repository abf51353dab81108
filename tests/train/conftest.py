import signal

import pytest


@pytest.fixture
def ctrl_c_raises():
    """A process that was started in the background ignores the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
