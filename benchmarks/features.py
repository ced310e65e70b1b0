"""`features` beside anomalib's PatchCore, in one run.

    python -m benchmarks.features DATA...

Each case has a process of its own, and its clock starts after the imports. Fitting is from files
to a model; ours also compiles, saves the run and calibrates. Scoring is from files to maps, after
a first batch. The weights should be downloaded already: the parity check at the start does that.
"""

import argparse
import importlib
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import jax_anomaly as ja
from benchmarks.tables import markdown
from jax_anomaly.data import layouts

FAST = Path(__file__).parents[1] / "configs/features_fast.py"
DEFAULT = {"method": "features"}
FIGURES = ("fit", "rate", "image_auroc", "pixel_auroc", "pixel_ap", "false_alarm_rate")


def parity() -> float:
    """The largest difference from transformers' features, over all blocks and two sizes."""
    import torch
    from transformers import Dinov2Model

    from jax_anomaly.methods import pretrained
    from jax_anomaly.networks.dinov2 import DEVIATION, MEAN, DINOv2

    name, worst = "facebook/dinov2-small", 0.0
    theirs = Dinov2Model.from_pretrained(name).eval()
    for size in (280, 518):
        params = pretrained.load(name, 12, size)
        images = np.random.default_rng(0).uniform(-1, 1, (1, size, size, 3)).astype(np.float32)
        given = torch.from_numpy(((images + 1) / 2 - MEAN) / DEVIATION).permute(0, 3, 1, 2)
        with torch.no_grad():
            expected = theirs(given, output_hidden_states=True).hidden_states[1:]
        for a, b in zip(DINOv2.of(params).apply({"params": params}, images), expected, strict=True):
            worst = max(worst, np.abs(np.ravel(a) - b[:, 1:].numpy().ravel()).max())
    return float(worst)


def patchcore(data: str) -> dict[str, Any]:
    return importlib.import_module("benchmarks.patchcore").measure(data)


def ours(data: str, config: Any, few: int | None = None, seed: int = 0) -> dict[str, Any]:
    dataset, train = layouts.open_dataset(data), ja.train
    importlib.import_module("orbax.checkpoint")
    with tempfile.TemporaryDirectory() as scratch:
        if few:
            (normal := Path(scratch, "normal")).mkdir()
            for index in np.random.default_rng(seed).permutation(len(dataset.train))[:few]:
                shutil.copy(dataset.train[index].source, normal)
        started = time.perf_counter()
        model = train(normal if few else data, Path(scratch, "run"), config=config)
        fit = time.perf_counter() - started
        paths = [sample.source for sample in dataset.test]
        model.predict(paths[:8])
        started = time.perf_counter()
        model.predict(paths)
        rate = len(paths) / (time.perf_counter() - started)
        return ja.evaluate(model.run.path, data) | {"fit": fit, "rate": rate}


def alone(fn: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    if not args.no_peer:
        print(f"largest difference from transformers: {alone(parity):.1e}\n")
    cases: dict[str, Any] = {} if args.no_peer else {"PatchCore": (patchcore,)}
    cases |= {"features": (ours, DEFAULT), "features, fast": (ours, FAST)}
    cases |= {f"features, 8 images, draw {seed}": (ours, DEFAULT, 8, seed) for seed in range(3)}
    for data in args.data:
        results = {name: alone(fn, data, *rest) for name, (fn, *rest) in cases.items()}
        rows = [[name, *map(found.get, FIGURES)] for name, found in results.items()]
        print(markdown([Path(data).name, "fit, s", "images/s", *FIGURES[2:]], rows), flush=True)


if __name__ == "__main__":
    main()
