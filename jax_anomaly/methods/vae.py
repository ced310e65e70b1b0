"""A variational autoencoder (Kingma and Welling 2014)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.config import rules
from jax_anomaly.methods import augment, autoencoder, comparison, descent
from jax_anomaly.methods.record import (
    Images,
    Latent,
    Losses,
    Method,
    Scores,
    State,
    Weights,
)


def defaults(preset: str) -> ConfigDict:
    config = autoencoder.defaults()
    config.model.update(hidden=(256, 256), likelihood="gaussian")
    config.train.steps = 6000
    config.augment = augment.DEFAULTS | {"shift": 0.0}
    if preset == "paper":
        config.model.update(widths=(), hidden=(400,), latent=2, likelihood="bernoulli")
        config.train.update(descent.PLAIN_ADAM, steps=10_000, batch_size=128, learning_rate=1e-3)
    return config


RULES = {
    **autoencoder.RULES,
    **augment.RULES,
    **comparison.whole_image_rules("elbo"),
    "model.likelihood": rules.one_of("gaussian", "bernoulli"),
}


def init(key: Array, config: ConfigDict, images: Images) -> State:
    latent = config.model.latent
    params = autoencoder.init(key, config.model, images, latent, 2 * latent)
    return descent.init(config.train, params | {"noise": jnp.float32(-0.1)})


def step(key: Array, config: ConfigDict, state: State, images: Images) -> tuple[State, Losses]:
    def loss_fn(key: Array, params: Weights, images: Images) -> Losses:
        return _losses(key, config, params, images)[0]

    return descent.step(key, config.train, state, images, loss_fn)


def validate(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Array:
    return _losses(key, config, weights, images)[0]["loss"]


def score(key: Array, config: ConfigDict, weights: Weights, images: Images, **known: Any) -> Scores:
    """From the posterior's mean."""
    losses, rebuilt = _losses(None, config, weights, images)
    return comparison.compare(config.score, images, rebuilt, **known, elbo=losses["loss"])


def encode(config: ConfigDict, weights: Weights, images: Images) -> Array:
    return autoencoder.encode(config.model, weights["encoder"], images)[0][:, : config.model.latent]


def divergence(mean: Array, log_variance: Array) -> Array:
    """KL from a diagonal normal distribution to the standard one."""
    return (mean**2 + jnp.expm1(log_variance) - log_variance).sum(-1) / 2


def _losses(
    key: Array | None, config: ConfigDict, params: Weights, images: Images
) -> tuple[dict[str, Array], Array]:
    """The negative evidence lower bound in nats a pixel, and the reconstructions."""
    outputs, _ = autoencoder.encode(config.model, params["encoder"], images)
    codes, log_variance = jnp.split(outputs, 2, axis=1)
    log_variance = log_variance.clip(-20, 10)
    kl = divergence(codes, log_variance)
    if key is not None:
        codes += jnp.exp(log_variance / 2) * jax.random.normal(key, codes.shape)
    logits = autoencoder.logits(config.model, params["decoder"], codes, images.shape[1:])
    rebuilt = jnp.tanh(logits)
    error = autoencoder.error(images, rebuilt)
    if config.model.likelihood == "bernoulli":  # tanh(x) = 2 sigmoid(2x) - 1
        misfit = (jax.nn.softplus(2 * logits) - logits * (images + 1)).mean((1, 2, 3))
    else:
        # One learnt log variance for all pixels. Adam moves a weight slowly, hence the factor.
        noise = jnp.maximum(10 * params["noise"], -9)
        misfit = (error * jnp.exp(-noise) + noise + jnp.log(2 * jnp.pi)) / 2
    return {"loss": misfit + kl / images[0].size, "mse": error, "kl": kl}, rebuilt


METHOD = Method(
    defaults=defaults,
    init=init,
    step=step,
    validate=validate,
    score=score,
    rules=RULES,
    latent=Latent(encode, autoencoder.decode, generative=True),
    canvas=comparison.whole_image_canvas,
    takes=comparison.WHOLE_IMAGE_TAKES,
    augment=augment.apply,
)
