"""`update`: correct a run with parts that it judged wrongly."""

import os
from dataclasses import replace
from typing import Any

from etils import epath

from jax_anomaly.config import dotted
from jax_anomaly.config.dotted import Overrides
from jax_anomaly.data import discovery, layouts, preprocess
from jax_anomaly.data.layouts import names
from jax_anomaly.data.samples import GOOD, Sample
from jax_anomaly.errors import UserError
from jax_anomaly.inference import colours, feedback
from jax_anomaly.inference.model import Model, samples_in
from jax_anomaly.inference.state import State
from jax_anomaly.run import detectors, updates
from jax_anomaly.run.folder import Run
from jax_anomaly.run.records import Example, Update
from jax_anomaly.runtime import paths, progress
from jax_anomaly.runtime.encoding import printable
from jax_anomaly.runtime.outputs import exclusive
from jax_anomaly.settings import Settings


def update(
    workdir: paths.PathLike,
    good: Any = None,
    bad: Any = None,
    overrides: Overrides = None,
    *,
    undo: bool = False,
    channel_order: str = "rgb",
) -> Model:
    """The model after it has been given examples, stored in the run along with copies of them.

    It needs none of the training images, and changes the run wholly or not at all.

    Args:
        workdir: the run folder.
        good: normal parts, such as false alarms, as `Model.predict` takes them. `features` learns
            them. For other methods they join the images that set the verdict's threshold.
        bad: defective parts, such as escapes, from which `threshold.escape_rate` sets the verdict.
        overrides: settings to store, as for `calibrate`.
        undo: take back the last update instead, with the settings that it changed.
        channel_order: of colour arrays, as for `Model.predict`.
    """
    run, changes = Run.open(workdir), dotted.flatten(overrides)
    if undo == (good is not None or bad is not None or bool(changes)):
        raise UserError("give either --good, --bad and --set, or --undo alone")
    with exclusive(run.path, "training, calibration or update"):
        return _undo(run) if undo else _add(run, good, bad, changes, channel_order)


def _add(run: Run, good: Any, bad: Any, changes: dotted.Flat, channel_order: str) -> Model:
    before = State.of(run, changes)
    given: dict[int, tuple[Sample, bool]] = {}
    for inputs, is_good in ((good, True), (bad, False)):
        for digest, sample in _read(before, inputs, is_good, channel_order):
            if given.setdefault(digest, (sample, is_good))[1] != is_good:
                raise UserError(f"{sample.name} is given as both good and bad: choose one")

    count, old = len(before.updates), detectors.load_settings(run).adjustable()
    replaced = {k: old[k] for k, v in before.trained.settings.adjustable().items() if v != old[k]}
    if not (given or replaced):
        raise UserError("there is nothing to add: give images, or a setting that the run lacks")
    updates.refuse_leftovers(run, count, [sample for sample, _ in given.values()])
    updates.clear_after(run, count)
    try:
        examples = tuple(
            updates.keep(run, count + 1, index, *pair, digest)
            for index, (digest, pair) in enumerate(given.items(), 1)
        )
        after = replace(before, updates=[*before.updates, Update(examples, replaced)])
        record = after.revised(before)
        kept_good = [updates.sample(run, one) for one in examples if one.good]
        scores = feedback.scores(after.detector, kept_good)
    except BaseException:
        updates.clear_after(run, count)
        raise
    updates.save(run, count + 1, after.updates[-1])
    model = after.store(record)
    _explain(model, examples, scores)
    feedback.check_escape_rate(record.known, after.trained.settings.thresholds)
    return model


def _undo(run: Run) -> Model:
    given = updates.listed(run, detectors.load_calibration(run))
    if not given:
        raise UserError(f"{run.path} has no update to undo")
    before = State.of(run, given[-1].replaced)
    after = replace(before, updates=given[:-1])
    model = after.store(after.revised(before))
    updates.retract(run, len(given))
    if count := len(given[-1].examples):
        folder = run.path / updates.FOLDER / str(len(given))
        progress.note(f"took back {count} example(s), which stay in {folder} until the next update")
    return model


def _read(state: State, inputs: Any, good: bool, channel_order: str) -> list[tuple[int, Sample]]:
    """Each sample with its digest. Reading them all first finds a bad file before any change."""
    form = state.trained.input_format
    found = [] if inputs is None else samples_in(inputs, form.channels)
    for given in inputs if isinstance(inputs, list | tuple) else [inputs]:
        if not isinstance(given, str | os.PathLike):
            continue
        if name := _labelled_otherwise(state.trained.settings, paths.absolute(given), good):
            said, meant = ("defective", "good") if good else ("good", "bad")
            raise UserError(f"{given} has {name} as {said}: give --{meant} only the {meant} parts")
    if state.stored:
        for sample in found:
            state.stored.thresholds.require_unit(sample)
    found = colours.in_rgb(found, channel_order, form)
    digests = list(preprocess.quantised(form, found, lambda x, *_: preprocess.digest(x)))
    trained_on = set(state.trained.statistics.train.tolist())
    for digest, sample in zip(digests, found, strict=True):
        if not good and digest in trained_on:
            progress.note(
                printable(
                    f"warning: {sample.name} is among the training images, so the run has learnt "
                    "its defect as normal: take it out, and train in a new folder"
                )
            )
    return list(zip(digests, found, strict=True))


def _labelled_otherwise(settings: Settings, path: epath.Path, good: bool) -> str | None:
    """The name of an image that a table's kinds or masks, or its folder, call the opposite."""
    if path.is_dir() and not good:  # such a folder need not be laid out as a data set
        files = discovery.find_images(path)
        return next((name for name in files if any(map(names.is_good, name.split("/")[:-1]))), None)
    if not (path.is_dir() or layouts.is_table(path)):
        return None
    dataset = settings.open_dataset(path)
    listed = [*dataset.train, *dataset.val, *dataset.test, *dataset.bad]
    defects = {one.name for one in listed if one.kind != GOOD or one.marks_anything()}
    # A table that names no defect at all may be a plain list of bad parts.
    others = {one.name for one in listed} - defects if defects else set()
    return min(defects if good else others, default=None)


def _explain(model: Model, examples: tuple[Example, ...], scores: tuple[float, ...]) -> None:
    """Tell the user what has become of the good examples, and what else to do."""
    good, limit = [one for one in examples if one.good], model.thresholds.image
    learns, kept = model.detector.settings.method.extend, model.run.path / updates.FOLDER
    if examples:
        progress.note(f"kept {len(good)} good and {len(examples) - len(good)} bad in {kept}")
    if limit is None:
        progress.note("note: threshold.value is fixed, so examples do not move the verdict")
    elif failing := [one.name for one, score in zip(good, scores, strict=True) if score > limit]:
        progress.note(
            printable(
                f"warning: {len(failing)} of {len(good)} good example(s) would still be rejected, "
                f"such as {failing[0]}"
            )
        )
    elif good:
        progress.note(f"all {len(good)} good example(s) now pass")
    if good and not learns:
        progress.note(
            f"{model.config.method} learns only by training, so good examples can move only its "
            f"threshold: to teach it, add the files of {kept}/*/good to the training images, and "
            "run `jax-anomaly train` with a new --workdir"
        )
    unused = limit is not None and model.detector.settings.thresholds.escape_rate is None
    if unused and len(good) < len(examples):
        progress.note("bad parts move the verdict once you --set threshold.escape_rate=RATE")
