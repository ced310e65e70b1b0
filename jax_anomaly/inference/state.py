"""A run's weights, settings and examples, and the thresholds that go with them."""

from dataclasses import dataclass, replace
from functools import cached_property

from jax_anomaly.config.dotted import Overrides
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection import calibration
from jax_anomaly.detection.calibration import NormalImages
from jax_anomaly.detection.detector import Detector
from jax_anomaly.detection.known_parts import KnownScores
from jax_anomaly.detection.thresholds import Thresholds, unit_of
from jax_anomaly.inference import calibration_set, feedback
from jax_anomaly.inference.model import Model
from jax_anomaly.run import checkpoints, detectors, updates
from jax_anomaly.run.folder import Run
from jax_anomaly.run.records import Calibration, Checkpoint, ImageSet, Update
from jax_anomaly.runtime import hosts, progress
from jax_anomaly.settings import Settings


@dataclass(frozen=True, eq=False)
class State:
    """A run as it was read, or with changes that are not stored yet. Only `store` writes.

    Attributes:
        trained: the detector with the settings that are asked for, before any examples.
        stored: the run's calibration, which may be for other weights, settings or updates.
    """

    run: Run
    trained: Detector
    checkpoint: Checkpoint
    stored: Calibration | None
    updates: list[Update]

    @classmethod
    def of(cls, run: Run, overrides: Overrides = None) -> "State":
        trained, checkpoint = detectors.load_detector(run, overrides)
        stored = detectors.load_calibration(run)
        return cls(run, trained, checkpoint, stored, updates.listed(run, stored))

    @cached_property
    def detector(self) -> Detector:
        return feedback.taught(self.run, self.trained, self.checkpoint, self.updates)

    @property
    def images(self) -> ImageSet:
        return calibration_set.current(self.run, self.stored)

    def model(self, record: Calibration) -> Model:
        detector = replace(self.detector, usual=record.thresholds.usual)
        return Model(detector, record.thresholds, self.run, self.checkpoint, record.known)

    def validation_bad(self, images: ImageSet, thresholds: Thresholds) -> list[Sample]:
        """The bad parts beside `images`, or else the training's, that `thresholds` can judge."""
        locations = images.location, self.run.info().validation.location
        found = feedback.validation_bad(self.trained, locations)
        return [sample for sample in found if unit_of(sample) == thresholds.unit]

    def recalled(self) -> Calibration | None:
        """The calibration for these weights and settings, or `None` if that needs images scored."""
        stored, settings = self.stored, self.trained.settings
        if settings.thresholds.value is not None:
            return self._fixed(settings.thresholds.value, self.images)
        if stored is None or stored.weights != self.checkpoint.id:
            return None
        before = detectors.load_settings(self.run)
        if settings.share_thresholds(before):
            return stored
        escape_rate = {"threshold.escape_rate": settings.thresholds.escape_rate}
        if stored.known and settings.share_thresholds(Settings.resolve(before.config, escape_rate)):
            return replace(stored, thresholds=stored.known.thresholds(settings.thresholds))
        return None

    def calibrated(
        self, images: ImageSet, normal: NormalImages | None = None, trial: Detector | None = None
    ) -> Calibration:
        """A calibration on `images`, which are `normal` if they have been read.

        One for a `trial` detector is not meant to be stored, and skips the smallest spot.
        """
        detector = trial or self.detector
        spec = detector.settings.thresholds
        if spec.value is not None:
            return self._fixed(spec.value, images)
        normal = normal or calibration_set.remembered(detector, images)
        found = calibration.calibrate(detector, normal)
        detector = replace(detector, usual=found.thresholds.usual)
        scores = feedback.scores_by_name(detector, self.validation_bad(images, found.thresholds))
        had = self.stored.known.validation_bad if self.stored and self.stored.known else {}
        if gone := sorted(had.keys() - scores.keys()):
            progress.note(f"note: {len(gone)} bad part(s) no longer count, as {gone[0]} is gone")
        known = KnownScores(found.thresholds, found.scores, validation_bad=scores)
        known = feedback.with_examples(known, self.run, detector, self.updates)
        record = self._record(known.thresholds(spec), images)
        record = replace(record, set_by=found.set_by, left_out=found.left_out, known=known)
        if trial:
            return record
        typical = normal.named({sample.name for sample in normal.samples} - found.left_out.keys())
        spot, reliably = calibration.smallest_spot(detector, typical, record.thresholds)
        return replace(record, smallest_spot=spot, reliably=reliably)

    def revised(self, before: "State") -> Calibration:
        """The calibration for these examples, from the stored scores of the state `before`."""
        record, spec = before.recalled(), self.trained.settings.thresholds
        if not (record and record.known):
            return self.calibrated(self.images)
        detector = self.model(record).detector
        known = feedback.with_examples(record.known, self.run, detector, self.updates)
        relearnt = self.trained.settings.method.extend and self._key != before._key
        if relearnt and (had := known.validation_bad):  # those that are gone keep their scores
            there = self.validation_bad(record.images, record.thresholds)
            left = [one for one in there if one.name in had]
            scores = had | feedback.scores_by_name(detector, left)
            known = replace(known, validation_bad=scores)
        return replace(record, thresholds=known.thresholds(spec), known=known)

    def store(self, record: Calibration) -> Model:
        """The model, once the run has these settings, examples and thresholds."""
        run, settings = self.run, self.trained.settings
        record = replace(record, settings=settings.adjustable(), updates=len(self.updates))
        model = self.model(record)

        def write() -> None:
            checkpoints.upgrade(run)
            detectors.save_ignore_mask(run, settings, self.trained.ignore_mask)
            if run.version() == 1:
                run.start(Settings.resolve(run.config()).config, run.info())
            feedback.save_taught(run, self.trained, model.detector, self._key)
            detectors.save_calibration(run, record)
            before = feedback.key_of(self.checkpoint, self.updates[:-1])  # for an undo
            updates.prune_learnt(run, (self._key, before))

        hosts.gather(None)  # every host has read the run before it changes
        hosts.leader(write)
        return model

    @property
    def _key(self) -> str:
        return feedback.key_of(self.checkpoint, self.updates)

    def _fixed(self, value: float, images: ImageSet) -> Calibration:
        """A fixed threshold, under which scores keep the yardstick that these weights have."""
        stored = self.stored if self.stored and self.stored.weights == self.checkpoint.id else None
        return self._record(
            Thresholds(value, usual=stored.thresholds.usual if stored else 0), images
        )

    def _record(self, thresholds: Thresholds, images: ImageSet) -> Calibration:
        own, step, weights = self.run.info().validation, self.checkpoint.step, self.checkpoint.id
        chosen = (images.location, images.digest) != (own.location, own.digest)
        return Calibration(thresholds, step, weights, {}, images, chosen)
