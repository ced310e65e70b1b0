"""`updates/`: the examples that `update` was given, and what a method learnt from them.

Update N has its files and its `update.json` in `updates/N`. It counts only once `threshold.json`
says so, and that file is replaced last and at once, so a run is never half updated.
"""

import io
import itertools
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from jax_anomaly.data import decode, discovery, formats
from jax_anomaly.data.formats import nifti
from jax_anomaly.data.samples import Sample, open_files
from jax_anomaly.errors import UserError
from jax_anomaly.run import records
from jax_anomaly.run.folder import Run
from jax_anomaly.run.records import Calibration, Example, Update
from jax_anomaly.runtime import paths

FOLDER, _RECORD, _LEARNT = "updates", "update.json", "learnt-"
Arrays = dict[str, Any]


def listed(run: Run, calibration: Calibration | None) -> list[Update]:
    """The updates that count, oldest first. With no `calibration` to say, all complete ones do."""
    names: Any = (f"{FOLDER}/{number}/{_RECORD}" for number in itertools.count(1))
    if calibration:
        names = itertools.islice(names, calibration.updates)
    else:
        names = itertools.takewhile(lambda name: (run.path / name).exists(), names)
    return [run.read(name, partial(records.parse, Update)) for name in names]


def examples(updates: Sequence[Update], good: bool) -> list[Example]:
    """The good or the bad ones. An image that was given twice counts once, as it was given last."""
    latest = {one.digest: one for update in updates for one in update.examples}
    return [one for one in latest.values() if one.good == good]


def sample(run: Run, example: Example) -> Sample:
    """The example, to be read from the run's own copy."""

    def source(name: str) -> Any:
        if not (path := run.path / name).exists():
            raise UserError(f"{path} is gone, and `update` keeps it there: restore it from a copy")
        return np.load(io.BytesIO(path.read_bytes())) if name.endswith(".npy") else str(path)

    first, *more = map(source, example.files)
    return Sample(
        example.name,
        (first, *more) if more else first,
        region=source(example.region) if example.region else None,
        channel_names=example.channel_names,
    )


def keep(run: Run, number: int, index: int, given: Sample, good: bool, digest: int) -> Example:
    """The record of an example of update `number`, once its files are copied into the run."""

    def copy(file: Any, folder: str, prefix: str) -> str:
        own, content = _as_file(file, given.name)
        short = os.fsdecode(os.fsencode(os.path.basename(own))[-200:])
        run.write_bytes(name := f"{FOLDER}/{number}/{folder}/{prefix}-{short}", content)
        return name

    files = open_files(given.source)
    prefixes = [f"{index}.{c}" for c in range(len(files))] if len(files) > 1 else [str(index)]
    kind = "good" if good else "bad"
    names = tuple(copy(file, kind, prefix) for file, prefix in zip(files, prefixes, strict=True))
    regions = [] if given.region is None else open_files(given.region)
    region = next((copy(file, "regions", str(index)) for file in regions), None)
    origin = str(paths.absolute(files[0])) if isinstance(files[0], epath.Path) else None
    return Example(given.name, good, digest, names, region, given.channel_names, origin)


def save(run: Run, number: int, update: Update) -> None:
    run.write(f"{FOLDER}/{number}/{_RECORD}", asdict(update))


def retract(run: Run, number: int) -> None:
    """Drop the record of an update. Its files stay until the next, as they may be the only copy."""
    (run.path / FOLDER / f"{number}/{_RECORD}").unlink(missing_ok=True)


def clear_after(run: Run, count: int) -> None:
    """Remove what undone or interrupted updates have left beyond the first `count`."""
    for folder in _leftovers(run, count):
        retract(run, int(folder.name))
        if folder.exists():
            folder.rmtree()


def refuse_leftovers(run: Run, count: int, given: Sequence[Sample]) -> None:
    """Raise if `clear_after` would remove a file of these samples. It may be the only copy."""
    for folder in _leftovers(run, count):
        # An array from an .npy file has that file in its name, and none in `files`.
        for name in (name for one in given for name in (one.name, *one.files)):
            if paths.absolute(name).is_relative_to(paths.absolute(folder)):
                raise UserError(
                    f"{name} was taken back, and the next update empties {folder}: copy what you "
                    "need out of it, and give the copies"
                )


def load_learnt(run: Run, key: str, before: Arrays) -> Arrays | None:
    """The nested dictionaries of arrays that `save_learnt` stored under `key`, if any."""
    if not (run.path / _learnt(key)).exists():
        return None
    stored = run.read_arrays(_learnt(key), "delete it, and it is learnt again from the examples")
    flat = flatten_dict(before, keep_empty_nodes=True, sep="/")
    for title, array in stored.items():
        kind, name = title.split(":", 1)
        flat[name] = np.concatenate([flat[name], array]) if kind == "tail" else array
    return unflatten_dict(flat, sep="/")


def save_learnt(run: Run, key: str, before: Arrays, after: Arrays) -> None:
    """Store which arrays are new or have changed. Of one that has only grown, just the tail."""
    if (run.path / _learnt(key)).exists():
        return
    changes, flat = {}, flatten_dict(before, sep="/")
    for name, new in flatten_dict(after, sep="/").items():
        if np.array_equal(old := flat.get(name), new):
            continue
        if np.ndim(old) and np.array_equal(new[: len(old)], old):
            changes[f"tail:{name}"] = new[len(old) :]
        else:
            changes[f"whole:{name}"] = new
    run.write_arrays(_learnt(key), **changes)


def prune_learnt(run: Run, keys: Collection[str]) -> None:
    kept = {run.path / _learnt(key) for key in keys}
    for file in (run.path / FOLDER).iterdir() if (run.path / FOLDER).exists() else ():
        if file.name.startswith(_LEARNT) and file not in kept:
            file.unlink(missing_ok=True)


def _leftovers(run: Run, count: int) -> list[epath.Path]:
    folders = discovery.subfolders(run.path / FOLDER)
    return [one for one in folders if one.name.isdecimal() and int(one.name) > count]


def _as_file(source: Any, name: str) -> tuple[str, bytes]:
    """A name and the bytes of a copy. Of DICOM, whose headers name patients, only pixels."""
    if nifti.is_image(source) or formats.format_for(source) is formats.DICOM:
        scan = decode.read(source, name)
        if scan.geometry:
            voxels = scan.pixels[..., 0]
            voxels = voxels if scan.missing is None else np.where(scan.missing, np.nan, voxels)
            return f"{name}.nii.gz", scan.geometry.encode(scan.geometry.restore(voxels))
        source = scan.pixels[0]
    if not isinstance(source, np.ndarray):
        return source.name, source.read_bytes()
    np.save(stream := io.BytesIO(), source)
    return f"{name}.npy", stream.getvalue()


def _learnt(key: str) -> str:
    return f"{FOLDER}/{_LEARNT}{key}.npz"
