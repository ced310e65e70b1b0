"""Thresholds, and the verdict and the mask that they give."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_anomaly.config.specs import MaskSpec
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection import masks, regions
from jax_anomaly.detection.scored import Scored, ScoredImage
from jax_anomaly.errors import UserError


@dataclass(frozen=True)
class Thresholds:
    """A pixel is marked above `pixel`; a scan is anomalous when its score is above `image`.

    With a fixed threshold `image` is `None`, and a scan is anomalous when any pixel is marked.

    Attributes:
        typical: the median of normal maps, where colour scales start.
        false_alarm_rate: the rate that the `calibrated_on` normal scans support.
        unit: `image` or `volume`: what those scans were.
        peak: the value that one normal map in twenty exceeds anywhere. Weaker regions may be
            dropped from a mask.
        usual: the `Detector.usual` that these thresholds hold for.
    """

    pixel: float
    image: float | None = None
    typical: float = 0.0
    false_alarm_rate: float | None = None
    calibrated_on: int = 0
    unit: str | None = None
    peak: float | None = None
    usual: float = 0.0

    @property
    def verdict(self) -> float:
        return self.pixel if self.image is None else self.image

    def levels(self, spec: MaskSpec) -> masks.Levels:
        least = spec.min_peak * ((self.peak or self.pixel) - self.typical)
        return masks.Levels(*map(np.float32, (self.pixel, self.typical, least)))

    def colour_range(self) -> tuple[float, float]:
        """One scale for all of a run's heat maps, which no test image can move."""
        low = min(self.typical, 2 * self.pixel)
        high = max(self.pixel, self.verdict if self.peak is None else self.peak)
        return low, low + (2 * (high - low) or 1)

    def require_unit(self, sample: Sample) -> None:
        """The peak of a hundred slices cannot be judged against the peaks of single images."""
        if self.unit not in (None, unit := unit_of(sample)):
            raise UserError(
                f"{sample.name} is a single {unit}, but the run was calibrated on {self.unit}s: "
                f"run `jax-anomaly calibrate` on normal {unit}s, or give a fixed threshold"
            )


def unit_of(sample: Sample) -> str:
    return "volume" if sample.is_volume else "image"


def decide(thresholds: Thresholds, spec: MaskSpec, scored: Scored) -> tuple[bool, np.ndarray]:
    """Whether the scan is anomalous, and its (slices, h, w) mask."""
    anomalous, mask = mark(thresholds, spec, scored)
    return anomalous, on_host(mask, scored)


def mark(
    thresholds: Thresholds, spec: MaskSpec, scored: Scored, maps: Any = None
) -> tuple[bool, Any]:
    """`decide`, with a mask that lies where `scored.pixels()` do, or `None` for an empty one.

    `maps` is the first of those, for a caller who has them already.
    """
    calibrated, anomalous = thresholds.image is not None, scored.score > thresholds.verdict
    fit = calibrated and spec.follow_verdict
    if fit and not anomalous:
        return False, None
    maps, levels = scored.pixels()[0] if maps is None else maps, thresholds.levels(spec)
    if isinstance(scored, ScoredImage):
        mask = _marked(maps, scored.flags, scored.frame.layout.extent, levels, spec, fit)
    else:
        mask = regions.marked(maps, scored.counted, levels, spec, fit)
    return anomalous if calibrated else bool(mask.any()), mask


def on_host(mask: Any, scored: Scored) -> np.ndarray:
    """A mask from `mark` in the shape of its scan."""
    if mask is None:
        return np.zeros(scored.scan.shape, bool)
    return scored.frame.get(mask) if isinstance(scored, ScoredImage) else mask


_marked = jax.jit(masks.marked, static_argnames=("spec", "fit"))
