"""Which test images `evaluate` shows, and their pictures."""

import math
from typing import NamedTuple

from jax_anomaly.evaluation.examples import Examples, at_random
from jax_anomaly.evaluation.measure import Judged
from jax_anomaly.evaluation.summary import Row
from jax_anomaly.inference.model import Model
from jax_anomaly.rendering import html, results
from jax_anomaly.runtime.encoding import png_bytes

_SHOWN = {"misses": 12, "false_alarms": 12, "close_calls": 4, "hits": 6}
_BYTES_A_PIXEL = 12  # of a scan with its map, mask and truth


class Example(NamedTuple):
    """A test image, and the `src` of its picture."""

    row: Row
    picture: str


class Gallery:
    """The report's examples and the `debug` worst images, out of a stream of results."""

    def __init__(self, model: Model, debug: int) -> None:
        self._model, self._worst = model, Examples(debug)
        self._outcomes = {outcome: Examples(most) for outcome, most in _SHOWN.items()}

    def offer(self, judged: Judged) -> None:
        row, run = judged.row, (self._model.detector, self._model.thresholds)

        def example() -> Example:
            cells = results.cells(*run, judged.scored, judged.mask, judged.truth)
            cells.pop("mask", None)  # the overlay outlines it
            return Example(row, html.jpeg(results.sheet(cells)))

        def debug_panel() -> tuple[str, bytes]:
            shown = judged.scored, row.anomalous, judged.mask, judged.truth
            return row.path, png_bytes(results.panel(run[0], run[1], *shown, debug=True))

        nbytes = _BYTES_A_PIXEL * math.prod(judged.scored.scan.shape)
        distance = abs(row.score - self._model.thresholds.verdict)
        if row.anomalous != row.defective:
            ranks = {"misses" if row.defective else "false_alarms": (-distance, row.path)}
        else:
            ranks = {"close_calls": (distance, row.path)}
            if row.defective:
                ranks["hits"] = at_random(row.path)
        for outcome, rank in ranks.items():
            self._outcomes[outcome].offer(rank, example, nbytes)
        self._worst.offer(rank_by_quality(row), debug_panel, nbytes)

    def examples(self) -> dict[str, list[Example]]:
        """Errors from the worst on, right verdicts from the closest on, and hits at random."""
        return {outcome: own.of_all_hosts() for outcome, own in self._outcomes.items()}

    def debug_panels(self) -> list[tuple[str, bytes]]:
        """The path and the PNG of each of the worst images."""
        return self._worst.of_all_hosts()


def rank_by_quality(row: Row) -> tuple[float, float, str]:
    """A sort key, worst first: by Dice, or without one by the verdict; then by the score."""
    dice, right = row.overlap()["f1"], float(row.anomalous == row.defective)
    return right if dice is None else dice, row.score if row.defective else -row.score, row.path
