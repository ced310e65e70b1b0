"""What a method is: a record of pure functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


@dataclass(frozen=True)
class Method:
    """Functions take the key, the config, the state or weights, and (b, h, w, c) images.

    If a method has the setting `train.textures`, `init` and `preview` also take those images.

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
    """

    defaults: Callable[[str], ConfigDict]
    init: Callable[..., State]
    step: Callable[[Array, ConfigDict, State, Array], tuple[State, dict[str, Array]]]
    validate: Callable[[Array, ConfigDict, Weights, Array], Array]
    score: Callable[[Array, ConfigDict, Weights, Array], Scores]
    pictures: Callable[[Array, ConfigDict, Weights, Array], Pictures] | None = None
    preview: Callable[..., Pictures] | None = None
    rules: Mapping[str, Rule] = field(default_factory=dict)
    check: Callable[[ConfigDict], None] = lambda config: None
    traced: tuple[str, ...] = ()
    diffusion: Callable[[ConfigDict], Diffusion] | None = None
