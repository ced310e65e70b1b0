"""Arrays and .npy files: (h, w) or (h, w, 1 to 4), or a stack of either."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jax_anomaly.data.stacks.record import Stack
from jax_anomaly.errors import UserError


def open_npy(path: Path) -> Stack:
    return of_array(lambda: np.load(path, mmap_mode="r"))


def of_array(array_fn: Callable[[], np.ndarray]) -> Stack:
    """`array_fn` is called for each image: a map that is dropped at once keeps no pages."""
    stored, dtype = array_fn().shape, array_fn().dtype
    if len(stored) not in (2, 3, 4) or (len(stored) == 4 and stored[3] > 4) or 0 in stored:
        raise UserError(
            f"has shape {stored}: expected ([images, ]height, width[, 1 to 4 channels])"
        )
    several = _rows_axis(stored) == 1

    def read(indices: Sequence[int]) -> Iterator[np.ndarray]:
        return (np.atleast_3d(np.array(array_fn()[i if several else ...])) for i in indices)

    def write(path: Path, images: Iterator[np.ndarray], factor: int) -> None:
        header = {"descr": dtype.str, "fortran_order": False, "shape": smaller(stored, factor)}
        with path.open("wb") as stream:
            np.lib.format.write_array_header_1_0(stream, header)
            stream.writelines(image.astype(dtype).tobytes() for image in images)

    shape = (*(stored if several else (1, *stored)), 1)[:4]
    return Stack(shape, read, write)


def smaller(shape: tuple[int, ...], factor: int) -> tuple[int, ...]:
    sides = (_rows_axis(shape), _rows_axis(shape) + 1)
    return tuple(n // factor if axis in sides else n for axis, n in enumerate(shape))


def _rows_axis(shape: tuple[int, ...]) -> int:
    return int(len(shape) == 4 or (len(shape) == 3 and shape[2] > 4))
