"""From a reconstruction to an anomaly map: the settings of every reconstruction method."""

from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import filters, residuals
from jax_anomaly.methods import rules
from jax_anomaly.methods.record import Scores

PLAIN = {"residual": "squared", "median": 1}
DEFAULTS = PLAIN | {"median": 5}
RULES = {
    "score.residual": rules.one_of(*residuals.BY_NAME),
    "score.median": rules.one_of(1, 3, 5, 7, 9),
}


def compare(settings: ConfigDict, images: Array, reconstructions: Array) -> Scores:
    maps = residuals.BY_NAME[settings.residual](images, reconstructions)
    return Scores(filters.median(maps, settings.median), reconstructions)
