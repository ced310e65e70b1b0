"""Finding the image files in a folder."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from etils import epath

from jax_anomaly.data import formats
from jax_anomaly.data.formats import dicom
from jax_anomaly.runtime import paths
from jax_anomaly.runtime.outputs import written_files

SUFFIXES = tuple(suffix for row in formats.FORMATS if row.in_folders for suffix in row.suffixes)

RUN_FILE = "anomaly_run.json"  # marks a run folder
COMPARISON = ".comparison.png"  # ends the name of `bin`'s picture
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")


def suffix(name: str) -> str:
    """The supported suffix that a name ends with, in lower case, or ''."""
    return next((ending for ending in SUFFIXES if name.lower().endswith(ending)), "")


def stem(name: str) -> str:
    """A name without its image or volume suffix."""
    return name[: len(name) - len(suffix(name))]


def exists(path: epath.Path) -> bool:
    """Whether there is such a file or folder. `FOLDER#3` names one of a folder's DICOM series."""
    return path.exists() or dicom.folder_of(path) is not None


def subfolders(folder: epath.Path) -> list[epath.Path]:
    return [entry for entry in _entries(folder) if _is_folder(entry)]


def find_images(folder: epath.Path) -> list[str]:
    """Sorted relative names of the images and volumes below `folder`, if it exists.

    A DICOM series has the name of its folder, which is "." for `folder` itself. Hidden files, run
    folders and our own results are left out.
    """
    return _sorted_out(folder)[0]


def find_others(folder: epath.Path) -> list[str]:
    """The files that `find_images` passes over for their type."""
    return _sorted_out(folder)[1]


def find_files(folder: epath.Path) -> list[str]:
    """Sorted relative names of the files of any type below `folder`. None is opened."""
    return sorted(_walk(folder, "", frozenset(), frozenset()))


def _sorted_out(folder: epath.Path) -> tuple[list[str], list[str]]:
    by_folder = defaultdict(list)
    for name in find_files(folder):
        by_folder[posixpath.dirname(name)].append(name)
    images, others = list[str](), list[str]()
    for inner, names in by_folder.items():
        plain = [name for name in names if suffix(name) not in ("", *dicom.SUFFIXES)]
        sniffed = paths.for_each(folder, sorted(set(names).difference(plain)), dicom.is_dicom)
        slices, alone = dicom.sort_out([folder / name for name in sniffed if sniffed[name]])
        if slices:
            images.append(inner or ".")
            if len(plain) < len(slices):  # a few pictures beside a series are its previews
                plain = [name for name in plain if formats.is_volume(folder / name)]
        images += plain + [posixpath.join(inner, name) for name in alone]
        others += set(names).difference(plain, (posixpath.join(inner, n) for n in slices + alone))
    return sorted(images), sorted(others)


def _is_folder(entry: epath.Path) -> bool:
    """Whether an entry is a folder. A bucket is not asked about names such as `a.png`."""
    return suffix(entry.name) in ("", *dicom.SUFFIXES) and entry.is_dir()


def _entries(folder: epath.Path) -> list[epath.Path]:
    if not folder.is_dir():
        return []
    entries = (e for e in folder.iterdir() if not e.name.startswith(".") and e.name not in _CLUTTER)
    return sorted(entries, key=lambda entry: entry.name)


def _walk(
    folder: epath.Path, prefix: str, results: frozenset[str], above: frozenset[epath.Path]
) -> Iterator[str]:
    """Names of the files below `folder`, after `prefix`, without those among our `results`."""
    real = paths.absolute(folder)
    if real in above:  # a link to a folder that contains it
        return
    for index, names in written_files(folder).items():  # binned images are data, unlike the rest
        skipped = [index] if index.endswith(COMPARISON) else names
        results |= {prefix + name for name in skipped}
    for entry in _entries(folder):
        name = prefix + entry.name
        if not _is_folder(entry):
            if name not in results:
                yield name
        elif not (entry / RUN_FILE).exists():
            yield from _walk(entry, name + "/", results, above | {real})
