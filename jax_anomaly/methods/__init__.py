"""The registry of methods."""

import importlib

from jax_anomaly.errors import UserError
from jax_anomaly.methods.record import Method

# Each module has a `METHOD`, and is imported only when it is used.
REGISTRY: dict[str, str | Method] = {
    name: f"jax_anomaly.methods.{name}"
    for name in ("anoddpm", "draem", "features", "alocc", "fanogan", "pca", "ppca", "vae", "rdae")
}
BINNING = "noise2noise"  # it trains as the others do, but finds no anomalies


def get(name: str) -> Method:
    if name not in (*REGISTRY, BINNING):
        raise UserError(f"there is no method {name!r}: choose from {', '.join(REGISTRY)}")
    entry = REGISTRY.get(name, f"jax_anomaly.methods.{BINNING}")
    return importlib.import_module(entry).METHOD if isinstance(entry, str) else entry
