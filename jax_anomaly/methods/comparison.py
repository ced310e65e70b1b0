"""From a reconstruction to an anomaly map: the settings of every reconstruction method."""

import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import filters, residuals
from jax_anomaly.config import rules
from jax_anomaly.methods.record import Bounds, Canvas, Images, Scores

PLAIN = {
    "margin": None,
    "residual": "squared",
    "median": 1,
    "bilateral": 0.0,
    "edge": 0.1,
    "foreground": None,
    "erode": 2,
}
DEFAULTS = PLAIN | {"margin": 0.25, "median": 5, "bilateral": 3.0}
RULES = {
    "score.margin": rules.optional(rules.POSITIVE),
    "score.residual": rules.one_of(*residuals.BY_NAME),
    "score.median": rules.one_of(1, 3, 5, 7),
    "score.bilateral": rules.number(0, 16),
    "score.edge": rules.POSITIVE,
    "score.foreground": rules.optional(rules.FRACTION),
    "score.erode": rules.whole(0, 64),
}
# For the methods that squeeze a whole image into one vector.
WHOLE_IMAGE = {
    "data": {"size": None},
    "score": PLAIN | {"median": 3, "bilateral": 2.0, "residual": "nearest", "by": "both"},
}
WHOLE_IMAGE_TAKES = ("bounds", "usual")
_SIDE = 64  # of their input, for which the lengths below are meant
_SPOT, _SURROUNDINGS = 1.0, 4.0  # σ, in pixels
_LEAST_CLUTTER = 0.05  # a slope, from -1 to 1 a pixel
_LEAST_MISFIT = 1e-3  # identical images have none
_ODDITY = 0.03  # what an image with the usual error adds to its contrast


def whole_image_rules(*own_scores: str) -> dict[str, rules.Rule]:
    return RULES | {"score.by": rules.one_of(*own_scores, "both", "error", "peak")}


def whole_image_canvas(config: ConfigDict) -> Canvas:
    return Canvas(_SIDE)


def compare(
    settings: ConfigDict,
    images: Images,
    reconstructions: Images,
    bounds: Bounds = None,
    usual: Array | float = 0.0,
    misfit: Array | None = None,
    **own: Array,
) -> Scores:
    """The residual, median filtered, smoothed, and kept to the foreground.

    `bounds` are the darkest and the brightest normal image, which `settings.margin` needs.
    `settings.by` chooses an image's score: the map's `peak`, the mean squared `error`, one of the
    method's `own`, each (b,), or `both`. That takes the method's `misfit` of each whole image,
    which is by default its root mean square error, and the `usual` misfit of normal images.
    """
    by = settings.get("by", "peak")
    own["error"] = residuals.squared(images, reconstructions).mean((1, 2))
    chosen = own[by][:, None, None] if by in own else None
    if by == "both":
        misfit = jnp.sqrt(own["error"]) if misfit is None else misfit
        chosen = _both(images, reconstructions, misfit[:, None, None], usual)
    # A denoiser finds nothing to remove from an empty frame, so it would pass a missing part.
    # No normal image is far outside the range that the training images have at that place.
    if settings.margin is not None and bounds is not None:
        low, high = bounds
        reconstructions = reconstructions.clip(low - settings.margin, high + settings.margin)
    maps = residuals.BY_NAME[settings.residual or "squared"](images, reconstructions)
    maps = filters.median(maps, settings.median)
    maps = filters.joint_bilateral(maps, images, settings.bilateral, settings.edge)
    if settings.foreground is not None:
        lit = filters.median(images.mean(-1), 3) > 2 * settings.foreground - 1
        maps = maps * filters.erode(filters.fill(lit), settings.erode)
    score_maps = None if chosen is None else jnp.broadcast_to(chosen, maps.shape)
    return Scores(maps, reconstructions, score_maps)


def contrast(images: Images, reconstructions: Images) -> Array:
    """How far each spot stands out from the reconstruction, over the clutter around it.

    A reconstruction from a short code errs most where an image has many edges, so an error counts
    for less there, as in a radar's detector with a constant false-alarm rate.
    """
    spots = filters.gaussian(residuals.excess(images, reconstructions), _SPOT)
    clutter = filters.gaussian(filters.squared_slope(images).mean(-1), _SURROUNDINGS)
    return jnp.sqrt((spots**2).mean(-1)) / (jnp.sqrt(clutter) + _LEAST_CLUTTER)


def _both(images: Images, reconstructions: Images, misfit: Array, usual: Array | float) -> Array:
    """`contrast`, which finds a small defect, plus a term that finds an image that is odd all over.

    The term is slight for the usual misfit and grows steeply. It weighs more in smaller images,
    where little is local. Until the `usual` misfit is known, this gives the misfit itself.
    """
    weight = _ODDITY * max(_SIDE**2 / (images.shape[1] * images.shape[2]), 1) ** 2
    oddity = weight * (misfit / jnp.maximum(usual, _LEAST_MISFIT)) ** 3
    return jnp.where(usual > 0, contrast(images, reconstructions) + oddity, misfit + _LEAST_MISFIT)
