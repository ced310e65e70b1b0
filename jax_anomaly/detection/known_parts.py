"""The verdict's threshold from the scores of parts that are known to be good or bad."""

from dataclasses import dataclass, field, replace

import numpy as np

from jax_anomaly.config.specs import ThresholdSpec
from jax_anomaly.detection.thresholds import Thresholds
from jax_anomaly.metrics.curves import conformal_threshold
from jax_anomaly.metrics.outliers import outlying

_ROUNDING = 1e-4  # by this share a score may differ on another device


@dataclass(frozen=True)
class KnownScores:
    """All that it takes to move the verdict's threshold, with no image at hand.

    Attributes:
        usual: the thresholds that the normal images alone gave.
        normal: the scores of those images.
        good: of the examples given to `update --good`, unless the weights have learnt them.
        bad: of those given to `update --bad`.
        validation_bad: of the bad parts in the data set's `val`, by name.
    """

    usual: Thresholds
    normal: tuple[float, ...]
    good: tuple[float, ...] = ()
    bad: tuple[float, ...] = ()
    validation_bad: dict = field(default_factory=dict)

    @property
    def all_good(self) -> np.ndarray:
        return np.array([*self.normal, *self.good])

    @property
    def all_bad(self) -> np.ndarray:
        return np.array([*self.bad, *self.validation_bad.values()])

    def thresholds(self, spec: ThresholdSpec) -> Thresholds:
        """`usual`, with the verdict moved by the examples. Whatever shapes a mask stays."""
        found = self._with_good(spec)
        if spec.escape_rate is None or not self.all_bad.size:
            return found
        image = _for_escapes(self.all_good, self.all_bad, spec.escape_rate, found.verdict)
        rate = (np.sum(self.all_good > image) + 1) / (len(self.all_good) + 1)
        return replace(found, image=image, false_alarm_rate=float(rate))

    def errors(self, threshold: float) -> tuple[int, int]:
        """How many bad parts would escape, and how many good ones would be rejected."""
        return int(np.sum(self.all_bad <= threshold)), int(np.sum(self.all_good > threshold))

    def _with_good(self, spec: ThresholdSpec) -> Thresholds:
        """Good examples join the normal images, but for any odd enough to blind the run."""
        odd = outlying(self.all_good, spec.trim or np.inf)[len(self.normal) :]
        scores = np.append(self.normal, np.array(self.good)[~odd])
        if len(scores) == len(self.normal):
            return self.usual
        image, rate = conformal_threshold(scores, spec.false_alarm_rate)
        image = max(image + _ROUNDING * abs(image), self.usual.verdict)
        return replace(self.usual, image=image, false_alarm_rate=rate, calibrated_on=len(scores))


def _for_escapes(good: np.ndarray, bad: np.ndarray, rate: float, usual: float) -> float:
    """A threshold under which a new bad part stays with a probability of at most `rate`.

    It lies halfway between the weakest bad part that must be caught and the next lower score. If
    the bad parts are too few for that rate, all are caught, and it never exceeds `usual`.
    """
    negated, supported = conformal_threshold(-bad, rate)
    weakest, every = -negated, np.append(good, bad)
    below = every[every < weakest]
    middle = (weakest + below.max()) / 2 if below.size else weakest - _ROUNDING * abs(weakest)
    middle = float(min(middle, np.nextafter(weakest, -np.inf)))
    if weakest <= usual:
        return middle
    return max(middle, usual) if supported <= rate + 1e-9 else usual
