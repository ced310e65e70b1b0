"""The paper's baseline on brain MRI: the same recipe with Gaussian noise. It needs a GPU or TPU.

jax-anomaly train DATA --workdir runs/mri_gaussian --config configs/anoddpm_mri_gaussian.py
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"preset": "paper", "data": {"channels": 1}, "noise": {"kind": "gaussian"}})
