"""Seconds for every method and command, on a small input and on one ten times as large.

    python -m benchmarks.commands [--images 60]

The images are generated, and training is cut to 100 steps. Each command is a process of its own,
with its start-up. The small input goes first and so pays for compiling. It needs Linux or macOS.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import jax_anomaly as ja
from benchmarks.growth import generate, measure
from benchmarks.tables import markdown
from jax_anomaly import methods

SHORT = "--set=train.steps=100"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--methods", nargs="+", default=list(methods.REGISTRY))
    args = parser.parse_args()
    by_method, by_command = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/cache"
        for count in (args.images, 10 * args.images):
            at = Path(scratch, str(count))
            data, runs = generate(at / "data", count), [at / name for name in args.methods]
            for run in runs:
                for command in (
                    ("train", data, "--workdir", run, "--method", run.name, SHORT),
                    ("evaluate", run),
                    ("predict", run, data / "train", "--out", at / "predicted"),
                ):
                    by_method[run.name][command[0]].append(measure(*command)[0])
                model = ja.load(run)
                model.predict(data / "train/good/000.png")
                started = time.perf_counter()
                model.predict(data / "train")
                by_method[run.name]["Python"].append(round(time.perf_counter() - started, 2))
            np.save(
                at / "stack.npy",
                np.random.default_rng(0).poisson(9, (count, 256, 256)).astype("u2"),
            )
            for command in (
                ("check", data),
                ("preview", data, "--out", at / "preview"),
                ("calibrate", runs[0]),
                ("sweep", runs[0], "threshold"),
                ("sample", runs[0], "--out", at / "samples", "--count", count // 6, "--steps", 20),
                ("compare", runs[0], runs[-1], "--out", at / "compared"),
                ("export", runs[0], "--out", at / "scorer.bin"),
                ("prepare", data, "--out", at / "prepared"),
                ("bin", at / "stack.npy", "--out", at / "binned.npy", SHORT),
            ):
                by_command[command[0]].append(str(measure(*command)[0]))
    rows = [
        [name, *("{}, {}".format(*pair) for pair in own.values())]
        for name, own in by_method.items()
    ]
    print(markdown(["method", "train", "evaluate", "predict", "model.predict"], rows))
    sizes = [f"{args.images} images", f"{10 * args.images} images"]
    print(markdown(["command", *sizes], [[name, *pair] for name, pair in by_command.items()]))


if __name__ == "__main__":
    main()
