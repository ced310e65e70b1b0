"""Thresholds from the scores of normal images."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from jax_anomaly.config.specs import ThresholdSpec
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection import probes
from jax_anomaly.detection.detector import Detector, Scored, score
from jax_anomaly.detection.thresholds import Thresholds, unit_of
from jax_anomaly.errors import UserError
from jax_anomaly.methods import augment
from jax_anomaly.metrics.curves import Curve, conformal_threshold
from jax_anomaly.metrics.outliers import beyond_the_tail, outlying, robust_quantile
from jax_anomaly.runtime import hosts, progress

_PROBED = 12  # images
_PEAK_RATE = 0.05  # It is not `threshold.false_alarm_rate`, so that verdicts move without masks.
_RELIABLY = 0.9
_TINY = 0.014
_DIAMETERS = (0.007, 0.014, 0.028, 0.056, 0.11, 0.22, 0.4)  # as shares of the network's side


class NormalImages(NamedTuple):
    """Images to calibrate on, with the `preprocess.digest` of each."""

    samples: Sequence[Sample]
    digests: Sequence[int]

    def named(self, names: Iterable[str]) -> "NormalImages":
        wanted = set(names)
        return self.at(np.flatnonzero([sample.name in wanted for sample in self.samples]))

    def at(self, indices: np.ndarray) -> "NormalImages":
        return NormalImages([self.samples[i] for i in indices], [self.digests[i] for i in indices])


class NormalScores(NamedTuple):
    """The scores of all pixels of some normal scans, and each scan's name, score and map's peak."""

    pixels: Curve
    names: tuple[str, ...]
    scores: np.ndarray
    peaks: np.ndarray
    unit: str
    trimmed: int = 0  # how many more were left out as outliers

    def thresholds(self, spec: ThresholdSpec) -> Thresholds:
        image, rate = conformal_threshold(self.scores, spec.false_alarm_rate)
        if spec.robust:
            image = min(image, robust_quantile(self.scores, rate, self.trimmed))
        pixel, typical = (self.pixels.percentile(p) for p in (spec.percentile, 50))
        pixel = pixel if spec.floor is None else max(pixel, spec.floor)
        image = image if spec.score_floor is None else max(image, spec.score_floor)
        peak, _ = conformal_threshold(self.peaks, _PEAK_RATE)
        return Thresholds(pixel, image, typical, rate, len(self.scores), self.unit, peak)


class Calibrated(NamedTuple):
    """Thresholds, and the scores by name of the images that set them and of those left out.

    `set_by` has the few highest, on which the verdict's threshold rests. `scores` are those of all
    that were kept.
    """

    thresholds: Thresholds
    set_by: dict[str, float]
    left_out: dict[str, float]
    scores: tuple[float, ...]


def calibrate(detector: Detector, normal: NormalImages) -> Calibrated:
    """The thresholds that the normal images give. All hosts must call this together."""
    spec, sigma = detector.settings.thresholds, detector.settings.maps.sigma
    if "usual" in detector.settings.method.takes:
        misfits = scores_of(replace(detector, usual=0.0), normal, "measuring the usual error")
        detector = replace(detector, usual=float(np.median(misfits)))
    measured, left_out = measure_typical(detector, normal, [sigma])
    typical = measured[sigma]
    thresholds = replace(typical.thresholds(spec), usual=detector.usual)
    if spec.margin:
        # Where even a tiny spot scores far above the threshold, some of that room is given away.
        kept = normal.named(typical.names)
        room = np.quantile(spotted_scores(detector, kept, _TINY), 0.15) - thresholds.verdict
        most = max(thresholds.verdict - np.median(typical.scores), 0)
        raised = thresholds.verdict + float(np.clip(spec.margin * room, 0, most))
        thresholds = replace(thresholds, image=raised)
    if thresholds.false_alarm_rate != (wanted := spec.false_alarm_rate):
        progress.note(
            f"note: {thresholds.calibrated_on} normal {thresholds.unit}(s) support a false-alarm "
            f"rate of {thresholds.false_alarm_rate:.1%}, not {wanted:.1%}, "
            f"which takes {enough_for(wanted)}"
        )
    highest = np.argsort(-typical.scores, kind="stable")[: 3 + int(wanted * len(typical.scores))]
    set_by = {typical.names[index]: float(typical.scores[index]) for index in highest}
    return Calibrated(thresholds, set_by, left_out, tuple(typical.scores.tolist()))


def measure_typical(
    detector: Detector, normal: NormalImages, sigmas: Sequence[float]
) -> tuple[dict[float, NormalScores], dict[str, float]]:
    """`measure` without the images that are plainly not normal, and the scores of those by name."""
    if left_out_fn := detector.settings.method.left_out:
        known = detector.statistics.train[np.flatnonzero(left_out_fn(detector.weights))]
        others = np.flatnonzero(~np.isin(np.array(normal.digests, np.uint64), known))
        normal = normal.at(others) if others.size else normal
    found = measure(score_normal(detector, normal), sigmas)
    scores = found[detector.settings.maps.sigma].scores
    spec = detector.settings.thresholds
    odd = (outlying if spec.robust else beyond_the_tail)(scores, spec.trim or np.inf)
    odd &= scores > (spec.score_floor or -np.inf)
    left_out = {normal.samples[i].name: float(scores[i]) for i in np.argsort(-scores) if odd[i]}
    if left_out:
        kept = normal.at(np.flatnonzero(~odd))
        found = measure(score_normal(detector, kept), sigmas)
        found = {sigma: own._replace(trimmed=len(left_out)) for sigma, own in found.items()}
    return found, left_out


def enough_for(false_alarm_rate: float) -> int:
    """The fewest normal images that support a false-alarm rate."""
    return int(np.ceil(1 / false_alarm_rate - 1e-9)) - 1


def score_normal(
    detector: Detector,
    normal: NormalImages,
    title: str = "calibrating",
    alter_fn: Callable | None = None,
) -> Iterator[Scored]:
    """This host's share of the images, none scored against what the weights hold of itself.

    Each is first varied by `threshold.jitter`, and then by `alter_fn(rng, images, hidden)`.
    """
    samples, digests = hosts.share(normal.samples), hosts.share(normal.digests)
    settings, (train, groups, *_) = detector.settings, detector.statistics

    def as_normal(
        index: int, images: np.ndarray, hidden: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        excluded = detector.nothing_excluded()
        if "excluded" in settings.method.takes:
            excluded = np.isin(groups, groups[train == np.uint64(digests[index])])
            if excluded.all():
                raise UserError(
                    f"all training images are copies of {samples[index].name}: add others"
                )
        if settings.thresholds.jitter or alter_fn:
            # By content, so that an image's result owes nothing to its place or to the hosts.
            rng = np.random.default_rng([settings.config.seed, digests[index]])
            if settings.thresholds.jitter:
                images = augment.jittered(rng, images, settings.thresholds.jitter)
            images = alter_fn(rng, images, hidden) if alter_fn else images
        return images, excluded

    return progress.counted(score(detector, samples, None, as_normal), title, len(samples))


def scores_of(
    detector: Detector, normal: NormalImages, title: str, alter_fn: Callable | None = None
) -> np.ndarray:
    """The scores of `score_normal`, from all hosts and in order."""
    scored = score_normal(detector, normal, title, alter_fn)
    return np.array(hosts.in_order(hosts.each(lambda: [one.score for one in scored])))


def spotted_scores(detector: Detector, normal: NormalImages, diameter: float) -> np.ndarray:
    """The scores of a few of the images, each with a spot of that share of the network's side."""
    pixels = diameter * np.sqrt(np.prod(detector.input_format.size))
    few = normal.at(np.arange(len(normal.samples))[:: -(-len(normal.samples) // _PROBED)])
    return scores_of(detector, few, "synthetic spots", partial(probes.spotted, diameter=pixels))


def smallest_spot(
    detector: Detector, normal: NormalImages, thresholds: Thresholds
) -> tuple[float | None, bool]:
    """The diameter from which spots are found, in pixels or on a grid in mm, and whether reliably.

    That is nine times in ten. Where no size reaches it, this is the size that is found half the
    time, and `None` if there is none either.
    """

    @cache
    def found(diameter: float) -> float:
        return float(np.mean(spotted_scores(detector, normal, diameter) > thresholds.verdict))

    form = detector.input_format
    side = form.view_side(() if form.grid else normal.samples[0].read().shape)
    for share in (_RELIABLY, 0.5):
        if (index := bisect.bisect_left(_DIAMETERS, share, key=found)) < len(_DIAMETERS):
            return _DIAMETERS[index] * side, share == _RELIABLY
    return None, False


def measure(own_share: Iterator[Scored], sigmas: Sequence[float]) -> dict[float, NormalScores]:
    """The scores of all hosts' shares, for each of several amounts of smoothing."""
    from jax_anomaly.metrics.stream import PixelStream, merged

    def count() -> dict[float, tuple[Any, list[tuple[str, float, float, str]]]]:
        counts: dict[float, tuple[PixelStream, list]] = {s: (PixelStream(), []) for s in sigmas}
        for scored in own_share:
            for sigma, (pixels, scans) in counts.items():
                scored = replace(scored, sigma=sigma)
                maps, valid = scored.pixels()
                pixels.add(maps, None, valid)
                sample = scored.sample
                scans.append((sample.name, scored.score, scored.peak, unit_of(sample)))
            del scored, maps, valid
        return {sigma: (pixels.total(), scans) for sigma, (pixels, scans) in counts.items()}

    shares, found = hosts.each(count), {}
    for sigma in sigmas:
        pixels = merged(share[sigma][0] for share in shares).curve()
        names, scores, peaks, units = zip(
            *hosts.in_order([share[sigma][1] for share in shares]), strict=True
        )
        found[sigma] = NormalScores(pixels, names, np.array(scores), np.array(peaks), units[0])
    return found
