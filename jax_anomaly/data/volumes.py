"""NIfTI volumes as axial slices in one orientation, and back."""

import gzip
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_anomaly.errors import UserError

# nibabel is imported where it is used: at the top, it would slow every command by 0.1 s.

# Slices run from foot to head, rows from front to back, columns from the patient's right to left.
_AXES = ("S", "P", "L")
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micron, by NIfTI's codes for them
_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_TISSUE_LEVEL = 0.35
AIR = (-1100, -900)  # in Hounsfield units
PADDING = -1500  # scanners pad with values below this, such as -2000, -2048 or -3024


@dataclass(frozen=True)
class Geometry:
    """A volume's axes and header, for saving results that line up with it."""

    image: Any  # the nibabel image, without its voxels

    @property
    def oriented(self) -> bool:
        """Whether the header says which way the axes point."""
        return bool(self.image.header["sform_code"] or self.image.header["qform_code"])

    @property
    def spacing(self) -> tuple[float, float, float]:
        """The voxel size in millimetres along slices, rows and columns."""
        from nibabel import orientations

        affine, unit = self.image.affine, int(self.image.header["xyzt_units"]) % 8
        sizes = np.linalg.norm(affine[:3, :3], axis=0) * _MILLIMETRES.get(unit, 1.0)
        across, along, up = sizes[np.argsort(orientations.io_orientation(affine)[:, 0])].tolist()
        return up, along, across

    def to_slices(self, voxels: np.ndarray) -> np.ndarray:
        """The file's voxels as axial (slices, h, w)."""
        from nibabel import orientations

        turn = orientations.ornt_transform(
            orientations.io_orientation(self.image.affine), orientations.axcodes2ornt(_AXES)
        )
        return orientations.apply_orientation(voxels.reshape((*voxels.shape, 1)[:3]), turn)

    def restore(self, slices: np.ndarray) -> np.ndarray:
        """(slices, h, w) in the file's own axes and shape."""
        from nibabel import orientations

        back = orientations.ornt_transform(
            orientations.axcodes2ornt(_AXES), orientations.io_orientation(self.image.affine)
        )
        return orientations.apply_orientation(slices, back).reshape(self.image.shape)

    def encode(self, voxels: np.ndarray) -> bytes:
        """A .nii.gz file of restored voxels. Of the input's header it has the geometry alone,
        since the text fields and extensions may name a patient.
        """
        header = type(self.image.header)()
        header.set_data_shape(voxels.shape)
        header.set_data_dtype(voxels.dtype)
        for field in _GEOMETRY:
            header[field] = self.image.header[field]
        image = type(self.image)(voxels, self.image.affine, header)
        return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


def intensity_range(voxels: np.ndarray, skip_padding: bool = True) -> tuple[float, float]:
    """The values to show as black and white, for a run with no `placement.grid.Grid`.

    The median of the tissue lands on a fixed grey. Unlike an upper percentile, it hardly moves
    with a bright lesion or with the amount of background. With `skip_padding`, the value that a
    CT scanner puts outside its field of view counts as air.
    """
    if skip_padding and (padding := voxels.min()) < PADDING and padding < voxels.max():
        air = np.percentile(voxels[voxels > padding], 0.5)
        if AIR[0] < air < AIR[1] and np.mean(voxels == padding) > 0.005:
            voxels = np.where(voxels == padding, air, voxels)
    low, high = np.percentile(voxels, [0.5, 99.9])
    tissue = voxels[voxels > np.clip(voxels, low, high).mean(dtype=np.float64)]
    if not tissue.size or (level := np.median(tissue)) <= low:
        raise UserError("is blank: all its voxels have the same value")
    return float(low), float(low + (level - low) / _TISSUE_LEVEL)
