"""All ten digits in two dimensions. With `--method pca` or `ppca` it gives the linear ones.

jax-anomaly train mnist.npz --workdir runs/vae --config configs/mnist_embedding.py

`python -m benchmarks.mnist embedding` runs all three.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"method": "vae", "model": {"latent": 2}})
