"""TIFF files of one page or many, with ImageJ's and OME's descriptions."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from jax_anomaly.data.stacks.record import Stack
from jax_anomaly.errors import UserError

_LOSSLESS = (COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.ZSTD, COMPRESSION.PACKBITS)
_AS_STORED = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
# ImageJ's entries that tifffile writes anew, or that are drawn on the old pixels.
_STALE = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack", "ROI", "Overlays")
_KEPT = (34675, 50838, 50839)  # of the private tags: the colour profile, and ImageJ's
_BIG = 2**32 - 2**25


def open_tiff(path: Path) -> Stack:
    with tifffile.TiffFile(path) as tiff:
        first, series = tiff.pages.first, tiff.series[0]
        if series.is_multifile:
            raise UserError("is part of a series of several files: save that as one file")
        # A stack that was saved page by page is a series for each. Thumbnails are left out.
        whole = len(tiff.series) == 1
        full = [] if whole else [page for page in tiff.pages if not getattr(page, "is_reduced", 0)]
        if any((page.shape, page.dtype) != (first.shape, series.dtype) for page in full):
            raise UserError("has pages of different sizes or types: save each kind on its own")
        numbers = [page.index for page in full]
        stored = series.shape if whole else (len(full), *first.shape)
        axes, offset = (series.axes, series.dataoffset) if whole else ("Q" + first.axes, None)
        dropped = tuple(
            tag.name for tag in first.tags if tag.code >= 2**15 and tag.code not in _KEPT
        )
        dtype, options = np.dtype(tiff.byteorder + series.dtype.char), _options(tiff, axes)
        ome = tiff.ome_metadata
    planar = first.axes.startswith("S")
    if first.samplesperpixel > 4 or first.imagedepth > 1 or first.extrasamples[:1] == (0,):
        raise UserError("has bands that are not colour or transparency: save them as pages")

    def read(indices: Sequence[int]) -> Iterator[np.ndarray]:
        with tifffile.TiffFile(path) as tiff:
            for index in indices:
                if offset is None:
                    page: Any = tiff.series[0][index] if whole else tiff.pages[numbers[index]]
                    image = page.asarray()
                else:  # ImageJ lists only the first page of a large stack
                    start = offset + index * first.nbytes
                    image = np.fromfile(path, dtype, first.size, offset=start)
                image = image.reshape(first.shape)
                yield np.atleast_3d(np.moveaxis(image, 0, -1) if planar else image)

    def write(target: Path, images: Iterator[np.ndarray], factor: int) -> None:
        shape = [n // factor if axis in "YX" else n for axis, n in zip(axes, stored, strict=True)]
        large = math.prod(shape) * dtype.itemsize > _BIG
        described: dict[str, Any] = {"description": _coarser(ome, factor).encode()} if ome else {}
        tifffile.imwrite(
            target,
            (np.moveaxis(image, -1, 0) if planar else image for image in images),
            shape=shape,
            dtype=series.dtype,
            bigtiff=large and not options["imagej"],
            resolution=tuple(value / factor for value in resolution) or None,
            **options | described,
        )

    resolution = options.pop("resolution")
    sides = (first.imagelength, first.imagewidth, first.samplesperpixel)
    return Stack((math.prod(stored) // first.size, *sides), read, write, dropped)


def _options(tiff: tifffile.TiffFile, axes: str) -> dict[str, Any]:
    """How to write a file like this one."""
    page, metadata = tiff.pages.first, None
    photometric = page.photometric
    if photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
        photometric = PHOTOMETRIC.RGB
    # In ImageJ a palette only colours the measured values.
    if photometric not in _AS_STORED and not (tiff.is_imagej and page.colormap is not None):
        raise UserError("is in a palette or in CMYK: save it as grey or RGB")
    if tiff.imagej_metadata:
        metadata = {k: v for k, v in tiff.imagej_metadata.items() if k not in _STALE}
        metadata["axes"] = axes
    elif tiff.shaped_metadata:
        metadata = {k: v for k, v in tiff.shaped_metadata[0].items() if k != "shape"}
    orientation = page.tags.valueof("Orientation")
    return {
        "photometric": photometric,
        "planarconfig": page.planarconfig if page.samplesperpixel > 1 else None,
        "extrasamples": page.extrasamples or None,
        "colormap": page.colormap,
        "iccprofile": page.iccprofile,
        "compression": page.compression if page.compression in _LOSSLESS else None,
        "resolution": page.resolution if "XResolution" in page.tags else (),
        "resolutionunit": page.resolutionunit,
        "imagej": tiff.is_imagej,
        "ome": False,
        "metadata": metadata,
        "description": page.description.encode() if metadata is None else None,
        "extratags": [("Orientation", "H", 1, int(orientation), False)] if orientation else [],
    }


def _coarser(ome: str, factor: int) -> str:
    def change(match: re.Match[str]) -> str:
        name, value = match.groups()
        new = float(value) * factor if name.startswith("Physical") else int(value) // factor
        return f'{name}="{new}"'

    return re.sub(r"""\b((?:Physical)?Size[XY])=["']([^"']+)["']""", change, ome)
