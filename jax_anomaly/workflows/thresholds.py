"""Thresholds: how normal images set them, and how they turn a map into a verdict and a mask."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jax_anomaly import hosts
from jax_anomaly.errors import UserError
from jax_anomaly.metrics.curves import conformal_threshold
from jax_anomaly.workflows.scoring import Scored


@dataclass(frozen=True)
class Thresholds:
    """A pixel is marked above `pixel`; a scan is anomalous when its score is above `image`.

    With a fixed threshold `image` is `None`, and a scan is anomalous when any pixel is marked.

    Attributes:
        typical: the median of normal maps, where colour scales start.
        false_alarm_rate: the rate that the `calibrated_on` normal scans support.
        unit: `image` or `volume`: what those scans were.
    """

    pixel: float
    image: float | None = None
    typical: float = 0.0
    false_alarm_rate: float | None = None
    calibrated_on: int = 0
    unit: str | None = None

    @classmethod
    def fit(cls, normal: Iterable[Scored], settings: ConfigDict) -> "Thresholds":
        """`normal` is this host's share."""
        from jax_anomaly.workflows.tally import PixelTally, merged

        def measure() -> tuple[Any, list[tuple[float, bool]]]:
            tally, peaks = PixelTally(), []
            for scored in normal:
                tally.add(scored.map, None, scored.counted)
                peaks.append((scored.score, scored.sample.is_volume))
                del scored
            return tally.total(), peaks

        counts, peaks = zip(*hosts.each(measure), strict=True)
        scores, volumes = zip(*itertools.chain(*peaks), strict=True)
        curve, unit = merged(counts).curve(), _unit(volumes[0])
        image, rate = conformal_threshold(scores, settings.false_alarm_rate)
        pixel = curve.percentile(settings.percentile)
        return cls(pixel, image, curve.percentile(50), rate, len(scores), unit)

    @property
    def verdict(self) -> float:
        return self.pixel if self.image is None else self.image

    def colour_range(self) -> tuple[float, float]:
        """One scale for all of a run's heat maps, which no test image can move."""
        low = min(self.typical, 2 * self.pixel)
        return low, low + (2 * (max(self.pixel, self.verdict) - low) or 1)

    def require_unit(self, name: str, is_volume: bool) -> None:
        """The peak of a hundred slices cannot be judged against the peaks of single images."""
        if self.unit not in (None, unit := _unit(is_volume)):
            raise UserError(
                f"{name} is a single {unit}, but the run was calibrated on {self.unit}s: run "
                f"`jax-anomaly calibrate` on normal {unit}s, or give a fixed threshold"
            )

    def decide(self, scored: Scored, settings: ConfigDict) -> tuple[bool, np.ndarray]:
        """The verdict and the (slices, h, w) mask."""
        mask = scored.map > self.pixel
        anomalous = scored.score > self.verdict
        if self.image is not None and settings.follow_verdict:
            if not anomalous:
                mask[:] = False
            elif not mask.any():
                mask = scored.map >= (self.typical + scored.score) / 2
        if scored.counted is not None:
            mask &= scored.counted
        return anomalous if self.image is not None else bool(mask.any()), mask


def _unit(is_volume: bool) -> str:
    return "volume" if is_volume else "image"
