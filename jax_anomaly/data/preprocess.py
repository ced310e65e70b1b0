"""From a decoded scan to what a network sees, and from its maps back."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from PIL import Image

from jax_anomaly.data import decode, masks, placement, volumes
from jax_anomaly.data.decode import Scan
from jax_anomaly.data.formats.stack import faults_of
from jax_anomaly.data.intensity import Intensity
from jax_anomaly.data.placement.grid import Grid
from jax_anomaly.data.samples import Sample
from jax_anomaly.data.tiling import Tiling
from jax_anomaly.errors import UserError
from jax_anomaly.runtime.prefetch import ahead

T = TypeVar("T")

LEVELS = np.float32(32767)  # what 1 is in `quantised` images
_SMALL_BYTES = 2**20
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class InputFormat:
    """How a run turns any scan into network input. Training decides it, and the run stores it.

    Attributes:
        size: the (h, w) that the network sees.
        tile: whether images are cut into tiles of that size, after scaling them by `zoom`, and
            not stretched to it. Neighbouring tiles share the fraction `overlap`.
        channel_names: those of the table's `image_NAME` columns.
        skips_padding: whether a CT scanner's padding value counts as air.
        refuses_labels: whether a file that looks like a mask is a mistake.
        white: the setting `score.white`.
        usual_size, stored_type: the training files' commonest (h, w), and NumPy's name of their
            type. Runs of format 1 do not know them.
        grid: for a run on volumes. Without one, a volume's slices are stretched like images.
    """

    size: tuple[int, int]
    channels: int
    tile: bool = False
    intensity: Intensity = field(default_factory=Intensity)
    zoom: float = 1.0
    overlap: float = 0.5
    channel_names: tuple[str, ...] = ()
    skips_padding: bool = False
    refuses_labels: bool = False
    white: float | None = None
    usual_size: tuple[int, int] | None = None
    stored_type: str | None = None
    grid: Grid | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (h, w, c) of one network input."""
        return *self.size, self.channels * (self.grid.slices if self.grid else 1)

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.size, self.overlap)

    def prepare(self, scan: Scan, sample: Sample, normal_only: bool = False) -> np.ndarray:
        """(slices, h, w, channels) in [-1, 1]: resized, or for tiling at least one tile large.

        `normal_only` leaves out the slices that the sample's mask marks.
        """
        normal = sample.normal_slices(scan) if normal_only and sample.mask is not None else None
        if self.grid and scan.geometry:
            placed = self.place(scan, sample, sample.read_region(scan))
            clear = None if normal is None else placed.clear_slices(normal, sample.name)
            images = placement.slabs(placed.images, self.grid.slices, clear)
        else:
            self.refuse_labels(scan, sample)
            images = self.tiling.pad(self.scale(scan, sample, self.scaled(scan.shape)))
            images, clear = placement.slabs(images, self.shape[2] // self.channels), normal
        return images if clear is None else images[clear]

    def place(self, scan: Scan, sample: Sample, region: np.ndarray | None) -> placement.Placed:
        """A volume's body on the run's grid."""
        assert self.grid
        self.refuse_labels(scan, sample)
        with faults_of(sample.name):
            usable = replace(scan, pixels=self.usable_channels(scan, sample))
            return self.grid.place(usable, self.size, region)

    def refuse_labels(self, scan: Scan, sample: Sample) -> None:
        if self.refuses_labels and is_label_file(scan, sample):
            raise UserError(f"{sample.name} looks like a mask or label image: leave it out")

    def centre(self, sample: Sample) -> np.ndarray:
        """One network input that stands for a sample: its middle slice, or its middle tile."""
        images, (h, w) = self.prepare(sample.read(), sample), self.size
        y, x = (images.shape[1] - h) // 2, (images.shape[2] - w) // 2
        return images[len(images) // 2, y : y + h, x : x + w].copy()

    def scale(
        self, scan: Scan, sample: Sample, shape: tuple[int, ...], part: slice = slice(None)
    ) -> np.ndarray:
        """The slices in `part` at `shape`, with the run's channels, in [-1, 1]."""
        try:
            pixels = self.usable_channels(scan, sample)
            stored = pixels.shape[-1]
            if scan.geometry:  # each contrast has a unit of its own
                planes = np.moveaxis(pixels, -1, 0)
                ranges = [volumes.intensity_range(one, self.skips_padding) for one in planes]
            else:
                ranges = [self.intensity.range_of(pixels, self.white)] * stored
        except UserError as error:
            raise UserError(f"{sample.name} {error}") from None
        pixels = pixels[part]
        images = np.zeros((len(pixels), *shape, self.channels), np.float32)
        for index, (c, (low, high)) in itertools.product(range(len(pixels)), enumerate(ranges)):
            # Subtracting first, in the wider type, keeps small contrasts on a large offset.
            plane = pixels[index, :, :, c] - np.result_type(pixels, np.float32).type(low)
            plane = plane.astype(np.float32, copy=False)
            plane *= 2 / (high - low)
            plane = resize(np.clip(plane, 0, 2, out=plane), shape)
            if stored == self.channels:
                images[index, :, :, c] = plane
            else:
                images[index] += plane[..., None] * (LUMA[c] if stored == 3 else 1)
        images -= 1
        return images

    def to_network_size(self, stack: np.ndarray) -> np.ndarray:
        """The geometry of `prepare` alone, for (slices, h, w, c)."""
        return self.tiling.pad(resize_all(stack, self.scaled(stack.shape)))

    def to_input_size(self, maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """(slices, h, w, ...) results at the `shape` of their scan: the inverse of `prepare`."""
        h, w = self.scaled(shape)
        unpadded = maps[:, :h, :w]
        return unpadded if (h, w) == shape[1:3] else resize_all(unpadded, shape[1:3])

    def view_side(self, shape: tuple[int, ...]) -> float:
        """The side of a square as large as one network input, in pixels of a scan of `shape`.

        On a grid it is in millimetres.
        """
        if self.grid:
            return math.sqrt(math.prod(self.size) * math.prod(self.grid.spacing[1:]))
        return math.sqrt(
            math.prod(self.size) * math.prod(shape[1:3]) / math.prod(self.scaled(shape))
        )

    def scaled(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The height and width of a scan in the network's pixels, before any padding."""
        return tuple(max(round(n * self.zoom), 1) for n in shape[1:3]) if self.tile else self.size

    def usable_channels(self, scan: Scan, sample: Sample) -> np.ndarray:
        """The scan's pixels in the run's channels, or in grey or colour for a run of the other."""
        pixels, names, stored = scan.pixels, sample.channel_names, scan.pixels.shape[-1]
        if len(names) > 1 and self.channel_names and names != self.channel_names:
            if sorted(names) != sorted(self.channel_names) or stored != len(names):
                raise UserError(
                    f"has the channels {', '.join(names)}: give {', '.join(self.channel_names)}"
                )
            return pixels[..., [names.index(name) for name in self.channel_names]]
        if stored == self.channels:
            return pixels
        if self.channels in (1, 3) and not self.channel_names and len(names) < 2:
            if stored in (1, 3):
                return pixels
            if isinstance(sample.source, np.ndarray) and stored in (4, self.channels + 1):
                return decode.over_black(pixels)
        named = ", ".join(self.channel_names)
        wanted = f"{self.channels} from {named}" if named else self.channels
        raise UserError(f"has {stored} channel(s): give those of the training images ({wanted})")


def is_label_file(scan: Scan, sample: Sample) -> bool:
    return not isinstance(sample.source, np.ndarray) and masks.is_plainly_labels(scan)


def resize(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Bilinear, antialiased, with pixel centres aligned."""
    if plane.shape == shape:
        return plane
    image = Image.fromarray(np.asarray(plane, np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def resize_all(stack: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize every plane of (n, h, w) or (n, h, w, c)."""
    resized = np.empty((len(stack), *shape, *stack.shape[3:]), np.float32)
    for index, *channel in np.ndindex(len(stack), *stack.shape[3:]):
        where = (index, slice(None), slice(None), *channel)
        resized[where] = resize(stack[where], shape)
    return resized


def quantised(
    input_format: InputFormat,
    samples: Sequence[Sample],
    finish_fn: Callable[[np.ndarray, Scan, Sample], T],
) -> Iterator[T]:
    """`finish_fn` of each sample's normal slices in 16-bit integers, as training stores them."""
    largest = 0

    def prepare(sample: Sample) -> T:
        nonlocal largest
        images = input_format.prepare(scan := sample.read(), sample, normal_only=True)
        images *= LEVELS
        largest = max(largest, 4 * images.nbytes)
        return finish_fn(images.round(out=images).astype(np.int16), scan, sample)

    # Handing a small array to a thread takes longer than preparing it.
    if samples and getattr(samples[0].source, "nbytes", _SMALL_BYTES) < _SMALL_BYTES:
        return map(prepare, samples)
    return ahead(prepare, samples, lambda _: largest)


def digest(prepared: np.ndarray) -> int:
    """A 64-bit hash by which a run knows an image, under any name and in any lossless format."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(prepared).data).digest()[:8])
