"""What the JSON files of a run hold."""

import hashlib
import json
import typing
from dataclasses import dataclass, field, is_dataclass
from types import UnionType
from typing import Any

from jax_anomaly.data.preprocess import InputFormat
from jax_anomaly.detection.known_parts import KnownScores
from jax_anomaly.detection.thresholds import Thresholds


@dataclass(frozen=True)
class ImageSet:
    """Images that can be found again, and told from any others.

    Attributes:
        location: their data set, or `None` for arrays.
        names: within it. Format 1 did not store these.
        digest: of their contents, or `None` if that is not known.
    """

    location: str | None = None
    names: tuple[str, ...] | None = None
    digest: str | None = None


@dataclass(frozen=True)
class RunInfo:
    """`anomaly_run.json`.

    Attributes:
        validation: the normal images that the training set aside for calibration.
        stated: the settings that the user gave. A resumed training must give these again.
        imported: whether the weights came from another program, with no optimiser state.
        images, seen: for binning, a digest of the images, and whether they were grey or colour.
    """

    input: InputFormat
    validation: ImageSet = ImageSet()
    stated: tuple[str, ...] = ()
    imported: bool = False
    images: str | None = None
    seen: tuple[str, ...] = ()


@dataclass(frozen=True)
class Checkpoint:
    """`checkpoints/STEP/checkpoint.json`.

    Attributes:
        id: a checksum of the weights, which also ties thresholds to them.
        final: there is nothing more to train: it has converged, or is in closed form.
        training_id: a checksum of the rest of the state. Format 1 had none.
    """

    step: int
    id: str
    validation_loss: float | None
    final: bool = False
    training_id: str | None = None


@dataclass(frozen=True)
class Calibration:
    """`threshold.json`: thresholds, with all that they were calibrated for.

    Attributes:
        weights: the `id` of the checkpoint, which is that of `step`.
        settings: the adjustable ones, by dotted key. They win over those of the training.
        chosen: whether the user gave the `images` to `calibrate`, so that `train` keeps to them.
        set_by, left_out: see `calibration.Calibrated`.
        smallest_spot, reliably: see `calibration.smallest_spot`. A spot of 0 was not tested.
        known: the scores that `thresholds` follow from. Format 1 and a fixed threshold have none.
        updates: how many of those in `updates/` count.
    """

    thresholds: Thresholds
    step: int
    weights: str
    settings: dict
    images: ImageSet
    chosen: bool
    set_by: dict = field(default_factory=dict)
    left_out: dict = field(default_factory=dict)
    smallest_spot: float | None = 0.0
    reliably: bool = True
    known: KnownScores | None = None
    updates: int = 0


@dataclass(frozen=True)
class Example:
    """A part that was given to `update`.

    Attributes:
        digest: the `preprocess.digest` of its image.
        files, region: the run's copies, relative to its folder. Several files are channels.
        origin: the absolute path that its first file had, unless it was an array.
    """

    name: str
    good: bool
    digest: int
    files: tuple[str, ...]
    region: str | None = None
    channel_names: tuple[str, ...] = ()
    origin: str | None = None


@dataclass(frozen=True)
class Update:
    """`updates/N/update.json`. `replaced` has the old values of the settings that it changed."""

    examples: tuple[Example, ...]
    replaced: dict


def parse(kind: Any, value: Any) -> Any:
    """A value from JSON as `kind`, such as a record above. Raises `TypeError` if it is not one."""
    if isinstance(kind, UnionType):
        return None if value is None else parse(kind.__args__[0], value)  # all are `X | None`
    if is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return typing.cast(type, kind)(
            **{name: parse(hints[name], item) for name, item in value.items()}
        )
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(parse(typing.get_args(kind)[0], item) for item in value)
    if type(value) is kind or (type(value) is int and kind is float):
        return value
    raise TypeError(f"{value!r} is not {kind.__name__}")


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
