"""Telling label images, such as masks, from photographs and scans by their pixels."""

import numpy as np

from jax_anomaly.data.decode import Scan
from jax_anomaly.data.intensity import full_scale
from jax_anomaly.data.masks.rule import BLACK, contrast

_PROBED_ROWS = 48
_FEW_LEVELS = 8
_MOST_SPECKLE = 0.02
_SMALLEST_SHAPE = 12  # pixels; fewer may be hot pixels, or the last of the tissue in a slice
_BLUR_TAIL, _JPEG_BLOCK = 4, 16  # pixels: how far from a mask's shapes faint values may lie
_SMALLEST_SOFT_MASK = 48  # pixels a side; a handwritten digit is a soft mask in all but size


def is_blank(scan: Scan) -> bool:
    """Whether every pixel has the same colour."""
    return bool((scan.pixels == scan.pixels[0, 0, 0]).all())


def is_plainly_labels(scan: Scan) -> bool:
    """Whether the pixels alone show a label image, so that it may be refused under any name.

    An underexposed frame can be flat shapes in its last few levels, just as the labels 0 and 1
    are. An overexposed one is solid white, with noise in the dark around it. Both count as real.
    """
    if not looks_like_labels(scan):
        return False
    if scan.geometry:
        return True
    from scipy import ndimage

    plane = contrast(scan.pixels[0], BLACK)
    peak, step = float(plane.max()), full_scale(plane) / 255
    nearly_black = peak <= _FEW_LEVELS * step or 1 < peak <= _FEW_LEVELS  # floats may run to 255
    reach = _JPEG_BLOCK if scan.lossy else _BLUR_TAIL
    noisy = plane[~ndimage.maximum_filter(plane > peak / 10, 2 * reach + 1)].any()
    return not (nearly_black or noisy)


def looks_like_labels(scan: Scan) -> bool:
    """Whether a scan is flat shapes on a flat background, as masks and label volumes are.

    This confirms what a file's name suggests. A few rows settle it for nearly every photograph
    and scan, so it costs far less than decoding.
    """
    if _is_textured(_probe(scan.pixels)):
        return False
    pixels = _fullest_slice(scan.pixels)
    grey = bool((pixels == pixels[..., :1]).all())
    # Unequal weights keep colours of one brightness apart.
    weights = np.arange(2, 2 + pixels.shape[-1])
    plane = pixels[..., 0] if grey else np.average(pixels, axis=-1, weights=weights)
    thinned = plane[:: 1 + len(plane) // 64, :: 1 + plane.shape[1] // 64]
    values, counts = np.unique(thinned, return_counts=True)
    background = values[counts.argmax()]
    shapes = plane != background
    if np.count_nonzero(shapes) < _SMALLEST_SHAPE:
        return False
    rows, columns = (np.flatnonzero(shapes.any(axis)) for axis in (1, 0))
    box = plane[max(rows[0] - 1, 0) : rows[-1] + 2, max(columns[0] - 1, 0) : columns[-1] + 2]
    box = box.astype(np.float32)
    if scan.geometry:
        return _speckle(box, background) <= _MOST_SPECKLE
    white = 1 if pixels.dtype.kind == "f" and box.max() <= 1 else 255
    if grey and box.min() != 0 and background not in (white, 65535):
        return False  # a flat grey frame with something on it
    steps = np.abs(np.diff(box, axis=1))
    if white == 255 and np.count_nonzero(steps > 1) < np.count_nonzero(steps) / 2:
        # Labels such as 0 and 1, or else the ragged contours of an underexposed frame.
        exact = grey and not scan.lossy  # compression makes a nearly black frame flat
        few = background == 0 and box.max() <= _FEW_LEVELS
        return bool(exact and few and _speckle(box, background) == 0)
    if _speckle(box, background) <= _MOST_SPECKLE:
        return True
    on_black = grey and background == 0 and box.max() in (white, 65535)
    large = min(plane.shape) >= _SMALLEST_SOFT_MASK
    return bool(on_black and large and _is_soft_mask(plane, box / box.max()))


def is_continuous_tone(scan: Scan) -> bool:
    """Whether a scan has noise or areas of shading, unlike line art, digits and label images."""
    from scipy import ndimage

    plane = contrast(scan.pixels[len(scan.pixels) // 2], BLACK)
    plane = plane[:: 1 + len(plane) // 512, :: 1 + plane.shape[1] // 512].astype(np.float32)
    values, counts = np.unique(plane, return_counts=True)
    if len(values) <= 4:
        return False
    changes = plane[:, 1:] != plane[:, :-1]
    margin = (values[-1] - values[0]) / 20
    mid_tones = (plane > values[0] + margin) & (plane < values[-1] - margin)
    shaded = ndimage.minimum_filter(mid_tones, 5)[:, 1:] & changes
    return bool(changes.mean() > 0.5 or shaded.sum() > (plane.size - counts.max()) / 20)


def _probe(pixels: np.ndarray) -> np.ndarray:
    """The brightness of a few rows from all over a scan."""
    slices, height = pixels.shape[:2]
    chosen = np.linspace(0, slices * height - 1, min(_PROBED_ROWS, slices * height)).astype(int)
    # The golden ratio keeps the rows of a volume from all being at one height.
    rows = chosen if slices == 1 else (np.arange(len(chosen)) * 0.618 % 1 * height).astype(int)
    return contrast(pixels[chosen // height, rows], BLACK).astype(np.float32)


def _is_textured(rows: np.ndarray) -> bool:
    """Whether values change from pixel to pixel too often for any mask, even a JPEG one."""
    changes = rows[:, 1:] != rows[:, :-1]
    low, high = rows.min(), rows.max()
    margin = (high - low) / 8
    shaded = changes & ((rows > low + margin) & (rows < high - margin))[:, 1:]
    count = np.count_nonzero
    return count(changes) > changes.size / 2 or count(shaded) > changes.size / 16


def _fullest_slice(pixels: np.ndarray) -> np.ndarray:
    """The slice with most in it, which stands for a volume."""
    if len(pixels) == 1:
        return pixels[0]
    return pixels[np.count_nonzero(pixels != pixels[0, 0, 0], axis=(1, 2, 3)).argmax()]


def _speckle(box: np.ndarray, background: float) -> float:
    """The share of the shapes' outline pixels that are unlike all their neighbours.

    It is 1 for shapes that are shaded: many values, and little that is flat.
    """
    height, width = box.shape
    around = np.pad(box, 1, constant_values=background)
    alike = [
        around[y : y + height, x : x + width] == box
        for y in range(3)
        for x in range(3)
        if (y, x) != (1, 1)
    ]
    shapes = box != background
    inside = np.logical_and.reduce(alike)
    specks = np.count_nonzero(~np.logical_or.reduce(alike))
    outline = np.count_nonzero(shapes & ~inside)
    levels = len(np.unique(box[shapes & ~inside]))
    if levels > _FEW_LEVELS and (specks or outline > np.count_nonzero(shapes) / 2):
        return 1.0
    return int(specks) / max(int(outline), 1)


def _is_soft_mask(plane: np.ndarray, box: np.ndarray) -> bool:
    """Whether `box`, from 0 to 1, is solid white shapes on black with narrow edges between."""
    white = np.count_nonzero(box > 0.9)
    edges = np.count_nonzero(box > 0.1) - white
    solid = box > 0.5
    outline = np.count_nonzero(solid[1:] != solid[:-1])
    outline += np.count_nonzero(solid[:, 1:] != solid[:, :-1])
    dark = plane.size - np.count_nonzero(solid)
    clean = plane.size - np.count_nonzero(plane) > max(0.7 * dark, plane.size / 2)
    peaked = np.count_nonzero(box == 1) >= max(_SMALLEST_SHAPE, white / 4)
    specks = outline > 3 * np.count_nonzero(solid)
    return bool(clean and peaked and not specks and edges <= 2 * outline and edges <= 3 * white)
