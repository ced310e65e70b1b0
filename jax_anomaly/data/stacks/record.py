"""What every format gives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Stack:
    """One or more images of one size. With two or four channels, the last is transparency.

    Attributes:
        shape: (images, h, w, c).
        read: the (h, w, c) images at some indices, with their values as stored.
        write: `(path, images, factor)` saves all the images, each `factor` times smaller, with the
            header of the original.
        dropped: the entries of that header which `write` cannot keep.
    """

    shape: tuple[int, ...]
    read: Callable[[Sequence[int]], Iterator[np.ndarray]]
    write: Callable[[Path, Iterator[np.ndarray], int], None]
    dropped: tuple[str, ...] = ()
    name: str = ""
