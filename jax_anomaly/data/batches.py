"""Training batches from prepared images on disk, so that memory does not grow with the set."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_anomaly.data.samples import Sample
from jax_anomaly.data.views import InputFormat

_THREADS = min(os.cpu_count() or 1, 8)
_LEVELS = np.float32(32767)


def pipeline(items: Sequence[Any], fn: Callable[[Any], Any], ahead: int) -> Iterator[Any]:
    """`map(fn, items)` as a Grain pipeline, with `ahead` results made in threads."""
    import grain

    options = grain.ReadOptions(num_threads=ahead, prefetch_buffer_size=ahead)
    return iter(grain.MapDataset.source(items).map(fn).to_iter_dataset(options))


class Store:
    """Samples decoded once into an unnamed temporary file, as 16-bit integers."""

    def __init__(self, input_format: InputFormat) -> None:
        self._format = input_format
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._places: dict[int, tuple[int, tuple[int, ...]]] = {}

    def close(self) -> None:
        self._file.close()

    def fill(self, samples: Sequence[Sample], indices: Sequence[int]) -> Iterable[int]:
        """Read the samples at `indices`, yielding a digest of each one's content."""

        def prepare(index: int) -> tuple[int, np.ndarray]:
            sample = samples[index]
            images = self._format.prepare(sample.read(), sample.name)
            images *= _LEVELS
            return index, images.round(out=images).astype(np.int16)

        # Whole volumes and full-size images are read one ahead, to bound the memory.
        large = self._format.tile or any(sample.is_volume for sample in samples[:1])
        for index, levels in pipeline(indices, prepare, 1 if large else _THREADS):
            self._places[index] = self._file.tell(), levels.shape
            self._file.write(levels.data)
            yield int.from_bytes(hashlib.sha256(levels.data).digest()[:8])
        self._file.flush()

    def crops(self, indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """One square from each sample; `positions` in [0, 1) picks its slice, row and column."""
        size = self._format.size
        batch = np.empty((len(indices), size, size, self._format.channels), np.float32)
        for out, index, position in zip(batch, indices, positions, strict=True):
            offset, shape = self._places[index]
            room = np.array(shape[:3]) - (0, size - 1, size - 1)
            z, y, x = (position * room).astype(int)
            # A map that is dropped at once leaves no pages resident.
            stored = np.memmap(self._file, np.int16, "r", offset, shape)
            np.divide(stored[z, y : y + size, x : x + size], _LEVELS, out=out)
        return batch


def draw(seed: int, step: int, count: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples and crop positions of one global batch: a function of the step alone.

    Slot j draws from the j-th of `batch_size` equal parts of the set. Every sample is equally
    likely, and a host that fills some of the slots only ever needs their parts.
    """
    uniform = np.random.default_rng([seed, step]).random((batch_size, 4))
    indices = (np.arange(batch_size) + uniform[:, 0]) * count / batch_size
    return indices.astype(int), uniform[:, 1:]


def share(count: int, batch_size: int, slots: range) -> range:
    """The samples that `draw` can put in `slots`."""
    return range(slots.start * count // batch_size, -(-slots.stop * count // batch_size))
