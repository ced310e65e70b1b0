"""The robust deep autoencoder (Zhou and Paffenroth 2017): X = L + S, for data that is not clean.

The autoencoder learns X - S, L is its output, and S is X - L shrunk by λ. The paper alternates
these over the whole set. Here they alternate on each batch, and the state keeps every image's last
residual, from which its S follows.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import filters
from jax_anomaly.config import rules
from jax_anomaly.errors import UserError
from jax_anomaly.methods import autoencoder, comparison, descent
from jax_anomaly.methods.record import (
    Images,
    Latent,
    Losses,
    Method,
    Pictures,
    Robust,
    Scores,
    State,
    Weights,
)

_MOST_VALUES = 2**29
_OUTLYING, _SUSPECT = 4.0, 3.0  # robust deviations above the median
# The same for relative sizes, each with the share of images that may lie above it. Some sets have
# a long tail of rare styles, so more than that share count only from `_PLAIN` deviations.
_OUTLYING_RELATIVE, _SUSPECT_RELATIVE, _PLAIN = (2.7, 0.06), (1.5, 0.11), 7.0
_LATENT = {"l21": 12, "l1": 48}  # too narrow to learn an outlier; wide enough for detail
_PLAINEST = 0.65  # the least slope that counts, over the usual: blank images must be learnt too
_NOISE = 0.8  # of `train.perturb`, over the deviation between images
_FEWEST_STEPS = 1000  # that `train.epochs` leaves to a small set
_ROUND = 100  # steps between the tests of convergence


def defaults(preset: str) -> ConfigDict:
    config = autoencoder.defaults()
    config.model.update(widths=(), hidden=(256,), latent=None, penalty="l21", shrinkage=None)
    config.model.relative = True
    config.train.update(steps=4000, batch_size=96, weight_decay=1.0, ema=0.99)
    config.train.update(tolerance=1e-5, epochs=100, trim=True, perturb=True)
    config.score.update(checkpoint="last")
    if preset == "paper":
        config.model.update(hidden=(400,), latent=200, relative=False)
        config.train.update(descent.PLAIN_ADAM, learning_rate=1e-3, steps=20_000, batch_size=64)
        config.train.update(tolerance=1e-7, epochs=None, trim=False, perturb=False)
        config.score.by = "residual"
    return config


RULES = {
    **autoencoder.RULES,
    **comparison.whole_image_rules("residual"),
    "model.latent": rules.optional(rules.WIDTH),
    "train.epochs": rules.optional(rules.whole(1)),
    "model.penalty": rules.one_of("l21", "l1"),
    "model.shrinkage": rules.optional(rules.POSITIVE),
}


def shrink(residuals: Array, amount: Array | float, sizes: Array) -> Array:
    """The proximal operator of the penalty, given the `sizes` of each value or each whole image."""
    return residuals * jnp.maximum(1 - amount / (sizes + 1e-12), 0)


def sizes(model: ConfigDict, weights: Weights, images: Images, residuals: Array) -> Array:
    """What λ is compared with: of each value for `l1`, and of each image, (b, 1, 1, 1), for `l21`.

    An image's is the root mean square of its residual, so that λ means the same at any resolution.
    With `model.relative` it is that of the smoothed residual, over the image's mean slope: an image
    of many strokes is harder to rebuild, and no odder for that. `unit` brings it to the same scale.
    """
    if model.penalty == "l1":
        return jnp.abs(residuals)
    if not model.relative:
        return _rms(residuals)
    slope = jnp.maximum(_slope(images), _PLAINEST * weights["slope"])
    return weights["unit"] * _rms(filters.gaussian(residuals, 1.0)) / slope


def init(key: Array, config: ConfigDict, images: Images, count: int) -> State:
    if (values := count * images[0].size) > _MOST_VALUES:
        raise UserError(
            f"rdae keeps a residual for each training image, and {values:,} values are over its "
            f"limit of {_MOST_VALUES:,}: lower data.size, or give fewer images"
        )
    latent = config.model.latent or _LATENT[config.model.penalty]
    network = autoencoder.init(key, config.model, images, latent, latent)
    state = descent.init_each(config.train, network=network)
    memory = {
        "residuals": jnp.zeros((count, *images.shape[1:])),
        "sums": jnp.zeros(3),
        "tests": jnp.full(2, 1e9, jnp.float32),
    }
    scales = {"shrinkage": jnp.float32(config.model.shrinkage or 1)}
    scales |= dict.fromkeys(("unit", "slope") * config.model.relative, jnp.float32(1))
    return State(state.step, state.weights | scales, state.training | memory)


def step(
    key: Array, config: ConfigDict, state: State, images: Images, numbers: Array
) -> tuple[State, Losses]:
    model, memory, amount = config.model, state.training, state.weights["shrinkage"]
    before, size_fn = memory["residuals"][numbers], partial(sizes, model, state.weights, images)
    cleaned = images - shrink(before, amount, size_fn(before))
    residuals = images - autoencoder.reconstruct(config, descent.current(state)["network"], cleaned)
    size, whole = size_fn(residuals), model.penalty == "l21"

    # Shrinking bounds an outlier's pull on the network, but in time it would still be learnt.
    learnt = jnp.ones_like(images, bool)
    if config.train.trim and whole:
        if model.relative:
            learnt &= size <= _tail(size, *_SUSPECT_RELATIVE)
        else:
            learnt &= size <= jnp.maximum(0.9 * amount, _above_median(size, _SUSPECT))

    def loss_fn(key: Array, params: Weights, both: Array) -> Losses:
        given = wanted = both[:, 0]
        if config.train.perturb and whole:
            given, wanted = _perturbed(key, wanted)
        regular = autoencoder.reconstruct(config, params, given)
        return {"loss": autoencoder.error(wanted, regular) * both[:, 1, 0, 0, 0]}

    both = jnp.stack([cleaned, learnt], axis=1)
    state, losses = descent.step_one(key, config.train, state, "network", both, loss_fn)
    # What neither L nor S explains, X - L - S. As X is fixed, L + S moves just as much as this.
    left, left_before = (r - shrink(r, amount, size_fn(r)) for r in (residuals, before))
    terms = jnp.stack([(x**2).mean() for x in (left, left - left_before, images + 1)])
    sums, ending = memory["sums"] + terms, (state.step + 1) % _ROUND == 0
    memory = {
        "residuals": memory["residuals"].at[numbers].set(residuals),
        "sums": jnp.where(ending, 0, sums),
        "tests": jnp.where(ending, jnp.sqrt(sums[:2] / (sums[2] + 1e-12)), memory["tests"]),
    }
    if model.shrinkage is None:
        # From medians over the batch, which outliers hardly move.
        unusual = (
            _tail(size, *_OUTLYING_RELATIVE) if model.relative else _above_median(size, _OUTLYING)
        )
        amount += 0.05 * ((unusual if whole else jnp.median(size.mean((1, 2, 3)))) - amount)
    tests = jnp.sqrt(terms[:2] / (terms[2] + 1e-12))
    losses |= {"shrinkage": amount, "unexplained": tests[0], "movement": tests[1]}
    weights = state.weights | {"shrinkage": amount}
    if model.relative and whole:
        ratio = (jnp.median(_rms(residuals)) + 1e-9) / (jnp.median(size) + 1e-9)
        weights["unit"] = weights["unit"] * ratio**0.05
        rate = 1 / jnp.minimum(state.step + 1, 20)
        weights["slope"] += rate * (jnp.median(_slope(images)) - weights["slope"])
    return State(state.step + 1, weights, state.training | memory), losses


def converged(config: ConfigDict, state: State) -> Array:
    """X - L - S is small or L + S no longer moves, relative to X; or the epochs are over."""
    settings, count = config.train, len(state.training["residuals"])
    settled = state.training["tests"].min() < settings.tolerance
    if settings.epochs is None:
        return settled
    return settled | (
        state.step
        >= np.clip(settings.epochs * count // settings.batch_size, _FEWEST_STEPS, 2**31 - 1)
    )


def split(config: ConfigDict, weights: Weights, images: Images) -> tuple[Array, Array]:
    """L and S, by two rounds of the same alternation with the network fixed."""
    regular = sparse = jnp.zeros_like(images)
    for _ in range(2):
        regular = autoencoder.reconstruct(config, weights["network"], images - sparse)
        size = sizes(config.model, weights, images, images - regular)
        sparse = shrink(images - regular, weights["shrinkage"], size)
    return regular, sparse


def validate(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Array:
    regular, sparse = split(config, weights, images)
    return autoencoder.error(images - sparse, regular)


def score(key: Array, config: ConfigDict, weights: Weights, images: Images, **known: Any) -> Scores:
    """`residual` is the size of X - L, which is above λ just where `l21` leaves an S."""
    regular, _ = split(config, weights, images)
    size = _rms(sizes(config.model, weights, images, images - regular)).ravel()
    return comparison.compare(config.score, images, regular, **known, residual=size)


def pictures(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Pictures:
    regular, sparse = split(config, weights, images)
    return {"input": images, "L": regular, "S": sparse / 2}


def cutoff(config: ConfigDict, weights: Weights) -> float | None:
    return float(weights["shrinkage"]) if config.model.penalty == "l21" else None


def encode(config: ConfigDict, weights: Weights, images: Images) -> Array:
    return autoencoder.encode(config.model, weights["network"]["encoder"], images)[0]


def decode(config: ConfigDict, weights: Weights, codes: Array, shape: tuple[int, ...]) -> Array:
    return autoencoder.decode(config, weights["network"], codes, shape)


def _rms(values: Array) -> Array:
    return jnp.sqrt((values**2).mean((1, 2, 3), keepdims=True))


def _slope(images: Images) -> Array:
    slopes = jnp.sqrt(filters.squared_slope(filters.gaussian(images, 0.7)))
    return slopes.mean((1, 2, 3), keepdims=True) + 0.01


def _perturbed(key: Array, images: Images) -> tuple[Images, Images]:
    """The images moved by up to a pixel, with and without noise, lest they be learnt by heart."""
    first, second = jax.random.split(key)
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    moved = jax.lax.dynamic_slice(
        padded, (0, *jax.random.randint(first, (2,), 0, 3), 0), images.shape
    )
    noise = jax.random.normal(second, images.shape) * jnp.sqrt(images.var(0).mean())
    return moved + _NOISE * noise, moved


def _tail(values: Array, deviations: float, share: float) -> Array:
    near, far = (_above_median(values, count) for count in (deviations, _PLAIN))
    return jnp.quantile(values, 1 - share).clip(near, far)


def _above_median(values: Array, deviations: float) -> Array:
    middle = jnp.median(values)
    return middle + deviations * 1.4826 * jnp.median(jnp.abs(values - middle))


METHOD = Method(
    defaults=defaults,
    init=init,
    step=step,
    validate=validate,
    score=score,
    pictures=pictures,
    rules=RULES,
    converged=converged,
    latent=Latent(encode, decode, generative=False),
    robust=Robust(split, cutoff, {"score.by": "residual"}),
    canvas=comparison.whole_image_canvas,
    takes=(*comparison.WHOLE_IMAGE_TAKES, "count"),
)
