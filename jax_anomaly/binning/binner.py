"""The network that bins: trained on the images themselves or opened from a run, and applied."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import methods
from jax_anomaly.binning import correlation, noise2noise
from jax_anomaly.binning.blocks import Blocks
from jax_anomaly.config import dotted, specs
from jax_anomaly.data import preprocess
from jax_anomaly.data.formats import Stack
from jax_anomaly.data.tiling import Tiling
from jax_anomaly.errors import UserError
from jax_anomaly.run import checkpoints
from jax_anomaly.run.folder import Run
from jax_anomaly.run.records import RunInfo, digest
from jax_anomaly.runtime import batching, keys, paths, progress, sharding, trace_cache
from jax_anomaly.runtime.outputs import exclusive
from jax_anomaly.runtime.prefetch import ahead
from jax_anomaly.training import loop, resume
from jax_anomaly.training.store import Store, draw

_MOST_PIXELS = 2**27  # to train on; of more images, evenly spaced ones are taken
# By the images, where they are none.
_DECIDED = ("train.steps", "data.lean", "data.slopes", "data.correlation", "model.passes")
_MEASURED = 16  # images, for the correlation of the noise
_GROUP_PIXELS = 2**22
_TILE, _OVERLAP = 128, 16


class Binner:
    """The network of a run, as a function of images. `passes` may differ from the run's."""

    def __init__(self, run: Run, passes: int | None = None) -> None:
        self.config = resolve(run.config() | ({"model.passes": passes} if passes else {}))
        info = run.info()
        self._channels, self._seen = info.input.channels, info.seen
        weights = checkpoints.load_weights(run, checkpoints.listed(run)[-1])
        self._weights = sharding.on_local_devices(weights)
        self._apply = _compile(tuple(dotted.flatten(self.config).items()))

    def __call__(self, stack: Stack, indices: Sequence[int]) -> Iterator[tuple[np.ndarray, ...]]:
        """Each image as it was, and binned."""

        def prepare(image: np.ndarray) -> tuple[np.ndarray, Blocks]:
            return image, Blocks.of(image, self.config.data.factor, self.config.data.correlation)

        prepared = ahead(prepare, stack.read(indices), lambda pair: 32 * pair[0].size)
        # Small images share batches, in groups that bound how many are in memory.
        count = max(_GROUP_PIXELS // math.prod(stack.shape[1:3]), 1)
        while group := list(itertools.islice(prepared, count)):
            inputs = [self._inputs(blocks, stack.name) for _, blocks in group]
            results = self._tiled([values for own in inputs for values in own])
            for (image, blocks), own in zip(group, inputs, strict=True):
                binned = self._binned(blocks, [next(results) for _ in own])
                yield image, blocks.restored(binned, image.dtype)

    def _in_colour(self, blocks: Blocks) -> bool:
        return not blocks.is_grey and "colour" in self._seen

    def _inputs(self, blocks: Blocks, name: str) -> list[np.ndarray]:
        """What the network sees of an image: nothing, all of it, or one plane at a time."""
        if not blocks.unit:
            return []
        if self._in_colour(blocks):
            return [blocks.values]
        if "grey" not in self._seen:  # equal noise in all three channels would pass for detail
            raise UserError(
                f"{name} is grey, and the network has seen no grey noise: train another"
            )
        planes = 1 if blocks.is_grey else blocks.values.shape[-1]
        return [blocks.values[..., c, None] for c in range(planes)]

    def _binned(self, blocks: Blocks, results: list[np.ndarray]) -> np.ndarray:
        if not results:
            return blocks.plain()
        if self._in_colour(blocks):
            return blocks.restrained(results[0])
        planes = [result.mean(-1) for result in results]
        return blocks.restrained(np.dstack(planes * (blocks.values.shape[-1] // len(planes))))

    def _tiled(self, inputs: list[np.ndarray]) -> Iterator[np.ndarray]:
        """The network's result for each of some inputs of one size."""
        (h, w), crop = inputs[0].shape[:2], self.config.data.size
        size = crop * min(-(-max(h, w) // crop), -(-_TILE // crop))
        tiling = Tiling((size, size), min(_OVERLAP / size, 0.5))
        padded = (_as_input(values, self._channels, tiling.size) for values in inputs)
        tiles = (tile for one in padded for tile in tiling.cut(one))
        results = sharding.each_image(self._apply, self._weights, tiles, batching.fitting(_TILE**2))
        for _ in inputs:
            yield tiling.blend((1, max(h, size), max(w, size)), results)[0][0, :h, :w]


@lru_cache(maxsize=4)
def _compile(settings: tuple[tuple[str, Any], ...]) -> Any:
    config = dotted.nest(dict(settings))

    def binned(weights: Any, tiles: Array) -> tuple[Array]:
        """Each tile gets the same random halves, so its result owes nothing to its batch."""
        one_fn = partial(noise2noise.binned, keys.stream(config.seed, "score"), config, weights)
        with sharding.precision_of(config.model.dtype):
            return (jax.vmap(one_fn)(tiles[:, None])[:, 0],)

    return sharding.over_devices(partial(trace_cache.call, binned, repr(settings)))


def resolve(changes: dotted.Flat) -> ConfigDict:
    """The full settings of binning."""
    if (method := changes.get("method", methods.BINNING)) != methods.BINNING:
        raise UserError(f"{method} does not bin: give a new --workdir, and no method")
    return noise2noise.TRAINER.resolve(specs.TRAINING, changes | {"method": method})


def choose(workdir: paths.PathLike, factor: int | None, overrides: dotted.Overrides) -> ConfigDict:
    """The settings of the run in `workdir`, if there is one, with the changes."""
    run = Run.claim(workdir)
    changes = dotted.flatten(overrides) | ({} if factor is None else {"data.factor": factor})
    return resolve((run.config() if checkpoints.listed(run) else {}) | changes)


def obtain(stacks: Sequence[Stack], workdir: paths.PathLike, config: ConfigDict) -> Binner:
    """The network in `workdir`, trained or resumed first unless it is finished."""
    run = Run.claim(workdir)
    if saved := checkpoints.listed(run):
        config = _completed(config, {key: run.config()[key] for key in _DECIDED})
        stored = resolve(run.config() | {"model.passes": config.model.passes})
        resume.refuse_changes(run, stored, config)
    if checkpoints.finished(saved, config.train.steps):
        progress.note(f"using the network in {run.path}")
    else:
        with exclusive(run.path, "training"), closing(Store((config.data.size,) * 2)) as store:
            _train(run, config, stacks, store)
    return Binner(run, config.model.passes)


def _train(run: Run, config: ConfigDict, stacks: Sequence[Stack], store: Store) -> None:
    devices = sharding.DataParallel(config.train.batch_size, config.train.accumulate)
    channels = 3 if any(stack.shape[3] > 2 for stack in stacks) else 1
    if config.data.correlation is None:
        config = _completed(config, {"data.correlation": _correlation(stacks, config.data.factor)})
    count, images = _spread(stacks, -(-sum(math.prod(s.shape[:3]) for s in stacks) // _MOST_PIXELS))
    prepare = partial(Blocks.of, factor=config.data.factor, correlated=config.data.correlation)
    prepared = ahead(prepare, images, lambda blocks: 32 * blocks.values.size)
    digests, seen, traits, pixels = list[int](), set(), [], 0
    for blocks in progress.counted(prepared, "reading", count):
        values = _as_input(blocks.values * bool(blocks.unit), channels, store.size)
        store.add(len(digests), values)
        digests.append(preprocess.digest(values))
        if blocks.unit:
            seen.add("grey" if blocks.is_grey else "colour")
        traits.append((blocks.ties(), blocks.skew()))
        pixels += blocks.values[..., 0, 0].size

    if checkpoints.listed(run) and run.info().images != digest(digests):
        raise UserError(f"{run.path} can only train on with the images that it began with")
    config = _completed(config, noise2noise.suited(config, pixels, *np.median(traits, 0).tolist()))
    checkpoints.upgrade(run)
    input_format = preprocess.InputFormat(store.size, channels, tile=True)
    run.start(config, RunInfo(input_format, images=digest(digests), seen=tuple(sorted(seen))))

    def batch(step: int) -> tuple[np.ndarray]:
        drawn = draw(config.seed, step, len(digests), config.train.batch_size)
        return (store.crops(*drawn),)

    # Nothing is held out: this batch is for the log and its pictures, and the last weights count.
    trainer, (first,) = noise2noise.TRAINER, batch(0)
    state = loop.initial_state(run, trainer.init, config, devices, blocks=first)
    loop.fit(run, trainer, config, devices, state, batch, [devices.batch(first)])


def _correlation(stacks: Sequence[Stack], factor: int) -> tuple[float, ...]:
    """`data.correlation`, from a sample of the images: of the colour ones, if there are any."""
    _, images = _spread(stacks, -(-sum(stack.shape[0] for stack in stacks) // _MEASURED))
    sample = (Blocks.of(image, factor) for image in images)
    found = correlation.measure(one.values[..., : 1 if one.is_grey else 3] for one in sample)
    if found is None:
        return ()
    shared = (found[0, 1] + found[1, 0]).diagonal().mean() / 2
    progress.note(
        f"the noise is correlated, by {shared:.2f} between binned neighbours: "
        "the network learns from synthetic noise of that kind"
    )
    return tuple(found.round(3).ravel().tolist())


def _spread(stacks: Sequence[Stack], every: int) -> tuple[int, Iterator[np.ndarray]]:
    """The number of evenly spaced images of all the stacks, and those images."""
    chosen, before = [], 0
    for stack in stacks:
        chosen.append((stack, range(-before % every, stack.shape[0], every)))
        before += stack.shape[0]
    images = (image for stack, indices in chosen if indices for image in stack.read(indices))
    return sum(len(indices) for _, indices in chosen), images


def _completed(config: ConfigDict, values: dotted.Flat) -> ConfigDict:
    """The config with `values` for the settings that the data decides, where those are `None`."""
    own = dotted.flatten(config)
    return resolve(own | {key: value for key, value in values.items() if own[key] is None})


def _as_input(values: np.ndarray, channels: int, size: tuple[int, int]) -> np.ndarray:
    """(1, h, w, 4 x channels), at least `size` large.

    It mirrors whole blocks: mirrored pixels would show the network the other half of a block.
    """
    h, w = values.shape[:2]
    folded = np.broadcast_to(values, (h, w, 4, channels)).reshape(1, h, w, 4 * channels)
    return Tiling(size).pad(folded)
