"""What a method is: a record of pure functions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.methods.rules import Rule

Weights = Any  # nested dictionaries of arrays
Pictures = dict[str, Array]  # a title -> (b, h, w, c) in [-1, 1]


class State(NamedTuple):
    """`weights` are what scoring uses; `training` is whatever else the next step needs."""

    step: Array
    weights: Weights
    training: Any


class Scores(NamedTuple):
    """Anomaly maps (b, h, w) and reconstructions (b, h, w, c).

    An image's score is the peak of its map, or of its `evidence` (b, h, w) if there is any.
    """

    maps: Array
    reconstructions: Array
    evidence: Array | None = None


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
    """`encode(config, weights, images)` gives (b, d); `decode(config, weights, codes, shape)`.

    If it is `generative`, decoding standard normal codes gives new images.
    """

    encode: Callable[[ConfigDict, Weights, Array], Array]
    decode: Callable[[ConfigDict, Weights, Array, tuple[int, ...]], Array]
    generative: bool


class Robust(NamedTuple):
    """`split` gives images as their regular part L and their sparse part S.

    `cutoff` is the λ above which a training image's default score makes it an outlier, if any.
    """

    split: Callable[[ConfigDict, Weights, Array], tuple[Array, Array]]
    cutoff: Callable[[ConfigDict, Weights], float | None]


class Squares(NamedTuple):
    """The training set as network input, in which a volume or a tiled image is several squares.

    Attributes:
        shape: (h, w, c).
        files: the number of the training file that each square comes from.
        batches: starts a pass over all of them, as images and their numbers. Padding has -1.
    """

    shape: tuple[int, ...]
    files: np.ndarray
    batches: Callable[[], Iterator[tuple[Array, Array]]]


def _absent(*_: Any) -> NoReturn:
    raise TypeError("a method needs `score`, and either `fit` or `init`, `step` and `validate`")


@dataclass(frozen=True)
class Method:
    """Functions take the key, the config, the state or weights, and (b, h, w, c) images.

    A method has either `init`, `step` and `validate`, or else `fit`. If it has the setting
    `train.textures`, `init` and `preview` also take those images.

    Attributes:
        defaults: a preset's name -> the settings that it adds to the shared ones, or changes.
        init: the state before the first step.
        step: the next state, and named losses to log. One is called `loss`.
        validate: each image's loss, which picks the best checkpoint.
        score: an image's result must not depend on the rest of its batch.
        pictures: what to show of the weights during training.
        preview: what training will see.
        rules: the values that each setting may take, where its type does not say enough.
        check: raises `UserError` for settings that do not go together.
        traced: numeric settings that reach `score` as arrays, and so change without compiling.
        diffusion: the model's parts, if it is a diffusion model.
        fit: the weights in closed form.
        converged: whether to stop before `train.steps`.
        per_square: the state has something for each square of the training set. `init` also takes
            `count`, and `step` the numbers of its squares.
        latent: how images become vectors and back, if they do.
        without: the weights without the training files that a boolean array marks. With it, all
            files are trained on, and calibration leaves one out at a time.
        robust: if the training set may be unclean.
        reconstructs: false if `score` gives the images back as their reconstructions.
    """

    defaults: Callable[[str], ConfigDict]
    init: Callable[..., State] = _absent
    step: Callable[..., tuple[State, dict[str, Array]]] = _absent
    validate: Callable[[Array, ConfigDict, Weights, Array], Array] = _absent
    score: Callable[[Array, ConfigDict, Weights, Array], Scores] = _absent
    pictures: Callable[[Array, ConfigDict, Weights, Array], Pictures] | None = None
    preview: Callable[..., Pictures] | None = None
    rules: Mapping[str, Rule] = field(default_factory=dict)
    check: Callable[[ConfigDict], None] = lambda config: None
    traced: tuple[str, ...] = ()
    diffusion: Callable[[ConfigDict], Diffusion] | None = None
    fit: Callable[[Array, ConfigDict, Squares], Weights] | None = None
    converged: Callable[[ConfigDict, State], Array] | None = None
    per_square: bool = False
    latent: Latent | None = None
    without: Callable[[Weights, np.ndarray], Weights] | None = None
    robust: Robust | None = None
    reconstructs: bool = True
