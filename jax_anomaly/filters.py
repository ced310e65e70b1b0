"""Filters over the height and width of (b, h, w, ...) arrays. Edges repeat their last pixel."""

from collections.abc import Iterator
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Maps = Float[Array, "b h w *c"]
Masks = Bool[Array, "b h w"]


def median(x: Maps, size: int) -> Maps:
    """The median of each `size` x `size` window.

    A sorting network of element-wise minima and maxima, which vectorises where a sort does not.
    """
    if size % 2 == 0:
        raise ValueError(f"size must be odd, not {size}")
    values = [window for rows in _shifts(x, 1, size) for window in _shifts(rows, 2, size)]
    for i, j in _comparisons(len(values)):
        values[i], values[j] = jnp.minimum(values[i], values[j]), jnp.maximum(values[i], values[j])
    return values[len(values) // 2]


def gaussian(x: Maps, sigma: float, radius: int | None = None) -> Maps:
    """Gaussian blur, cut off at `radius` (default 4σ)."""
    if sigma == 0:
        return x
    radius = int(4 * sigma + 0.5) if radius is None else radius
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return _separable(x, weights)


def mean(x: Maps, size: int) -> Maps:
    """The mean of each `size` x `size` window; `size` is odd."""
    return _separable(x, np.ones(size))


def maximum(x: Maps, size: int) -> Maps:
    """The largest value of each `size` x `size` window; `size` is odd."""
    for axis in (1, 2):
        x = reduce(jnp.maximum, _shifts(x, axis, size))
    return x


def squared_slope(x: Maps) -> Maps:
    """The squared length of the gradient, by central differences."""
    neighbours = (_shifts(x, axis, 3) for axis in (1, 2))
    down, across = ((after - before) / 2 for before, _, after in neighbours)
    return down**2 + across**2


def joint_bilateral(
    x: Float[Array, "b h w"], guide: Float[Array, "b h w c"], sigma: float, edge: float
) -> Float[Array, "b h w"]:
    """Gaussian blur, cut off at 2σ, that does not cross the guide's edges (Petschnigg et al. 2004).

    A neighbour whose guide differs by d (the root mean square over channels) has its weight
    multiplied by exp(-d² / (2 `edge`²)).
    """
    radius = int(2 * sigma + 0.5)
    if radius == 0:
        return x
    (_, h, w), side = x.shape, 2 * radius + 1
    planes = [x, *jnp.moveaxis(guide / (edge * (2 * guide.shape[-1]) ** 0.5), -1, 0)]
    padded = [
        jnp.pad(plane, ((0, 0), (radius, radius), (radius, radius)), "edge") for plane in planes
    ]

    # A whole row of neighbours at a time, which a GPU runs as one kernel.
    def add_row(dy: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = [jax.lax.dynamic_slice_in_dim(plane, dy, h, 1) for plane in padded]
        for dx in range(side):
            values, *others = (row[:, :, dx : dx + w] for row in rows)
            exponent = ((dy - radius) ** 2 + (dx - radius) ** 2) / (-2 * sigma**2)
            for other, own in zip(others, planes[1:], strict=True):
                exponent -= (other - own) ** 2
            # Within 1e-3 of exp: it is (1 + x / 512)^512, on which stored thresholds rest.
            weight = jnp.exp(exponent * (1 - exponent / 1024))
            sums = sums[0] + weight * values, sums[1] + weight
        return sums

    total, weights = jax.lax.fori_loop(0, side, add_row, (0 * x, 0 * x))
    return total / weights


def ssim(x: Maps, y: Maps, sigma: float = 1.5, data_range: float = 2.0) -> Maps:
    """Structural similarity at each pixel, in a Gaussian window (Wang et al. 2004)."""
    stacked = jnp.concatenate([x, y, x * x + y * y, x * y])
    mx, my, squares, product = jnp.split(gaussian(stacked, sigma, int(3.5 * sigma + 0.5)), 4)
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    luminance = (2 * mx * my + c1) / (mx * mx + my * my + c1)
    return luminance * (2 * (product - mx * my) + c2) / (squares - mx * mx - my * my + c2)


def erode(mask: Masks, radius: int) -> Masks:
    """Keep the pixels whose whole square neighbourhood is set."""
    for axis in (1, 2):
        mask = jnp.stack(_shifts(mask, axis, 2 * radius + 1)).all(0)
    return mask


def fill(mask: Masks) -> Masks:
    """Set the pixels that have a set pixel on all four sides, which closes an object's holes."""
    sides = [(axis, reverse) for axis in (1, 2) for reverse in (False, True)]
    return jnp.stack([jax.lax.cummax(mask.astype(jnp.int8), *side) for side in sides]).all(0)


def colour_mix(channels: int) -> np.ndarray:
    """(channels, 3) weights that show any number of channels as red, green and blue."""
    place = np.linspace(0, 2, channels)[:, None]
    weights = np.maximum(1.01 - np.abs(place - np.arange(3)), 0.0)
    return (weights / weights.sum(0)).astype(np.float32)


def _separable(x: Array, weights: np.ndarray) -> Array:
    """As a product with a banded matrix for each axis, which is fast with its gradient too."""
    for side in x.shape[1:3]:
        rows = np.arange(side)[:, None]
        columns = np.clip(rows + np.arange(len(weights)) - len(weights) // 2, 0, len(rows) - 1)
        band = np.zeros((len(rows), len(rows)), np.float32)
        np.add.at(band, (rows, columns), weights / weights.sum())
        x = jnp.tensordot(x, band.T, (1, 0), precision="highest")  # the axis moves to the end
    return jnp.moveaxis(x, (-2, -1), (1, 2))


def _shifts(x: Array, axis: int, size: int) -> list[Array]:
    padding = [(size // 2, size // 2) if a == axis else (0, 0) for a in range(x.ndim)]
    padded = jnp.pad(x, padding, "edge")
    before = (slice(None),) * axis
    return [padded[(*before, slice(i, i + x.shape[axis]))] for i in range(size)]


def _comparisons(n: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange (Knuth, TAOCP 3, algorithm 5.2.2M)."""
    top = p = 2 ** (n - 1).bit_length() // 2
    while p:
        q, r, d = top, 0, p
        while d:
            yield from ((i, i + d) for i in range(n - d) if i & p == r)
            d, q, r = q - p, q // 2, p
        p //= 2
