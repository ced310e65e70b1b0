"""Variation of the training images, on device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.methods import rules

# Off, because a mirrored or a dimmer part may itself be the defect.
DEFAULTS = {"mirror": False, "gain": 0.0}
RULES = {"augment.gain": rules.FRACTION}


def apply(key: Array, settings: ConfigDict, images: Array) -> Array:
    """Mirror half of the images left to right, and scale each one's brightness by 1 ± `gain`."""
    mirror, gain = jax.random.uniform(key, (2, len(images), 1, 1, 1), minval=-1)
    if settings.mirror:
        images = jnp.where(mirror < 0, images[:, :, ::-1], images)
    if settings.gain:
        images = jnp.minimum((images + 1) * (1 + settings.gain * gain) - 1, 1)
    return images
