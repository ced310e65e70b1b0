"""What good and bad examples do to a run: to its weights, and to its verdict's threshold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax
import numpy as np

from jax_anomaly.config.specs import ThresholdSpec
from jax_anomaly.data import copies, layouts, preprocess
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection.calibration import enough_for
from jax_anomaly.detection.detector import Detector, Statistics, score
from jax_anomaly.detection.known_parts import KnownScores
from jax_anomaly.detection.thresholds import unit_of
from jax_anomaly.errors import UserError
from jax_anomaly.run import records, updates
from jax_anomaly.run.folder import Run
from jax_anomaly.run.records import Checkpoint, Example, Update
from jax_anomaly.runtime import hosts, keys, progress

_SHOWN_RATES = (0.0, 0.05, 0.1, 0.2, 0.5)


def taught(run: Run, trained: Detector, checkpoint: Checkpoint, given: list[Update]) -> Detector:
    """The detector with the good examples in its weights, if its method can add them.

    They are always added all at once to the `trained` weights, so neither their order of arrival
    nor an update that was undone leaves a trace.
    """
    good = updates.examples(given, good=True)
    if not (good and trained.settings.method.extend):
        return trained
    stored = updates.load_learnt(run, key_of(checkpoint, given), _arrays(trained))
    if stored is None:
        return _extended(trained, [updates.sample(run, one) for one in good])
    return replace(trained, weights=stored["weights"], statistics=Statistics(**stored["data"]))


def save_taught(run: Run, trained: Detector, detector: Detector, key: str) -> None:
    if detector is not trained:
        updates.save_learnt(run, key, _arrays(trained), _arrays(detector))


def key_of(checkpoint: Checkpoint, given: list[Update]) -> str:
    """A hash of the weights and the good examples, which names what is learnt from them."""
    return records.digest([checkpoint.id, [one.digest for one in updates.examples(given, True)]])


def with_examples(
    known: KnownScores, run: Run, detector: Detector, given: list[Update]
) -> KnownScores:
    """`known` with the scores of the examples that its thresholds can judge.

    Good examples that the weights have learnt score too low to count, and are left out.
    """

    def scores_of(examples: list[Example]) -> tuple[float, ...]:
        samples = [updates.sample(run, one) for one in examples]
        return scores(detector, [one for one in samples if unit_of(one) == known.usual.unit])

    good = [] if detector.settings.method.extend else updates.examples(given, good=True)
    return replace(known, good=scores_of(good), bad=scores_of(updates.examples(given, good=False)))


def validation_bad(detector: Detector, locations: Iterable[str | None]) -> list[Sample]:
    """The bad parts in `val` of the first of these data sets that is still there and has any."""
    for location in dict.fromkeys(filter(None, locations)):
        if layouts.exists(location):
            try:
                if bad := detector.settings.open_dataset(location).bad:
                    return bad
            except UserError as error:
                progress.note(f"note: no bad parts are taken from {location}: {error}")
    return []


def scores_by_name(detector: Detector, samples: Sequence[Sample]) -> dict[str, float]:
    return dict(zip((one.name for one in samples), scores(detector, samples), strict=True))


def scores(detector: Detector, samples: Sequence[Sample]) -> tuple[float, ...]:
    """What `predict` would give. All hosts must call this together."""
    if not samples:
        return ()

    def own_share() -> list[float]:
        own = hosts.share(samples)
        return [one.score for one in progress.counted(score(detector, own), "examples", len(own))]

    return tuple(hosts.in_order(hosts.each(own_share)))


def check_escape_rate(known: KnownScores | None, spec: ThresholdSpec) -> None:
    """Tell the user if the bad parts are too few for the escape rate."""
    if known is None:
        return
    count, rate = len(known.all_bad), spec.escape_rate
    if rate is not None and not count:
        progress.note(
            "warning: threshold.escape_rate has no effect, as no bad parts are known: put some in "
            "val/<kind>, or give them to `jax-anomaly update RUN --bad`"
        )
    elif rate is not None and (not rate or count < enough_for(rate)):
        more = f", not {rate:.1%}, which takes {enough_for(rate)}" if rate else ""
        progress.note(
            f"note: {count} bad part(s) support an escape rate of {1 / (count + 1):.1%}{more}"
        )


def trade_off(known: KnownScores, spec: ThresholdSpec) -> list[str]:
    """A table of escapes against false rejects for several escape rates, if bad parts are known."""
    if not known.all_bad.size:
        return []
    rows: dict[float, str] = {}
    for rate in (spec.escape_rate, None, *_SHOWN_RATES):
        threshold = known.thresholds(replace(spec, escape_rate=rate)).verdict
        escapes, rejects = known.errors(threshold)
        rows.setdefault(
            threshold,
            f"{'none' if rate is None else f'{rate:g}':>21}  {threshold:9.4g}  "
            f"{f'{escapes} of {len(known.all_bad)}':>10}  "
            f"{f'{rejects} of {len(known.all_good)}':>13}" + ("" if rows else "  <- in use"),
        )
    heading = "threshold.escape_rate  threshold     escapes  false rejects"
    return [heading, *(rows[threshold] for threshold in sorted(rows))]


def _arrays(detector: Detector) -> updates.Arrays:
    return {"weights": detector.weights, "data": detector.statistics._asdict()}


def _extended(trained: Detector, samples: list[Sample]) -> Detector:
    """The detector with the samples as further training files."""
    settings, form, old = trained.settings, trained.input_format, trained.statistics
    assert settings.method.extend
    prepared = list(preprocess.quantised(form, samples, lambda images, *_: images))
    digests = np.array([preprocess.digest(images) for images in prepared], np.uint64)
    train = np.concatenate([old.train, digests])
    new_groups = old.groups.max() + 1 + np.arange(len(samples))
    groups = np.concatenate([old.groups, new_groups]).astype(old.groups.dtype)
    for file in range(len(old.train), len(train)):  # a training image stays with its copies
        groups[file] = groups[np.argmax(train == train[file])]
    sketches = old.sketches
    if len(sketches):
        sketches = np.vstack([sketches, *(copies.sketch(copies.thumbnail(x)) for x in prepared)])

    tiles = [list(form.tiling.cut(images)) for images in prepared]
    files = len(old.train) + np.repeat(np.arange(len(tiles), dtype=np.int32), [*map(len, tiles)])
    images = np.concatenate(tiles) / preprocess.LEVELS
    key = keys.stream(settings.config.seed, "init")
    weights = settings.method.extend(key, settings.config, trained.weights, images, files, groups)
    statistics = old._replace(train=train, groups=groups, sketches=sketches)
    return replace(trained, weights=jax.tree.map(np.asarray, weights), statistics=statistics)
