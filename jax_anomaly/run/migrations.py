"""The JSON files of older run folders, as today's format has them.

They are translated as they are read, so an old run opens even where it cannot be written. Each
file shows its own format, so a run that is part way through being rewritten opens too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jax_anomaly import methods
from jax_anomaly.run.records import digest

Json = dict[str, Any]

_ADDED_IN_FORMAT_2 = {
    "data.masks": "auto",
    "data.spacing": None,
    "data.slices": 1,
    "score.blur": 0.0,
    "score.white": None,
    "mask.wide_share": None,
    "mask.reach": None,
    "mask.min_peak": 0.0,
    "threshold.escape_rate": None,
    "threshold.trim": None,
    "threshold.robust": False,
    "threshold.jitter": 0.0,
    "threshold.margin": 0.0,
}
_ADDED_TO_A_METHOD: dict[str, Json] = {
    "anoddpm": {"model.denoiser": None, "lesions.share": 0.0},
    "features": {
        "model.compare": "cosine",
        "model.cnn": None,
        "model.tiles": 256,
        "model.extractor": None,
    },
    "rdae": {
        "threshold.trim": 3.5,
        "model.relative": False,
        "train.perturb": False,
        "train.epochs": None,
    },
}
_ADDED_TO_BINNING = {
    "data.joint": False,
    "data.slopes": False,
    "data.correlation": (),
    "model.passes": 2,
}
# A setting that a run has, and one that was added beside it, with its value.
_ADDED_BESIDE = (("train.beta2", "train.optimizer", "adamw"), ("augment.gain", "augment.bias", 0.0))
_OURS = ("anoddpm", "draem", "alocc", "fanogan", "vae", "rdae", methods.BINNING)


def info(stored: Json) -> Json:
    """`anomaly_run.json`, without its version."""
    rest = {key: value for key, value in stored.items() if key not in ("format_version", "names")}
    if stored["format_version"] == 1:
        rest["validation"] = {"location": rest.pop("data"), "digest": rest.get("validation")}
        rest["input"] = stored["input"] | {"size": [stored["input"]["size"]] * 2}
    intensity = {k: v for k, v in rest["input"]["intensity"].items() if k != "faintest"}  # unused
    return rest | {"input": rest["input"] | {"intensity": intensity}}


def config(stored: Json) -> Json:
    """`config.json` by dotted key. A setting that it lacks gets the value that acts as it did."""
    beside = {key: value for old, key, value in _ADDED_BESIDE if old in stored}
    stored = beside | stored if stored["method"] in _OURS else stored
    if stored["method"] == methods.BINNING:
        return _ADDED_TO_BINNING | stored
    return _ADDED_IN_FORMAT_2 | _ADDED_TO_A_METHOD.get(stored["method"], {}) | stored


def statistics(stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`data.npz`. Format 1 knew only of exact copies."""
    return {
        "groups": np.unique(stored["train"], return_inverse=True)[1],
        "sketches": np.zeros(0),
    } | stored


def calibration(stored: Json, weights_fn: Callable[[], list[str]]) -> Json:
    """`threshold.json`. `weights_fn` gives the ids of the run's checkpoints."""
    if "fingerprint" not in stored:
        return stored
    # Format 1 named the weights only inside a hash of them and of the settings that change scores.
    idle = ("mask.", "score.batch_size", "score.checkpoint")
    hashed = {key: value for key, value in stored["settings"].items() if not key.startswith(idle)}
    matching = (id_ for id_ in weights_fn() if digest([id_, hashed]) == stored["fingerprint"])
    # Of images that were given to `calibrate` it stored no digest, so they cannot be used again.
    known = None if stored["own_data"] else stored["validation"]
    return {key: stored[key] for key in ("thresholds", "step", "settings")} | {
        "weights": next(matching, ""),
        "images": {"location": stored["data"], "digest": known},
        "chosen": stored["own_data"],
    }


def held_out(count: int, config: ConfigDict, leaves_one_out: bool) -> np.ndarray:
    """The indices of the training files that format 1 calibrated on, if there was no `val`."""
    wanted = max(round(count * config.data.validation_fraction), min(19, count // 3), 1)
    held = max(min(wanted, 500, count - 1), 39 if leaves_one_out else 0)
    return np.sort(np.random.default_rng(config.seed).permutation(count)[:held])
