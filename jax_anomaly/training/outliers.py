"""The supposedly normal images that do not look it: a list, pictures and a report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_anomaly.data.samples import Sample
from jax_anomaly.detection.calibration import NormalImages, score_normal, scores_of
from jax_anomaly.detection.detector import Detector, Scored
from jax_anomaly.detection.latents import Coder
from jax_anomaly.inference.model import Model
from jax_anomaly.metrics.outliers import outlying
from jax_anomaly.rendering import html, panels, results
from jax_anomaly.run import detectors
from jax_anomaly.run.folder import Run
from jax_anomaly.runtime import hosts, progress
from jax_anomaly.runtime.encoding import as_path_cell, csv_bytes, png_bytes, printable

_PICTURED, _ROW = 48, 8
_SEARCHED = 512  # training images, slices or tiles, for a method that does not search by itself


def report(
    model: Model,
    trained: NormalImages,
    validation: NormalImages,
    held_out: bool,
    tiles_per_file: float,
) -> None:
    """Write `outliers/` in the run folder, if there are any. A robust method always does.

    `held_out` says that the validation images come from the same folder as the `trained` ones.
    """
    method, calibration = model.detector.settings.method, detectors.load_calibration(model.run)
    cutoff = method.robust.cutoff(model.config, model.params) if method.robust else None
    if cutoff is not None:
        _report_by_cutoff(model, cutoff, trained, validation if held_out else NormalImages((), ()))
        return
    found = dict(calibration.left_out) if calibration else {}
    if method.left_out:
        chosen = trained.at(np.flatnonzero(method.left_out(model.params)))
        found |= _scores(model.detector, chosen)
    elif model.thresholds.image is not None:
        first = np.arange(len(trained.samples))[: math.ceil(_SEARCHED / tiles_per_file)]
        scores = _scores(model.detector, trained.at(first))
        values = np.array(list(scores.values()))
        odd = outlying(values) & (values > model.thresholds.image)
        found |= {name: scores[name] for name, flag in zip(scores, odd, strict=True) if flag}
    every = NormalImages(
        [*trained.samples, *validation.samples], [*trained.digests, *validation.digests]
    )
    known = {sample.name: index for index, sample in enumerate(every.samples)}
    names = sorted(found.keys() & known.keys(), key=lambda name: (-found[name], name))
    if not names and not hosts.leader((model.run.path / "outliers").exists):
        return

    def panel(scored: Scored) -> np.ndarray:
        cells = results.cells(
            model.detector, model.thresholds, scored, scored.map > model.thresholds.pixel
        )
        return panels.row({k: v for k, v in cells.items() if k.startswith(("input", "heat"))})

    shown = every.at(np.array([known[name] for name in names[:12]]))
    rows = hosts.in_order(hosts.each(lambda: [*map(panel, score_normal(model.detector, shown))]))
    picture = panels.column(rows or [np.zeros((1, 1, 3), np.uint8)])
    _write(model.run, {name: found[name] for name in names}, len(known), picture, cutoff=None)


def _report_by_cutoff(
    model: Model, cutoff: float, trained: NormalImages, held: NormalImages
) -> None:
    from jax_anomaly.rendering import charts

    robust = model.detector.settings.method.robust
    detector, _ = detectors.load_detector(model.run, robust and robust.ranking)
    own, others = (np.array([*_scores(detector, part).values()]) for part in (trained, held))
    if len(others) > 2:  # the network fits what it was trained on more closely
        others *= min(np.median(own) / max(np.median(others), 1e-12), 1)
    samples, scores = [*trained.samples, *held.samples], np.concatenate([own, others])
    order = np.argsort(-scores, kind="stable").tolist()
    found = [index for index in order if scores[index] > cutoff]
    grid = cutoff * 2 ** np.linspace(-1, 1.5, 21)
    counts = (scores[None] > grid[:, None]).sum(1)
    table = csv_bytes(["lambda", "outliers"], zip(grid, counts, strict=True))
    model.run.write_bytes("outliers/counts.csv", table)
    _write(
        model.run,
        {samples[index].name: float(scores[index]) for index in found},
        len(samples),
        _split_picture(detector, [samples[index] for index in (found or order)[:_PICTURED]]),
        cutoff=cutoff,
        chart=html.uri("svg+xml", charts.counts("λ", "outliers", grid, counts, cutoff)),
    )


def _write(
    run: Run,
    found: dict[str, float],
    count: int,
    picture: np.ndarray,
    cutoff: float | None,
    chart: str = "",
) -> None:
    listed = [{"path": name, "score": score} for name, score in found.items()]
    record: dict[str, Any] = {"cutoff": cutoff, "images": count, "outliers": listed}
    run.write("outliers/outliers.json", record)
    rows = ([as_path_cell(name), score] for name, score in found.items())
    run.write_bytes("outliers/outliers.csv", csv_bytes(["path", "score"], rows))
    run.write_bytes("outliers/outliers.png", png_bytes(picture))
    values = {"run": run.path.name, "summary": {"synthetic": False}, "chart": chart, **record}
    run.write_bytes(
        "outliers/report.html", html.render("outliers.html", picture=html.webp(picture), **values)
    )
    such_as = f", such as {', '.join(list(found)[:3])}" if found else ""
    where = run.path / "outliers/report.html"
    progress.note(
        printable(f"{len(found)} of {count} normal images are outliers{such_as}: {where}")
    )
    hosts.gather(None)


def _scores(detector: Detector, images: NormalImages) -> dict[str, float]:
    scores = scores_of(detector, images, "finding outliers").tolist()
    return {sample.name: score for sample, score in zip(images.samples, scores, strict=True)}


def _split_picture(detector: Detector, samples: Sequence[Sample]) -> np.ndarray:
    images = np.stack([detector.input_format.centre(sample) for sample in samples])
    regular, sparse = Coder(detector).split(images)
    sparse /= np.abs(sparse).max((1, 2, 3), keepdims=True) + 1e-9
    rows: dict[str, Any] = {}
    for start in range(0, len(images), _ROW):
        part, title = slice(start, start + _ROW), f"{start + 1} to {min(start + _ROW, len(images))}"
        rows |= {title: images[part], f"{title}: L": regular[part], f"{title}: S": sparse[part]}
    return panels.grid(rows)
