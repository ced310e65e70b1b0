"""AnoDDPM on brain MRI as published: simplex noise at 256², 300,000 steps. It needs a GPU or TPU.

jax-anomaly train DATA --workdir runs/mri_simplex --config configs/anoddpm_mri_simplex.py
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"preset": "paper", "data": {"channels": 1}})
