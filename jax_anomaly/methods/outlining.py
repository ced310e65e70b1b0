"""AnoDDPM's second task on volumes: the denoiser also removes and outlines synthetic lesions.

A residual is large wherever anatomy is hard to denoise. The chance of a lesion, which the same
network gives in one more output, is not. The network also sees its middle slice mirrored, since
what is the same on both sides of a body is seldom a lesion.

It takes one contrast at a time. A lesion may show in only one, and so small a network cannot carry
several slices of several contrasts through its first layer.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import diffusion, lesions
from jax_anomaly.methods.record import Images, Scores

# `(x, t) -> (noise, logits)`, with logits (b, h, w, contrasts) of a lesion in the middle slice.
NetworkFn = Callable[[Array, Array], tuple[Array, Array]]

_PRIOR = -3.0  # the logit before any training
_CROSS_ENTROPY, _DICE, _REMOVAL = 2.0, 0.3, 0.3  # the weights of the losses
_UNREMOVED, _PLAIN_CONTRAST = 0.3, 0.08


def inputs(x: Images, slices: int) -> Array:
    """Each contrast as an image of its own: its slices, and then the middle one mirrored."""
    b, h, w, _ = x.shape
    own = jnp.moveaxis(x.reshape(b, h, w, slices, -1), -1, 1).reshape(-1, h, w, slices)
    return jnp.concatenate([own, own[:, :, ::-1, slices // 2, None]], -1)


def outputs(
    apply_fn: Callable[[Array, Array], Array], slices: int, x: Images, t: Array
) -> tuple[Array, Array]:
    """The `NetworkFn` of a network whose output has the shape of its `inputs`."""
    (b, h, w, _), contrasts = x.shape, x.shape[-1] // slices
    each = apply_fn(inputs(x, slices), jnp.broadcast_to(t[:, None], (b, contrasts)).ravel())
    both = jnp.moveaxis(each.reshape(b, contrasts, h, w, slices + 1), 1, -1)
    return both[..., :-1, :].reshape(x.shape), both[..., -1, :] + _PRIOR


def loss(
    key: Array,
    config: ConfigDict,
    network_fn: NetworkFn,
    images: Images,
    schedule: diffusion.Schedule,
    step: int,
    denoising_fn: Callable[[Callable, Array], Array],
) -> Array:
    """The batch's loss, with lesions in `lesions.share` of its images and noise in the others.

    `denoising_fn(denoise_fn, images)` is the diffusion loss, and lesions are seen at `step`.
    Each image gives one of its contrasts.
    """
    (b, h, w, _), (key, contrast_key) = images.shape, jax.random.split(key)
    slabs = images.reshape(b, h, w, config.data.slices, -1)
    chosen = jax.random.randint(contrast_key, (b, 1, 1, 1, 1), 0, slabs.shape[-1])
    images = jnp.take_along_axis(slabs, chosen, -1)[..., 0]
    count = max(round(config.lesions.share * b), 1)
    clean = images[:count]
    across, _, up = jnp.broadcast_to(jnp.asarray(config.data.spacing or 1.0), 3)
    paint_fn = partial(lesions.paint, slice_step=up / across)
    painted, masks = jax.vmap(paint_fn)(jax.random.split(key, count), clean)
    x = diffusion.add_noise(schedule, painted, 0 * clean, step)
    found = []

    def denoise_fn(noised: Array, t: Array) -> Array:
        """The lesions join the diffusion loss's one call, which saves a pass of the network.

        Their outputs can only leave through `found`, so `denoising_fn` must call this directly
        and once, and not under `jit`, `vmap` or `scan`.
        """
        steps = jnp.concatenate([jnp.full(count, step), t])
        noise, logits = network_fn(jnp.concatenate([x, noised]), steps)
        found.extend([noise[:count], logits[:count, :, :, 0]])
        return noise[count:]

    if count < len(images):
        denoising = denoising_fn(denoise_fn, images[count:]).mean()
    else:
        denoising = denoise_fn(images[:0], jnp.zeros(0, int)).sum()
    noise, logits = found
    as_noise = x - diffusion.add_noise(schedule, clean, 0 * clean, step)
    as_noise /= jnp.sqrt(jnp.asarray(schedule.noise_share)[step])
    chances = jax.nn.sigmoid(logits)
    dice = (2 * (chances * masks).sum() + 1) / (chances.sum() + masks.sum() + 1)
    return (
        denoising
        + _CROSS_ENTROPY * (jax.nn.softplus(logits) - logits * masks).mean()
        + _DICE * (1 - dice)
        + _REMOVAL * jnp.abs(noise - as_noise).mean()
    )


def score(
    network_fn: NetworkFn, images: Images, slices: int, schedule: diffusion.Schedule, step: int
) -> Scores:
    """Maps from 0 to 1 of lesions in the middle slices, and the images without their lesions.

    The network's chance of a lesion is a mean with the mirrored image's. It is as sure of a faint
    shading as of a tumour, so it is lowered where little was removed, and where the other side of
    the body has it too. The map is the highest of the contrasts.
    """
    x = jnp.asarray(diffusion.add_noise(schedule, images, 0 * images, step))
    both = jnp.concatenate([x, x[:, :, ::-1]])
    noise, logits = network_fn(both, jnp.full(both.shape[:1], step))
    own, mirrored = jax.nn.sigmoid(logits).reshape(2, *images.shape[:3], logits.shape[-1])
    chance = (own + mirrored[:, :, ::-1]) / 2
    rebuilt = jnp.asarray(diffusion.remove_noise(schedule, x, noise.reshape(2, *x.shape)[0], step))
    removed = jnp.split(jnp.abs(images - rebuilt), slices, -1)[slices // 2]
    weight = _UNREMOVED + (1 - _UNREMOVED) * jnp.tanh(removed / _PLAIN_CONTRAST)
    return Scores((chance * weight * (1 - chance[:, :, ::-1] / 2)).max(-1), rebuilt)
