"""Ways to turn an image and its reconstruction into a (b, h, w) anomaly map."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from jax_anomaly import filters


def squared(images: Array, reconstructions: Array) -> Array:
    return ((images - reconstructions) ** 2).mean(-1)


def absolute(images: Array, reconstructions: Array) -> Array:
    return jnp.abs(images - reconstructions).mean(-1)


def brighter(images: Array, reconstructions: Array) -> Array:
    """Only where the image is brighter than it should be, as a lesion is on FLAIR."""
    return jnp.maximum(images - reconstructions, 0).mean(-1)


def darker(images: Array, reconstructions: Array) -> Array:
    return brighter(reconstructions, images)


def nearest(images: Array, reconstructions: Array) -> Array:
    """`squared`, for reconstructions whose edges may be a pixel out of place.

    Under 48 x 48 pixels it is plain `squared`, since one pixel is much of a defect there.
    """
    if images.shape[1] * images.shape[2] < 48**2:
        return squared(images, reconstructions)
    return (excess(images, reconstructions) ** 2).mean(-1)


def excess(images: Array, reconstructions: Array) -> Array:
    """How far each value lies above or below all of the reconstruction's within one pixel."""
    low, high = -filters.maximum(-reconstructions, 3), filters.maximum(reconstructions, 3)
    return images - images.clip(low, high)


def ssim(images: Array, reconstructions: Array) -> Array:
    """Structural dissimilarity, from 0 to 1."""
    # SSIM's luminance term assumes that black is 0.
    return jnp.maximum(1 - filters.ssim(images + 1, reconstructions + 1).mean(-1), 0) / 2


BY_NAME: dict[str, Callable[[Array, Array], Array]] = {
    fn.__name__: fn for fn in (squared, absolute, brighter, darker, nearest, ssim)
}
