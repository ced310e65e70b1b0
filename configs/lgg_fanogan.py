"""f-AnoGAN as AnoDDPM's baseline: the same images, at the same size, for about the same time.

jax-anomaly train DATA --workdir runs/fanogan --config configs/lgg_fanogan.py

`python -m benchmarks.anoddpm` puts it in the paper's table.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"method": "fanogan", "data": {"size": 64}})
