"""f-AnoGAN: a WGAN-GP, then an encoder that inverts its generator (Schlegl et al. 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.config import rules
from jax_anomaly.methods import augment, autoencoder, comparison, descent
from jax_anomaly.methods.autoencoder import decode
from jax_anomaly.methods.record import (
    Images,
    Latent,
    Losses,
    Method,
    Pictures,
    Scores,
    State,
    Weights,
)


def defaults(preset: str) -> ConfigDict:
    config = autoencoder.defaults()
    config.model.update(widths=(16, 32, 64), latent=64)
    config.loss = {"penalty": 10.0, "features": 1.0}
    config.train.update(steps=12_000, batch_size=16, critic_steps=2, encoder_share=0.25)
    config.train.update(learning_rate=1e-3, beta1=0.0, clip_norm=None, decay_steps=None)
    config.augment = augment.DEFAULTS | {"shift": 0.0}
    config.score.update(checkpoint="last", median=5, bilateral=3.0)
    if preset == "paper":
        config.data.size = 64
        config.model.update(widths=(64, 128, 256, 512), latent=128)
        config.train.update(descent.PLAIN_ADAM, beta2=0.9, ema=0.0, checkpoint_every=5000)
        config.train.update(steps=500_000, batch_size=64, critic_steps=5, encoder_share=0.1)
        config.score.update(comparison.PLAIN, residual="absolute", by="combined")
    return config


RULES = {
    **autoencoder.RULES,
    **augment.RULES,
    **comparison.whole_image_rules("combined"),
    "train.encoder_share": rules.between(0, 1),
}


def init(key: Array, config: ConfigDict, images: Images) -> State:
    first, second = jax.random.split(key)
    critic = autoencoder.init_encoder(first, config.model, images, 1)
    pair = autoencoder.init(second, config.model, images, config.model.latent, config.model.latent)
    return descent.init_each(config.train, critic=critic, **pair)


def step(key: Array, config: ConfigDict, state: State, images: Images) -> tuple[State, Losses]:
    """A step of the critic, and after every few one of the generator; in the end, the encoder's."""
    settings, now = config.train, descent.current(state)
    critic_key, generator_key = jax.random.split(key)

    def generate(key: Array, decoder: Weights, images: Images) -> Array:
        codes = jax.random.normal(key, (len(images), config.model.latent))
        return decode(config, {"decoder": decoder}, codes, images.shape[1:])

    def critic_loss(key: Array, critic: Weights, images: Images) -> Losses:
        first, second = jax.random.split(key)
        fakes = generate(first, now["decoder"], images)
        real, fake = (autoencoder.rate(config.model, critic, x) for x in (images, fakes))
        between = fakes + jax.random.uniform(second, (len(images), 1, 1, 1)) * (images - fakes)
        return {"loss": config.loss.penalty * penalty(config, critic, between) + fake - real}

    def generator_loss(key: Array, decoder: Weights, images: Images) -> Losses:
        return {
            "loss": -autoencoder.rate(config.model, now["critic"], generate(key, decoder, images))
        }

    def encoder_loss(key: Array, encoder: Weights, images: Images) -> Losses:
        return {"loss": validate(key, config, state.weights | {"encoder": encoder}, images)}

    def train_generator(state: State) -> State:
        state, _ = descent.step_one(
            generator_key, settings, state, "decoder", images, generator_loss
        )
        return state

    def train_gan(state: State) -> tuple[State, Losses]:
        state, losses = descent.step_one(critic_key, settings, state, "critic", images, critic_loss)
        due = (state.step + 1) % settings.critic_steps == 0
        return jax.lax.cond(due, train_generator, lambda state: state, state), losses

    def train_encoder(state: State) -> tuple[State, Losses]:
        return descent.step_one(key, settings, state, "encoder", images, encoder_loss)

    encoding = state.step >= int(settings.steps * (1 - settings.encoder_share))
    after, losses = jax.lax.cond(encoding, train_encoder, train_gan, state)
    return after._replace(step=state.step + 1), losses | {"encoding": encoding.astype(jnp.float32)}


def penalty(config: ConfigDict, critic: Weights, images: Images) -> Array:
    """(|∇ critic| - 1)² for each image (Gulrajani et al. 2017)."""
    slopes = jax.grad(lambda x: autoencoder.rate(config.model, critic, x).sum())(images)
    return (jnp.sqrt((slopes**2).sum((1, 2, 3)) + 1e-12) - 1) ** 2


def validate(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Array:
    return _residuals(config, weights, images)[0]


def score(key: Array, config: ConfigDict, weights: Weights, images: Images, **known: Any) -> Scores:
    combined, rebuilt = _residuals(config, weights, images)
    return comparison.compare(
        config.score, images, rebuilt, **known, misfit=jnp.sqrt(combined), combined=combined
    )


def pictures(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Pictures:
    codes = jax.random.normal(key, (len(images), config.model.latent))
    generated = decode(config, weights, codes, images.shape[1:])
    return {
        "generated": generated,
        "input": images,
        "output": _residuals(config, weights, images)[1],
    }


def encode(config: ConfigDict, weights: Weights, images: Images) -> Array:
    """Within one deviation of the prior, as in the paper: there the images are normal."""
    return jnp.tanh(autoencoder.encode(config.model, weights["encoder"], images)[0])


def _residuals(config: ConfigDict, weights: Weights, images: Images) -> tuple[Array, Array]:
    """The image's residual plus that of the critic's features, and the reconstructions."""
    rebuilt = decode(config, weights, encode(config, weights, images), images.shape[1:])
    ours, theirs = (
        autoencoder.encode(config.model, weights["critic"], x)[1] for x in (images, rebuilt)
    )
    in_features = autoencoder.error(ours, theirs)
    return autoencoder.error(images, rebuilt) + config.loss.features * in_features, rebuilt


METHOD = Method(
    defaults=defaults,
    init=init,
    step=step,
    validate=validate,
    score=score,
    pictures=pictures,
    rules=RULES,
    latent=Latent(encode, decode, generative=True),
    canvas=comparison.whole_image_canvas,
    takes=comparison.WHOLE_IMAGE_TAKES,
    augment=augment.apply,
)
