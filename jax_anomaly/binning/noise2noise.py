"""Noise2Noise binning (Ekman et al. 2018).

Two halves of each 2x2 block are two views of the binned pixel, with independent noise. A network
that learns to map each to the other can only learn what they share.

The functions take `blocks`: (b, h, w, 4c), with each block's pixels in reading order as channels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import filters
from jax_anomaly.binning import correlation
from jax_anomaly.config import rules
from jax_anomaly.errors import UserError
from jax_anomaly.methods import descent
from jax_anomaly.methods.record import Images, Pictures, State, Trainer, Weights
from jax_anomaly.networks.binning_unet import Denoiser
from jax_anomaly.networks.layers import fold, unfold

# The three ways to halve a block, as the sign of each pixel: diagonals, rows and columns.
_HALVES = ((1, -1, -1, 1), (1, 1, -1, -1), (1, -1, 1, -1))
# The eight orientations of a square: whether its rows and its columns are reversed, and swapped.
_TURNS = ((0, 0, 0), (1, 1, 0), (1, 0, 1), (0, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1))


def defaults(preset: str) -> ConfigDict:
    config = ConfigDict(type_safe=False)
    config.data = {"factor": 2, "size": 32, "pairs": "diagonal", "joint": True}
    config.data.update(lean=None, slopes=None, correlation=None)
    config.model = {"widths": (24, 48, 64), "blocks": 1, "dtype": "float32", "passes": None}
    config.train = {
        **descent.DEFAULTS,
        "optimizer": "muon",
        "steps": None,
        "batch_size": 16,
        "weight_decay": 0.1,
        "warmup_steps": 30,
        "checkpoint_every": 1000,
    }
    if preset == "paper":
        config.data.update(size=128, lean=1.0, slopes=False, correlation=())
        config.model.update(widths=(64, 128, 256), blocks=2, dtype="bfloat16", passes=2)
        config.train.update(descent.PLAIN_ADAM, steps=50_000, batch_size=8)
    return config


RULES = {
    **descent.RULES,
    "data.factor": rules.one_of(2, 4),
    "data.size": rules.whole(4, 1024),
    "data.pairs": rules.one_of("diagonal", "random"),
    "data.lean": rules.optional(rules.number(0.1, 1)),
    "data.slopes": rules.optional(rules.FLAG),
    "data.correlation": rules.optional(rules.several(rules.NUMBER, at_least=0, at_most=81)),
    "model.passes": rules.optional(rules.one_of(2, 4, 8)),
    "model.widths": rules.several(rules.WIDTH, at_most=8),
    "model.blocks": rules.whole(1, 32),
    "model.dtype": rules.DTYPE,
    "train.steps": rules.optional(rules.whole(1)),
}


def check(config: ConfigDict) -> None:
    size, stride = config.data.size, 2 ** (len(config.model.widths) - 1)
    rules.require_size(size, stride)
    if config.data.slopes and config.data.pairs == "random":
        raise UserError("data.slopes would give away the other half: use data.pairs=diagonal")
    if len(config.data.correlation or ()) not in (0, 9, 81):
        raise UserError("data.correlation takes 9 numbers for grey, 81 for colour, or none at all")


def suited(config: ConfigDict, pixels: int, ties: float, skew: float) -> dict[str, int | float]:
    """The settings that are `none` by default, from the number of binned pixels and their `Blocks`.

    More steps gain little, and would learn the noise of a small input by heart. A `lean` below 1
    takes more data, and is exact only for Gaussian noise: the more skewed that is, the more the
    input and the slopes tell of the target's, and from low counts a network could read both halves
    out of their mixture. On a large input, further passes would take longer than training.
    """
    correlated = bool(config.data.correlation)
    is_plain = not correlated and ties < 0.1
    lean = 0.7 if correlated else round(min(0.36 + 0.85 * skew, 1), 1) if is_plain else 1.0
    return {
        "model.passes": 8 if pixels <= 4_000_000 else 2,
        "train.steps": min(max(round(0.4 * pixels**0.5), 10), 380) * 10,
        "data.lean": float(lean) if pixels > 50_000 else 1.0,
        "data.slopes": is_plain and skew < 0.15 and config.data.pairs == "diagonal",
    }


def halves(key: Array, data: ConfigDict, blocks: Array) -> tuple[Array, Array]:
    """The means of two halves of each block: its diagonals, or a random split.

    Which comes first is drawn for each block, so that the network never sees an input twice. Where
    `Blocks.of` found correlated noise, the halves differ by a new draw of such noise.
    """
    pixels, options = jnp.split(blocks, 4, axis=-1), jnp.array(_HALVES, blocks.dtype)
    (first, second), (b, h, w, c) = jax.random.split(key), pixels[0].shape
    which: Array | int = 0
    if data.pairs == "random":
        which = jax.random.randint(first, (b, h, w, 1), 0, len(options))
    difference = sum(options[which, i] * pixel for i, pixel in enumerate(pixels)) / 4
    difference *= jax.random.rademacher(second, (b, h, w, 1 if data.joint else c), blocks.dtype)
    mean = jnp.asarray(sum(pixels)) / 4
    if data.correlation:
        noise = correlation.draw(second, correlation.unpacked(data.correlation), (b, h, w))
        is_grey, is_correlated = (
            flags.all((1, 2, 3), keepdims=True)
            for flags in (mean == mean[..., :1], pixels[0] == pixels[3])
        )
        noise = jnp.where(is_grey, noise[..., :1], noise[..., :c])
        difference = jnp.where(is_correlated, (pixels[0] - mean) * noise, difference)
    return mean + difference, mean - difference


def pair(first: Array, second: Array, lean: float) -> tuple[Array, Array]:
    """An input and a target whose noises are uncorrelated. With a `lean` of 1 they are the halves.

    With less, the input is nearer the mean of both and so less noisy, and the target makes up for
    it by leaning further the other way (as in Pang et al. 2021).
    """
    mean, difference = (first + second) / 2, (first - second) / 2
    return mean + lean * difference, mean - difference / lean


def init(key: Array, config: ConfigDict, blocks: Array) -> State:
    network, given = _network(config, jnp.split(blocks[:1], 4, axis=-1)[0], blocks[:1])
    return descent.init(config.train, network.init(key, given)["params"])


def validate(key: Array, config: ConfigDict, weights: Weights, blocks: Array) -> Array:
    """With the crop in any of its eight orientations, and on any of the four grids of blocks.

    Each grid gives the means other noise, which makes it four times as hard to learn by heart.
    """
    split_key, turn_key = jax.random.split(key)
    flags = jax.random.bernoulli(turn_key, shape=(5, len(blocks), 1, 1, 1))
    if not config.data.correlation:
        pixels = unfold(blocks, 2)
        for axis in (1, 2):
            pixels = jnp.where(flags[2 + axis], jnp.roll(pixels, -1, axis), pixels)
        blocks = fold(pixels, 2)
    first, second = halves(split_key, config.data, blocks)
    # Both ways in one step: most of the noise that the targets add to the gradient then cancels.
    first, second = jnp.concatenate([first, second]), jnp.concatenate([second, first])
    given, target = pair(first, second, config.data.lean)
    blocks, turns = jnp.concatenate([blocks] * 2), jnp.concatenate([flags[:3]] * 2, axis=1)
    errors = (_turned(config, weights, given, blocks, turns) - target) ** 2
    # The last blocks may have wrapped around.
    return errors[:, :-1, :-1].mean((1, 2, 3)).reshape(2, -1).mean(0)


def binned(key: Array, config: ConfigDict, weights: Weights, blocks: Array) -> Array:
    """The mean of the network's outputs for both halves of some draws, each turned another way."""
    passes = config.model.passes
    keys = [key] if passes == 2 else jax.random.split(key, passes // 2)
    drawn = [halves(own, config.data, blocks) for own in keys]
    inputs = jnp.stack(
        [pair(*two, config.data.lean)[0] for a, b in drawn for two in ((a, b), (b, a))]
    )
    turns = np.array(_TURNS[:passes], bool).reshape(passes, 3, 1, 1, 1, 1)
    outputs = jax.lax.map(
        lambda one: _turned(config, weights, one[0], blocks, one[1]), (inputs, turns)
    )
    return outputs.mean(0)


def pictures(key: Array, config: ConfigDict, weights: Weights, blocks: Array) -> Pictures:
    mean = jnp.asarray(sum(jnp.split(blocks, 4, axis=-1))) / 4
    rows = {"mean": mean, "network": binned(key, config, weights, blocks)}
    return {title: row / (3 * rows["mean"].std() + 1e-9) for title, row in rows.items()}


def _network(config: ConfigDict, images: Images, blocks: Array) -> tuple[Denoiser, Array]:
    """The network and its input: the detail, and apart from it the level, compressed.

    In a measurement the level can be thousands of times the noise, which would drown it. The
    slopes down and across each block show edges, and their noise is neither the input's nor the
    target's.
    """
    model, (a, b, c, d) = config.model, jnp.split(blocks, 4, axis=-1)
    network = Denoiser(model.widths, model.blocks, images.shape[-1], jnp.dtype(model.dtype))
    parts = [images - filters.gaussian(images, 1.5), images]
    if config.data.slopes:
        parts += [(a + b - c - d) / 4, (a - b + c - d) / 4]
    return network, jnp.arcsinh(jnp.concatenate(parts, axis=-1))


def _turned(
    config: ConfigDict, params: Weights, images: Images, blocks: Array, turns: Array
) -> Images:
    """The result for square `images`, which the network sees turned by some flags of `_TURNS`."""

    def mirrored(x: Array) -> Array:
        x = jnp.where(turns[0], x[:, ::-1], x)
        return jnp.where(turns[1], x[:, :, ::-1], x)

    def swapped(x: Array) -> Array:
        return jnp.where(turns[2], x.swapaxes(1, 2), x)

    # As the image that they were cut from, so that the pixels turn within each block too.
    blocks = fold(swapped(mirrored(unfold(blocks, 2))), 2)
    network, given = _network(config, swapped(mirrored(images)), blocks)
    return images + mirrored(swapped(jnp.asarray(network.apply({"params": params}, given))))


TRAINER = Trainer(
    defaults=defaults,
    init=init,
    step=descent.step_on(validate),
    validate=validate,
    pictures=pictures,
    rules=RULES,
    check=check,
)
