"""One map's scores in two kilobytes: enough for AUPIMO, and for resampling pixel figures.

`count` bins a map on the device, ever more finely towards its lowest and its highest score, so it
needs no range. `Sketch.of` keeps a few hundred quantiles of those counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

# A bin is the leading bits of the distance to the nearer end, as a share of the range: 128 bins to
# each of 32 powers of two.
_SHIFT, _HALF = 16, 32 * 128
_FIRST = (int(np.float32(0.5).view(np.int32)) >> _SHIFT) - _HALF
_DISTANCES = (((np.arange(_HALF) + _FIRST) * 2 + 1) << (_SHIFT - 1)).astype("i4").view("f4")
_DISTANCES[0] = 0

# Strata of pixels from the highest score down, as cumulative shares. Those of normal pixels start
# narrow, because false alarms are counted at rates as low as one in 100,000.
_NORMAL = np.concatenate([[0], np.geomspace(1e-7, 0.1, 192), np.linspace(0.1, 1, 65)[1:]])
_EVEN = np.linspace(0, 1, 129)

FPR_BOUNDS = (1e-5, 1e-4)  # AUPIMO's


class Counts(NamedTuple):
    """A map's range, and its (2, bins) normal and anomalous pixels from the highest score down.

    `regions` counts each anomalous pixel as one over its region's area.
    """

    lowest: Array
    highest: Array
    pixels: Array
    regions: Array


def count(scores: Array, areas: Array | None = None, valid: Array | None = None) -> Counts:
    """The counts of one map of any shape. Their size is fixed, and this traces under `jit`.

    Args:
        scores: the map.
        areas: `region_areas` of the truth, or `None` if all is normal.
        valid: the pixels to count, or `None` for all.
    """
    lowest = scores.min(where=valid, initial=jnp.inf)
    highest = scores.max(where=valid, initial=-jnp.inf)
    above, below = scores - lowest, highest - scores
    distance = jnp.minimum(above, below) / jnp.where(highest > lowest, highest - lowest, 1)
    bits = jax.lax.bitcast_convert_type(distance.astype(jnp.float32), jnp.int32)
    key = jnp.clip((bits >> _SHIFT) - _FIRST, 0, _HALF - 1)
    index, size = jnp.where(below < above, key, 2 * _HALF - 1 - key), 2 * _HALF
    if valid is not None:
        index = jnp.where(valid, index, 2 * size)
    regions = jnp.zeros(size, jnp.float32)
    if areas is not None:
        inside = jnp.where(areas > 0, index, size).ravel()
        regions = regions.at[inside].add(1 / jnp.maximum(areas, 1).ravel(), mode="drop")
        index += size * (areas != 0)
    pixels = jnp.zeros(2 * size, jnp.uint32).at[index.ravel()].add(1, mode="drop")
    return Counts(lowest, highest, pixels.reshape(2, size), regions)


class Quantiles(NamedTuple):
    """The middle score of each stratum, from the highest down, and how much they all weigh."""

    scores: np.ndarray
    total: float

    @property
    def shares(self) -> np.ndarray:
        """The part of the total that each score stands for."""
        return np.diff(_NORMAL if len(self.scores) == len(_NORMAL) - 1 else _EVEN)


class Sketch(NamedTuple):
    """The scores of an image's normal pixels, of its anomalous ones, and of those by region."""

    normal: Quantiles
    anomalous: Quantiles
    regions: Quantiles

    @classmethod
    def of(cls, counts: Counts) -> "Sketch":
        low, high, pixels, regions = (np.asarray(part, np.float64) for part in counts)
        if not low <= high:  # no pixel was valid
            low = high = np.zeros(())
        steps = _DISTANCES * np.float64(high - low)
        scores = np.concatenate([high - steps, low + steps[::-1]])
        parts = zip((*pixels, regions), (_NORMAL, _EVEN, _EVEN), strict=True)
        return cls(*(_quantiles(scores, weights, strata) for weights, strata in parts))

    @classmethod
    def merged(cls, sketches: Sequence["Sketch"]) -> "Sketch":
        """The sketch of several images' pixels together."""
        if len(sketches) == 1:
            return sketches[0]
        parts = zip(zip(*sketches, strict=True), (_NORMAL, _EVEN, _EVEN), strict=True)
        return cls(*(_quantiles(*pooled(part), strata) for part, strata in parts))


def pooled(parts: Sequence[Quantiles], equally: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The scores of several images from the highest down, and the weight of each.

    An image weighs as much as its total, or 1 with `equally`.
    """
    scores = np.concatenate([part.scores for part in parts])
    weights = np.outer([1 if equally else part.total for part in parts], parts[0].shares).ravel()
    order = np.argsort(-scores)
    return scores[order], weights[order]


def aupimo(normal: Sequence[Sketch], anomalous: Sequence[Sketch]) -> np.ndarray:
    """The AUPIMO of each anomalous image (Bertoldo et al. 2024).

    That is its recall, averaged over the thresholds at which the normal images have a mean
    false-positive rate within `FPR_BOUNDS`, on a logarithmic scale.
    """
    scores, weights = pooled([one.normal for one in normal], equally=True)
    rates = np.append(0, weights.cumsum()) / len(normal)
    own = np.stack([one.anomalous.scores for one in anomalous])
    return share_of_bounds(rates[np.searchsorted(-scores, -own, "right")]).mean(1)


def share_of_bounds(rate: np.ndarray) -> np.ndarray:
    """How much of AUPIMO's range finds a pixel that is first found at this false-positive rate."""
    low, high = FPR_BOUNDS
    return np.log(high / np.clip(rate, low, high)) / np.log(high / low)


def _quantiles(scores: np.ndarray, weights: np.ndarray, strata: np.ndarray) -> Quantiles:
    reached = weights.cumsum()
    places = np.searchsorted(reached, reached[-1] * (strata[:-1] + strata[1:]) / 2)
    return Quantiles(scores[places].astype(np.float32), float(reached[-1]))
