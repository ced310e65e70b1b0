"""Thresholds that bad parts among the good hardly move, and that a long tail does not lower."""

import numpy as np
import pytest
from scipy import stats

from jax_anomaly.metrics.outliers import beyond_the_tail, outlying, robust_quantile


def lognormal(count, sigma=0.2):
    return stats.lognorm.ppf((np.arange(count) + 0.5) / count, sigma)


@pytest.mark.parametrize(("good", "bad"), [(19, 1), (90, 10), (17, 4)])
def test_plain_outliers_are_flagged_and_nothing_else(good, bad):
    flags = outlying(np.r_[lognormal(good), 8 + np.arange(bad)])
    assert flags.tolist() == [False] * good + [True] * bad


def test_a_long_tail_loses_no_more_than_a_tenth():
    scores = np.r_[lognormal(32, 0.1), np.linspace(1.4, 1.6, 8)]
    assert outlying(scores, 2.5).sum() == 4
    assert robust_quantile(scores[:36], 0.05, trimmed=4) == scores[35]


@pytest.mark.parametrize(("high", "flagged"), [([2.5], 0), ([2.5, 9], 1), ([2.5] * 4, 4)])
def test_a_few_high_scores_count_as_the_tail_unless_they_are_far_out(high, flagged):
    scores = np.r_[lognormal(38), high]
    assert (outlying(scores).sum(), beyond_the_tail(scores).sum()) == (len(high), flagged)


def test_the_robust_quantile_is_near_the_true_one_and_bad_parts_hardly_move_it():
    scores, true = lognormal(900), stats.lognorm.ppf(0.95, 0.2)
    assert true < robust_quantile(scores, 0.05) < 1.03 * true
    assert robust_quantile(np.r_[scores, np.full(45, 3.0)], 0.05) < 1.08 * true
