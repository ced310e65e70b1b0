"""The values that a setting may take."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_anomaly.errors import UserError


class Rule(NamedTuple):
    """`wants` completes the sentence "It must be ..."."""

    wants: str
    accepts: Callable[[Any], bool]

    def is_real(self, value: Any) -> bool:
        """Whether a whole number stands for a float here, so that 1 and 1.0 are one setting."""
        return type(value) is int and self.accepts(float(value))


def one_of(*choices: Any) -> Rule:
    return Rule(
        "one of " + ", ".join(map(str, choices)),
        lambda value: any(type(value) is type(c) and value == c for c in choices),
    )


def whole(low: int, high: float = math.inf) -> Rule:
    wants = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    return Rule(f"a whole number {wants}", lambda v: type(v) is int and low <= v <= high)


def between(low: float, high: float) -> Rule:
    return Rule(
        f"a number above {low} and below {high}", lambda v: NUMBER.accepts(v) and low < v < high
    )


def optional(rule: Rule) -> Rule:
    return Rule(f"{rule.wants}, or none", lambda value: value is None or rule.accepts(value))


def several(rule: Rule, at_least: int = 1) -> Rule:
    return Rule(
        f"a list, each {rule.wants}",
        lambda v: isinstance(v, tuple) and len(v) >= at_least and all(map(rule.accepts, v)),
    )


def require_size(size: int, stride: int) -> None:
    if size % stride:
        raise UserError(f"data.size={size} must divide by {stride}: use {size + -size % stride}")


NUMBER = Rule("a number", lambda value: type(value) in (int, float) and math.isfinite(value))
POSITIVE = Rule("a number above 0", lambda value: NUMBER.accepts(value) and value > 0)
FRACTION = Rule("a number from 0 to 1", lambda value: NUMBER.accepts(value) and 0 <= value <= 1)
FLAG = Rule("true or false", lambda value: type(value) is bool)
TEXT = Rule("text", lambda value: type(value) is str)

# For a setting with no rule of its own, by the type of its default.
BY_TYPE = {
    bool: FLAG,
    int: whole(1),
    float: Rule("a number of at least 0", lambda value: NUMBER.accepts(value) and value >= 0),
    str: TEXT,
    tuple: several(whole(1)),
}
