"""One image or volume, not yet read, with what is known about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from etils import epath

from jax_anomaly.data import alignment, decode, formats, masks
from jax_anomaly.data.intensity import full_scale
from jax_anomaly.errors import UserError

GOOD = "good"


@dataclass(frozen=True, slots=True)
class Sample:
    """`source`, `mask` and `region` are each a path, an array, or a function that fetches one.

    A path may be the folder of a DICOM series, and a source may be one of nibabel's images.
    A tuple of sources is co-registered channels. A tuple of masks marks what any of them does.
    """

    name: str
    source: Any
    kind: str = GOOD
    mask: Any = None
    mask_problem: str | None = None  # why its label or an expected mask is not there
    label: int | None = None  # its class, for one-class experiments
    subject: str | None = None  # the patient or part that it shows
    region: Any = None  # a mask of where to look
    channel_names: tuple[str, ...] = ()  # the NAMEs of a table's `image_NAME` columns
    mask_set: masks.MaskSet | None = field(default=None, compare=False, repr=False)
    known_volume: bool | None = field(default=None, compare=False, repr=False)  # `is_volume`

    @property
    def is_volume(self) -> bool:
        """Whether `read` gives a volume. The answer is kept, as it may take a DICOM header."""
        if self.known_volume is None:
            first = open_files(self.source)[0]
            object.__setattr__(self, "known_volume", formats.is_volume(first))
        return bool(self.known_volume)

    @property
    def files(self) -> list[str]:
        """The paths of its image, mask and region files."""
        sources = (self.source, self.mask, self.region)
        return [part for source in sources for part in _parts(source) if isinstance(part, str)]

    def read(self) -> decode.Scan:
        """Its pixels, with the files of several channels stacked along the last axis."""
        files = open_files(self.source)
        if len(files) == 1:
            return decode.read(files[0], self.name)
        names = [
            self._called(file, f"channel {number}") for number, file in enumerate(files, start=1)
        ]
        scans = [decode.read(file, name) for file, name in zip(files, names, strict=True)]
        for scan, name in zip(scans[1:], names[1:], strict=True):
            if scan.shape != scans[0].shape or alignment.difference(scan, scans[0]):
                raise UserError(
                    f"{name} ({describe_shape(scan.shape)}) is not on the grid of {names[0]} "
                    f"({describe_shape(scans[0].shape)}): register and resample it to that one"
                )
            # The channels of an image share one range, in which the narrower type would vanish.
            if not scan.geometry and full_scale(scan.pixels) != full_scale(scans[0].pixels):
                raise UserError(
                    f"{name} is {scan.pixels.dtype} and {names[0]} is {scans[0].pixels.dtype}: "
                    "save the channels of an image in one type, with similar ranges"
                )
        gaps = [scan.missing for scan in scans if scan.missing is not None]
        return replace(
            scans[0],
            pixels=np.concatenate([scan.pixels for scan in scans], axis=-1),
            missing=np.logical_or.reduce(gaps) if gaps else None,
        )

    def read_mask(self, scan: decode.Scan) -> np.ndarray | None:
        """The truth for this sample's scan, (slices, h, w); `None` for a defect with no mask."""
        if self.mask_problem:
            raise UserError(self.mask_problem)
        if self.mask is None:
            return np.zeros(scan.shape, bool) if self.kind == GOOD else None
        marked = [self._fitted(mask, name, scan) for name, mask in self._masks()]
        return marked[0] if len(marked) == 1 else np.logical_or.reduce(marked)

    def normal_slices(self, scan: decode.Scan) -> np.ndarray:
        """Which slices of a training or calibration scan its mask, if any, leaves clear."""
        mask = None if self.mask is None else self.read_mask(scan)
        clear = np.ones(scan.shape[0], bool) if mask is None else ~np.asarray(mask.any((1, 2)))
        if not clear.any():
            raise UserError(f"{self.name} has no slice that its mask leaves clear: move it to test")
        return clear

    def marks_anything(self) -> bool:
        """Whether it has a mask that is not empty. The image itself is not read."""
        return self.mask is not None and any(mask.pixels.any() for _, mask in self._masks())

    def read_region(self, scan: decode.Scan) -> np.ndarray | None:
        """Where to look in this sample's scan, (slices, h, w); `None` for everywhere."""
        if self.region is None:
            return None
        (file,) = open_files(self.region)
        name = self._called(file, "the region")
        region = self._fitted(masks.read(file, name), name, scan)
        if not region.any():
            raise UserError(f"{name} is empty: draw where to look in white, on black")
        return region

    def _masks(self) -> list[tuple[str, decode.Scan]]:
        mask_set = self.mask_set or masks.MaskSet([self._mask_entry()])
        named = [(self._called(file, "the mask"), file) for file in open_files(self.mask)]
        return [(name, mask_set.read(file, name)) for name, file in named]

    def _mask_entry(self) -> masks.Entry:
        return self._called(_parts(self.mask)[0], "the mask"), partial(open_files, self.mask)

    def _called(self, file: Any, role: str) -> str:
        """How messages name one of this sample's files."""
        return str(file) if isinstance(file, str | epath.Path) else f"{role} of {self.name}"

    def _fitted(self, mask: decode.Scan, name: str, scan: decode.Scan) -> np.ndarray:
        """The pixels of a mask, which is refused unless it lies on the scan."""
        # With a wrong affine, a mask of the right size may have been cut along another axis.
        alike = sorted(mask.shape) == sorted(scan.shape)
        if alike and mask.geometry and scan.geometry and (how := alignment.difference(mask, scan)):
            raise UserError(
                f"{name} is not aligned with {self.name}: {how}. Save it with that scan's affine "
                "if it was drawn on its voxels, or else resample it"
            )
        if mask.shape != scan.shape:
            raise UserError(
                f"{name} is {describe_shape(mask.shape)} but {self.name} is "
                f"{describe_shape(scan.shape)}: save the mask at the image's size"
            )
        return mask.pixels[..., 0]


def with_mask_rule(samples: Sequence[Sample], setting: str) -> list[Sample]:
    """The samples, with their masks made one set that `data.masks=setting` reads."""
    entries = [sample._mask_entry() for sample in samples if sample.mask is not None]
    mask_set = masks.MaskSet(entries, setting)
    return [s if s.mask is None else replace(s, mask_set=mask_set) for s in samples]


def describe_shape(shape: tuple[int, ...]) -> str:
    """(slices, h, w) as people write it: width x height, and then any slices."""
    slices, height, width = shape
    return f"{width}x{height}" + (f"x{slices}" if slices > 1 else "")


def open_files(source: Any) -> list[masks.Source]:
    """The files or arrays behind a sample's `source`, `mask` or `region`."""
    parts = _parts(source() if callable(source) else source)
    return [epath.Path(part) if isinstance(part, str) else part for part in parts]


def _parts(source: Any) -> tuple[Any, ...]:
    return source if type(source) is tuple else (source,)  # a Blob is a named tuple
