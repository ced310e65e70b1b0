"""Which stored values are black and white: decided at training, and stored in the run."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_anomaly.errors import UserError

_HEADROOM = 0.25  # of the training range, on each side, so that a bright defect is not clipped
_FAINT = 1 / 12  # 12-bit values read as 16-bit ones reach 1/16
# Resampling takes floats from 0 to 1 a little past 1. Up to the first of these they are fractions,
# and from the second they are a dark frame in whole units.
_OVERSHOOT = (1.1, 1.3)
# The three kinds of type, by their full scale. Integers wider than 16 bits are what NumPy and TIFF
# writers put 16-bit counts in.
_TYPES = {255.0: "8-bit", 65535.0: "16-bit", 1.0: "float"}


class Levels(NamedTuple):
    """What one training image says about the range."""

    full_scale: float
    is_8_bit: bool
    ends: tuple[float, float]

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Levels":
        scale = full_scale(pixels)
        return cls(scale, bool(_on_8_bit_levels(thinned(pixels), scale).all()), _ends(pixels))


@dataclass(frozen=True)
class Intensity:
    """`low` and `high` map to -1 and 1, in the units of a type whose white is `full_scale`.

    Attributes:
        types: the training images' kinds of type, such as "8-bit, float". If it is empty, they
            had the type of `full_scale`.
    """

    low: float = 0.0
    high: float = 255.0
    full_scale: float = 255.0
    types: str = ""

    @classmethod
    def fit(cls, seen: Sequence[Levels]) -> "Intensity":
        """The range for these images: 0 to 255 for 8-bit data in any type, or else their own."""
        scales = Counter(levels.full_scale for levels in seen)
        if all(levels.is_8_bit for levels in seen):
            names = [name for scale, name in _TYPES.items() if scale in scales]
            return cls() if names == ["8-bit"] else cls(types=", ".join(names))
        scale = scales.most_common(1)[0][0]
        lows, highs = zip(*(row.ends for row in seen if row.full_scale == scale), strict=True)
        low, high = min(lows), max(highs)
        if scale == 255 and low >= 0:
            return cls()
        margin = _HEADROOM * (high - low or 1)
        floor = 0 if low >= 0 else -np.inf
        ceiling = scale if high <= scale else np.inf
        return cls(max(low - margin, floor), min(high + margin, ceiling), scale)

    def describe(self) -> str:
        """One line that says which values are black and white."""
        ranges = []
        for scale, name in _TYPES.items():
            if self._trained_on(scale):
                low, high = (end * scale / self.full_scale for end in (self.low, self.high))
                ranges.append(f"{low:g} to {high:g} in {name} images")
        return f"black to white is {', and '.join(ranges)}"

    def range_of(self, pixels: np.ndarray, white: float | None = None) -> tuple[float, float]:
        """The values of `pixels` that map to -1 and 1.

        In the training images' type they are fixed, whatever the pixels show. In another type,
        `white` is the value that the training type's white has become. Without it, the pixels
        must allow only one reading.
        """
        scale = full_scale(pixels)
        if self._trained_on(scale):
            factor = self.full_scale / scale
        elif white is not None:
            factor = self._white / white
        elif (found := self._factor(pixels)) is not None:
            factor = found
        else:
            low, high = _ends(pixels)
            raise UserError(
                f"has {pixels.dtype} values from {low:g} to {high:g}, which do not fit the run in "
                f"just one way ({self.describe()}): save it in that type, or set score.white to "
                f"what {self._white:g} has become in it"
            )
        return self.low / factor, self.high / factor

    def _trained_on(self, scale: float) -> bool:
        return _TYPES[scale] in self.types if self.types else scale == self.full_scale

    @property
    def _white(self) -> float:
        """The full scale in the run's units. Floats far above 1 kept the numbers of integers."""
        if self.full_scale != 1 or self.high <= 16:
            return self.full_scale
        return 255.0 if self.high <= 255 * (1 + _HEADROOM) else 65535.0

    def _factor(self, pixels: np.ndarray) -> float | None:
        """What multiplies pixels of another type into the run's units, or `None` if unclear.

        A conversion keeps either the fractions of full scale or the numbers. The two differ by a
        factor of 255 or more, so the values mostly show which it was.
        """
        values, scale = thinned(pixels), full_scale(pixels)
        fractions = self._white / scale
        low, high = _ends(pixels)
        tenth, ninth = np.percentile(values, [10, 90])
        if not pixels.any():
            return fractions
        if scale == 255:  # too narrow to have kept the numbers of deeper data
            factors = [fractions]
        elif scale == 65535:
            factors = [fractions, 1.0]
        elif (are_fractions := _are_fractions(values, high)) is None:
            return None
        else:
            factors = [fractions if are_fractions else 1.0]

        span = self.high - self.low
        floor, ceiling = self.low - (span if self.low else span / 10), self.high + span
        # First with all of the image in range, and then with all but what may be a strong defect.
        for (bottom, top), factor in itertools.product([(low, high), (tenth, ninth)], factors):
            within = bottom * factor >= floor and top * factor <= ceiling
            bright = high * factor - self.low >= span * _FAINT
            exact = self.full_scale == 255 and _on_8_bit_levels(values, 255 / factor).all()
            if exact or (within and bright):
                return factor
        # No reading shows a lit picture, so it may be dark; but values around 0 were normalised.
        dark = high * factors[-1] - self.low < span * _FAINT
        return factors[-1] if dark and tenth >= -high / 10 else None


def thinned(pixels: np.ndarray) -> np.ndarray:
    """Enough of a large image's pixels to tell its range."""
    stride = 1 + max(pixels.shape) // 1024
    return pixels[:, ::stride, ::stride]


def full_scale(pixels: np.ndarray) -> float:
    """The usual value of white in the pixels' kind of type."""
    if pixels.dtype.kind == "f":
        return 1.0
    return 255.0 if pixels.itemsize == 1 else 65535.0


def _ends(pixels: np.ndarray) -> tuple[float, float]:
    """The range without dead and hot pixels."""
    low, high = np.percentile(thinned(pixels).astype(np.float64), [0.1, 99.9])
    return float(low), float(high)


def _on_8_bit_levels(values: np.ndarray, white: float) -> np.ndarray:
    """Whether each value is one of the 256 levels of an 8-bit picture whose top one is `white`."""
    levels = values.astype(np.float64) * (255 / white)
    return np.abs(levels - np.clip(levels.round(), 0, 255)) < 1e-3


def _are_fractions(floats: np.ndarray, high: float) -> bool | None:
    """Whether floats that reach `high` have white at 1, or `None` if they do not show it."""
    if (floats == floats.round()).all():
        if floats.max() > 1:
            return False
        return True if floats.min() == 1 else None  # 0 and 1: a silhouette, or a dark frame's noise
    if high <= _OVERSHOOT[0]:
        return True
    between = floats[(floats > 0) & (floats < 1)]
    levels = between[_on_8_bit_levels(between, 1)]
    if levels.size > floats.size / 2 and len(np.unique(levels)) > 16:
        return True  # an 8-bit picture, with something brighter than white added to it
    return False if high >= _OVERSHOOT[1] else None
