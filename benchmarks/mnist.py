"""The published MNIST protocols.

    python -m benchmarks.mnist alocc|rdae|denoise|embedding|pca mnist.npz

Each trains through `ja.train` in a temporary folder. Times are of that whole call.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import jax_anomaly as ja
from benchmarks.tables import markdown
from jax_anomaly.config import dotted
from jax_anomaly.data import layouts
from jax_anomaly.data.preprocess import InputFormat
from jax_anomaly.methods import pca
from jax_anomaly.metrics import Curve
from jax_anomaly.runtime.sharding import DataParallel
from jax_anomaly.settings import Settings
from jax_anomaly.training.loader import Loader
from jax_anomaly.training.store import Store

CONFIGS = Path(__file__).parents[1] / "configs"
SHARES = (0.1, 0.2, 0.3, 0.4, 0.5)
SCORES = ("drx", "combined", "error")  # of ALOCC, beside its default
TrainFn = Callable[..., tuple[Any, float]]


def alocc(path: str, train: TrainFn) -> None:
    """F1 counts normal as positive, as the paper does, at the run's own label-free threshold."""
    digits, rng = np.load(path), np.random.default_rng(0)
    images, labels, rows, f1s = digits["x_test"], digits["y_test"], [], []
    for digit in range(10):
        chosen, odd = {"data.normal_label": digit}, labels != digit
        model, seconds = train(path, CONFIGS / "mnist_alocc.py", chosen)
        others = [ja.load(model.run.path, {"score.by": by}) for by in SCORES]
        linear, _ = train(path, {"method": "pca"}, chosen, own=False)
        others += [linear, ja.load(linear.run.path, {"score.by": "error"})]
        found = [one.predict(images) for one in (model, *others)]
        aurocs = [roc_auc_score(odd, one.score) for one in found]
        rows.append([digit, *aurocs, model.checkpoint.step, round(seconds)])
        normal, outliers = np.flatnonzero(~odd), rng.permutation(np.flatnonzero(odd))
        mixes = [[*normal, *outliers[: round(len(normal) * s / (1 - s))]] for s in SHARES]
        passed = [~found[0].anomalous, ~found[1].anomalous, np.ones_like(odd)]
        f1s.append([[f1_score(~odd[mix], verdicts[mix]) for mix in mixes] for verdicts in passed])
    rows.append(["mean", *np.mean([row[1:-2] for row in rows], 0), None, None])
    scores = ["default", *SCORES, "PCA", "PCA's error"]
    print(markdown(["digit", *scores, "steps", "seconds"], rows))
    named = zip([*scores[:2], "all normal"], np.mean(f1s, 0), strict=True)
    print(markdown(["outliers", *(f"{s:.0%}" for s in SHARES)], [[n, *f1] for n, f1 in named]))


def rdae(path: str, train: TrainFn) -> None:
    """4,859 of one digit and 265 others, fitted and scored together; an outlier has an S."""
    digits, rows = np.load(path), []

    def mixed(digit: int, others: int = 265) -> tuple[np.ndarray, np.ndarray]:
        x, usual = digits["x_train"], digits["y_train"] == digit
        parts = x[usual][:4859], np.random.default_rng(1).permutation(x[~usual])[:others]
        return np.concatenate(parts), np.arange(4859 + others) >= 4859

    def row(
        name: str, digit: int, config: Any, shrinkage: float | None, others: int = 265
    ) -> list[Any]:
        images, odd = mixed(digit, others)
        model, seconds = train(images, config, {"model.shrinkage": shrinkage})
        record = json.loads((model.run.path / "outliers/outliers.json").read_text())
        listed = {one["path"] for one in record["outliers"]}
        flagged = [f"array[{index}]" in listed for index in range(len(odd))]
        how = "label-free" if shrinkage is None else "given"
        f1 = f1_score(odd, flagged)
        return [name, digit, how, record["cutoff"], len(listed), f1, round(seconds)]

    rows += [row("default", digit, {"method": "rdae"}, None) for digit in range(10)]
    rows += [row("default", 4, {"method": "rdae"}, round(rows[4][3] * k, 3)) for k in (0.8, 1.25)]
    rows.append(row("784-400-200", 4, CONFIGS / "mnist_rdae.py", None))
    rows += [row(f"default, {n} others", 4, {"method": "rdae"}, None, n) for n in (50, 850)]
    images, odd = mixed(4)
    flat = images.reshape(len(odd), -1)
    forest = Curve.exact(-IsolationForest(random_state=0).fit(flat).score_samples(flat), odd)
    rows.append(["isolation forest", 4, "best threshold", None, None, forest.best_f1()[0], None])
    print(markdown(["network", "digit", "λ is", "λ", "outliers", "F1", "seconds"], rows))


def denoise(path: str, train: TrainFn) -> None:
    """The paper's corruption: some pixels of each digit are turned to the opposite extreme."""
    clean, rows = np.load(path)["x_train"][:5124], []
    for share in (0.05, 0.1, 0.3):
        hit = np.random.default_rng(0).random(clean.shape) < share
        noisy = np.where(hit, np.where(clean > 127, 0, 255), clean).astype(np.uint8)
        model, seconds = train(noisy, {"method": "rdae"}, {"model.penalty": "l1"})
        regular = (model.split(noisy)[0][..., 0] + 1) * 127.5
        before, after = (
            10 * np.log10(255**2 / np.mean((x - 1.0 * clean) ** 2)) for x in (noisy, regular)
        )
        rows.append([f"{share:.0%}", before, after, after - before, round(seconds)])
    print(markdown(["pixels hit", "input, dB", "L, dB", "gain", "seconds"], rows))


def embedding(path: str, train: TrainFn) -> None:
    digits, rows = np.load(path), []
    for method in ("pca", "ppca", "vae"):
        chosen = {"method": method}
        model, seconds = train(path, CONFIGS / "mnist_embedding.py", chosen, own=method == "vae")
        known, codes = model.encode(digits["x_train"]), model.encode(digits["x_test"])
        accuracy = (
            KNeighborsClassifier(15).fit(known, digits["y_train"]).score(codes, digits["y_test"])
        )
        error = np.mean(((model.decode(codes)[..., 0] + 1) / 2 - digits["x_test"] / 255) ** 2)
        rows.append([method, accuracy, f"{error:.4f}", round(seconds)])
    print(markdown(["method", "15-NN accuracy", "test MSE", "seconds"], rows))


def pca_speed(path: str, train: TrainFn) -> None:
    """The best of five. In the first two rows both sides start from float32 digits in memory."""
    images, config = np.load(path)["x_train"], Settings.resolve({"method": "pca"}).config
    scaled = images[..., None] / np.float32(127.5) - 1

    def best(fn: Callable[[], Any]) -> float:
        times = []
        for _ in range(5):
            time.sleep(0.5)  # until the other side's threads stop spinning
            started = time.perf_counter()
            fn()
            times.append(time.perf_counter() - started)
        return min(times)

    with closing(Store((28, 28))) as store:
        devices = DataParallel(config.train.batch_size)
        samples = layouts.open_dataset(images).train
        loader = Loader(store, InputFormat((28, 28), 1), samples, 0, devices)
        loader.split(np.arange(len(samples)), np.arange(1), np.arange(len(samples)))
        stored = loader.in_order()
        held = list(stored.batches())
        in_memory, key = stored._replace(batches=lambda: iter(held)), jax.random.key(0)
        cases = {
            "scikit-learn": lambda: PCA(32).fit(scaled.reshape(len(scaled), -1)),
            "our fit": lambda: pca.fit(key, config, in_memory),
            "our fit, streamed from disk": lambda: pca.fit(key, config, stored),
            "ja.train: also reading, saving, calibrating": lambda: train(images, config, {}),
        }
        print(markdown(["", "seconds"], [[name, best(fn)] for name, fn in cases.items()]))


def main() -> None:
    protocols = {fn.__name__: fn for fn in (alocc, rdae, denoise, embedding)} | {"pca": pca_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocol", choices=protocols)
    parser.add_argument("data")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:

        def train(data: Any, config: Any, changes: Any, own: bool = True) -> tuple[Any, float]:
            changes, started = (
                changes | dotted.parse(args.set if own else ()),
                time.perf_counter(),
            )
            model = ja.train(data, tempfile.mkdtemp(dir=scratch), config=config, overrides=changes)
            return model, time.perf_counter() - started

        protocols[args.protocol](args.data, train)


if __name__ == "__main__":
    main()
