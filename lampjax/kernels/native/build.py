"""Compiles the kernels. `pip install` runs this file, so it imports nothing else from lampjax.

After changing the source, `pip install ziglang` and run `python lampjax/kernels/native/build.py`.
"""

import concurrent.futures
import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path

SOURCE, BUILT = Path(__file__).with_name("source"), Path(__file__).with_name("built")
FAILURE = BUILT / "failure.txt"
MACHINE = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")
#: For each architecture, each library's compiler flags, from the slowest library to the fastest.
LIBRARIES: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "processor": (),
        "avx2": _AVX2,
        "avx512": (*_AVX2, *_AVX512),
        "avx512bf16": (*_AVX2, *_AVX512, "-mavx512bf16"),
    },
    "aarch64": {"neon": ()},
}
FLAGS = (
    *("-x", "c++", "-std=c++20", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden"),
    *("-fno-math-errno", "-fno-exceptions", "-fno-rtti"),
)
_SYSTEMS = {"linux": "linux-gnu.2.27", "darwin": "macos"}


def path_of(library: str) -> Path:
    """The library's path. Its name has a digest of the source, so a stale build is never loaded."""
    files = sorted(file for file in SOURCE.iterdir() if file.suffix in (".h", ".cc"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files)))
    return BUILT / f"{library}-{digest.hexdigest()[:12]}.so"


def compiler(target: str) -> list[str]:
    return [sys.executable, "-m", "ziglang", "cc", "-target", target, "-s"]


def build() -> bool:
    """Compiles the missing libraries, and returns whether that worked. If not, FAILURE says why."""

    def compile_one(library: str) -> None:
        source = SOURCE / ("processor.cc" if library == "processor" else "kernels.cc")
        draft = BUILT / f"{library}.{os.getpid()}"  # Two installs may build at once.
        options = [*FLAGS, *LIBRARIES[MACHINE][library], "-shared", "-o", str(draft)]
        command = [*compiler(f"{MACHINE}-{_SYSTEMS[sys.platform]}"), *options, str(source)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise OSError(done.stderr.strip())
        draft.replace(path_of(library))

    try:
        BUILT.mkdir(exist_ok=True)
        if MACHINE not in LIBRARIES or sys.platform not in _SYSTEMS:
            raise OSError(f"they are not written for {sys.platform} on {MACHINE}")
        wanted = {path_of(library): library for library in LIBRARIES[MACHINE]}
        for stale in {*BUILT.glob("*.so"), FAILURE} - set(wanted):
            stale.unlink(missing_ok=True)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            list(threads.map(compile_one, (x for path, x in wanted.items() if not path.exists())))
    except OSError as error:
        FAILURE.write_text(str(error), encoding="utf-8")
    return not FAILURE.exists()


if __name__ == "__main__":
    sys.exit(0 if build() else FAILURE.read_text(encoding="utf-8"))
