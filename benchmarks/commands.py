"""Seconds for every method and command, on a small input and on one ten times as large.

    python -m benchmarks.commands [--images 60] [--methods anoddpm pca] [--only-methods]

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


def others(at: Path, runs: list[Path], count: int) -> dict[str, tuple]:
    """The other commands by title, on the data in `at`. The first run must be AnoDDPM's."""
    data, run, stack = at / "data", runs[0], at / "stack.npy"
    np.save(stack, np.random.default_rng(0).poisson(9, (count, 256, 256)).astype("u2"))
    return {
        "check": ("check", data),
        "preview": ("preview", data, "--method=anoddpm", "--out", at / "preview"),
        "calibrate": ("calibrate", run),
        "sweep threshold": ("sweep", run, "threshold"),
        "sweep postprocess": ("sweep", run, "postprocess"),
        "sweep depth": ("sweep", run, "depth", "--values", 50, 100),
        "sweep period": ("sweep", run, "period", "--values", 4, 8, "--steps", 0),
        "sample": ("sample", run, "--out", at / "samples", "--count", count // 6, "--steps", 20),
        "animate": ("animate", run, data / "train/good/000.png", "--out", at / "animated"),
        "compare": ("compare", run, runs[-1], "--out", at / "compared"),
        "export .bin": ("export", run, "--out", at / "scorer.bin"),
        "export .onnx": ("export", run, "--out", at / "scorer.onnx"),
        "update": ("update", run, "--good", data / "test/good", "--bad", data / "test/rust"),
        "update --undo": ("update", run, "--undo"),
        "prepare": ("prepare", data, "--out", at / "prepared"),
        "bin": ("bin", stack, "--out", at / "binned.npy", SHORT),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--methods", nargs="+", default=list(methods.REGISTRY))
    parser.add_argument("--only-methods", action="store_true", help="skip the other commands")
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
            for title, command in () if args.only_methods else others(at, runs, count).items():
                by_command[title].append(str(measure(*command)[0]))
    rows = [
        [name, *("{}, {}".format(*pair) for pair in own.values())]
        for name, own in by_method.items()
    ]
    print(markdown(["method", "train", "evaluate", "predict", "model.predict"], rows))
    sizes = [f"{args.images} images", f"{10 * args.images} images"]
    print(markdown(["command", *sizes], [[name, *pair] for name, pair in by_command.items()]))


if __name__ == "__main__":
    main()
