"""A detector, and the one path from a sample to its anomaly map and score."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jax_anomaly import methods
from jax_anomaly.config import dotted, imports
from jax_anomaly.data.preprocess import InputFormat
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection.pending import Forgotten, Intake, Pending, PendingImage
from jax_anomaly.detection.scored import Scored as Scored
from jax_anomaly.errors import UserError
from jax_anomaly.methods.record import Diffusion, Method, Weights
from jax_anomaly.runtime import batching, keys, sharding, trace_cache
from jax_anomaly.runtime.prefetch import ahead
from jax_anomaly.settings import Settings

OnError = Callable[[Sample, UserError], None]
# Lets calibration vary a normal image and keep it from being compared with itself. It takes the
# sample's index, its network input and the flags of its ignored pixels. It gives the input to score
# and flags of the training files to exclude.
AsNormal = Callable[[int, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

# What samples that wait for a batch may take: with their files' pixels, and without on each device.
_KEPT_BYTES, _WAITING_BYTES = 2**27, 2**30


class Statistics(NamedTuple):
    """What a run remembers of its training images.

    Attributes:
        train: the `preprocess.digest` of each file.
        groups: for each file, a number that it shares with its copies and repeated shots.
        sketches: the `copies.sketch` of each file. Runs of format 1 have none.
        mean, darkest, brightest: (h, w, c) at the network's size. The last two are the extremes
            in a neighbourhood of each pixel.
    """

    train: np.ndarray
    groups: np.ndarray
    sketches: np.ndarray
    mean: np.ndarray
    darkest: np.ndarray
    brightest: np.ndarray


class Program(NamedTuple):
    """A method with the settings that shape its computation. Equal programs compile once."""

    method: Method
    fixed: tuple[tuple[str, Any], ...]

    def __call__(self, shared: Any, batch: tuple[Array, Array | None]) -> tuple[Array, ...]:
        """The parts of the `Scores` of a batch of images and their `excluded` flags."""
        (weights, traced, more), (images, excluded) = shared, batch
        config = dotted.nest(dict(self.fixed) | traced)
        if "excluded" in self.method.takes:
            more = more | {"excluded": excluded}
        key = keys.stream(config.seed, "score")
        with sharding.precision_of(dict(self.fixed).get("model.dtype", "float32")):
            scores = self.method.score(key, config, weights, images, **more)
        return tuple(part for part in scores if part is not None)


@dataclass(frozen=True, eq=False)
class Detector:
    """Everything that a map depends on.

    Attributes:
        ignore_mask: (slices, h, w), and true where ignored.
        usual: for a method that takes it, the yardstick that calibration has measured.
    """

    settings: Settings
    weights: Weights
    input_format: InputFormat
    statistics: Statistics
    ignore_mask: np.ndarray | None = None
    usual: float = 0.0

    def program(self) -> tuple[Program, Any]:
        """The pure function that scores, and this detector's `shared` arrays for it."""
        method, fixed = self.settings.method, dict(self.settings.own)
        traced = {key: np.asarray(fixed.pop(key)) for key in method.traced if fixed[key]}
        bounds = self.statistics.darkest[None], self.statistics.brightest[None]
        more = {"bounds": bounds, "usual": np.float32(self.usual)}
        more = {name: value for name, value in more.items() if name in method.takes}
        return Program(method, tuple(fixed.items())), (self.weights, traced, more)

    def nothing_excluded(self) -> np.ndarray:
        """The `excluded` flags of an image that may be compared with every training file."""
        count = len(self.statistics.train) if "excluded" in self.settings.method.takes else 1
        return np.zeros(count, bool)

    @cached_property
    def batch_size(self) -> int:
        """`score.batch_size`, or else what suits the devices."""
        return self.settings.load.batch_size or batching.fitting(math.prod(self.input_format.size))

    @cached_property
    def diffusion(self) -> Diffusion:
        config, parts_fn = self.settings.config, self.settings.method.diffusion
        if parts_fn is None:
            raise UserError(f"this is a {config.method} run, not a diffusion model")
        return parts_fn(config)

    @cached_property
    def on_devices(self) -> tuple[Any, Any]:
        """The `program`, compiled for the local devices, with its arrays placed on them."""
        program, shared = self.program()
        return _compiled(program), sharding.on_local_devices(shared)


def score(
    detector: Detector,
    samples: Sequence[Sample],
    on_error: OnError | None = None,
    as_normal: AsNormal | None = None,
) -> Iterator[Scored]:
    """The samples' results, in order. A bad sample raises, unless `on_error` takes it."""
    settings, statistics = detector.settings, detector.statistics
    intake = Intake(
        detector.input_format,
        settings.maps,
        statistics.mean,
        detector.ignore_mask,
        detector.nothing_excluded(),
    )

    def read(index: int) -> Pending | None:
        try:
            return intake.read(samples[index], index, as_normal and partial(as_normal, index))
        except UserError as error:
            if on_error is None:
                raise
            on_error(samples[index], error)
            return None

    inputs = filter(None, ahead(read, range(len(samples)), _footprint))
    for first in inputs:
        waiting = deque([first])
        del first  # one may be a gigabyte
        yield from map(_checked, _score_together(detector, waiting, inputs))


def score_tiles(detector: Detector, tiles: Iterable[np.ndarray]) -> list[np.ndarray]:
    """The parts of the `Scores` of (h, w, c) images that are network input already."""
    items = ((np.asarray(tile)[None], detector.nothing_excluded()[None]) for tile in tiles)
    batches = batching.run(*detector.on_devices, items, detector.batch_size)
    results = jax.device_get([parts for batch in batches for parts in batch])
    return [np.concatenate(part) for part in zip(*results, strict=True)]


def _score_together(
    detector: Detector, waiting: deque[Pending], more: Iterator[Pending]
) -> Iterator[Scored]:
    """The results of the waiting sample and of more, whose tiles share batches.

    It ends early if those that wait for a batch take too much memory.
    """

    def tiles() -> Iterator[tuple[Any, np.ndarray]]:
        while True:
            last = waiting[-1]
            if isinstance(last, PendingImage) and _footprint(last) * len(waiting) > _KEPT_BYTES:
                last.scan = Forgotten(last.scan, last.sample)
            is_last = last.nbytes * len(waiting) > _WAITING_BYTES * jax.local_device_count()
            yield from last.tiles()
            if is_last or (following := next(more, None)) is None:
                return
            waiting.append(following)

    # Each batch's samples come out while the next batch runs, so the devices need not wait.
    done: deque[Scored] = deque()
    for batch in batching.run(*detector.on_devices, tiles(), detector.batch_size):
        earlier = len(done)
        for parts in batch:
            waiting[0].take(parts)
            if not waiting[0].left:
                done.append(waiting.popleft().scored())
        yield from (done.popleft() for _ in range(earlier))
    yield from (done.popleft() for _ in range(len(done)))


def _footprint(pending: Pending | None) -> int:
    return pending.nbytes + pending.scan.pixels.nbytes if pending else 0


def _checked(scored: Scored) -> Scored:
    if not math.isfinite(scored.score):
        raise UserError(f"{scored.sample.name} got a NaN score: train the run again")
    return scored


@lru_cache(maxsize=16)
def _compiled(program: Program) -> Any:
    # Code from outside can change while our source, which names a cached trace, does not.
    names_code = any(imports.RULE.accepts(value) for _, value in program.fixed)
    if names_code or not methods.is_built_in(dict(program.fixed)["method"], program.method):
        return sharding.over_devices(program.__call__)
    return sharding.over_devices(partial(trace_cache.call, program.__call__, repr(program.fixed)))
