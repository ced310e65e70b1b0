"""The paper's recipe on MVTec AD leather: 256² colour crops. It needs a GPU or TPU.

jax-anomaly train mvtec/leather --workdir runs/leather --config configs/anoddpm_leather.py
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"preset": "paper", "data": {"channels": 3, "tile": True}})
