"""`train`: check the data, start or resume the run, then calibrate."""

from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jax_anomaly import hosts
from jax_anomaly.data import audit, batches, files, layouts, outline, textures
from jax_anomaly.data.outputs import exclusive
from jax_anomaly.data.views import InputFormat
from jax_anomaly.errors import UserError
from jax_anomaly.workflows import calibration, checkpoints, loop, progress, settings
from jax_anomaly.workflows.model import Model
from jax_anomaly.workflows.run import Run, digest
from jax_anomaly.workflows.sharding import DataParallel

_VALIDATION_IMAGES, _OUTLINE_IMAGES = 256, 1024
_MAY_CHANGE = ("train.steps", "train.dispatch_steps", "train.log_every", "train.checkpoint_every")


def train(
    data: files.PathLike | np.ndarray,
    workdir: files.PathLike,
    method: str | None = None,
    preset: str | None = None,
    config: files.PathLike | settings.Overrides = None,
    overrides: settings.Overrides = None,
) -> Model:
    """Train on normal images, set the thresholds, and return the model.

    Calling it again resumes an unfinished run, and a larger `train.steps` continues a finished one.

    Args:
        data: a folder, an .npy or .npz file, or an array of normal images.
        workdir: the run folder.
        method: a name in the registry; the default is `anoddpm`.
        preset: `small` (the default) or `paper`.
        config: a file with `get_config()`, or the settings themselves.
        overrides: settings by dotted key, which win over `config`.
    """
    resolved = settings.choose(method, preset, config, overrides, layouts.name_of(data))
    dataset = layouts.open_dataset(data, resolved.data.normal_label)
    split = dataset.with_validation(resolved.seed, resolved.data.validation_fraction)
    audit.require_one_kind([*split.train, *split.val])
    run = Run.claim(workdir)
    resolved, ignored = run.with_own_ignore_mask(resolved)
    devices = DataParallel(resolved.train.batch_size, resolved.train.get("accumulate", 1))
    if hosts.is_leader():
        for problem in audit.summarised(audit.cheap_problems(dataset)):
            progress.note(f"warning: {problem}")

    with exclusive(run.path, "training"):
        saved = checkpoints.listed(run)
        if saved:
            _refuse_changes(run, resolved, saved[-1].step)
            input_format = run.input_format()
        else:
            shape = settings.input_shape(resolved)
            input_format = hosts.leader(lambda: InputFormat.fit(split.train, *shape))
        if ignored is not None:
            audit.fitted_ignore_mask(ignored, split.val[0].read().shape, split.val[0].name)
        with closing(batches.Store(input_format)) as store:
            trained_on, validated_on = _fill(store, split, resolved.train.batch_size, devices.slots)
            if saved and not np.array_equal(run.read_arrays("data.npz")["train"], trained_on):
                raise UserError(
                    f"{run.path} was trained on other images than those in "
                    f"{dataset.location or 'this array'}: train in a new folder"
                )
            facts = {"names": split.signature(), "validation": validated_on}
            run.start(resolved, input_format, dataset.location, **facts)
            run.keep_ignore_mask(resolved, ignored)
            if not saved or saved[-1].step < resolved.train.steps:
                _fit(run, resolved, devices, store, trained_on, len(split.val), split.location)
        hosts.gather(None)  # the leader's files are there before anyone reads them
        return calibration.after_training(run, split)


def branch(model: Model, workdir: files.PathLike, changes: settings.Flat, steps: int) -> Model:
    """Train a copy of a model `steps` further, with other settings."""
    source, copy = model.run, Run.claim(workdir)
    facts, last = source.facts(), checkpoints.listed(source)[-1].step
    if facts["data"] is None:
        raise UserError(f"{source.path} remembers no training data to go on with: use --steps 0")
    changes = {**changes, "score.ignore_mask": model.config.score.ignore_mask}
    config = settings.resolve(model.config, changes, {"train.steps": last + steps})
    copy.write(files.RUN_FILE, facts)
    copy.write("config.json", config.to_dict())
    copy.write_arrays("data.npz", **source.read_arrays("data.npz"))
    copy.keep_ignore_mask(config, model.ignored)
    checkpoints.copy(source, copy, last)
    return train(facts["data"], workdir, config=config)


def textures_for(config: ConfigDict, location: str | None, channels: int) -> dict[str, np.ndarray]:
    """The extra argument of a method that paints with textures, if there are any."""
    if "textures" not in config.train:
        return {}
    found = textures.load(config.train.textures, location, config.data.size, channels)
    progress.note("textures: " + ("generated" if found is None else f"{len(found)} photographs"))
    return {} if found is None else {"textures": found}


def _fill(
    store: batches.Store, split: layouts.Dataset, size: int, slots: range
) -> tuple[np.ndarray, str]:
    """Read this host's share. Returns a digest of each training image, and one of the rest."""
    count = len(split.train)
    own = [*batches.share(count, size, slots)]
    own += [count + index for index in batches.share(len(split.val), size, slots)]

    def read() -> dict[int, int]:
        digests = store.fill([*split.train, *split.val], own)
        return dict(zip(own, progress.bar(digests, "reading", len(own), "file"), strict=True))

    digests = dict(pair for found in hosts.each(read) for pair in found.items())
    ordered = [digests[index] for index in sorted(digests)]
    return np.array(ordered[:count], np.uint64), digest(ordered[count:])


def _fit(
    run: Run,
    config: ConfigDict,
    devices: DataParallel,
    store: batches.Store,
    trained_on: np.ndarray,
    held_out: int,
    location: str | None,
) -> None:
    size, slots = config.train.batch_size, devices.slots

    def batch(first: int, count: int, step: int) -> np.ndarray:
        indices, positions = batches.draw(config.seed, step, count, size)
        return store.crops(first + indices[slots], positions[slots])

    steps = range(-(-_VALIDATION_IMAGES // size))
    validation = [batch(len(trained_on), held_out, step) for step in steps]
    batch_fn = partial(batch, 0, len(trained_on))
    extras = {}
    if not checkpoints.listed(run):
        glance = outline.of(map(batch_fn, range(-(-_OUTLINE_IMAGES // size))))
        run.write_arrays("data.npz", train=trained_on, **glance)
        find = partial(textures_for, config, location, validation[0].shape[-1])
        extras = hosts.leader(find)
    loop.fit(run, config, devices, batch_fn, [devices.batch(x) for x in validation], extras)


def _refuse_changes(run: Run, config: ConfigDict, step: int) -> None:
    if run.facts().get("imported"):
        raise UserError(f"{run.path} was imported, with no optimiser state: train in a new folder")
    old: dict[str, Any] = settings.flatten(run.config())
    changed = [
        f"{key} is {settings.show(old.get(key))} there, not {settings.show(value)}"
        for key, value in settings.flatten(config).items()
        if key not in _MAY_CHANGE and old.get(key) != value
    ]
    if changed:
        raise UserError(
            f"{run.path} has a different config ({'; '.join(changed[:6])}): give the same "
            "settings, or a new --workdir; `calibrate --set` changes the scoring"
        )
    if config.train.steps < step:
        raise UserError(
            f"{run.path} is at step {step}, past train.steps={config.train.steps}: "
            "ask for at least that many, or give a new --workdir"
        )
