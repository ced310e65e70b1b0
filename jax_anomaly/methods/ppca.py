"""Probabilistic PCA by maximum likelihood (Tipping and Bishop 1999).

An image is W z + mean + noise, with z standard normal. W is PCA's axes, each scaled by the root of
its variance less the noise's, and the noise's variance is the mean of what the axes leave.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.methods import comparison, pca
from jax_anomaly.methods.record import Images, Latent, Method, Scores, Weights

_LEAST_NOISE = (2 / 255) ** 2 / 12  # that of rounding to 8 bits; a few images would leave none


def encode(config: ConfigDict, weights: Weights, images: Images) -> Array:
    """The posterior mean of z."""
    variances, noise = _variances(weights)
    return pca.encode(config, weights, images) * (jnp.sqrt(variances - noise) / variances)[None]


def decode(config: ConfigDict, weights: Weights, codes: Array, shape: tuple[int, ...]) -> Array:
    variances, noise = _variances(weights)
    return pca.decode(config, weights, codes * jnp.sqrt(variances - noise)[None], shape)


def score(key: Array, config: ConfigDict, weights: Weights, images: Images, **known: Any) -> Scores:
    """`likelihood` is minus its logarithm, in nats. The misfit is the Mahalanobis distance."""
    (variances, noise), pixels = _variances(weights), weights["mean"].size
    along = pca.encode(config, weights, images)
    rebuilt = pca.decode(config, weights, along, images.shape[1:])
    left = ((images - rebuilt) ** 2).sum((1, 2, 3))
    distance = (along**2 / variances[None]).sum(1) + left / noise
    volume = jnp.log(variances / noise).sum() + pixels * jnp.log(2 * jnp.pi * noise)
    return comparison.compare(
        config.score,
        images,
        rebuilt,
        **known,
        misfit=jnp.sqrt(distance),
        likelihood=(distance + volume) / 2,
    )


def _variances(weights: Weights) -> tuple[Array, Array]:
    """Along each axis, and along every other direction."""
    others = max(weights["mean"].size - len(weights["variances"]), 1)
    noise = jnp.maximum((weights["total"] - weights["variances"].sum()) / others, _LEAST_NOISE)
    return jnp.maximum(weights["variances"], noise), noise


METHOD = Method(
    defaults=pca.defaults,
    fit=pca.fit,
    score=score,
    rules=comparison.whole_image_rules("likelihood"),
    latent=Latent(encode, decode, generative=True),
    canvas=comparison.whole_image_canvas,
    takes=comparison.WHOLE_IMAGE_TAKES,
)
