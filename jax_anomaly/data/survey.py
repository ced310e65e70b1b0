"""A first look at the training images, from which their `InputFormat` is decided."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_anomaly.data.intensity import Intensity, Levels, thinned
from jax_anomaly.data.placement.grid import Sort
from jax_anomaly.data.preprocess import InputFormat
from jax_anomaly.data.samples import Sample
from jax_anomaly.errors import UserError
from jax_anomaly.runtime.prefetch import ahead

_IMAGES, _VOLUMES = 128, 16


class Survey(NamedTuple):
    """What some evenly spaced samples show.

    Attributes:
        sizes: (n, 2) heights and widths.
        channels: the commonest count, with 1 for colour files that show only grey.
        sort: of volumes, if any could be read.
        areas_on_black: the share that is lit, of each image that is black around its edges.
    """

    sizes: np.ndarray
    channels: int
    channel_names: tuple[str, ...]
    intensity: Intensity
    of_volumes: bool
    areas_on_black: np.ndarray
    stored_type: str
    sort: Sort | None

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Survey":
        """Unreadable samples are passed over here: reading the whole set names them."""
        of_volumes = any(sample.is_volume for sample in samples)
        chosen = samples[:: 1 + len(samples) // ((_VOLUMES if of_volumes else _IMAGES) + 1)]
        seen = [glance for glance in ahead(_glance, chosen) if glance]
        counts = Counter(glance.channels for glance in seen)
        plain = counts[1] + counts[3] >= max(counts.values(), default=0)
        channels = (3 if counts[3] else 1) if plain else counts.most_common(1)[0][0]
        sorts = [glance.sort for glance in seen if glance.sort]
        names = samples[0].channel_names if samples else ()
        return cls(
            np.array([glance.size for glance in seen] or [(64, 64)]),
            counts.most_common(1)[0][0] if len(names) > 1 and seen else channels,
            names if len(names) > 1 else (),
            Intensity.fit([glance.levels for glance in seen if glance.levels]),
            of_volumes,
            np.array([glance.area for glance in seen if glance.area]),
            statistics.mode([glance.stored_type for glance in seen] or ["uint8"]),
            Sort.usual(sorts) if sorts else None,
        )

    def input_format(self, size: tuple[int, int], channels: int | None = None) -> InputFormat:
        """The format that stretches such images to `size`."""
        return InputFormat(
            size,
            channels or self.channels,
            intensity=self.intensity,
            channel_names=self.channel_names,
            skips_padding=True,
            usual_size=statistics.mode((int(h), int(w)) for h, w in self.sizes),
            stored_type=self.stored_type,
        )


class _Glance(NamedTuple):
    size: tuple[int, ...]
    channels: int
    levels: Levels | None
    area: float | None
    stored_type: str
    sort: Sort | None


def _glance(sample: Sample) -> _Glance | None:
    try:
        scan = sample.read()
        sort = Sort.of(scan, sample.read_region(scan)) if scan.geometry else None
    except UserError:
        return None
    pixels = thinned(scan.pixels)
    is_rgb = not sort and len(sample.channel_names) < 2 and pixels.shape[-1] == 3
    is_grey = is_rgb and (pixels == pixels[..., :1]).all()
    levels = None if scan.geometry else Levels.of(pixels)
    channels = 1 if is_grey else pixels.shape[-1]
    return _Glance(
        scan.shape[1:], channels, levels, _area_on_black(pixels), pixels.dtype.name, sort
    )


def _area_on_black(pixels: np.ndarray) -> float | None:
    step = 1 + min(pixels.shape[1:3]) // 128
    grey = pixels[0, ::step, ::step].mean(-1)
    black, white = np.percentile(grey, [1, 99.5])
    lit = grey > black + 0.1 * (white - black)
    on_black = (
        abs(black) < 0.1 * white
        and np.concatenate([lit[[0, -1]], lit[:, [0, -1]].T], 1).mean() < 0.1
    )
    return float(lit.mean()) if on_black else None
