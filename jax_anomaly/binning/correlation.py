"""Noise that neighbouring pixels share, as after demosaicing or behind a scintillator.

The two halves of a block then have much the same noise, and teach a network nothing. Instead we
measure the noise of the binned image and draw more of the same kind, to add to the input and take
from the target (Pang et al. 2021).

A `correlation` is (3, 3, c, c): between the channels of two binned pixels that lie 0, 1 or 2 rows
and columns apart. It is taken to be the same in both directions, and to be 0 further away.
"""

import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_LAGS, _TILE = 3, 16
_FAR = range(_LAGS, 7)  # the distances at which only the scene varies any further
_MOST_TILES = 48  # along each side
_HIDDEN = 2.0  # how much rougher the binned image must be than the blocks' halves explain
_PLATEAU = 2.0  # how much more than the noise explains, distant pixels of flat tiles may differ
_GAUSSIAN = 3.35  # the highest kurtosis of noise
_PREVALENT = 2.5  # how much rougher than the flat tiles the others may be


def measure(images: Iterable[np.ndarray]) -> np.ndarray | None:
    """The correlation of the noise in some (h, w, 4, c) blocks, or `None` if it has none.

    Detail hides it in some images, so it is enough that a fifth of them show it.
    """
    found = [_of_one(blocks) for blocks in images]
    correlated = [one for one in found if one is not None]
    if 5 * len(correlated) < len(found):
        return None
    in_colour = [one for one in correlated if one.shape[-1] > 1]
    return np.median(in_colour or correlated, 0)


def unpacked(values: tuple[float, ...]) -> np.ndarray:
    """A correlation from its values in reading order."""
    channels = round((len(values) / _LAGS**2) ** 0.5)
    return np.reshape(values, (_LAGS, _LAGS, channels, channels))


def draw(key: Array, correlation: np.ndarray, shape: tuple[int, int, int]) -> Array:
    """Gaussian noise of variance 1 with this correlation, for a `shape` of (b, h, w)."""
    taps, (b, h, w) = _kernel(correlation), shape
    white = jax.random.normal(key, (b, h + len(taps) - 1, w + len(taps) - 1, taps.shape[2]))
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        white, jnp.asarray(taps), (1, 1), "VALID", dimension_numbers=layout
    )


def _kernel(correlation: np.ndarray) -> np.ndarray:
    """The (7, 7, c, c) convolution that gives white noise this correlation.

    Its spectrum is the matrix square root of the noise's, without any negative power that errors
    of measurement have left there.
    """
    lags = np.abs(np.fft.fftfreq(16, 1 / 16)).astype(int)
    whole = np.pad(correlation, ((0, 9 - _LAGS),) * 2 + ((0, 0),) * 2)[lags][:, lags]
    powers, axes = np.linalg.eigh(np.fft.fft2(whole, axes=(0, 1)).real)
    root = axes * np.sqrt(powers.clip(0))[..., None, :] @ axes.swapaxes(2, 3)
    taps = np.fft.fftshift(np.fft.ifft2(root, axes=(0, 1)).real, (0, 1))[5:12, 5:12]
    return (taps / np.sqrt((taps**2).sum((0, 1, 2)))).astype(np.float32)


def finest_band(images: np.ndarray) -> np.ndarray:
    """The diagonal Haar band at each pixel of (..., h, w, c), where a scene has least power."""
    return np.diff(np.diff(images, axis=-3), axis=-2) / 2


def finest_share(correlation: np.ndarray) -> np.ndarray:
    """The variance of the noise's `finest_band` over its own, for each channel."""
    own = np.diagonal(correlation, axis1=2, axis2=3)
    return np.maximum(own[0, 0] - own[0, 1] - own[1, 0] + own[1, 1], 0.02)


def _of_one(blocks: np.ndarray) -> np.ndarray | None:
    """From the variogram of flat tiles: half the mean squared difference at each distance.

    Noise makes it rise to its variance within a few pixels and stay there, while a scene makes it
    go on rising. A line through its far part therefore meets the axis at the noise's variance.
    """
    tiles = _flat_tiles(blocks)
    if tiles is None:
        return None
    means, channels = tiles.mean(3), tiles.shape[-1]
    # White noise is as strong in these two. JPEG takes it from the finer one's colour alone.
    bands = finest_band(means), np.tensordot(tiles, np.array([1, -1, -1, 1]) / 4, (3, 0))
    mixes = np.array([[1, 1, 1], [1, 0, -1]]).T if channels == 3 else np.ones((1, 1))
    coarse, fine = (np.square(band @ mixes).mean((0, 1, 2)) for band in bands)
    far = np.array([(_variogram(means, 0, lag) + _variogram(means, lag, 0)) / 2 for lag in _FAR])
    slope, noise = np.polyfit(_FAR, far.reshape(len(far), -1), 1).reshape(2, channels, channels)
    if (coarse <= _HIDDEN * fine + 1e-6).all() or (far[-1] >= _PLATEAU * noise).diagonal().any():
        return None
    # Grass or grain can level off as noise does, but its steps are not as Gaussian.
    grey = means.mean(-1, keepdims=True)
    if np.mean([*map(_kurtosis, (finest_band(grey), np.diff(grey, axis=1)))]) > _GAUSSIAN:
        return None
    lags = itertools.product(range(_LAGS), repeat=2)
    covariances = [noise + slope * np.hypot(y, x) - _variogram(means, y, x) for y, x in lags]
    deviations = np.sqrt(noise.diagonal())
    return np.reshape(covariances, (_LAGS, _LAGS, *noise.shape)) / np.outer(deviations, deviations)


def _flat_tiles(blocks: np.ndarray) -> np.ndarray | None:
    """The flattest seventh of the dark, the middling and the bright tiles, scaled to like noise.

    It is `None` if there are too few, or if their noise is slight beside the others' detail.
    """
    rows, columns = (min(side // _TILE, _MOST_TILES) for side in blocks.shape[:2])
    top, left = np.subtract(blocks.shape[:2], (rows * _TILE, columns * _TILE)) // 2
    middle = blocks[top : top + rows * _TILE, left : left + columns * _TILE]
    tiles = middle.reshape(rows, _TILE, columns, _TILE, *blocks.shape[2:]).swapaxes(1, 2)
    tiles = tiles.reshape(rows * columns, *tiles.shape[2:])
    means = tiles.mean(3)
    roughness = np.square(finest_band(means)).mean((1, 2, 3))
    varying = np.flatnonzero(roughness > 1e-8)
    if len(varying) < 9:
        return None
    steps = means[:, 4:] - means[:, :-4], means[:, :, 4:] - means[:, :, :-4]
    structure = sum(np.square(step).mean((1, 2, 3)) for step in steps)
    thirds = np.array_split(varying[np.argsort(means[varying].mean((1, 2, 3)))], 3)
    flat = [own[np.argsort(np.take(structure, own))[: len(own) // 7 + 1]] for own in thirds]
    ratios = [
        np.median(roughness[a]) / np.median(roughness[b]) for a, b in zip(thirds, flat, strict=True)
    ]
    if np.median(ratios) > _PREVALENT:
        return None
    chosen = np.concatenate(flat)
    return tiles[chosen] / np.sqrt(roughness[chosen]).reshape(-1, 1, 1, 1, 1)


def _kurtosis(tiles: np.ndarray) -> float:
    """Of values around 0, with each tile on its own scale."""
    second, fourth = (np.mean(tiles**power, (1, 2, 3), np.float64) for power in (2, 4))
    return float(np.mean(fourth / (second**2 + 1e-30)))


def _variogram(tiles: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """(c, c) for pixels so many rows and columns apart, to the right and to the left."""
    both = np.concatenate([tiles, tiles[:, :, ::-1]])
    steps = both[:, rows:, columns:] - both[:, : _TILE - rows, : _TILE - columns]
    steps = steps.reshape(-1, tiles.shape[-1])
    return steps.T @ steps / (2 * len(steps))
