"""The `report.html` of `evaluate`."""

from typing import Any

from jax_anomaly.config import dotted
from jax_anomaly.evaluation import printout
from jax_anomaly.evaluation.gallery import Example, rank_by_quality
from jax_anomaly.evaluation.measure import Measured
from jax_anomaly.evaluation.summary import image_curve
from jax_anomaly.inference.model import Model
from jax_anomaly.rendering import html, panels, plots
from jax_anomaly.runtime.encoding import png_bytes, printable


def page(
    model: Model,
    measured: Measured,
    examples: dict[str, list[Example]],
    embedding: dict[str, Any] | None,
) -> bytes:
    """The page, with the `examples` of each outcome."""
    summary, rows = measured.summary, measured.rows
    thresholds, images, pixels = model.thresholds, image_curve(rows), measured.pixels
    curves = {n: c for n, c in (("images", images), ("pixels", pixels)) if c and c.has_both}
    drawn = {}
    if curves:
        drawn = {"ROC": plots.roc(curves), "Precision and recall": plots.precision_recall(curves)}
    # A fixed threshold judges by the mask, which the score need not agree with.
    by_score = all(row.anomalous == (row.score > thresholds.verdict) for row in rows)
    if not by_score:
        drawn["Image scores"] = plots.histogram(images, thresholds.verdict, "image")
    if pixels:
        drawn["Pixel scores"] = plots.histogram(pixels, thresholds.pixel, "pixel")

    def short(path: str) -> str:
        return printable(path.removeprefix(f"{summary['data']}/"))

    has_subjects = printout.subjects_differ(summary)
    cases = [[short(row.path), row.score, int(row.defective)] for row in rows]
    return html.render(
        "evaluation.html",
        run=model.run.path.name,
        summary=summary,
        errors=printout.errors(summary),
        subject_errors=printout.errors(summary["by_subject"], "subjects") if has_subjects else None,
        cases=cases if by_score else None,
        scans=sorted((row for row in rows if row.lesions), key=rank_by_quality),
        lesion_figures=printout.LESION_FIGURES,
        short=short,
        thresholds=thresholds,
        is_an_aim=model.detector.settings.thresholds.robust,  # which gives up the guarantee
        limits=thresholds.colour_range(),
        ramp=html.uri("png", png_bytes(panels.RAMP[None])),
        plots=drawn,
        examples=examples,
        embedding=embedding,
        config={key: dotted.show(value) for key, value in dotted.flatten(model.config).items()},
    )
