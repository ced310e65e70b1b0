"""`load` and `calibrate`: a run's detector, with thresholds that belong to it."""

from typing import Any

from jax_anomaly.config import dotted
from jax_anomaly.config.dotted import Overrides
from jax_anomaly.detection import probes
from jax_anomaly.detection.calibration import NormalImages, enough_for
from jax_anomaly.detection.detector import Detector
from jax_anomaly.detection.thresholds import Thresholds, unit_of
from jax_anomaly.errors import UserError
from jax_anomaly.inference import calibration_set, feedback
from jax_anomaly.inference.model import Model
from jax_anomaly.inference.state import State
from jax_anomaly.run import checkpoints, detectors, updates
from jax_anomaly.run.folder import Run
from jax_anomaly.run.records import Calibration, ImageSet
from jax_anomaly.runtime import paths, progress
from jax_anomaly.runtime.encoding import printable
from jax_anomaly.runtime.outputs import exclusive


def load(workdir: paths.PathLike, overrides: Overrides = None) -> Model:
    """The model of a run. `overrides` change how it scores, as in `{"score.sampler": "chain"}`.

    Thresholds never serve other weights or settings than their own. Where the stored ones do not
    fit, it calibrates now, on the images that it did before. It writes nothing.
    """
    run = Run.open(workdir)
    state = State.of(run, overrides)
    saved, steps = checkpoints.listed(run), state.trained.settings.loop.steps
    if not checkpoints.finished(saved, steps) and not run.info().imported:
        progress.note(
            f"warning: {run.path} is unfinished, at step {saved[-1].step} of {steps}: "
            "run `jax-anomaly train` again to complete it"
        )
    record = state.recalled()
    if record is None:
        progress.note("these weights and settings have no thresholds yet: calibrating")
        record = state.calibrated(state.images, trial=state.detector)
    if record is not state.stored:
        feedback.check_escape_rate(record.known, state.trained.settings.thresholds)
    return state.model(record)


def calibrate(workdir: paths.PathLike, data: Any = None, overrides: Overrides = None) -> Model:
    """The model with new, stored thresholds: from `data`, or from the same images as before.

    `overrides` become the run's scoring settings. They replace a fixed threshold, unless they
    give one. The examples that `update` was given still count.
    """
    run = Run.open(workdir)
    with exclusive(run.path, "training, calibration or update"):
        detectors.set_aside_damaged_calibration(run)
        state = State.of(run, {"threshold.value": None} | dotted.flatten(overrides))
        if data is None:
            return _store(state, state.calibrated(state.images))
        location, normal = calibration_set.new(state.detector, data)
        _check_replacement(state, normal)
        return _store(state, state.calibrated(calibration_set.described(location, normal), normal))


def after_training(run: Run, validation: NormalImages | None) -> Model:
    """The model, calibrated again if the weights or the images are new.

    Images that were given to `calibrate` stay chosen.
    """
    state = State.of(run)  # from disk, which proves that it is there
    stored, images = state.stored, state.images
    if stored and (stored.weights, stored.images) == (state.checkpoint.id, images):
        had = stored.known.validation_bad if stored.known else {}
        if all(sample.name in had for sample in state.validation_bad(images, stored.thresholds)):
            _explain(stored, state.trained)
            return state.model(stored)
    return _store(state, state.calibrated(images, None if stored and stored.chosen else validation))


def fresh_thresholds(run: Run, detector: Detector) -> Thresholds:
    """The thresholds that the run's images and examples give for a variation of its detector."""
    state = State.of(run)
    return state.calibrated(state.images, trial=detector).thresholds


def calibration_images(run: Run) -> ImageSet:
    """The images last given to `calibrate`, or else the training's validation set."""
    return calibration_set.current(run, detectors.load_calibration(run))


def example_files(run: Run) -> set[str]:
    """The absolute paths that the examples had when they were given to `update`."""
    given = updates.listed(run, detectors.load_calibration(run))
    return {one.origin for update in given for one in update.examples if one.origin}


def _check_replacement(state: State, normal: NormalImages) -> None:
    """Say when fewer images replace more, and refuse a handful: those are meant as an addition."""
    spec, count = state.trained.settings.thresholds, len(normal.samples)
    before = state.stored.thresholds if state.stored else None
    if not before or before.unit != unit_of(normal.samples[0]) or spec.value is not None:
        return
    replacing = f"{count} normal {before.unit}(s) replace the {before.calibrated_on} before them"
    if count < enough_for(spec.false_alarm_rate) and 3 * count < before.calibrated_on:
        raise UserError(
            f"{replacing} only with --set threshold.false_alarm_rate={-(-100 // (count + 1)) / 100}"
            ", which is all that they support: to add them instead, run "
            "`jax-anomaly update RUN --good DATA`"
        )
    if count < before.calibrated_on:
        progress.note(f"note: {replacing}; `jax-anomaly update RUN --good` would add them")


def _store(state: State, record: Calibration) -> Model:
    model = state.store(record)
    _explain(record, state.trained)
    if any(counts := [len(updates.examples(state.updates, good)) for good in (True, False)]):
        progress.note("the {} good and {} bad example(s) from `update` still count".format(*counts))
    feedback.check_escape_rate(record.known, state.trained.settings.thresholds)
    return model


def _explain(record: Calibration, detector: Detector) -> None:
    """Tell the user which images the thresholds come from, and what the run can find."""
    for title, scores in (
        (
            "left out of the thresholds, as they score far above the other normal images",
            record.left_out,
        ),
        ("the thresholds rest on the normal images with the highest scores", record.set_by),
    ):
        listed = [f"{name} ({score:.3g})" for name, score in scores.items()]
        if listed:
            more = f" and {len(listed) - 5} more in threshold.json" if len(listed) > 5 else ""
            progress.note(printable(f"{title}: {', '.join(listed[:5])}{more}"))
    spots = f"synthetic spots of {probes.CONTRAST:.0%} contrast"
    if record.smallest_spot is None:
        progress.note(
            f"warning: this run is blind to {spots}, even very large ones; "
            "if your defects are that faint, try another --method, or more normal images"
        )
    elif record.smallest_spot:
        unit = "mm" if detector.input_format.grid else "pixels"
        size = max(record.smallest_spot, 1)
        finds = "reliably finds" if record.reliably else "finds most, but not nine in ten, of the"
        progress.note(f"it {finds} {spots} from {size:.0f} {unit} across")
