"""The order of an array's colours, which OpenCV has the other way round from image files."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jax_anomaly.data.preprocess import InputFormat
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection.detector import Detector, Scored, score
from jax_anomaly.errors import UserError
from jax_anomaly.runtime import progress

_LEAST_CAST = 0.02  # of the training images. Nearer to grey, a swap cannot be told from noise.
_TOLERANCE = 0.3  # as a share of that cast
_TRIES = 20


def in_rgb(samples: list[Sample], channel_order: str, input_format: InputFormat) -> list[Sample]:
    """The samples, with red first in those that are colour arrays. Any alpha stays last."""
    if channel_order not in ("rgb", "bgr"):
        raise UserError(f"channel_order={channel_order!r} is not valid: it must be rgb or bgr")
    if channel_order == "rgb":
        return samples
    if input_format.channels not in (1, 3):
        raise UserError(
            f"the run's {input_format.channels} channels are not colours: leave channel_order out"
        )
    return [_swapped(sample) if _is_colour_array(sample) else sample for sample in samples]


class SwapWarning:
    """Says once that a rejected frame would pass with red and blue swapped.

    Trying that takes a second pass, so only the first few frames whose mean colour looks swapped
    are tried. A part of a new colour may look so too, but is rejected either way.
    """

    def __init__(self, detector: Detector) -> None:
        self._detector, mean = detector, detector.statistics.mean
        self._cast = _cast(mean + 1) if mean.shape[-1] == 3 else np.zeros(2)
        self._tries = _TRIES if abs(self._cast[0]) > _LEAST_CAST else 0

    def look_at(
        self, rejected: Sample, channel_order: str, is_anomalous: Callable[[Scored], bool]
    ) -> None:
        if not (self._tries and _is_colour_array(rejected)):
            return
        step = max(min(rejected.source.shape[:2]) // 32, 1)
        mismatch = _cast(rejected.source[::step, ::step, 2::-1]) - self._cast
        if np.abs(mismatch).max() >= _TOLERANCE * abs(self._cast[0]):
            return
        self._tries -= 1
        (scored,) = score(self._detector, [_swapped(rejected)])
        if not is_anomalous(scored):
            self._tries, other = 0, "bgr" if channel_order == "rgb" else "rgb"
            progress.note(
                f"warning: {rejected.name} was rejected, but passes with red and blue swapped: "
                f'did you mean channel_order="{other}"? (OpenCV\'s frames are bgr)'
            )


def _swapped(sample: Sample) -> Sample:
    pixels = sample.source
    pixels = pixels[..., ::-1] if pixels.shape[2] == 3 else pixels[..., [2, 1, 0, 3]]
    return replace(sample, source=pixels)


def _is_colour_array(sample: Sample) -> bool:
    return isinstance(sample.source, np.ndarray) and sample.source.shape[2:] in ((3,), (4,))


def _cast(pixels: np.ndarray) -> np.ndarray:
    """The mean (red - blue, green) of (h, w, 3) pixels with black at 0, over their brightness."""
    red, green, blue = means = pixels.mean((0, 1), np.float64)
    return np.array([red - blue, green]) / (means.mean() or 1)
