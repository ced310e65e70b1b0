"""`model.compare=residual`: how patches differ from normal ones, and a head that reads it.

The map is a mean of the main network's distances and the head's logits. The score adds the CNN's
distances, and how odd the image is as a whole, which finds a wrong combination of normal parts.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import defects
from jax_anomaly.methods import augment
from jax_anomaly.methods.features import backbones, bank, head, variants
from jax_anomaly.methods.features.cosine import sharpened
from jax_anomaly.methods.record import Images, Scores, TrainingSet, Weights
from jax_anomaly.metrics.outliers import outlying
from jax_anomaly.runtime import progress

Features = dict[str, Any]  # of one image or of many, by the names of `backbones.embed`

_BANKED = ("vit", "own", "cnn")  # the first that a run has is its main network
_HEAD_SHARE = {"vit": 0.5, "own": 0.5, "cnn": 0.7}  # of the map. A CNN's distances are blurred.
_FEWEST_TILES = 160  # with varied copies, a small training set is made up to this
JITTER = 0.03  # of those copies: see `augment.jittered`
_SYNTHETIC = 80  # images for the head
_FIRST_BANK = 4096  # rows, for a first look at the training set
# Deviations from which a file is left out of the banks. It is high, since a rare but normal patch
# is worth more to a bank than a mild defect harms.
_GLARING = 5.0
_HIGHEST = 16  # cells, whose mean is an image's score
_EDGE_WEIGHT = 0.7  # of the outermost cells in the score
_WHOLE_WEIGHT = 0.1  # of one deviation of the image as a whole, beside normal peaks of about 1


def score(config: ConfigDict, weights: Weights, images: Images, excluded: Array | None) -> Scores:
    """Maps and score maps: means of signals, each scaled by its spread on normal images."""
    features = backbones.embed(config, weights["networks"], images)
    scaled = jax.vmap(partial(_judged, weights))(features, excluded)
    cells = scaled["close"].shape

    def mean(shape: tuple[int, ...], names: Iterable[str]) -> Array:
        resized = [jax.image.resize(scaled[name], shape, "linear") for name in names]
        return jnp.stack(resized).mean(0)

    main = main_of(features)
    distance = mean(scaled["inside"].shape, (f"{main} plain", f"{main} relative"))
    maps = _HEAD_SHARE[main] * scaled["inside"] + (1 - _HEAD_SHARE[main]) * distance
    local = mean(cells, [*(f"{name} relative" for name in weights["banks"]), "close"])
    whole = jnp.stack([scaled[f"{name} whole"] for name in weights["banks"]]).mean(0)
    # When the frame moves, its edge shows things that no normal image had there.
    from_edge = (np.minimum(np.arange(n), np.arange(n)[::-1]) for n in cells[1:])
    local *= np.outer(
        *(np.interp(steps, (1, 4), (_EDGE_WEIGHT, 1)).astype("f") for steps in from_edge)
    )[None]
    # A score is the peak of its score map. Clipping makes that the mean of the few highest cells.
    highest, _ = jax.lax.top_k(local.reshape(cells[0], -1), min(_HIGHEST, cells[1] * cells[2] // 4))
    score_maps = (
        jnp.minimum(local, highest.mean(1)[:, None, None]) + _WHOLE_WEIGHT * whole[:, None, None]
    )
    score_maps = jax.image.resize(score_maps, images.shape[:3], "linear")
    return Scores(sharpened(config, maps, images), images, score_maps)


def fit(key: Array, config: ConfigDict, tiles: TrainingSet) -> Weights:
    """The networks, a bank for each, the head, and the scale of each of their signals."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    networks = backbones.load(config, tiles.shape)
    embed_fn = embedder(config, networks)
    numbers = np.sort(rng.permutation(len(tiles.files))[: config.model.tiles])
    images, files = tiles.take(numbers), tiles.files[numbers]
    features = each(embed_fn, images, "features")

    aligned = bank.are_aligned(features[main_of(features)])

    # A first, small bank shows which files do not belong, and whether turned parts do.
    first, peaks = _first_look(
        rng, features, files, tiles.groups, min(config.model.bank, _FIRST_BANK), aligned
    )
    by_file = np.zeros(len(tiles.groups))
    np.maximum.at(by_file, files, peaks)
    left_out = np.zeros(len(by_file), bool)
    left_out[np.unique(files)] = outlying(by_file[np.unique(files)], _GLARING)
    kept = np.flatnonzero(~left_out[files])
    images, files, features = jax.tree.map(lambda x: x[kept], (images, files, features))
    own = tiles.groups[files][:, None] == tiles.groups[None]  # the files of each tile's group
    turned = each(embed_fn, augment.turned(images[:8], np.arange(1, 9) | 1), "turning")
    # Parts lie at any angle if turned ones score as normal. Then their copies are turned too.
    loose = np.median(_peaks(first, turned, own[:8])) < np.quantile(peaks[kept], 0.9)

    again = np.resize(
        rng.permutation(len(images)),
        max(min(_FEWEST_TILES, config.model.tiles) - len(images), len(images) // 2),
    )
    if again.size:
        copies = augment.turned(images[again], loose * rng.integers(1, 4, len(again)))
        varied = each(
            lambda image: embed_fn(augment.jittered(rng, image, JITTER)), copies, "varying"
        )
        features = jax.tree.map(lambda *parts: np.concatenate(parts), features, varied)
    all_files = np.concatenate([files, files[again]])
    banks = {
        name: bank.fit(rng, features[name], all_files, tiles.groups, config.model.bank, aligned)[0]
        for name in _BANKED
        if name in features
    }
    pose = (
        "lie at any angle" if loose else "lie in one place" if aligned else "keep their direction"
    )
    progress.note(f"features: what the images show seems to {pose}")

    weights = {"banks": banks, "head": _fit_head(key, rng, banks, embed_fn, images, own)}
    some = rng.permutation(len(images))[:64]
    signals_fn = partial(jax.jit(_signals), weights)
    signals = each(
        lambda i: signals_fn(jax.tree.map(lambda x: x[i], features), own[i]), some, "scaling"
    )
    scales = {name: scale_of(values) for name, values in signals.items()}
    return weights | {
        "networks": networks,
        "scales": scales,
        "left_out": left_out,
        "loose": np.asarray(loose),
    }


def scaled_signals(
    weights: Weights, features: Features, excluded: Array | None, opened: Array | None = None
) -> dict[str, Array]:
    """One image's signals, on the scale of normal images. See `bank.measure`."""
    signals, scales = _signals(weights, features, excluded, opened), weights["scales"]
    return {name: (x - scales[name][0]) / scales[name][1] for name, x in signals.items()}


def _judged(weights: Weights, features: Features, excluded: Array | None) -> dict[str, Array]:
    """`scaled_signals`, allowing for the variant of the product that the image shows, if any."""
    if "variants" not in weights:
        return scaled_signals(weights, features, excluded)
    own = weights["variants"]
    opened = variants.gates(own, features[main_of(features)])
    features, judged = variants.mapped(own["maps"], opened, features), {}
    for name, x in scaled_signals(weights, features, excluded, opened).items():
        shift, stretch = (opened[:, None] * own["scales"][name]).sum(0)
        judged[name] = (x - shift) / (1 + stretch)
    return judged


def _signals(
    weights: Weights, features: Features, excluded: Array | None, opened: Array | None = None
) -> dict[str, Array]:
    """Everything that speaks for a defect in one image, each on its own grid and scale."""
    distances, inputs = _head_inputs(weights["banks"], features, excluded, opened)
    inside, close = head.apply(weights["head"], inputs, _cells(features))
    named = {
        f"{name} {field}": getattr(found, field)
        for name, found in distances.items()
        for field in ("plain", "relative", "whole")
    }
    return named | {"inside": inside, "close": close}


def _head_inputs(
    banks: Weights, features: Features, excluded: Array | None, opened: Array | None = None
) -> tuple[dict[str, bank.Distances], dict[str, Array]]:
    distances = {
        name: bank.measure(own, features[name], excluded, opened) for name, own in banks.items()
    }
    inputs = {f"{name} residuals": jnp.abs(found.residuals) for name, found in distances.items()}
    inputs |= {name: x[:, :, ::-2] for name, x in features.items()}  # every other block says enough
    return distances, {name: x.reshape(*x.shape[:2], -1) for name, x in inputs.items()}


def main_of(features: Features) -> str:
    """The name of the network whose distances go into the map."""
    return next(name for name in _BANKED if name in features)


def _cells(features: Features) -> tuple[int, ...]:
    """The head's grid for one image's features."""
    return (
        features["fine"].shape[:2]
        if "fine" in features
        else tuple(2 * n for n in features[main_of(features)].shape[:2])
    )


def _fit_head(
    key: Array,
    rng: np.random.Generator,
    banks: Weights,
    embed_fn: Callable,
    images: np.ndarray,
    own: np.ndarray,
) -> Weights:
    """The head, from synthetic defects on `images`, each measured without its `own` files."""

    @jax.jit
    def describe(
        banks: Weights, features: Features, mask: Array, excluded: Array
    ) -> tuple[Any, ...]:
        distances, inputs = _head_inputs(banks, features, excluded)
        rows, columns = _cells(features)
        quarters = jax.image.resize(mask.astype(jnp.float32), (2 * rows, 2 * columns), "linear")
        far = jax.image.resize(distances[main_of(features)].plain, (rows, columns), "linear")
        return (
            jax.tree.map(lambda x: x.astype(jnp.float16), inputs),
            quarters * (quarters > 0.03),
            far,
        )

    blemish = jax.jit(defects.blemish)

    def example(item: tuple[int, int]) -> tuple[Any, ...]:
        number, index = item
        image, mask = blemish(jax.random.fold_in(key, number), images[index])
        return describe(banks, embed_fn(image), mask, own[index])

    chosen = np.resize(rng.permutation(len(images)), _SYNTHETIC).tolist()
    inputs, quarters, far = each(example, list(enumerate(chosen)), "synthetic defects")
    middle, spread = scale_of(far[quarters[:, ::2, ::2] == 0][None])
    return head.fit(rng, inputs, quarters, (far - middle) / spread)


def _first_look(
    rng: np.random.Generator,
    features: Features,
    files: np.ndarray,
    groups: np.ndarray,
    rows: int,
    aligned: bool,
) -> tuple[Weights, np.ndarray]:
    """Small banks, and each tile's peak distance from them without its own group."""
    names = [name for name in _BANKED if name in features]
    fitted = {name: bank.fit(rng, features[name], files, groups, rows, aligned) for name in names}
    peaks = np.mean([_peak(distances) for _, distances in fitted.values()], axis=0)
    return {name: own for name, (own, _) in fitted.items()}, peaks


def _peaks(banks: Weights, features: Features, excluded: np.ndarray) -> np.ndarray:
    measure = jax.jit(lambda *given: bank.measure(*given).relative)
    maps = [
        [measure(banks[name], *one) for one in zip(features[name], excluded, strict=True)]
        for name in banks
    ]
    return np.mean([_peak(np.array(own)) for own in maps], axis=0)


def _peak(maps: Any) -> np.ndarray:
    return np.sort(np.reshape(maps, (len(maps), -1)), 1)[:, -3:].mean(1)


def scale_of(values: np.ndarray) -> np.ndarray:
    """The middle and the spread of a normal signal: its tail for maps, else its deviation."""
    middle = np.median(values)
    spread = (
        np.quantile(values, 0.995) - middle
        if values.ndim > 1
        else 1.4826 * np.median(np.abs(values - middle))
    )
    return np.array([middle, max(spread, 0.05)], np.float32)


def embedder(config: ConfigDict, networks: Weights) -> Callable[[Any], Features]:
    """A compiled function from one image to its features, in the banks' precision."""

    def embed(networks: Weights, image: Array) -> Features:
        features = backbones.embed(config, networks, image[None])
        return jax.tree.map(lambda x: x[0].astype(jnp.float16), features)

    return partial(jax.jit(embed), jax.device_put(networks))


def each(fn: Callable, items: Any, title: str) -> Any:
    """The results of `fn`, stacked on the host."""
    results = [jax.device_get(fn(item)) for item in progress.bar(items, title, len(items), "tile")]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)
