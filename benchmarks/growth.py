"""Time and peak memory of the commands at ten times the input, and on one very large image.

python -m benchmarks.growth

The images are generated. It needs Linux or macOS.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.tables import markdown
from jax_anomaly.data import synthetic


def measure(*args: object) -> tuple[float, float]:
    """One command's seconds and peak gigabytes."""
    started, command = time.perf_counter(), [sys.executable, "-m", "jax_anomaly", *map(str, args)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return round(time.perf_counter() - started, 1), round(usage.ru_maxrss * unit / 1e9, 2)


def generate(folder: Path, count: int) -> Path:
    for name, content in synthetic.dataset_files(count, 60, count // 6, size=96):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def main() -> None:
    rows, steps = [], "--set=train.steps=200"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # The first round fills the compilation cache, so that the others compare like with like.
        for count in (60, 1000, 10_000):
            data, run = generate(scratch / f"data{count}", count), scratch / f"run{count}"
            for command in (
                ("train", data, "--workdir", run, steps),
                ("evaluate", run),
                ("predict", run, data / "train", "--out", scratch / f"out{count}"),
            ):
                rows.append([command[0], f"{count:,} images", *map(str, measure(*command))])
        with (run / "training_log.csv").open() as log:
            wait = np.mean([float(row["input_wait"]) for row in csv.DictReader(log)])

        tiled = scratch / "tiled"
        measure("train", scratch / "data60", "--workdir", tiled, steps, "--set=data.tile=true")
        washer, _ = synthetic.washer(np.random.default_rng(0), "rust", 100)
        Image.fromarray(np.tile(washer, (80, 80, 1))).save(scratch / "large.png")
        figures = measure("predict", tiled, scratch / "large.png", "--out", scratch / "large")
        rows.append(["predict, tiled", "8,000 x 8,000 RGB", *map(str, figures)])
    print(markdown(["command", "input", "seconds", "peak GB"], rows[3:]))
    print(f"Training on 10,000 images waited for input {wait:.2%} of the time.")


if __name__ == "__main__":
    main()
