"""The robust deep autoencoder with the paper's network, 784-400-200, on a set that is not clean.

jax-anomaly train fours_and_others.npy --workdir runs/rdae --config configs/mnist_rdae.py

`python -m benchmarks.mnist rdae` makes the paper's set, and runs this beside the defaults.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"method": "rdae", "model": {"hidden": (400,), "latent": 200}})
