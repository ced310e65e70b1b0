"""MRC files. Each section is an image, so the spacing between sections stays as it is."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_anomaly.data.stacks.record import Stack

_KEPT = ("nzstart", "mx", "my", "mz", "cella", "cellb", "mapc", "mapr", "maps", "ispg", "origin")
_IMOD = b"IMOD"


def open_mrc(path: Path) -> Stack:
    import mrcfile

    # Permissive, because microscopes' own software often leaves out the format's marks.
    with warnings.catch_warnings(action="ignore"), mrcfile.mmap(path, permissive=True) as old:
        if old.data is None:
            raise ValueError("it is cut short, or is not MRC")
        header, extended, stored = old.header.copy(), old.extended_header, old.data.shape
        dtype, offset = old.data.dtype, old.data.offset
    # IMOD's bytes are unsigned unless the lowest of its flags is set; the standard's are signed.
    stamp = header.tobytes()[152:160]
    unsigned = dtype == np.int8 and stamp[:4] == _IMOD and not stamp[4] & 1
    values = np.dtype(np.uint8) if unsigned else dtype
    *leading, height, width = stored

    def read(indices: Sequence[int]) -> Iterator[np.ndarray]:
        for index in indices:
            start = offset + index * height * width * dtype.itemsize
            yield np.fromfile(path, values, height * width, offset=start).reshape(height, width, 1)

    def write(target: Path, images: Iterator[np.ndarray], factor: int) -> None:
        shape = (*leading, height // factor, width // factor)
        options = {"mrc_mode": int(header.mode), "extended_header": extended}
        with mrcfile.new_mmap(target, shape, exttyp=header.exttyp.item(), **options) as new:
            for name in (*_KEPT, "extra1", "extra2", "nlabl", "label"):
                new.header[name] = header[name]
            _coarsen(new, header, factor)
            figures = []
            with target.open("r+b") as stream:  # not through the map, whose pages would stay
                stream.seek(new.data.offset)
                for image in images:
                    stream.write(image.tobytes())
                    wide = image.astype(np.float64)
                    figures.append((wide.min(), wide.max(), wide.mean(), wide.var()))
            lows, highs, means, variances = np.transpose(figures)
            new.header.dmin, new.header.dmax, new.header.dmean = min(lows), max(highs), means.mean()
            new.header.rms = np.sqrt(variances.mean() + means.var())

    return Stack((int(np.prod(leading)), height, width, 1), read, write)


def _coarsen(new: Any, old: Any, factor: int) -> None:
    """A voxel's size is the cell's side over its count of samples, and columns may be any axis."""
    in_order = sorted(map(int, (old.mapc, old.mapr, old.maps))) == [1, 2, 3]
    for stored, number in (("x", old.mapc), ("y", old.mapr)):
        axis = "xyz"[int(number) - 1] if in_order else stored
        samples = max(int(old[f"m{axis}"]), 1)
        fewer = max(samples // factor, 1)
        new.header[f"m{axis}"] = fewer
        new.header.cella[axis] = old.cella[axis] * factor * fewer / samples
        new.header[f"n{stored}start"] = old[f"n{stored}start"] // factor
    if old.exttyp in (b"FEI1", b"FEI2") and (sections := new.indexed_extended_header) is not None:
        sections["Pixel size X"] *= factor
        sections["Pixel size Y"] *= factor
