"""Finding the image files in a folder."""

import importlib.util
import io
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

from etils import epath

from jax_anomaly.errors import UserError

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
PICTURE_SUFFIXES = (".png", *JPEG_SUFFIXES, ".bmp", ".webp", ".pgm", ".ppm")
TIFF_SUFFIXES = (".tif", ".tiff")
VOLUME_SUFFIXES = (".nii", ".nii.gz")
SUFFIXES = PICTURE_SUFFIXES + TIFF_SUFFIXES + VOLUME_SUFFIXES

RUN_FILE = "anomaly_run.json"  # marks a run folder
MANIFEST = ".jax-anomaly-outputs.json"  # lists the results that were written into a folder
COMPARISON = ".comparison.png"  # ends the name of `bin`'s picture
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")

PathLike = str | os.PathLike[str]


class Blob(NamedTuple):
    """A file's content that is already in memory."""

    name: str
    content: bytes

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content


File: TypeAlias = epath.Path | Blob


@contextmanager
def local(file: File) -> Iterator[Path]:
    """A file or folder on this machine, for libraries that want one: itself, or else a copy."""
    if not isinstance(file, Blob) and not is_remote(file):
        yield Path(file)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "copy" + suffix(file.name))
        if isinstance(file, Blob):
            path.write_bytes(file.content)
        else:
            copy(file, epath.Path(path))
        yield path


def copy(source: epath.Path, target: epath.Path) -> None:
    """A file or a whole folder, to or from a bucket."""
    if source.is_dir():
        for entry in source.iterdir():
            copy(entry, target / entry.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.copy(target, overwrite=True)


def absolute(path: PathLike) -> epath.Path:
    """With `~` and links resolved."""
    if os.fspath(path).startswith("gs://") and not importlib.util.find_spec("gcsfs"):
        raise UserError(f'{path} is in a bucket, which needs an extra: pip install ".[gcs]"')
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
    return [entry for entry in _entries(folder) if not suffix(entry.name) and entry.is_dir()]


def find_images(folder: epath.Path) -> list[str]:
    """Sorted relative names of the images and volumes below `folder`, if it exists.

    Hidden files, run folders and our own results are left out.
    """
    return sorted(filter(suffix, _walk(folder, "", frozenset(), frozenset())))


def find_others(folder: epath.Path) -> list[str]:
    """The files that `find_images` passes over for their type."""
    return sorted(name for name in _walk(folder, "", frozenset(), frozenset()) if not suffix(name))


def written_files(folder: epath.Path) -> dict[str, list[str]]:
    """Relative names of the results in `folder`, under the name of each command's main file."""
    manifest = folder / MANIFEST
    if not manifest.exists():
        return {}
    try:
        return {
            index: [name for name in names if not {"", ".."} & set(name.split("/"))]
            for index, names in json.loads(manifest.read_text()).items()
        }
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
    for index, names in written_files(folder).items():  # binned images are data, unlike the rest
        results |= {prefix + name for name in ([index] if index.endswith(COMPARISON) else names)}
    for entry in _entries(folder):
        name = prefix + entry.name
        if suffix(name) or not entry.is_dir():
            if name not in results:
                yield name
        elif not (entry / RUN_FILE).exists():
            yield from _walk(entry, name + "/", results, above | {real})
