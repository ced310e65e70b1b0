"""The file formats: one table from a name's suffix to the function that reads and writes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from jax_anomaly.data.formats import dicom, mrc, nifti, npy, pillow, tiff
from jax_anomaly.data.formats.stack import Purpose, Stack, faults_of, finite, limit
from jax_anomaly.errors import UserError


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    open: Callable[[Any, Purpose], AbstractContextManager[Stack]]
    writable: bool = True
    in_folders: bool = True  # whether such a file counts as an image in a folder of images


NIFTI = Format((".nii", ".nii.gz"), nifti.open_nifti, writable=False)
MGH = Format((".mgz", ".mgh"), nifti.open_nifti, writable=False)
DICOM = Format(dicom.SUFFIXES, dicom.open_dicom, writable=False)
NPY = Format((".npy",), npy.open_npy, in_folders=False)
FORMATS = (
    *(Format((end,), pillow.open_picture) for end in (".png", ".bmp", ".webp", ".pgm", ".ppm")),
    Format((".jpg", ".jpeg", ".jfif"), pillow.open_picture),
    Format((".tif", ".tiff"), tiff.open_tiff),
    Format(mrc.SUFFIXES, mrc.open_mrc, in_folders=False),
    NIFTI,
    MGH,
    DICOM,
    NPY,
)
WRITABLE = ", ".join(row.suffixes[0] for row in FORMATS if row.writable)  # for messages
_OTHER = Format((), pillow.open_picture, writable=False)


def format_of(name: str) -> Format:
    """The table's row for a file name. Pillow may still read a file that has none."""
    return next((row for row in FORMATS if name.lower().endswith(row.suffixes)), _OTHER)


def format_for(source: Any) -> Format:
    """The table's row for a file, a DICOM series, an array or one of nibabel's images."""
    if isinstance(source, np.ndarray):
        return NPY
    if nifti.is_image(source):
        return NIFTI
    row = format_of(source.name)
    unnamed = row is _OTHER and isinstance(source, epath.Path)
    return DICOM if unnamed and (dicom.folder_of(source) or dicom.is_dicom(source)) else row


def is_volume(source: Any) -> bool:
    """Whether a source holds a volume. Only of DICOM is anything read to tell."""
    row = format_for(source)
    return dicom.is_volume(source) if row is DICOM else row in (NIFTI, MGH)


def open_stack(source: Path | np.ndarray, name: str) -> Stack:
    """A stack to bin, which holds no pixels and no open file. Its errors start with `name`."""
    row = format_of(source.name) if isinstance(source, Path) else NPY

    def read(indices: Sequence[int]) -> Iterator[np.ndarray]:
        with faults_of(name), row.open(source, "binning") as stack:
            yield from map(finite, stack.read(indices))

    def write(target: Path, images: Iterator[np.ndarray], factor: int) -> None:
        with row.open(source, "binning") as stack:
            stack.write(target, images, factor)

    if isinstance(source, Path) and not source.exists():
        raise UserError(f"{name} does not exist")
    if not row.writable:
        raise UserError(f"{name} cannot be binned: save it as one of {WRITABLE}")
    with faults_of(name), row.open(source, "binning") as stack:
        limit(*stack.shape[1:3])
        return replace(stack, read=read, write=write, name=name)
