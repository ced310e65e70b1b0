"""Normalisation and changes of resolution, shared between networks."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class GroupNorm(nn.Module):
    """Group normalisation as one reduction over pixels and one multiply-add.

    Statistics are float32 whatever the input's type.
    """

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        batch, *_, channels = x.shape
        groups = math.gcd(32, channels)
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))

        def group_mean(values: Array) -> Array:
            means = values.mean((1, 2)).reshape(batch, groups, -1).mean(-1)
            return jnp.repeat(means, channels // groups, axis=1)

        wide = x.astype(jnp.float32)
        mean = group_mean(wide)
        variance = jnp.maximum(group_mean(wide * wide) - mean * mean, 0)
        gain = scale[None] * jax.lax.rsqrt(variance + 1e-5)
        shift = bias[None] - mean * gain
        return (wide * gain[:, None, None] + shift[:, None, None]).astype(x.dtype)


def resample(x: Array, direction: str | None) -> Array:
    """`down` averages 2x2 squares, `up` repeats pixels, and `None` does nothing."""
    b, h, w, c = x.shape
    if direction == "down":
        return x.reshape(b, h // 2, 2, w // 2, 2, c).mean((2, 4))
    if direction == "up":
        doubled = jnp.broadcast_to(x[:, :, None, :, None], (b, h, 2, w, 2, c))
        return doubled.reshape(b, 2 * h, 2 * w, c)
    return x


def fold(x: Array, side: int) -> Array:
    """Move each square of `side` pixels into the channels."""
    b, h, w, c = x.shape
    x = x.reshape(b, h // side, side, w // side, side, c).swapaxes(2, 3)
    return x.reshape(b, h // side, w // side, side * side * c)


def unfold(x: Array, side: int) -> Array:
    b, h, w, c = x.shape
    x = x.reshape(b, h, w, side, side, c // side**2).swapaxes(2, 3)
    return x.reshape(b, h * side, w * side, c // side**2)
