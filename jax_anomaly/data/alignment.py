"""Whether two scans lie on the same voxels, and if not, how they differ."""

import itertools
from typing import Any

import numpy as np

from jax_anomaly.data.decode import Scan


def difference(scan: Scan, reference: Scan) -> str | None:
    """How a scan differs from a reference of its size, as a clause; `None` if it does not.

    The files may store their axes in any order and direction. Corners that lie within half a voxel
    of each other are the same, which allows for rounding.
    """
    if not (scan.geometry and reference.geometry):
        return "only one is a volume" if scan.geometry or reference.geometry else None
    own, other = scan.geometry.image, reference.geometry.image
    corners, wanted = _corners(own), _corners(other)
    in_voxels = (corners[:, None] - wanted[None]) @ np.linalg.pinv(other.affine).T
    if np.linalg.norm(in_voxels, axis=-1).min(axis=1).max() <= 0.5:
        return None
    if not (own.header["sform_code"] or own.header["qform_code"]):
        return "its header gives no position"
    if np.array_equal(own.affine, np.eye(4)):
        return "its affine is the identity"
    if not np.allclose(np.sort(_voxel(own)), np.sort(_voxel(other)), rtol=1e-3):
        return f"its voxels are {_size(own)} mm, not {_size(other)} mm"
    cosines = (own.affine[:3, :3] / _voxel(own)).T @ (other.affine[:3, :3] / _voxel(other))
    angle = np.degrees(np.arccos(np.abs(cosines).max(axis=1).min().clip(max=1)))
    if angle >= 0.1:
        return f"it is rotated by {angle:.2g} degrees"
    shift = np.linalg.norm(corners.mean(axis=0) - wanted.mean(axis=0))
    if np.allclose(cosines, np.eye(3), atol=0.01):
        return f"it is shifted by {shift:.3g} mm"
    return f"its axes are flipped or swapped, and its centre lies {shift:.3g} mm away"


def _corners(image: Any) -> np.ndarray:
    ends = [(0, side - 1) for side in (*image.shape, 1)[:3]]
    return np.array([image.affine @ (*corner, 1) for corner in itertools.product(*ends)])


def _voxel(image: Any) -> np.ndarray:
    return np.linalg.norm(image.affine[:3, :3], axis=0)


def _size(image: Any) -> str:
    return " x ".join(f"{side:.4g}" for side in _voxel(image))
