"""Trains for one shuffled epoch on a mapped 4 GB file, and reports the memory that it allocates.

Run it on Linux with `python -m benchmarks.mapped`. It fails if the peak reaches 1 GB.
"""

import argparse
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jax
import numpy as np
import optax

import lampjax as lj
from lampjax import nn

FEATURES, CLASSES, BLOCK = 1024, 10, 4096


def allocated() -> int:
    """Bytes of memory that no file backs. Mapped pages are cache that the kernel can take back."""
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", status)))


def write_data(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    with (folder / "x").open("wb") as inputs, (folder / "y").open("wb") as labels:
        for start in range(0, rows, BLOCK):
            x = rng.random((min(BLOCK, rows - start), FEATURES), np.float32) - 0.5
            inputs.write(x.data)
            labels.write(x[:, :CLASSES].argmax(1).astype("int32").data)


def train(folder: Path) -> lj.History:
    x = lj.io.load_mapped(folder / "x", "float32", (-1, FEATURES))
    y = lj.io.load_mapped(folder / "y", "int32", -1)
    model = nn.MLP([FEATURES, 32, CLASSES])
    trainer = lj.Trainer(lambda p, x, y: lj.softmax_cross_entropy(model(p, x), y), optax.adam(1e-3))
    state = trainer.init(model.init(jax.random.key(0)), jax.random.key(1))
    return trainer.fit(state, lj.data.Batches((x, y), size=256, shuffle=True), progress=False)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0, help="the size of the file")
    parser.add_argument("--folder", help="where to put the file for the length of the run")
    options = parser.parse_args()
    rows = int(options.gigabytes * 2**30) // (4 * FEATURES)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, ThreadPoolExecutor() as pool:
        write_data(Path(folder), rows)
        start, before = time.perf_counter(), allocated()
        training, peak = pool.submit(train, Path(folder)), before
        while wait([training], timeout=0.002).not_done:
            peak = max(peak, allocated())
        losses, seconds = training.result().steps["loss"], time.perf_counter() - start
    print(f"file: {rows * 4 * FEATURES / 1e9:.2f} GB, {rows} examples")
    print(f"{len(losses)} steps in {seconds:.0f} s, loss {losses[0]:.2f} to {losses[-1]:.2f}")
    print(f"allocated: {before / 1e9:.2f} GB before training, {peak / 1e9:.2f} GB at the peak")
    if peak >= 1e9:
        sys.exit("The peak is not under 1 GB.")


if __name__ == "__main__":
    main()
