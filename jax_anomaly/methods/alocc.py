"""ALOCC: a denoising autoencoder R against a discriminator D (Sabokrou et al. 2018).

The paper's D learns to reject R's outputs and is then asked to accept them, so its score swings
from one epoch to the next. By default D therefore also learns the question that it will be asked:
to accept R's version of a normal image, and to reject R's version of a distorted one. The
distortions are made from the normal images, much as in "Old is Gold" (Zaheer et al. 2020).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.config import rules
from jax_anomaly.methods import augment, autoencoder, comparison, descent
from jax_anomaly.methods.record import (
    Images,
    Losses,
    Method,
    Pictures,
    Scores,
    State,
    Weights,
)

_DOUBT = 0.2
_MEMORY = 100  # steps that the running figures average over


def defaults(preset: str) -> ConfigDict:
    config = autoencoder.defaults()
    config.loss = {"reconstruction": 25.0, "distorted": 1.0}
    config.train.update(steps=4000, noise=0.155, stop_error=0.15, beta1=0.5, learning_rate=1.5e-3)
    config.augment = augment.DEFAULTS | {"shift": 0.0}
    config.score.update(checkpoint="last")
    if preset == "paper":
        config.model.update(widths=(64, 128, 256), latent=1024)
        config.loss.update(reconstruction=0.4, distorted=0.0)
        config.train.update(descent.PLAIN_ADAM, batch_size=128, ema=0.0, stop_error=0.3)
        config.score.update(comparison.PLAIN, by="drx")
    return config


RULES = {
    **autoencoder.RULES,
    **augment.RULES,
    **comparison.whole_image_rules("combined", "drx", "dx"),
    "train.stop_error": rules.FRACTION,
}


def init(key: Array, config: ConfigDict, images: Images) -> State:
    first, second = jax.random.split(key)
    r = autoencoder.init(first, config.model, images, config.model.latent, config.model.latent)
    d = autoencoder.init_encoder(second, config.model, images, 1)
    state = descent.init_each(config.train, r=r, d=d)
    running = {k: jnp.float32(1) for k in ("error", "variance", "error_spread", "doubt_spread")}
    return state._replace(weights=state.weights | {"running": running})


def step(key: Array, config: ConfigDict, state: State, images: Images) -> tuple[State, Losses]:
    """Both networks take a step against the other as it was."""
    now = descent.current(state)

    def refine(key: Array, r: Weights, images: Images) -> Array:
        return autoencoder.reconstruct(config, r, _noised(key, config, images))

    def r_loss(key: Array, r: Weights, images: Images) -> Losses:
        refined = refine(key, r, images)
        error, doubt = autoencoder.error(images, refined), _doubt(config, now["d"], refined)
        return {
            "loss": jax.nn.softplus(doubt) + config.loss.reconstruction * error,
            "error": error,
            "variance": images.var(0).mean(),
            "error_spread": jnp.log(error + 1e-9).std(),
            "doubt_spread": doubt.std(),
        }

    def d_loss(key: Array, d: Weights, images: Images) -> Losses:
        real, refined = (_doubt(config, d, x) for x in (images, refine(key, now["r"], images)))
        loss = jax.nn.softplus(real) + jax.nn.softplus(-refined)
        if weight := config.loss.distorted:
            distorted = distort(jax.random.fold_in(key, 1), images)
            odd = _doubt(config, d, autoencoder.reconstruct(config, now["r"], distorted))
            loss += 2 * weight * (jax.nn.softplus(refined) + jax.nn.softplus(-odd))
        return {"loss": loss}

    state, ours = descent.step_one(key, config.train, state, "r", images, r_loss)
    state, theirs = descent.step_one(key, config.train, state, "d", images, d_loss)
    rate = 1 / jnp.minimum(state.step + 1, _MEMORY)
    running = {k: old + rate * (ours[k] - old) for k, old in state.weights["running"].items()}
    losses = {"loss": ours["loss"], "mse": ours["error"], "discriminator": theirs["loss"]}
    return State(state.step + 1, state.weights | {"running": running}, state.training), losses


def converged(config: ConfigDict, state: State) -> Array:
    """The paper's rule, with R's error as a share of the images' variance, which has no unit."""
    running = state.weights["running"]
    low = running["error"] < config.train.stop_error * running["variance"]
    return low & (state.step >= _MEMORY)


def validate(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Array:
    return autoencoder.error(images, autoencoder.reconstruct(config, weights["r"], images))


def score(key: Array, config: ConfigDict, weights: Weights, images: Images, **known: Any) -> Scores:
    """`drx` and `dx` are minus the logits of D(R(x)) and D(x).

    `combined` adds `drx` and the logarithm of R's error, each over its deviation in training.
    The misfit is R's root mean square error, raised by a fifth for each such deviation of `drx`.
    """
    refined = autoencoder.reconstruct(config, weights["r"], images)
    drx, dx = (_doubt(config, weights["d"], x) for x in (refined, images))
    error, running = jnp.log(autoencoder.error(images, refined) + 1e-9), weights["running"]
    doubt = drx / running["doubt_spread"].clip(0.5)
    own = {"combined": error / running["error_spread"].clip(0.05) + doubt, "drx": drx, "dx": dx}
    misfit = jnp.exp(error / 2 + _DOUBT * doubt.clip(-20, 20))
    return comparison.compare(config.score, images, refined, **known, misfit=misfit, **own)


def preview(key: Array, config: ConfigDict, images: Images) -> Pictures:
    rows = {"input": images, "noised": _noised(key, config, images)}
    return rows | {"distorted": distort(key, images)} if config.loss.distorted else rows


def distort(key: Array, images: Images) -> Array:
    """Bend each image smoothly, or paste displaced parts of its neighbour in the batch over it."""
    b, h, w, _ = images.shape
    field_key, shift_key, sign_key, choice_key = jax.random.split(key, 4)
    fields = jax.image.resize(jax.random.normal(field_key, (3, b, 4, 4)), (3, b, h, w), "linear")
    bending = jax.random.bernoulli(choice_key, shape=(b, 1, 1))
    pasted = ~bending & (fields[2] > 0)
    shifts = jax.random.uniform(shift_key, (2, b, 1, 1), minval=1, maxval=3)
    shifts *= jax.random.rademacher(sign_key, shifts.shape)
    moves = jnp.where(bending[None], fields[:2], shifts * pasted[None]) * max(h, w) / 7
    y, x = (jnp.indices((h, w))[:, None] + moves).round().astype(jnp.int32)
    source = (jnp.arange(b)[:, None, None] + pasted) % b
    return jnp.asarray(images)[source, y.clip(0, h - 1), x.clip(0, w - 1)]


def _noised(key: Array, config: ConfigDict, images: Images) -> Array:
    """`train.noise` is on the paper's scale of 0 to 1."""
    return images + 2 * config.train.noise * jax.random.normal(key, images.shape)


def _doubt(config: ConfigDict, d: Weights, images: Images) -> Array:
    return -autoencoder.rate(config.model, d, images)


METHOD = Method(
    defaults=defaults,
    init=init,
    step=step,
    validate=validate,
    score=score,
    preview=preview,
    rules=RULES,
    converged=converged,
    canvas=comparison.whole_image_canvas,
    takes=comparison.WHOLE_IMAGE_TAKES,
    augment=augment.apply,
)
