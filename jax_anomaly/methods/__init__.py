"""The registry of methods."""

import importlib

from jax_anomaly.errors import UserError
from jax_anomaly.methods.record import Method

# Each module has a `METHOD`, and is imported only when it is used.
REGISTRY: dict[str, str | Method] = {
    "anoddpm": "jax_anomaly.methods.anoddpm",
    "draem": "jax_anomaly.methods.draem",
}


def get(name: str) -> Method:
    if name not in REGISTRY:
        raise UserError(f"there is no method {name!r}: choose from {', '.join(REGISTRY)}")
    entry = REGISTRY[name]
    return importlib.import_module(entry).METHOD if isinstance(entry, str) else entry
