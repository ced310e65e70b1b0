"""A histogram of float32 scores that needs no range, merges exactly and counts past 2^32.

Scores fall into six pages: each sign times |x| < 0.5, 0.5 <= |x| < 1 and |x| >= 1. Within a page
a score's key is its bit pattern, or in the middle pages that of 1 - |x|, which spreads out a
saturated sigmoid. Each page drops just enough low bits for the keys seen so far to fit its bins,
so a narrow band such as 1000 ± 1 keeps full resolution. Dropping one more bit joins neighbouring
bins, so the counts do not depend on the order or grouping of the scores.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

PAGES = 6
BINS = 2**17
SIZE = PAGES * BINS
_LIMB = 15  # a whole page of low limbs can be summed in 32 bits
_LOW = 2**_LIMB - 1
_NO_KEY = 2**31 - 1
_Integers = TypeVar("_Integers", Array, np.ndarray)


class Histogram(NamedTuple):
    """Several rows of counts over the same bins. A count is `high * 2**15 + low`."""

    smallest: Array  # (PAGES,) keys
    largest: Array
    low: Array  # (rows, SIZE)
    high: Array


def empty(rows: int) -> Histogram:
    low, high = (jnp.zeros((rows, SIZE), jnp.uint32) for _ in range(2))
    return Histogram(jnp.full(PAGES, _NO_KEY, jnp.int32), jnp.zeros(PAGES, jnp.int32), low, high)


def cover(histogram: Histogram, scores: Array, valid: Array) -> Histogram:
    """Widen the histogram to hold the valid ones of (blocks, n) `scores`."""

    def extend(ends: tuple[Array, Array], block: tuple[Array, Array]) -> tuple[Any, None]:
        page, key = _address(block[0])
        page = jnp.where(block[1], page, PAGES)
        return (
            ends[0].at[page].min(key, mode="drop"),
            ends[1].at[page].max(key, mode="drop"),
        ), None

    ends, _ = jax.lax.scan(extend, (histogram.smallest, histogram.largest), (scores, valid))
    return _widen(histogram, *ends)


def bins(histogram: Histogram, scores: Array) -> Array:
    """The bin of each score that the histogram covers."""
    page, key = _address(scores)
    shift = jax.lax.select_n(page, *(jnp.broadcast_to(s, key.shape) for s in _shifts(histogram)))
    return page * BINS + ((key >> shift) & (BINS - 1))


def add(histogram: Histogram, counts: Sequence[Array]) -> Histogram:
    """Add uint32 counts, one array of SIZE for each row."""
    stacked = jnp.stack(counts)
    return _carry(histogram, histogram.low + (stacked & _LOW), histogram.high + (stacked >> _LIMB))


def merge(a: Histogram, b: Histogram) -> Histogram:
    a, b = _widen(a, b.smallest, b.largest), _widen(b, a.smallest, a.largest)
    return _carry(a, a.low + b.low, a.high + b.high)


def to_host(histogram: Histogram) -> tuple[np.ndarray, np.ndarray]:
    """The top score of each occupied bin, descending, and the (rows, bins) int64 counts."""
    smallest, largest, low, high = (np.asarray(part) for part in histogram)
    used = np.flatnonzero((low | high).any(0))
    page = used // BINS
    shift = np.asarray(_shifts(histogram))[page]
    first = _cell(smallest[page], shift, used) << shift
    last = np.minimum(first + ((1 << shift) - 1), largest[page])
    first = np.maximum(first, smallest[page])
    ends = np.stack([first, last]).astype(np.int32).view(np.float32)
    scores = (np.where(page % 3 == 1, 1 - ends, ends) * np.where(page < 3, 1, -1)).max(0)
    order = np.argsort(-scores, kind="stable")
    counts = (high[:, used].astype(np.int64) << _LIMB) + low[:, used]
    return scores[order], counts[:, order]


def _address(scores: Array) -> tuple[Array, Array]:
    """Each score's page and key."""
    size = jnp.abs(scores)
    part = (size >= 0.5).astype(jnp.int32) + (size >= 1)
    key = jax.lax.bitcast_convert_type(jnp.where(part == 1, 1 - size, size), jnp.int32)
    return jnp.where(scores < 0, 3, 0) + part, key


@jax.jit
def _shifts(histogram: Histogram) -> Array:
    options = jnp.arange(31)[None]
    span = (histogram.largest[:, None] >> options) - (histogram.smallest[:, None] >> options)
    return (span >= BINS).sum(1, dtype=jnp.int32)


def _cell(smallest: _Integers, shift: _Integers, index: _Integers) -> _Integers:
    """The shifted key in a bin. Bins wrap around, so that a new smallest key moves nothing."""
    base = smallest >> shift
    return base + ((index - base) & (BINS - 1))


def _widen(old: Histogram, smallest: Array, largest: Array) -> Histogram:
    new = old._replace(
        smallest=jnp.minimum(old.smallest, smallest), largest=jnp.maximum(old.largest, largest)
    )
    before, after = _shifts(old)[:, None], _shifts(new)[:, None]

    def coarsen() -> Histogram:
        cell = _cell(old.smallest[:, None], before, jnp.arange(BINS)[None])
        target = jnp.arange(PAGES)[:, None] * BINS + ((cell >> (after - before)) & (BINS - 1))
        move = jax.vmap(lambda row: jnp.zeros_like(row).at[target.ravel()].add(row))
        return _carry(new, move(old.low), move(old.high))

    occupied = (old.smallest <= old.largest)[:, None]
    return jax.lax.cond((occupied & (after > before)).any(), coarsen, lambda: new)


def _carry(histogram: Histogram, low: Array, high: Array) -> Histogram:
    return histogram._replace(low=low & _LOW, high=high + (low >> _LIMB))
