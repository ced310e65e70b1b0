"""One image or volume, not yet read, with what is known about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from jax_anomaly.data import decode, files, masks
from jax_anomaly.errors import UserError

GOOD = "good"


@dataclass(frozen=True, slots=True)
class Sample:
    """`source` and `mask` are each a path, an array, or a function that fetches one."""

    name: str
    source: Any
    kind: str = GOOD
    mask: Any = None
    mask_problem: str | None = None  # why an expected mask is not there
    label: int | None = None  # its class, for one-class experiments

    @property
    def is_volume(self) -> bool:
        return files.is_volume(self.name)

    def read(self) -> decode.Scan:
        return decode.read(_open(self.source), self.name)

    def read_mask(self, scan: decode.Scan) -> np.ndarray | None:
        """The truth for this sample's scan, (slices, h, w); `None` for a defect with no mask."""
        if self.mask_problem:
            raise UserError(self.mask_problem)
        if self.mask is None:
            return np.zeros(scan.shape, bool) if self.kind == GOOD else None
        label = self.mask if isinstance(self.mask, str) else f"the mask of {self.name}"
        mask = masks.read(_open(self.mask), label)
        if mask.geometry and scan.geometry and mask.geometry.disagrees_with(scan.geometry):
            raise UserError(f"{label} is not aligned with {self.name}: save it with that affine")
        if mask.shape != scan.shape:
            raise UserError(
                f"{label} is {describe_shape(mask.shape)} but {self.name} is "
                f"{describe_shape(scan.shape)}: save the mask at the image's size"
            )
        if masks.looks_inverted(mask.pixels[..., 0]):
            raise UserError(f"{label} looks inverted: draw the defects in white, on black")
        return mask.pixels[..., 0]


def describe_shape(shape: tuple[int, ...]) -> str:
    slices, height, width = shape
    return f"{width}x{height}" + (f"x{slices}" if slices > 1 else "")


def from_inputs(inputs: Any) -> list[Sample]:
    """Samples from a file, a folder, an array, or a list of these.

    An array is one image of (h, w) or (h, w, 1 to 4), or a batch with one more axis in front.
    """
    if isinstance(inputs, str) or hasattr(inputs, "__fspath__"):
        return _from_path(inputs)
    if hasattr(inputs, "__array_interface__") and hasattr(inputs, "getexif"):
        raise UserError("pass a Pillow image's path, or np.asarray(image.convert('RGB'))")
    if hasattr(inputs, "__array__"):
        array = np.asarray(inputs)
        single = array.ndim < 3 or (array.ndim == 3 and array.shape[2] <= 4)
        return [Sample("array", array)] if single else from_array(array, "array")
    if not isinstance(inputs, Iterable):
        raise UserError(f"expected paths or arrays, not {type(inputs).__name__}")
    return [
        Sample(f"array[{index}]", sample.source) if sample.name == "array" else sample
        for index, item in enumerate(inputs)
        for sample in from_inputs(item)
    ]


def from_array(images: np.ndarray, name: str) -> list[Sample]:
    if images.ndim not in (3, 4) or (images.ndim == 4 and images.shape[3] > 4):
        raise UserError(
            f"{name} has shape {images.shape}: expected (images, height, width[, 1 to 4 channels])"
        )
    return [Sample(f"{name}[{index}]", image) for index, image in enumerate(images)]


def _from_path(given: files.PathLike) -> list[Sample]:
    path = files.absolute(given) if files.is_remote(given) else epath.Path(given).expanduser()
    if not path.is_dir():
        return [Sample(str(path), str(path))]
    names = [str(path / name) for name in files.find_images(path)]
    if not names:
        raise UserError(f"{path} holds no images: expected {', '.join(files.SUFFIXES)} files")
    return [Sample(name, name) for name in names]


def _open(source: Any) -> files.File | np.ndarray:
    if isinstance(source, str):
        return epath.Path(source)
    return source() if callable(source) else source
