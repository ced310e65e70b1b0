"""From an image to a vector and back: autoencoders, generators and critics."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_anomaly.networks.layers import fold, unfold


class Encoder(nn.Module):
    """A 4x4 convolution of stride 2 for each of `widths`, then a dense layer for each of `hidden`.

    Returns the `outputs`, and the features that they are a linear function of. Nothing is
    normalised over the batch, so an image's result is its own.
    """

    widths: Sequence[int]
    hidden: Sequence[int]
    outputs: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> tuple[Float[Array, "b outputs"], Array]:
        for width in self.widths:
            _, h, w, _ = x.shape
            x = fold(jnp.pad(x, ((0, 0), (1, 1 + h % 2), (1, 1 + w % 2), (0, 0))), 2)
            x = _activate(nn.Dense(width)(_squares(x)))
        x = x.reshape(x.shape[0], -1)
        for width in self.hidden:
            x = _activate(nn.Dense(width)(x))
        return nn.Dense(self.outputs, name="output")(x), x


class Decoder(nn.Module):
    """The mirror image of `Encoder`, with transposed convolutions. Its output is unbounded."""

    widths: Sequence[int]
    hidden: Sequence[int]
    shape: tuple[int, ...]  # (h, w, c)

    @nn.compact
    def __call__(self, x: Float[Array, "b d"]) -> Float[Array, "b h w c"]:
        for width in reversed(self.hidden):
            x = _activate(nn.Dense(width)(x))
        h, w = (-(-side // 2 ** len(self.widths)) for side in self.shape[:2])
        first, *others = (*reversed(self.widths), self.shape[2])
        x = nn.Dense(h * w * first)(x).reshape(x.shape[0], h, w, first)
        for level, width in enumerate(others):
            padded = jnp.pad(_activate(x), ((0, 0), (1, 1), (1, 1), (0, 0)))
            x = unfold(nn.Dense(4 * width, use_bias=False)(_squares(padded)), 2)[:, 1:-1, 1:-1]
            x += self.param(f"bias{level}", nn.initializers.zeros, (1, 1, 1, width))
        return x[:, : self.shape[0], : self.shape[1]]


def _squares(x: Array) -> Array:
    """Each 2x2 neighbourhood as channels.

    On folded pixels, a dense layer on these is the convolution. Unlike XLA's own on a CPU, it has
    fast derivatives of every order, and a gradient penalty needs the second.
    """
    return jnp.concatenate([x[:, :-1, :-1], x[:, :-1, 1:], x[:, 1:, :-1], x[:, 1:, 1:]], axis=-1)


def _activate(x: Array) -> Array:
    return nn.leaky_relu(x, 0.2)
