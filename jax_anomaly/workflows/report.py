"""`report.html`: one file that needs nothing else."""

import base64
import io
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from jax_anomaly.data.outputs import png_bytes, printable
from jax_anomaly.metrics import Curve
from jax_anomaly.workflows import figures, pictures, settings
from jax_anomaly.workflows.figures import Row
from jax_anomaly.workflows.model import Model

_SHOWN = 8
_OUTCOMES = {(True, True): "Hits", (True, False): "Misses", (False, True): "False alarms"}


class Gallery:
    """A few images of each outcome. They are chosen by a hash of the name, so not for looks."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.shown: dict[str, list[tuple[int, Row, str]]] = {o: [] for o in _OUTCOMES.values()}

    @classmethod
    def merged(cls, galleries: Sequence["Gallery"]) -> "Gallery":
        whole = cls()
        for gallery in galleries:
            whole.counts += gallery.counts
            for outcome, shown in gallery.shown.items():
                whole.shown[outcome] = sorted(whole.shown[outcome] + shown)[:_SHOWN]
        return whole

    def offer(self, row: Row, draw: Callable[[], np.ndarray]) -> None:
        if outcome := _OUTCOMES.get((row.defective, row.anomalous)):
            self.counts[outcome] += 1
            shown, rank = self.shown[outcome], zlib.crc32(printable(row.path).encode())
            if len(shown) < _SHOWN or rank < shown[-1][0]:
                shown[:] = sorted([*shown, (rank, row, _webp(draw()))])[:_SHOWN]


def evaluation(
    model: Model,
    summary: dict[str, Any],
    rows: Sequence[Row],
    pixels: Curve | None,
    gallery: Gallery,
) -> bytes:
    from jax_anomaly.workflows import plots

    thresholds, images = model.thresholds, figures.image_curve(rows)
    curves = {n: c for n, c in (("images", images), ("pixels", pixels)) if c and c.has_both}
    charts = {"Image scores": plots.histogram(images, thresholds.verdict, "image")}
    if pixels:
        charts["Pixel scores"] = plots.histogram(pixels, thresholds.pixel, "pixel")
    if curves:
        charts = {
            "ROC": plots.roc(curves),
            "Precision and recall": plots.precision_recall(curves),
        } | charts
    return render(
        "evaluation.html",
        run=model.run.path.name,
        summary=summary,
        thresholds=thresholds,
        limits=thresholds.colour_range(),
        ramp=_uri("png", png_bytes(pictures.RAMP[None])),
        charts={title: _uri("svg+xml", chart) for title, chart in charts.items()},
        gallery=gallery,
        config={k: settings.show(v) for k, v in settings.flatten(model.config).items()},
    )


def render(template: str, **values: Any) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    pages.filters["figure"] = lambda value: "n/a" if value is None else f"{value:.3f}"
    pages.filters["score"] = lambda value: "n/a" if value is None else f"{value:.4g}"
    return printable(pages.get_template(template).render(values)).encode()


def _webp(pixels: np.ndarray) -> str:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "WEBP", lossless=True, method=0, quality=20)
    return _uri("webp", stream.getvalue())


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
