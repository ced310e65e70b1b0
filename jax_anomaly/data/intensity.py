"""Which stored values are black and white: fixed at training, and checked for every input."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_anomaly.errors import UserError

_HEADROOM = 0.25  # of the training range, on each side, so that a bright defect is not clipped
_FAINT = 1 / 12  # 12-bit values read as 16-bit ones reach 1/16


class Levels(NamedTuple):
    """What one training image says about the range."""

    full_scale: float
    is_8_bit: bool
    ends: tuple[float, float]

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Levels":
        return cls(_full_scale(pixels), _is_8_bit(pixels, _full_scale(pixels)), _ends(pixels))


@dataclass(frozen=True)
class Intensity:
    """`low` and `high` map to -1 and 1, in the units of a type whose white is `full_scale`.

    `faintest` is how far above `low` the darkest training image reached.
    """

    low: float = 0.0
    high: float = 255.0
    full_scale: float = 255.0
    faintest: float = 0.0

    @classmethod
    def fit(cls, seen: Sequence[Levels]) -> "Intensity":
        """8-bit data keeps 0 to 255, in any type. Deeper data gets its own range."""
        if all(levels.is_8_bit for levels in seen):
            return cls()
        scale = Counter(levels.full_scale for levels in seen).most_common(1)[0][0]
        lows, highs = zip(*(row.ends for row in seen if row.full_scale == scale), strict=True)
        if scale == 255 and min(lows) >= 0:
            return cls()
        low, high = min(lows), max(highs)
        margin = _HEADROOM * (high - low or 1)
        floor, ceiling = (0 if low >= 0 else -np.inf), (scale if high <= scale else np.inf)
        low, high = max(low - margin, floor), min(high + margin, ceiling)
        return cls(low, high, scale, min(highs) - low)

    def range_of(self, pixels: np.ndarray) -> tuple[float, float]:
        """The values of `pixels` that map to -1 and 1.

        Saving in another type either keeps the fractions of full scale or keeps the numbers.
        The two differ by a factor of 255 or more, so the values show which it was.
        """
        scale = _full_scale(pixels)
        if scale == self.full_scale == 255 and pixels.dtype == np.uint8:
            return self.low, self.high
        low, high = _ends(pixels)
        span, faint = self.high - self.low, (self.high - self.low) * _FAINT
        floor = self.low - (span if self.low else span / 10)
        if scale == self.full_scale:
            faint = min(faint, self.faintest / 2)
        # An 8-bit export of deeper data has been rescaled in some way that it does not record.
        factors = [self.full_scale / scale, *([] if scale == 255 else [1.0])]
        # First with all of the image in range, and then with all but what may be a strong defect.
        tenth, ninth = np.percentile(thinned(pixels), [10, 90])
        for (bottom, top), factor in itertools.product([(low, high), (tenth, ninth)], factors):
            within = bottom * factor >= floor and top * factor <= self.high + span
            exact = self.full_scale == 255 and _is_8_bit(pixels, 255 / factor)
            if exact or (within and (high * factor - self.low >= faint or not pixels.any())):
                return self.low / factor, self.high / factor
        raise UserError(
            f"has {pixels.dtype} values from {low:g} to {high:g}, which do not fit the run's "
            f"{self.low:g} to {self.high:g}: save it on the scale of the training images"
        )


def _full_scale(pixels: np.ndarray) -> float:
    """Wider integers are what NumPy and TIFF writers put 16-bit counts in."""
    return 1.0 if pixels.dtype.kind == "f" else 255.0 if pixels.itemsize == 1 else 65535.0


def thinned(pixels: np.ndarray) -> np.ndarray:
    """Enough of a large image's pixels to tell its range."""
    stride = 1 + max(pixels.shape) // 1024
    return pixels[:, ::stride, ::stride]


def _ends(pixels: np.ndarray) -> tuple[float, float]:
    """The range without dead and hot pixels."""
    low, high = np.percentile(thinned(pixels).astype(np.float64), [0.1, 99.9])
    return float(low), float(high)


def _is_8_bit(pixels: np.ndarray, white: float) -> bool:
    """Whether these are the 256 levels of an 8-bit picture, with `white` as the top one."""
    levels = thinned(pixels).astype(np.float64) * (255 / white)
    return bool(np.abs(levels - np.clip(levels.round(), 0, 255)).max() < 1e-3)
