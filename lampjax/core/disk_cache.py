"""Turns on JAX's cache of compiled programs in a folder of lampjax's, and maintains that folder.

JAX itself reads and writes the files. This module fills three gaps:

- JAX's key for a program leaves out the processor, so each kind of processor gets its own folder.
- JAX never replaces a damaged file, and warns about it in every run. Such a file is deleted here.
- JAX's limit on the size reads the whole folder at each write, under a lock between processes. So
  that limit is left off, and the folder is trimmed here from time to time.
"""

import contextlib
import hashlib
import os
import platform
import re
import time
import warnings
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

_MOST_BYTES, _MOST_PROGRAMS = 2**30, 4000
_SECONDS_BETWEEN_TRIMS = 30
_FOLDER = "jax_compilation_cache_dir"
#: The JAX options that are set along with the folder, each as (JAX's default, lampjax's value).
_OPTIONS = {
    # Most of a script's compile time goes on programs that each take less than a second.
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.05),
    # Turn off XLA's own caches in the folder, which make compilation fail when the disk is full.
    "jax_persistent_cache_enable_xla_caches": ("xla_gpu_per_fusion_autotune_cache_dir", "none"),
}
_CACHE_WARNING = re.compile(
    r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"
)


def keep_programs_on_disk() -> None:
    """Turns the cache on, unless the user has set it up or turned it off, or it is not private."""
    settings = jax.config.values
    if settings[_FOLDER] is not None or not settings["jax_enable_compilation_cache"]:
        return
    with contextlib.suppress(OSError, RuntimeError):  # The user may have no home folder.
        home = Path(os.environ.get("XDG_CACHE_HOME", ""))
        root = (home if home.is_absolute() else Path.home() / ".cache") / "lampjax"
        folder = root / f"programs-{_processor()}"
        if _is_made_private(root) and _is_made_private(folder):
            _CacheManager(folder).start()


def _is_made_private(folder: Path) -> bool:
    """Creates `folder` if need be, and tells whether only this user can write to it.

    Anyone who can write a compiled program there can run code in this process.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not hasattr(os, "getuid"):
        return True
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        return False
    if status.st_mode & 0o077:
        folder.chmod(status.st_mode & 0o700)
    return True


def _processor() -> str:
    """A name for this kind of processor and its number of cores.

    The number of cores matters because XLA uses it to split loops across threads.
    """
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            first = iter(lines.readline, "\n")
            kind = [x for x in first if x.startswith(("model", "flags", "Features", "CPU "))]
        cores = len(os.sched_getaffinity(0))
    except OSError:  # Without /proc, use a separate folder for each machine.
        kind, cores = [platform.node()], os.cpu_count() or 1
    return f"{platform.machine()}-{hashlib.sha256(repr((kind, cores)).encode()).hexdigest()[:12]}"


class _CacheManager:
    """Maintains the cache's folder, by listening to the events that JAX reports as it compiles."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_in_use = folder, False
        self._next_trim = 0.0
        self._filter: Any = ("ignore", self, UserWarning, None, 0)

    def start(self) -> None:
        jax.config.update(_FOLDER, str(self._folder))
        for name, (default, ours) in _OPTIONS.items():
            if jax.config.values[name] == default:
                jax.config.update(name, ours)
        self._is_in_use = True
        jax.monitoring.register_scalar_listener(self._before_compiling)
        jax.monitoring.register_event_listener(self._before_writing)

    def _stop(self) -> None:
        self._is_in_use = False
        for name, (default, ours) in (_OPTIONS | {_FOLDER: (None, str(self._folder))}).items():
            if jax.config.values[name] == ours:
                jax.config.update(name, default)
        compilation_cache.reset_cache()

    def _before_compiling(self, event: str, *args: object, **details: object) -> None:
        if not (self._is_in_use and event.endswith("backend_compile_duration")):
            return
        # Stop if the user has chosen another folder, or has started a multi-process run. The
        # processes autotune a program together, and would hang if one process skipped autotuning
        # because of a cache hit.
        if jax.config.values[_FOLDER] != str(self._folder) or jax.distributed.is_initialized():
            self._stop()
        elif warnings.filters[:1] != [self._filter]:
            others = [x for x in warnings.filters if x != self._filter]
            warnings.filters[:] = [self._filter, *others]  # type: ignore[index]

    def match(self, warning: str) -> bool:
        """Whether to hide a warning. `warnings.filters` calls this as it would a regex's `match`.

        It hides JAX's warnings about this cache. They are also the only sign of a damaged file, so
        this deletes the file, and JAX then writes it again.
        """
        if not self._is_in_use or (complaint := _CACHE_WARNING.match(warning)) is None:
            return False
        with contextlib.suppress(OSError):
            action, program = complaint.groups()
            files = [x for x in self._folder.iterdir() if x.name.startswith(f"{program}-")]
            # The warning names only the function, and several cache files may share that name.
            # After a failed read, delete them all. After a failed write, delete only the newest,
            # which is the damaged file.
            for file in files if action == "reading" else sorted(files, key=os.path.getmtime)[-1:]:
                file.unlink(missing_ok=True)
        return True

    def _before_writing(self, event: str, **details: object) -> None:
        is_due = self._is_in_use and time.monotonic() >= self._next_trim
        if is_due and event == "/jax/compilation_cache/cache_misses":
            self._next_trim = time.monotonic() + _SECONDS_BETWEEN_TRIMS
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                # Recreate the folders, in case the user has deleted them.
                self._folder.parent.mkdir(0o700, exist_ok=True)
                self._folder.mkdir(0o700, exist_ok=True)
                trim(self._folder.parent, _MOST_BYTES, _MOST_PROGRAMS)


def trim(root: Path, most_bytes: int, most_programs: int) -> None:
    """Deletes the least recently used programs, of any processor, until both limits are met."""
    files = [(file, file.stat()) for file in root.glob("programs-*/*-cache")]
    files.sort(key=lambda pair: -max(pair[1].st_atime, pair[1].st_mtime))
    total = 0
    for count, (file, status) in enumerate(files, 1):
        total += status.st_size
        if total > most_bytes or count > most_programs:
            file.unlink(missing_ok=True)
