"""What `train` and `load` return: a detector with its thresholds."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jax_anomaly.data import inputs, layouts
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection.detector import Detector, OnError, Scored, score
from jax_anomaly.detection.known_parts import KnownScores
from jax_anomaly.detection.latents import Coder
from jax_anomaly.detection.thresholds import Thresholds, decide
from jax_anomaly.errors import UserError
from jax_anomaly.inference import colours
from jax_anomaly.methods.record import Weights
from jax_anomaly.run.folder import Run
from jax_anomaly.run.records import Checkpoint
from jax_anomaly.runtime import paths, progress

_FEW = 8  # inputs whose arrays may wait on the device. More would fill its memory.


@dataclass(frozen=True)
class Prediction:
    """One input's result. Arrays have the input's own height and width, or a volume's shape.

    `reconstruction` is in [-1, 1]; an image's has a last axis of channels.
    """

    path: str
    score: float
    anomalous: bool
    anomaly_map: np.ndarray
    mask: np.ndarray
    reconstruction: np.ndarray


class _Deferred(Prediction):
    """A prediction whose arrays are computed, and fetched from the device, when first read."""

    def __init__(self, known: dict[str, Any], array_fns: dict[str, Callable[[], Any]]) -> None:
        vars(self).update(known, _array_fns=array_fns)

    def __getattr__(self, name: str) -> Any:
        if name not in Prediction.__annotations__:
            raise AttributeError(name)
        return vars(self).setdefault(name, self._array_fns[name]())

    def __reduce__(self) -> tuple[Any, ...]:
        return Prediction, tuple(getattr(self, name) for name in Prediction.__annotations__)


class Predictions(list[Prediction]):
    """A list of `Prediction`. Each field is also an attribute, stacked over the inputs.

    Arrays of different sizes come as a list.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in Prediction.__annotations__:
            raise AttributeError(name)
        values = [getattr(prediction, name) for prediction in self]
        return np.array(values) if len({np.shape(value) for value in values}) < 2 else values


def samples_in(images: Any, channels: int) -> list[Sample]:
    """The samples in a file, a folder, a table, an array, a batch, or a list of these."""
    if isinstance(images, str | os.PathLike) and layouts.is_table(paths.absolute(images)):
        return layouts.table_samples(paths.absolute(images))
    if isinstance(images, list | tuple) and all(isinstance(i, str | os.PathLike) for i in images):
        return [sample for path in images for sample in samples_in(path, channels)]
    return inputs.from_inputs(images, channels)


@dataclass(frozen=True, eq=False)
class Model:
    """A trained run in memory, which later changes to its folder do not affect.

    `run` and `checkpoint` say where it came from, and `known` has the scores behind its thresholds.
    """

    detector: Detector
    thresholds: Thresholds
    run: Run
    checkpoint: Checkpoint
    known: KnownScores | None = None

    def predict(self, images: Any, channel_order: str = "rgb") -> Predictions:
        """The results of a file, a folder, a table, an array, a batch, or a list of these.

        Arrays hold values as an image file would, such as uint8 from 0 to 255. `channel_order` is
        that of their colours: `rgb`, or `bgr` as OpenCV has them. It does not apply to files.
        """
        samples = colours.in_rgb(self.samples(images), channel_order, self.detector.input_format)
        found = Predictions()
        for scored in self.score(samples):
            found.append(self._prediction(scored, deferred=len(samples) <= _FEW))
            if found[-1].anomalous:
                self._swap_warning.look_at(scored.sample, channel_order, self.is_anomalous)
        return found

    def samples(self, images: Any) -> list[Sample]:
        """What `predict` would score."""
        return samples_in(images, self.detector.input_format.channels)

    def score(self, samples: Sequence[Sample], on_error: OnError | None = None) -> Iterator[Scored]:
        """The maps of the samples that the thresholds can judge. See `detector.score`."""
        fitting = []
        for sample in samples:
            try:
                self.thresholds.require_unit(sample)
                fitting.append(sample)
            except UserError as error:
                if on_error is None:
                    raise
                on_error(sample, error)
        found = score(self.detector, fitting, on_error)
        return progress.counted(found, "scoring", len(fitting)) if len(fitting) > 1 else found

    def is_anomalous(self, scored: Scored) -> bool:
        """The verdict alone, for which a calibrated run needs no map."""
        limit = self.thresholds.image
        return self.decide(scored)[0] if limit is None else scored.score > limit

    def decide(self, scored: Scored) -> tuple[bool, np.ndarray]:
        return decide(self.thresholds, self.detector.settings.masks, scored)

    def encode(self, images: Any) -> np.ndarray:
        """(n, d) codes, for inputs as `predict` takes them: a row for each image, slice or tile."""
        return self.coder.encode(self._tiles(images))

    def decode(self, codes: Any) -> np.ndarray:
        """(n, d) codes as (n, h, w, c) images in [-1, 1], at the network's size."""
        return self.coder.decode(codes)

    def split(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """RDAE's L and S, with rows as from `encode`, at the network's size and scale."""
        return self.coder.split(self._tiles(images))

    @cached_property
    def coder(self) -> Coder:
        return Coder(self.detector)

    @property
    def config(self) -> ConfigDict:
        return self.detector.settings.config

    @property
    def params(self) -> Weights:
        return self.detector.weights

    @property
    def apply_fn(self) -> Any:
        """`(params, x, t) -> predicted noise`."""
        return self.detector.diffusion.apply_fn

    @property
    def schedule(self) -> Any:
        return self.detector.diffusion.schedule

    @property
    def noise_fn(self) -> Any:
        return self.detector.diffusion.noise_fn

    @cached_property
    def _swap_warning(self) -> colours.SwapWarning:
        return colours.SwapWarning(self.detector)

    def _tiles(self, images: Any) -> Iterator[np.ndarray]:
        input_format = self.detector.input_format
        for sample in self.samples(images):
            yield from input_format.tiling.cut(input_format.prepare(sample.read(), sample))

    def _prediction(self, scored: Scored, deferred: bool) -> Prediction:
        scan = scored.scan

        def rebuilt() -> np.ndarray:
            return scan.as_stored(scored.rebuilt().mean(-1) if scan.geometry else scored.rebuilt())

        known: dict[str, Any] = {
            "path": scored.sample.name,
            "score": scored.score,
            "anomalous": self.is_anomalous(scored),
        }
        array_fns: dict[str, Callable[[], Any]] = {
            "anomaly_map": lambda: scan.as_stored(scored.map),
            "mask": lambda: scan.as_stored(self.decide(scored)[1]),
            "reconstruction": rebuilt,
        }
        if deferred:
            return _Deferred(known, array_fns)
        return Prediction(**known, **{name: fn() for name, fn in array_fns.items()})
