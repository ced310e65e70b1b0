"""Reading masks, however they were drawn and saved."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jax_anomaly.data import decode
from jax_anomaly.data.decode import Scan
from jax_anomaly.data.masks import rule
from jax_anomaly.data.masks.recognition import (
    is_blank,
    is_continuous_tone,
    is_plainly_labels,
    looks_like_labels,
)
from jax_anomaly.data.masks.rule import AUTO, RULES, Rule, parse
from jax_anomaly.errors import UserError
from jax_anomaly.runtime import paths
from jax_anomaly.runtime.prefetch import ahead

__all__ = [
    "AUTO",
    "RULES",
    "MaskSet",
    "Rule",
    "is_blank",
    "is_continuous_tone",
    "is_plainly_labels",
    "looks_like_labels",
    "parse",
    "read",
]

Source = paths.File | np.ndarray
Entry = tuple[str, Callable[[], Sequence[Source]]]  # a mask's name, and what opens its files

_INFERRING = threading.Lock()  # not in MaskSet, which would stop samples from being copied


class MaskSet:
    """The masks of a data set, which one rule reads: that of `setting`, or one inferred."""

    def __init__(self, entries: Sequence[Entry], setting: str = AUTO) -> None:
        self.setting = setting
        self._entries = entries
        self._given = parse(setting)
        self._inferred: Rule | str | None = None  # a text is the reason for a refusal

    def rule(self) -> Rule:
        """The set's rule. Inferring it reads every mask, once."""
        if self._given:
            return self._given
        with _INFERRING:
            if self._inferred is None:
                evidence = [one for found in ahead(_evidence, self._entries) for one in found]
                try:
                    self._inferred = rule.infer(evidence)
                except UserError as error:
                    self._inferred = str(error)
        if isinstance(self._inferred, str):
            raise UserError(self._inferred)
        return self._inferred

    def read(self, source: Source, name: str) -> Scan:
        """What one of the set's masks marks, as one boolean channel."""
        scan = _decoded(source, name)
        if self._given or rule.is_plain(scan.pixels):
            return _marked(scan, self._given or Rule())
        mask = _marked(scan, self.rule())
        if rule.border(mask.pixels).all() and not is_blank(scan):
            raise UserError(
                f"{name} looks inverted, or has another background than the other masks: draw it "
                f"like them, or set data.masks={self.rule().setting} if it is right"
            )
        return mask


def read(source: Source, name: str) -> Scan:
    """What a single mask marks, as one boolean channel: a region to look at, or to ignore.

    Unlike a defect, such a region may well take up the whole border, so black is the background
    wherever there is any. Another background must be the darkest colour, as in a colour map.
    """
    scan = _decoded(source, name)
    found = rule.examine(scan.pixels, name, scan.lossy)
    if found is None:
        return _marked(scan, Rule())
    refusal = UserError(f"{name} can be read in more than one way: draw it in white, on black")
    if found.has_black and found.background != rule.BLACK:
        soft, faint_class = rule.edges(rule.contrast(scan.pixels, rule.BLACK), scan.lossy)
        found = replace(found, background=rule.BLACK, soft=soft, faint_class=faint_class)
    if found.background != rule.BLACK and not found.background_is_darkest:
        raise refusal
    if found.background is None or (found.soft and found.faint_class):
        raise refusal
    return _marked(scan, Rule(None if found.soft else 0.0, found.background))


def _decoded(source: Source, name: str) -> Scan:
    """A mask's values. Labels are whole again after NIfTI's scaling to its stored type and back."""
    scan = decode.read(source, name, labels=True)
    pixels = scan.pixels
    if pixels.dtype.kind == "f" and pixels.max() > 0.9:
        whole = pixels.round()
        if np.abs(pixels - whole).max() < 0.1:
            return replace(scan, pixels=whole)
    return scan


def _marked(scan: Scan, chosen: Rule) -> Scan:
    return Scan(chosen.apply(scan.pixels)[..., None], scan.geometry)


def _evidence(entry: Entry) -> list[rule.Evidence]:
    name, open_fn = entry
    try:
        scans = [_decoded(source, name) for source in open_fn()]
    except UserError:  # reported when that mask itself is asked for
        return []
    return [found for scan in scans if (found := rule.examine(scan.pixels, name, scan.lossy))]
