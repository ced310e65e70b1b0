"""The run's random streams."""

import jax
from jaxtyping import Array
from ml_collections import ConfigDict

_STREAMS = ("init", "train", "validate", "score", "show")


def of(config: ConfigDict, stream: str) -> Array:
    return jax.random.fold_in(jax.random.key(config.seed), _STREAMS.index(stream))
