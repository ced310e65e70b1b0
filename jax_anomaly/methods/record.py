"""What a method is: a record of pure functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from jax_anomaly.config.schema import Schema
from jax_anomaly.errors import UserError

Images = Float[Array, "b h w c"]  # in [-1, 1]
Bounds = tuple[Array, Array] | None
Losses = dict[str, Array]
Weights = Any  # nested dictionaries of arrays
Pictures = dict[str, Array]  # a title -> (b, h, w, c) in [-1, 1]


class State(NamedTuple):
    """`weights` are what scoring uses; `training` is whatever else the next step needs."""

    step: Array
    weights: Weights
    training: Any


class Scores(NamedTuple):
    """Anomaly maps (b, h, w) and reconstructions (b, h, w, c).

    An image's score is the peak of its map, or of its `score_maps` (b, h, w) if there are any.
    Those are maps and not numbers so that tiles blend, and an ignore mask holds, as for the others.
    """

    maps: Array
    reconstructions: Array
    score_maps: Array | None = None


class Canvas(NamedTuple):
    """The input that a method would like, for when `data.size` is left to the training images.

    Attributes:
        side: of a square with that many pixels.
        stride: what the height and the width must divide by.
        enlarged: small images are enlarged to a square of this side, and no further.
        least_zoom: images that would shrink much further are tiled, as long strips are. `None` is
            for a method that must see whole images.
    """

    side: int
    stride: int = 1
    enlarged: int = 0
    least_zoom: float | None = None


class Diffusion(NamedTuple):
    """The parts of a diffusion model, as the functions of `jax_anomaly.diffusion` take them.

    `max_depth` is the deepest that training goes, and `chain_depth` where the chain would start.
    """

    apply_fn: Callable[[Weights, Array, Array], Array]
    schedule: Any
    noise_fn: Callable[..., Array]
    max_depth: int
    chain_depth: int


class Latent(NamedTuple):
    """How images become vectors and back.

    `encode(config, weights, images)` gives (b, d) codes, and `decode(config, weights, codes,
    shape)` images of that shape. If it is `generative`, standard normal codes decode to new images.
    """

    encode: Callable[[ConfigDict, Weights, Array], Array]
    decode: Callable[[ConfigDict, Weights, Array, tuple[int, ...]], Array]
    generative: bool


class Robust(NamedTuple):
    """`split` gives images as their regular part L and their sparse part S.

    `cutoff` is the λ above which a training image's score makes it an outlier, if any. That is its
    score under the settings `ranking`.
    """

    split: Callable[[ConfigDict, Weights, Array], tuple[Array, Array]]
    cutoff: Callable[[ConfigDict, Weights], float | None]
    ranking: dict[str, Any] | None = None


class TrainingSet(NamedTuple):
    """The training set as network input, in which a volume or a tiled image is several tiles.

    Attributes:
        shape: (h, w, c).
        files: the number of the training file that each tile comes from.
        groups: for each file, a number that it shares with its copies and repeated shots.
        batches: starts a pass over all of them, as images and their numbers. Padding has -1.
        take: the tiles of some rising numbers, on the host. All hosts must ask for the same.
    """

    shape: tuple[int, ...]
    files: np.ndarray
    groups: np.ndarray
    batches: Callable[[], Iterator[tuple[Array, Array]]]
    take: Callable[[np.ndarray], np.ndarray]


def _absent(*_: Any) -> NoReturn:
    raise TypeError("this method is fitted in closed form")


@dataclass(frozen=True, eq=False, kw_only=True)
class Trainer(Schema):
    """What the training loop needs. Functions take the key, the config, the state or the weights,
    and (b, h, w, c) images.

    Attributes:
        init: the state before the first step.
        step: the next state, and named losses to log. One is called `loss`.
        validate: each image's loss, which picks the best checkpoint.
        converged: whether to stop before `train.steps`.
        augment: the batch as `step` should see it.
        pictures: what to show of the weights during training.
    """

    init: Callable[..., State] = _absent
    step: Callable[..., tuple[State, Losses]] = _absent
    validate: Callable[[Array, ConfigDict, Weights, Array], Array] = _absent
    converged: Callable[[ConfigDict, State], Array] | None = None
    augment: Callable[[Array, ConfigDict, Array], Array] | None = None
    pictures: Callable[[Array, ConfigDict, Weights, Array], Pictures] | None = None

    def draw(self, key: Array, config: ConfigDict, weights: Weights, images: Array) -> Pictures:
        return self.pictures(key, config, weights, images) if self.pictures else {"input": images}


@dataclass(frozen=True, eq=False, kw_only=True)
class Method(Trainer):
    """A way to find anomalies: settings (`Schema`), learning (`Trainer`, or `fit`) and scoring.

    Attributes:
        score: `(key, config, weights, images) -> Scores`. An image's result must not depend on
            the rest of its batch.
        fit: the weights in closed form, in place of `init`, `step` and `validate`.
        takes: the further arguments that its functions want, of these:
            `bounds`: `score` gets the darkest and the brightest normal value around each pixel.
            `usual`: `score` gets the median score that the normal images of its calibration have
                when it gets 0 for this, as a yardstick.
            `excluded`: `score` gets (b, files) flags of the training files that each image must
                not be compared with. Then no file is held out: calibration leaves out one by one.
            `textures`: `init` and `preview` get the images that `train.textures` names.
            `count`: `init` gets the number of training tiles, and `step` those of its batch.
        canvas: the input that suits it.
        on_volumes: `(preset, is_ct) ->` the defaults that change when it trains on volumes.
            `is_ct` has a flag for each contrast.
        traced: numeric settings that reach `score` as arrays, and so change without compiling.
        adjustable: the starts of further keys that may change once the weights are trained.
        reconstructs: false if `score` gives the images back as their reconstructions.
        preview: `(key, config, images) -> Pictures` of what training will see.
        extend: `(key, config, weights, images, files, groups) -> weights` that have also learnt
            some (n, h, w, c) tiles, with the same structure. `files` has each tile's number,
            counting on from the training files, and `groups` covers both, as in `TrainingSet`.
        left_out: flags of the training files that `fit` found odd and kept out of the weights.
        diffusion, latent, robust: what else it can do; see those records.
    """

    score: Callable[..., Scores]
    fit: Callable[[Array, ConfigDict, TrainingSet], Weights] | None = None
    takes: tuple[str, ...] = ()
    canvas: Callable[[ConfigDict], Canvas] | None = None
    on_volumes: Callable[[str, tuple[bool, ...]], dict[str, Any]] = lambda preset, is_ct: {}
    traced: tuple[str, ...] = ()
    adjustable: tuple[str, ...] = ("model.dtype",)
    reconstructs: bool = True
    preview: Callable[..., Pictures] | None = None
    extend: Callable[..., Weights] | None = None
    left_out: Callable[[Weights], np.ndarray] | None = None
    diffusion: Callable[[ConfigDict], Diffusion] | None = None
    latent: Latent | None = None
    robust: Robust | None = None

    def draw(self, key: Array, config: ConfigDict, weights: Weights, images: Array) -> Pictures:
        if self.pictures:
            return self.pictures(key, config, weights, images)
        return {"input": images, "output": self.score(key, config, weights, images).reconstructions}

    def __post_init__(self) -> None:
        if not self.fit and _absent in (self.init, self.step, self.validate):
            raise UserError("a method needs either `fit`, or `init`, `step` and `validate`")
