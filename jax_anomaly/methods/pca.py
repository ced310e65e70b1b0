"""Principal component analysis: an image against its projection on the main axes of normal ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.methods import comparison
from jax_anomaly.methods.record import (
    Images,
    Latent,
    Method,
    Scores,
    TrainingSet,
    Weights,
)

_MOST_FOR_COVARIANCE = 2048  # pixels; its matrix takes 16 MB
_SPARE_AXES, _MOST_PASSES, _SETTLED = 32, 30, 1e-5
_BLOCKS = 5


def defaults(preset: str) -> ConfigDict:
    config = ConfigDict(comparison.WHOLE_IMAGE, type_safe=False)
    config.model = {"latent": 2 if preset == "paper" else 32}
    config.train = {"batch_size": 1024}
    return config


def fit(key: Array, config: ConfigDict, tiles: TrainingSet) -> Weights:
    """The `mean`, the unit `axes` (k, pixels), the `variances` along them and their `total`.

    Small images take one pass, for their covariance. Large ones take a few passes of subspace
    iteration (Halko, Martinsson and Tropp 2011), whose memory is linear in the pixels.
    """
    from scipy import linalg

    pixels, count = int(np.prod(tiles.shape)), len(tiles.files)
    wanted = max(min(config.model.latent, count - 1, pixels), 1)
    if pixels <= _MOST_FOR_COVARIANCE:
        mean, total, covariance = _moments(tiles, None)
        variances, axes = linalg.eigh(covariance, subset_by_index=(pixels - wanted, pixels - 1))
    else:
        width = min(2 * wanted + _SPARE_AXES, pixels)
        image, before = np.array(jax.random.normal(key, (pixels, width))), np.zeros(wanted)
        for _ in range(_MOST_PASSES):
            basis = linalg.qr(image, mode="economic")[0]
            mean, total, image = _moments(tiles, basis)
            variances, turn = linalg.eigh(
                basis.T @ image, subset_by_index=(width - wanted, width - 1)
            )
            if np.abs(variances - before).sum() <= _SETTLED * total:
                break
            before = variances
        axes = basis @ turn
    variances, axes = variances[::-1].clip(0), axes.T[::-1]
    # An axis with no variance is arbitrary, and would explain away some of a defect.
    axes = axes * (variances > 1e-6 * total + 1e-12)[:, None]
    largest = np.take_along_axis(axes, np.abs(axes).argmax(1)[:, None], 1)
    weights = {"mean": mean.reshape(tiles.shape), "axes": axes * np.sign(largest)}
    weights |= {"variances": variances, "total": total}
    return {name: np.asarray(value, np.float32) for name, value in weights.items()}


def encode(config: ConfigDict, weights: Weights, images: Images) -> Array:
    centred = (images - weights["mean"][None]).reshape(images.shape[0], -1)
    return jnp.dot(centred, weights["axes"].T, precision="highest")


def decode(config: ConfigDict, weights: Weights, codes: Array, shape: tuple[int, ...]) -> Array:
    centred = jnp.dot(codes, weights["axes"], precision="highest")
    return centred.reshape(codes.shape[0], *shape) + weights["mean"][None]


def score(key: Array, config: ConfigDict, weights: Weights, images: Images, **known: Any) -> Scores:
    rebuilt = decode(config, weights, encode(config, weights, images), images.shape[1:])
    return comparison.compare(config.score, images, rebuilt, **known)


def _moments(tiles: TrainingSet, basis: np.ndarray | None) -> tuple[np.ndarray, float, np.ndarray]:
    """The mean, the total variance, and the covariance times `basis`, or else its lower half."""
    sums, origin, on_device = None, None, jax.device_put(basis)
    for images, numbers in tiles.batches():
        # Around a point near the mean, so that the sums do not cancel.
        origin = _centre(images, numbers) if origin is None else origin
        sums = jax.block_until_ready(_add(sums, images, numbers, origin, on_device))
    first, second, products = jax.tree.map(lambda a: np.asarray(a) / len(tiles.files), sums)
    if basis is None:
        rows = [np.hstack(row) for row in products]
        products = np.vstack(
            [np.pad(row, ((0, 0), (0, len(first) - row.shape[1]))) for row in rows]
        )
    products = products - np.outer(first, first if basis is None else first @ basis)
    return np.asarray(origin) + first, max(second.sum() - first @ first, 0.0), products


@jax.jit
def _centre(images: Images, numbers: Array) -> Array:
    return images.reshape(len(images), -1).mean(0, where=numbers[:, None] >= 0)


@jax.jit(donate_argnums=0)
def _add(
    sums: tuple[Array, ...] | None,
    images: Images,
    numbers: Array,
    origin: Array,
    basis: Array | None,
) -> tuple[Array, ...]:
    x = (images.reshape(len(images), -1) - origin[None]) * (numbers[:, None] >= 0)
    with jax.default_matmul_precision("highest"):
        if basis is None:  # it is symmetric, so the blocks above the diagonal are not needed
            parts = jnp.array_split(x, _BLOCKS, axis=1)
            products: Any = [[a.T @ b for b in parts[: i + 1]] for i, a in enumerate(parts)]
        else:
            products = x.T @ (x @ basis)
    terms = (x.sum(0), (x * x).sum(0), products)
    return terms if sums is None else jax.tree.map(jnp.add, sums, terms)


METHOD = Method(
    defaults=defaults,
    fit=fit,
    score=score,
    rules=comparison.whole_image_rules(),
    latent=Latent(encode, decode, generative=False),
    canvas=comparison.whole_image_canvas,
    takes=comparison.WHOLE_IMAGE_TAKES,
)
