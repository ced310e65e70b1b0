"""Writing results: whole or not at all, and never over a file that is not ours."""

import csv
import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from jax_anomaly.data import files
from jax_anomaly.errors import UserError

_STAGING = ".jax-anomaly-staging-"


def write_atomically(path: epath.Path, content: bytes) -> None:
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def png_bytes(pixels: np.ndarray) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def printable(text: str) -> str:
    """A file name that is not valid Unicode, with its odd bytes spelled out."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def as_path_cell(path: str) -> str:
    """A path that a spreadsheet will not run, and that still names the same file."""
    return "./" + path if _looks_like_formula(path) else path


def _looks_like_formula(text: str) -> bool:
    return text.lstrip().startswith(tuple("=+-@"))


def csv_bytes(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return printable("'" + value if _looks_like_formula(value) else value)

    stream = io.StringIO()
    csv.writer(stream).writerows([columns, *([cell(value) for value in row] for row in rows)])
    return stream.getvalue().encode()


@contextmanager
def results_folder(
    out: files.PathLike, names: Sequence[str], inputs: Iterable[Any] = ()
) -> Iterator[Path]:
    """Yield a folder to write into; on success its files replace the earlier results in `out`.

    Args:
        out: the destination. Files that an earlier command did not write stay untouched.
        names: the files that will be written, if known, so that a clash is refused before the
            work. The first is the index to the rest: it is removed first and arrives last.
        inputs: sources that must survive.
    """
    folder = files.absolute(out)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: give a folder for the results")
    old = files.written_files(folder)
    replaced = {f"{folder}/{name}" for name in old}
    for source in inputs:
        if isinstance(source, str) and os.path.realpath(source) in replaced:
            raise UserError(f"{source} is an input and would be replaced: choose another --out")
    _refuse_clashes(folder, names, old)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked_staging(folder) as staging:
        yield staging
        old = files.written_files(folder)
        new = [p.relative_to(staging).as_posix() for p in staging.rglob("*") if p.is_file()]
        _refuse_clashes(folder, new, old)
        write_atomically(folder / files.MANIFEST, json_bytes(sorted({*old, *new})))
        for name in sorted(old, key=lambda name: name not in names[:1]):
            (folder / name).unlink(missing_ok=True)
        for parent in sorted({(folder / name).parent for name in old} - {folder}, reverse=True):
            with suppress(OSError, ValueError):  # it stays if the user has put something in it
                parent.rmdir()
        for parent in {(folder / name).parent for name in new}:
            parent.mkdir(parents=True, exist_ok=True)
        for name in sorted(new, key=lambda name: name in names[:1]):
            os.replace(staging / name, folder / name)
        write_atomically(folder / files.MANIFEST, json_bytes(sorted(new)))


@contextmanager
def exclusive(folder: epath.Path, activity: str) -> Iterator[None]:
    """Hold `folder` against other processes. The system frees it if this one dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".jax-anomaly.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"{folder} is in use by another {activity}: wait, or use another") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _locked_staging(folder: epath.Path) -> Iterator[Path]:
    with exclusive(folder, "command"):
        for abandoned in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            yield Path(staging)


def _refuse_clashes(folder: epath.Path, names: Iterable[str], ours: Iterable[str]) -> None:
    for name in set(names).difference(ours):
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists and is not our result: choose another --out")
