"""Diffusion as pure functions of a denoiser, a schedule and a noise source.

`denoise_fn(x, t)` predicts the noise in `x`, given one integer `t` per image.
`noise_fn(key, shape, t)` draws noise. Time steps count from 0; "depth" d starts at step d - 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Integer

from jax_anomaly.noise import NoiseFn

Images = Float[Array | np.ndarray, "b h w c"]
Steps = int | Integer[Array | np.ndarray, "..."] | np.integer
DenoiseFn = Callable[[Array, Array], Array]


class Schedule(NamedTuple):
    """Variance added at each step, and the shares of signal and noise after it. A pytree.

    `noise_share` is 1 - `alpha_bar`, kept apart because float32 would lose it at early steps.
    """

    beta: ArrayLike
    alpha_bar: ArrayLike
    noise_share: ArrayLike

    @classmethod
    def from_betas(cls, beta: Sequence[float] | np.ndarray) -> "Schedule":
        alpha_bar = np.cumprod(1 - np.asarray(beta, np.float64))
        return cls(*(np.asarray(v, np.float32) for v in (beta, alpha_bar, 1 - alpha_bar)))


def linear_schedule(length: int = 1000) -> Schedule:
    """β from 1e-4 to 0.02 over 1000 steps (Ho et al. 2020), rescaled for other lengths."""
    return Schedule.from_betas(np.minimum(np.linspace(0.1, 20, length) / length, 0.999))


def cosine_schedule(length: int = 1000) -> Schedule:
    """The signal's share falls as a squared cosine (Nichol and Dhariwal 2021)."""
    signal = np.cos((np.linspace(0, 1, length + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return Schedule.from_betas(np.minimum(1 - signal[1:] / signal[:-1], 0.999))


def add_noise(schedule: Schedule, images: Images, noise: Images, t: Steps) -> Images:
    """Jump to step `t` of the forward process (Ho et al. 2020, eq. 4). Step -1 is the image."""
    signal, rest = _shares(schedule, t)
    return jnp.sqrt(signal) * images + jnp.sqrt(rest) * noise


def remove_noise(schedule: Schedule, x: Images, noise: Images, t: Steps) -> Images:
    """Invert `add_noise`, and clip the result to [-1, 1]."""
    signal, rest = _shares(schedule, t)
    return jnp.clip((x - jnp.sqrt(rest) * noise) / jnp.sqrt(signal), -1, 1)


def loss(
    key: Array,
    denoise_fn: DenoiseFn,
    images: Images,
    schedule: Schedule,
    noise_fn: NoiseFn,
    max_depth: Steps | None = None,
    kind: str = "l2",
) -> Float[Array, " b"]:
    """Each image's error in predicting its noise, at a uniform step below `max_depth`.

    `kind` is `l2`, `l1`, or `hybrid`: L2 plus that step's term of the variational bound, in bits.
    """
    if kind not in ("l1", "l2", "hybrid"):
        raise ValueError(f"kind must be l1, l2 or hybrid, not {kind!r}")
    t_key, noise_key = jax.random.split(key)
    limit = np.size(schedule.beta) if max_depth is None else max_depth
    t = jax.random.randint(t_key, images.shape[:1], 0, limit)
    noise = noise_fn(noise_key, images.shape, t)
    x = jnp.asarray(add_noise(schedule, images, noise, t))
    predicted = denoise_fn(x, t)
    error = jnp.abs(predicted - noise) if kind == "l1" else (predicted - noise) ** 2
    if kind == "hybrid":
        error += variational_bound(schedule, images, x, predicted, t)
    return error.mean((1, 2, 3))


def variational_bound(
    schedule: Schedule, images: Images, x: Images, predicted: Images, t: Steps
) -> Images:
    """Step `t`'s term of the bound for each pixel, in bits (Ho et al. 2020, eqs. 5 and 13)."""
    mean = _posterior_mean(schedule, remove_noise(schedule, x, predicted, t), x, t)
    # The true posterior has no variance at t = 0, so that step borrows the next one's.
    later = jnp.maximum(t, 1)
    beta = _at(schedule.beta, later)
    variance = beta * _shares(schedule, later - 1)[1] / _shares(schedule, later)[1]
    gap = _posterior_mean(schedule, images, x, t) - mean
    divergence = 0.5 * (jnp.log(beta / variance) + (variance + gap**2) / beta - 1)

    below, above = (
        jax.scipy.special.ndtr((images - mean + edge) / jnp.sqrt(variance))
        for edge in (-1 / 255, 1 / 255)
    )
    mass = jnp.where(images > 0.999, 1, above) - jnp.where(images < -0.999, 0, below)
    surprise = -jnp.log(jnp.maximum(mass, 1e-12))
    return jnp.where(_per_image(t) == 0, surprise, divergence) / np.log(2)


def step(
    key: Array, denoise_fn: DenoiseFn, x: Images, schedule: Schedule, noise_fn: NoiseFn, t: Steps
) -> Images:
    """One step of the paper's chain, from `t` to `t - 1`.

    The posterior mean given the clipped estimate of the image, plus √β times fresh noise
    (none at t = 0).
    """
    return _ancestral(key, _estimate(denoise_fn, x, schedule, t), x, schedule, noise_fn, t)


def denoise(
    key: Array,
    denoise_fn: DenoiseFn,
    x: Images,
    schedule: Schedule,
    noise_fn: NoiseFn,
    depth: Steps,
    steps: Steps | None = None,
) -> Images:
    """Take `x` from step `depth - 1` back to an image: the second half of `reconstruct`."""
    check_depth(schedule, depth, steps)
    count = depth if steps is None else steps
    is_chain = jnp.asarray(count >= depth)
    if isinstance(count, int) and isinstance(depth, int):
        count = min(count, depth)  # a static trip count keeps the loop differentiable
    else:
        count = jnp.minimum(count, depth)

    def body(i: Array, x: Array) -> Array:
        t, t_next = ((depth * (count - n)) // count - 1 for n in (i, i + 1))
        image = _estimate(denoise_fn, x, schedule, t)
        return jax.lax.cond(
            is_chain,
            lambda: _ancestral(jax.random.fold_in(key, t), image, x, schedule, noise_fn, t),
            lambda: _stride(image, x, schedule, t, t_next),
        )

    return jax.lax.fori_loop(0, count, body, jnp.asarray(x, jnp.float32))


def reconstruct(
    key: Array,
    denoise_fn: DenoiseFn,
    images: Images,
    schedule: Schedule,
    noise_fn: NoiseFn,
    depth: Steps = 250,
    steps: Steps | None = None,
) -> Images:
    """Partial diffusion: noise the images to `depth`, then denoise them in one compiled loop.

    Args:
        key: PRNG key. With `forward, reverse = split(key)`, the jump uses `forward` and the
            chain's step t uses `fold_in(reverse, t)`.
        denoise_fn: `(x, t) -> predicted noise`, for `x` of shape (b, h, w, c) and `t` of (b,).
        images: (b, h, w, c) in [-1, 1].
        schedule: from `linear_schedule` or `cosine_schedule`.
        noise_fn: `(key, shape, t) -> noise`.
        depth: λ, the number of forward steps. It may be traced.
        steps: network passes; it may be traced. `None` or `depth` gives the paper's chain; fewer
            give evenly spaced DDIM strides (Song et al. 2021), and 1 a single estimate.

    Reference: Wyatt et al. 2022, algorithm 2.
    """
    forward, reverse = jax.random.split(key)
    t = jnp.full(images.shape[:1], depth - 1)
    x = add_noise(schedule, images, noise_fn(forward, images.shape, t), t)
    return denoise(reverse, denoise_fn, x, schedule, noise_fn, depth, steps)


def check_depth(schedule: Schedule, depth: Steps, steps: Steps | None) -> None:
    """Refuse values that indexing would clamp silently. Traced values cannot be checked."""
    length = np.size(schedule.beta)
    if isinstance(depth, int | np.integer) and not 1 <= depth <= length:
        raise ValueError(f"depth must be between 1 and the schedule's {length}, not {depth}")
    if isinstance(steps, int | np.integer) and steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")


def _estimate(denoise_fn: DenoiseFn, x: Images, schedule: Schedule, t: Steps) -> Images:
    noise = denoise_fn(jnp.asarray(x), jnp.broadcast_to(t, x.shape[:1]))
    return remove_noise(schedule, x, noise, t)


def _ancestral(
    key: Array, image: Images, x: Images, schedule: Schedule, noise_fn: NoiseFn, t: Steps
) -> Images:
    deviation = jnp.where(_per_image(t) > 0, jnp.sqrt(_at(schedule.beta, t)), 0)
    noise = noise_fn(key, x.shape, jnp.broadcast_to(t, x.shape[:1]))
    return _posterior_mean(schedule, image, x, t) + deviation * noise


def _stride(image: Images, x: Images, schedule: Schedule, t: Steps, t_next: Steps) -> Images:
    signal, rest = _shares(schedule, t)
    return add_noise(schedule, image, (x - jnp.sqrt(signal) * image) / jnp.sqrt(rest), t_next)


def _posterior_mean(schedule: Schedule, image: Images, x: Images, t: Steps) -> Array:
    """Ho et al. 2020, eq. 7."""
    beta = _at(schedule.beta, t)
    signal_before, rest_before = _shares(schedule, t - 1)
    weighted = beta * jnp.sqrt(signal_before) * image + rest_before * jnp.sqrt(1 - beta) * x
    return weighted / _shares(schedule, t)[1]


def _shares(schedule: Schedule, t: Steps) -> tuple[Array, Array]:
    clean = _per_image(t) < 0
    signal, rest = _at(schedule.alpha_bar, t), _at(schedule.noise_share, t)
    return jnp.where(clean, 1, signal), jnp.where(clean, 0, rest)


def _at(values: ArrayLike, t: Steps) -> Array:
    return _per_image(jnp.asarray(values)[t])


def _per_image(values: ArrayLike) -> Array:
    return jnp.reshape(values, (-1, 1, 1, 1))
