"""ALOCC's one-class protocol: one digit is normal, and the other nine are outliers.

jax-anomaly train mnist.npz --workdir runs/alocc --config configs/mnist_alocc.py

`python -m benchmarks.mnist alocc` takes each digit in turn.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"method": "alocc", "data": {"normal_label": 1}})
