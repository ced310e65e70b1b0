"""Statistics of the scores of supposedly normal images, which a few bad ones hardly move.

Scores that are all positive are taken by their logarithms, as their upper tail is long.
"""

from statistics import NormalDist

import numpy as np

_FEWEST = 6
_LIKELY, _MOST = 0.1, 0.2  # shares of the scores that may be outliers
_LEAST_SPREAD = 0.08  # of logarithms: among very even scores, a slightly higher one is no outlier


def outlying(scores: np.ndarray, deviations: float = 3.5) -> np.ndarray:
    """Flags of the scores that lie so many robust deviations above the median of the others.

    Good images have a long tail too, so more than a tenth are flagged only if twice as far out.
    """
    odd = np.zeros(len(scores), bool)
    if len(scores) >= _FEWEST:
        likely, least = np.quantile(scores, [1 - _LIKELY, 1 - _MOST])
        for _ in range(3):  # each round sees the spread without the outliers of the last
            near, far = (_above_median(scores[~odd], n * deviations) for n in (1, 2))
            odd = scores > max(np.clip(likely, near, far), least)
    return odd


def beyond_the_tail(scores: np.ndarray, deviations: float = 3.5) -> np.ndarray:
    """`outlying`, except that up to one score in twenty is flagged only if twice as far out.

    So few may well be the tail of the good ones, without which their quantile would be too low.
    """
    odd = outlying(scores, deviations)
    return odd & outlying(scores, 2 * deviations) if odd.sum() <= -(-len(odd) // 20) else odd


def robust_quantile(scores: np.ndarray, rate: float, trimmed: int = 0) -> float:
    """The score that the share `rate` would exceed, judging by the median and the spread alone.

    It is set a little high, for the error of those two. At most a tenth of the scores lie above
    it, counting the `trimmed` outliers that are no longer among them.
    """
    if len(scores) < _FEWEST:
        return np.inf
    estimate = _above_median(scores, NormalDist().inv_cdf(1 - rate) + 0.1 + 2 / len(scores))
    level = (1 - max(_LIKELY, rate)) * (1 + trimmed / len(scores))
    return max(estimate, float(np.quantile(scores, min(level, 1))))


def _above_median(scores: np.ndarray, deviations: float) -> float:
    if scores.min() <= 0:
        middle, high = np.quantile(scores, [0.5, 1 - _MOST])
        return float(middle + deviations * max((high - middle) / 0.84, _deviation(scores)))
    logs = np.log(scores)
    return float(np.exp(np.median(logs) + deviations * max(_deviation(logs), _LEAST_SPREAD)))


def _deviation(values: np.ndarray) -> float:
    return float(1.4826 * np.median(np.abs(values - np.median(values))))
