"""Telling a body from what surrounds it, and putting its intensities on one scale.

Nothing here depends on the background's value or amount. So a scan that was cropped, padded,
z-scored or given a background of NaN gets the same result.
"""

from typing import NamedTuple

import numpy as np

from jax_anomaly.data.volumes import AIR, PADDING
from jax_anomaly.errors import UserError

_SAMPLED = 200_000  # voxels
_DARKEST, _MEDIAN = -0.9, -0.2  # where a body's 2nd and 50th percentiles land, in [-1, 1]
_SKIN = 0.25  # of the way from air to typical tissue
_GAP = 4.0  # millimetres: notches of up to twice this belong to the body
_DEEP = 14.0  # millimetres below the surface, which is past a scalp and a skull
_LOWEST_PADDING = -4100
_BANDS = (AIR, (-800, -300), (-500, np.inf))  # air, what lies between, and tissue
# Hounsfield units and their places in [-1, 1]. Soft tissue gets most of the range.
_WINDOW = ((-1000, -200, -20, 100, 300, 1500), (-1, -0.75, -0.55, 0.45, 0.75, 1))


class Levels(NamedTuple):
    """One contrast's stored values: of `air`, at the `skin`, and a constant `fill` outside."""

    air: float
    skin: float
    fill: float | None
    is_ct: bool

    @classmethod
    def of(cls, voxels: np.ndarray, missing: np.ndarray | None) -> "Levels":
        """The levels of (slices, h, w) voxels, of which the `missing` ones were NaN."""
        step = max(round((voxels.size / _SAMPLED) ** (1 / 3)), 1)
        thin = (slice(None, None, min(step, 1 + len(voxels) // 32)), *[slice(None, None, step)] * 2)
        sampled = voxels[thin]
        rim = np.concatenate([sampled[:, [0, -1]], sampled[:, :, [0, -1]]], axis=None)
        values, counts = np.unique(rim, return_counts=True)
        fill = float(values[counts.argmax()]) if counts.max() > rim.size / 8 else None
        flags = cls(0, 0, fill, False).known(sampled, None if missing is None else missing[thin])
        known = sampled[flags]
        if not known.size or known.min() == known.max():
            raise UserError("is blank or a mask: its voxels have no range of values")
        unpadded = known[known > PADDING]
        if unpadded.size > known.size / 2 and _is_ct(unpadded, fill):
            return cls(_WINDOW[0][0], -500, fill, True)
        air, top = np.percentile(known, [0.5, 99])
        outline = np.asarray(flags.any(0))
        if outline.sum() < 0.9 * outline.any(0).sum() * outline.any(1).sum():
            tissue = np.percentile(known, 70)  # it was cut out, so there is little air or none
        else:
            tissue = np.median(known[known >= air + 0.15 * (top - air)])
        return cls(float(air), float(air + _SKIN * (tissue - air)), fill, False)

    def known(self, voxels: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
        """Flags of the voxels that are neither the fill nor `missing`."""
        known = np.ones_like(voxels, bool) if self.fill is None else voxels != self.fill
        return known if missing is None else known & ~missing

    def above_air(self, voxels: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The voxels less the value of air, and 0 where they are not `known`."""
        shifted = np.subtract(voxels, self.air, dtype=np.float32)
        np.maximum(shifted, 0, out=shifted)
        return np.multiply(shifted, known, out=shifted)


def body(lit: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """The solid body whose brighter parts are `lit`: without specks, and with its cavities."""
    from scipy import ndimage

    labels, count = ndimage.label(lit)
    sizes = np.bincount(labels.ravel())
    sizes[0] = 0
    lit = (sizes > sizes.max() / 50)[labels] if count else lit
    rows, columns = (
        _voxels(_GAP, side, n) for side, n in zip(spacing[1:], lit.shape[1:], strict=True)
    )
    grown = np.pad(lit, ((0, 0), (rows + 1,) * 2, (columns + 1,) * 2))
    window = (1, 2 * rows + 1, 2 * columns + 1)
    solid = ndimage.minimum_filter(filled(ndimage.maximum_filter(grown, window)), window)
    return solid[:, rows + 1 : -rows - 1, columns + 1 : -columns - 1]


def with_dark_edges(inside: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The body with what is too dark to tell from air, such as a cyst at its surface.

    That can be seen in a scan that was cut out, where little is `known` beyond the body.
    """
    from scipy import ndimage

    if inside.sum() < 0.85 * known.sum():
        return inside
    return inside | ndimage.minimum_filter(known, (1, 3, 3), mode="constant")


def filled(mask: np.ndarray) -> np.ndarray:
    """A (slices, h, w) mask with the holes in each slice filled."""
    from scipy import ndimage

    in_plane = np.zeros((3, 3, 3), bool)
    in_plane[1] = ndimage.generate_binary_structure(2, 1)
    gaps, count = ndimage.label(~np.pad(mask, ((0, 0), (1, 1), (1, 1))), in_plane)
    is_outside = np.zeros(count + 1, bool)
    is_outside[gaps[:, 0, 0]] = True
    return ~is_outside[gaps[:, 1:-1, 1:-1]]


def depths(inside: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """How many millimetres each voxel lies below the body's outline in its slice."""
    from scipy import ndimage

    return np.stack([ndimage.distance_transform_edt(one, spacing[1:]) for one in inside])


def normalised(
    above_air: np.ndarray, inside: np.ndarray, spacing: tuple[float, ...], is_ct: bool
) -> np.ndarray:
    """One contrast in [-1, 1], and -1 outside the body.

    MRI has no unit, so two percentiles of the body are put at fixed greys. Neither moves much with
    a lesion. The outermost voxels have no say, as they are partly air. The median is of those deep
    inside.
    """
    from scipy import ndimage

    if is_ct:
        scaled = np.interp(above_air + _WINDOW[0][0], *_WINDOW).astype(np.float32)
    else:
        sides = zip(spacing[1:], inside.shape[1:], strict=True)
        deep = (1, *(2 * _voxels(_DEEP, side, count) + 1 for side, count in sides))
        cores = [
            ndimage.minimum_filter(inside, size, mode="constant") for size in ((1, 3, 3), deep)
        ]
        whole, inner = (above_air[c if c.sum() > inside.sum() / 20 else inside] for c in cores)
        (low, high), middle = np.percentile(whole, [2, 98]), np.median(inner)
        # Of a nearly uniform body, such as a phantom, the noise must not fill the whole range.
        span = max(middle - low, (high - low) / 8)
        if span <= 0:
            raise UserError("is blank or a mask: its voxels have no range of values")
        scaled = (above_air - np.float32(middle)) * np.float32((_MEDIAN - _DARKEST) / span)
        scaled = np.clip(scaled + np.float32(_MEDIAN), -1, 1)
    return np.where(inside, scaled, np.float32(-1))


def skull(image: np.ndarray, inside: np.ndarray, spacing: tuple[float, ...]) -> float:
    """How much darker the body gets again below its surface: a scalp's brightness over a skull's.

    It is near 0 for a brain that was stripped of them. `image` is `normalised`.
    """
    areas = inside.sum((1, 2))
    widest = np.flatnonzero(areas >= 0.7 * areas.max())
    widest = widest[len(widest) // 2 :][:: 1 + len(widest) // 16]  # above the face
    layers = np.ceil(depths(inside[widest], spacing) / max(*spacing[1:], 2.0) - 1e-3).astype(int)
    counts = np.bincount(layers.ravel())
    profile = (np.bincount(layers.ravel(), image[widest].ravel()) / counts.clip(1))[counts > 0]
    profile = profile[1 : 2 + int(20 / max(*spacing[1:], 2.0))]
    return float(np.max(np.maximum.accumulate(profile) - profile, initial=0))


def _voxels(millimetres: float, side: float, count: int) -> int:
    """A length in voxels of that side: at least one, and at most a sixth of `count`."""
    return max(min(round(millimetres / side), count // 6), 1)


def _is_ct(values: np.ndarray, fill: float | None) -> bool:
    """Whether there is air, or padding in its place, around tissue about as dense as water."""
    air, thin, dense = (values[(values > low) & (values < high)] for low, high in _BANDS)
    has_air = AIR[0] < np.percentile(values, 0.5) < AIR[1] and air.size > thin.size / 2
    if not dense.size or not (has_air or _LOWEST_PADDING < (fill or 0) < AIR[1]):
        return False
    return bool(abs(np.median(dense)) < 200 and dense.std() > 3)  # a z-score's deviation is 1
