"""How much memory this process takes, in bytes."""

import ctypes
import platform
import re
import resource
import sys
from pathlib import Path

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class Gauge:
    def __init__(self):
        self.start = self.highest = peak_bytes()
        self.settled = None

    def peak(self):
        """The most that has been added since the start, by the compiler too."""
        self.highest = max(self.highest, peak_bytes())
        return self.highest - self.start

    def settle(self):
        """On its first call, hands freed memory back and starts to count `working` memory."""
        if self.settled is None and _HAS_GLIBC:
            self.peak()
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            self.settled = peak_bytes()

    def working(self):
        """The most that has been added since `settle`, or None where that cannot be told."""
        return None if self.settled is None else peak_bytes() - self.settled
