"""A run's settings: the shared defaults, a method's preset, a config file, and overrides."""

import ast
import difflib
import os
import runpy
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from ml_collections import ConfigDict

from jax_anomaly import methods
from jax_anomaly.errors import UserError, reason
from jax_anomaly.methods import rules

Flat = dict[str, Any]  # by dotted key
Overrides: TypeAlias = Mapping[str, Any] | ConfigDict | None

_SHARED = {
    "seed": 0,
    "data.size": 64,
    "data.channels": None,
    "data.tile": False,
    "data.validation_fraction": 0.15,
    "data.normal_label": None,
    "train.steps": 1000,
    "train.batch_size": 16,
    "train.dispatch_steps": 10,
    "train.log_every": 50,
    "train.checkpoint_every": 1000,
    "score.batch_size": 8,
    "score.checkpoint": "best",
    "score.sigma": 0.0,
    "score.slice_median": 1,
    "score.ignore_mask": None,
    "threshold.percentile": 99.5,
    "threshold.false_alarm_rate": 0.05,
    "threshold.floor": None,
    "threshold.score_floor": None,
    "threshold.value": None,
    "mask.follow_verdict": True,
    "mask.peak_share": 0.05,
    "mask.closing": 0,
    "mask.min_area": 0,
}
_RULES = {
    "seed": rules.whole(0, 2**31 - 1),
    "data.size": rules.whole(4, 4096),
    "data.channels": rules.optional(rules.one_of(1, 3)),
    "data.validation_fraction": rules.between(0, 1),
    "data.normal_label": rules.optional(rules.whole(0)),
    "score.checkpoint": rules.one_of("best", "last"),
    "score.slice_median": rules.one_of(1, 3, 5, 7, 9),
    "score.ignore_mask": rules.optional(rules.TEXT),
    "mask.peak_share": rules.FRACTION,
    "mask.closing": rules.whole(0, 100),
    "mask.min_area": rules.whole(0),
    "threshold.percentile": rules.between(0, 100),
    "threshold.false_alarm_rate": rules.between(0, 1),
    "threshold.floor": rules.optional(rules.NUMBER),
    "threshold.score_floor": rules.optional(rules.NUMBER),
    "threshold.value": rules.optional(rules.NUMBER),
}

# What may change once the weights are trained.
_SCORING = ("score.", "threshold.", "mask.", "noise.", "model.dtype")


def resolve(*layers: Overrides) -> ConfigDict:
    """The full settings, with later layers overriding earlier ones."""
    changes = {key: value for layer in layers for key, value in flatten(layer).items()}
    name, preset = changes.pop("method", "anoddpm"), changes.pop("preset", "small")
    method = methods.get(name)
    if preset not in ("small", "paper"):
        raise UserError(f"there is no preset {preset!r}: choose small or paper")
    finding = name in methods.REGISTRY
    values = {k: v for k, v in _SHARED.items() if finding or k.startswith(("seed", "train."))}
    values |= flatten(method.defaults(preset))
    known = _RULES | dict(method.rules)
    for key, value in changes.items():
        if key not in values:
            raise UserError(f"there is no setting {key}: did you mean {_nearest(key, values)}?")
        rule = known.get(key) or rules.BY_TYPE[type(values[key])]
        whole = int(value) if _is_whole(value) else value
        forms = (value, whole, (value,), (whole,))
        accepted: list[Any] = [form for form in forms if rule.accepts(form)]
        if not accepted:
            raise UserError(f"{key}={show(value)} is not valid: it must be {rule.wants}")
        values[key] = float(accepted[0]) if rule.is_real(accepted[0]) else accepted[0]
    config = nest({"method": name, "preset": preset} | values)
    method.check(config)
    return config


def choose(
    method: str | None,
    preset: str | None,
    config: str | os.PathLike[str] | Overrides,
    overrides: Overrides,
    category: str | None = None,
) -> ConfigDict:
    """The settings for a command's --method, --preset, --config and --set.

    Keys under `categories.NAME.` apply only to data in a folder of that name.
    """

    def for_category(layer: Overrides) -> Flat:
        flat, own = flatten(layer), f"categories.{category}."
        general = {key: value for key, value in flat.items() if not key.startswith("categories.")}
        return general | {k.removeprefix(own): v for k, v in flat.items() if k.startswith(own)}

    named = {key: value for key, value in (("method", method), ("preset", preset)) if value}
    stated = from_file(config) if isinstance(config, str | os.PathLike) else config
    chosen = resolve(for_category(stated), named, for_category(overrides))
    if chosen.method == methods.BINNING:
        raise UserError(f"{methods.BINNING} finds no anomalies: use `jax-anomaly bin`")
    return chosen


def input_shape(config: ConfigDict) -> tuple[int | None, int | None, bool]:
    return config.data.size, config.data.channels, config.data.tile


def for_scoring(overrides: Overrides, config: ConfigDict) -> Flat:
    """The overrides, once it is clear that none of them would need other weights."""
    changes, current = flatten(overrides), flatten(config)
    for key, value in changes.items():
        if key in current and not key.startswith(_SCORING) and value != current[key]:
            raise UserError(f"{key} is fixed by training: train in a new folder to change it")
    # A fixed threshold is in one residual's units, and would hide the other threshold settings.
    residual = changes.get("score.residual", current.get("score.residual"))
    if residual != current.get("score.residual") or any(
        k.startswith("threshold.") for k in changes
    ):
        changes.setdefault("threshold.value", None)
    return changes


def scoring_part(config: ConfigDict) -> Flat:
    return {key: value for key, value in flatten(config).items() if key.startswith(_SCORING)}


def parse(assignments: Iterable[str]) -> Flat:
    """`KEY=VALUE` texts. A value is a Python literal, true, false or none; otherwise it is text."""
    words = {"true": True, "false": False, "none": None, "null": None}
    values: Flat = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"--set {assignment} has no value: write KEY=VALUE")
        try:
            values[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            values[key] = words.get(text.lower(), text)
    return values


def from_file(path: str | os.PathLike[str]) -> Flat:
    """The settings that a Python file's `get_config()` returns."""
    try:
        return flatten(runpy.run_path(os.fspath(path))["get_config"]())
    except Exception as error:  # the user's own code can raise anything
        raise UserError(
            f"{path} is not a usable config ({type(error).__name__}: {reason(error)}): "
            "it must define get_config(), which returns the settings"
        ) from error


def flatten(settings: Overrides, prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in (settings or {}).items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = _plain(value)
    return flat


def nest(flat: Flat) -> ConfigDict:
    config = ConfigDict(type_safe=False)
    for dotted, value in flat.items():
        *sections, key = dotted.split(".")
        section = config
        for name in sections:
            if name not in section:
                section[name] = ConfigDict(type_safe=False)
            section = section[name]
        section[key] = value
    return config.lock()


def show(value: Any) -> str:
    """A value as `--set` takes it."""
    if isinstance(value, tuple) and value:
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _nearest(key: str, keys: Iterable[str]) -> str:
    same_ending = [known for known in keys if known.split(".")[-1] == key.rsplit(".", 1)[-1]]
    return " or ".join(same_ending or difflib.get_close_matches(key, keys, 1, 0))
