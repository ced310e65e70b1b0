"""Finding the image files in a folder."""

import json
import os
from collections.abc import Iterator

from etils import epath

from jax_anomaly.errors import UserError

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
TIFF_SUFFIXES = (".tif", ".tiff")
VOLUME_SUFFIXES = (".nii", ".nii.gz")
SUFFIXES = PICTURE_SUFFIXES + TIFF_SUFFIXES + VOLUME_SUFFIXES

RUN_FILE = "anomaly_run.json"  # marks a run folder
MANIFEST = ".jax-anomaly-outputs.json"  # lists the results that were written into a folder
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")

PathLike = str | os.PathLike[str]


def absolute(path: PathLike) -> epath.Path:
    """With `~` and links resolved."""
    return epath.Path(path if is_remote(path) else os.path.realpath(os.path.expanduser(path)))


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def suffix(name: str) -> str:
    """The supported suffix that a name ends with, in lower case, or ''."""
    return next((ending for ending in SUFFIXES if name.lower().endswith(ending)), "")


def stem(name: str) -> str:
    return name[: len(name) - len(suffix(name))]


def is_volume(name: str) -> bool:
    return suffix(name) in VOLUME_SUFFIXES


def subfolders(folder: epath.Path) -> list[epath.Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def find_images(folder: epath.Path) -> list[str]:
    """Sorted relative names of the images and volumes below `folder`, if it exists.

    Hidden files, run folders and our own results are left out.
    """
    return sorted(_walk(folder, "", frozenset(), frozenset()))


def written_files(folder: epath.Path) -> list[str]:
    """Relative names of the results that an earlier command wrote into `folder`."""
    manifest = folder / MANIFEST
    if not manifest.exists():
        return []
    try:
        names = json.loads(manifest.read_text())
        return [name for name in names if not {"", ".."} & set(name.split("/"))]
    except (ValueError, TypeError, AttributeError):
        raise UserError(f"{manifest} is damaged: delete it and the results beside it") from None


def _entries(folder: epath.Path) -> list[epath.Path]:
    if not folder.is_dir():
        return []
    entries = (e for e in folder.iterdir() if not e.name.startswith(".") and e.name not in _CLUTTER)
    return sorted(entries, key=lambda entry: entry.name)


def _walk(
    folder: epath.Path, prefix: str, results: frozenset[str], above: frozenset[epath.Path]
) -> Iterator[str]:
    real = absolute(folder)
    if real in above:  # a link to a folder that contains it
        return
    results |= {prefix + name for name in written_files(folder)}
    for entry in _entries(folder):
        name = prefix + entry.name
        if not entry.is_dir():
            if suffix(name) and name not in results:
                yield name
        elif not (entry / RUN_FILE).exists():
            yield from _walk(entry, name + "/", results, above | {real})
