"""Pixel metrics that accumulate on device, in constant memory and without sorting."""

from typing import Any

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jax_anomaly.metrics import histogram
from jax_anomaly.metrics.curves import Curve

# A pixel's AUPRO weight is 2^31 / area, summed as three 11-bit digits: float32 sums of tied
# pixels drift by a percent, while a chunk of digits is exact in 32 bits.
_DIGITS = (0, 11, 22)
CHUNK = 2**21
_BLOCK = 2**16  # pixels at a time, so that what is derived from them stays in the cache


@flax.struct.dataclass
class PixelMetrics(clu.metrics.Metric):
    """AUROC, average precision, AUPRO and overlap of anomaly maps. A pytree.

    Example:
        PixelMetrics.empty().update(maps, masks, label_regions(masks)).compute(threshold=0.5)
    """

    counts: histogram.Histogram  # rows: normal, anomalous, then the digits
    saw_nan: Array

    @classmethod
    def empty(cls) -> "PixelMetrics":
        return cls(histogram.empty(2 + len(_DIGITS)), jnp.asarray(False))

    @classmethod
    def from_model_output(
        cls,
        maps: ArrayLike,
        masks: ArrayLike,
        regions: ArrayLike | None = None,
        valid: ArrayLike | None = None,
        **_: Any,
    ) -> "PixelMetrics":
        return cls.empty().update(maps, masks, regions, valid)

    @jax.jit
    def update(
        self,
        maps: ArrayLike,
        masks: ArrayLike,
        regions: ArrayLike | None = None,
        valid: ArrayLike | None = None,
    ) -> "PixelMetrics":
        """Add a batch.

        Args:
            maps: scores, (b, ...); higher is more anomalous.
            masks: the truth, in the same shape; above 0 is anomalous.
            regions: each image's regions numbered from 1, as `label_regions` gives. AUPRO
                needs them in every batch.
            valid: what to count: one flag per image, or per pixel.
        """
        scores, truth = jnp.asarray(maps, jnp.float32), jnp.asarray(masks) > 0
        if _squeezed(scores) != _squeezed(truth):
            raise ValueError(f"maps {scores.shape} and masks {truth.shape} differ in shape")
        counted = jnp.asarray(True if valid is None else valid, bool)
        if counted.size != scores.size:
            leading = counted.reshape(counted.shape + (1,) * (scores.ndim - counted.ndim))
            counted = jnp.broadcast_to(leading, scores.shape)
        scores, truth, counted = (a.reshape(len(scores), -1) for a in (scores, truth, counted))
        areas = jnp.where(truth, -1, 0)
        if regions is not None:
            labels = jnp.where(truth & counted, jnp.reshape(regions, truth.shape), 0)
            sizes = jax.vmap(lambda row: jnp.bincount(row, length=row.size + 1)[row])(labels)
            areas = jnp.where(labels > 0, sizes, areas)
        return self.update_flat(scores.ravel(), areas.ravel(), counted.ravel())

    def update_flat(self, scores: Array, areas: Array, valid: Array) -> "PixelMetrics":
        """Add loose pixels, so that maps of many sizes can share one compiled step.

        `areas` is 0 for a normal pixel, else the area of its region, or -1 if that is unknown.
        """
        pixels = (scores, areas, valid)
        if len(scores) > CHUNK:
            chunks = _blocks(pixels, CHUNK)
            return jax.lax.scan(lambda m, chunk: (m.update_flat(*chunk), None), self, chunks)[0]
        scores, areas, valid = _blocks(pixels, _BLOCK)
        counts, size = histogram.cover(self.counts, scores, valid), histogram.SIZE

        def count(tables: tuple[Array, Array], block: list[Array]) -> tuple[Any, None]:
            scores, areas, valid = block
            index = histogram.bins(counts, scores)
            side = jnp.where(valid, index + size * (areas != 0), 2 * size)
            weight = jnp.round(2.0**31 / jnp.maximum(areas, 1).astype(jnp.float32))
            digits = (weight.astype(jnp.uint32)[:, None] >> np.array([_DIGITS], np.uint32)) & 2047
            in_region = jnp.where(valid & (areas > 0), index, size)
            sums = tables[1].at[in_region].add(digits, mode="drop")
            return (tables[0].at[side].add(1, mode="drop"), sums), None

        tables = jnp.zeros(2 * size, jnp.uint32), jnp.zeros((size, len(_DIGITS)), jnp.uint32)
        (sides, sums), _ = jax.lax.scan(count, tables, [scores, areas, valid])
        counts = histogram.add(counts, [*sides.reshape(2, size), *sums.T])
        return PixelMetrics(counts, self.saw_nan | (valid & jnp.isnan(scores)).any())

    @jax.jit
    def merge(self, other: "PixelMetrics") -> "PixelMetrics":
        counts = histogram.merge(self.counts, other.counts)
        return PixelMetrics(counts, self.saw_nan | other.saw_nan)

    def curve(self) -> Curve:
        """The counts so far, on the host."""
        if self.saw_nan:
            raise ValueError("the maps contain NaN: mask those pixels out with `valid`")
        scores, (normal, anomalous, *digits) = histogram.to_host(self.counts)
        regions = sum(digit * 2.0**shift for digit, shift in zip(digits, _DIGITS, strict=True))
        return Curve(scores, normal, anomalous, np.asarray(regions))

    def compute(self, threshold: float | None = None) -> dict[str, float | None]:
        """`auroc`, `ap`, `aupro`, `best_f1` and `best_threshold`.

        With a threshold, also `f1`, `iou`, `precision` and `recall` of the scores above it.
        """
        curve = self.curve()
        best_f1, best_threshold = curve.best_f1()
        return {
            "auroc": curve.auroc(),
            "ap": curve.average_precision(),
            "aupro": curve.aupro(),
            "best_f1": best_f1,
            "best_threshold": best_threshold,
            **({} if threshold is None else curve.overlap_at(threshold)),
        }


def label_regions(masks: ArrayLike) -> np.ndarray:
    """Number the connected regions of each of (b, ...) masks from 1. Diagonal neighbours join."""
    from scipy import ndimage

    truth = np.asarray(masks) > 0
    neighbours = np.ones((3,) * (truth.ndim - 1))
    labels = np.zeros(truth.shape, np.int32)
    for mask, out in zip(truth, labels, strict=True):
        if mask.any():
            ndimage.label(mask, neighbours, output=out)
    return labels


def region_areas(mask: np.ndarray) -> np.ndarray:
    """For each pixel of one mask, the area of its region, or 0: what `update_flat` takes."""
    areas = np.zeros(mask.shape, np.int32)
    # Empty rows separate regions, so one of each run of them is enough.
    used = mask.any(-1).reshape(-1, mask.shape[-2]).any(0)
    rows = np.flatnonzero(used | np.roll(used, 1))
    if len(rows):
        (columns,) = np.nonzero(mask.reshape(-1, mask.shape[-1]).any(0))
        part = (..., rows, slice(columns[0], columns[-1] + 1))
        labels = label_regions(mask[part][None])[0]
        sizes = np.bincount(labels.ravel()).astype(np.int32)
        sizes[0] = 0
        areas[part] = sizes[labels]
    return areas


def _blocks(arrays: tuple[Array, ...], size: int) -> list[Array]:
    return [jnp.pad(a, (0, -len(a) % size)).reshape(-1, size) for a in arrays]


def _squeezed(array: Array) -> list[int]:
    return [side for side in array.shape if side != 1]
