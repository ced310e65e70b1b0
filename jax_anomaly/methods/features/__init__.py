"""Each patch's pretrained features against those of normal patches.

After PatchCore (Roth et al. 2022) and AnomalyDINO (Damm et al. 2025). `model.compare` chooses
between AnomalyDINO's distance to the nearest patch, in `cosine`, and ours, in `residual`.
"""

from types import ModuleType

import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly.config import imports, rules
from jax_anomaly.errors import UserError
from jax_anomaly.methods import comparison
from jax_anomaly.methods.features import backbones, cosine, examples, residual
from jax_anomaly.methods.record import Canvas, Images, Method, Scores, TrainingSet, Weights
from jax_anomaly.networks import dinov2, resnet


def defaults(preset: str) -> ConfigDict:
    config = ConfigDict(type_safe=False)
    config.data = {"size": None}
    config.model = {
        "compare": "residual",
        "weights": backbones.VIT,
        "blocks": (3, 5, 7, 9),
        "cnn": "auto",
        "extractor": None,
        "bank": 16384,
        "tiles": 256,
        "dtype": "float32",
    }
    config.train = {"batch_size": 2}
    config.score = {"bilateral": 2.5, "edge": 0.1}
    config.threshold = {"jitter": 0.02, "margin": 0.15, "trim": 2.5, "robust": True}
    config.mask = {"peak_share": 0.65, "wide_share": 0.45, "min_peak": 1.1}
    if preset == "paper":
        config.data.size = 448
        config.model.update(compare="cosine", cnn=None, blocks=(12,), bank=2**18, dtype="bfloat16")
    return config


RULES = {
    "model.compare": rules.one_of("residual", "cosine"),
    "model.weights": rules.optional(rules.TEXT),
    "model.extractor": rules.optional(imports.RULE),
    "model.cnn": rules.optional(rules.TEXT),
    "model.dtype": rules.DTYPE,
    "model.bank": rules.whole(16, 2**22),
    "model.tiles": rules.whole(2, 4096),
    **{key: comparison.RULES[key] for key in ("score.bilateral", "score.edge")},
}


def canvas(config: ConfigDict) -> Canvas:
    if backbones.cnn_of(config):
        return Canvas(448, resnet.STRIDE, enlarged=384, least_zoom=0.4)
    if config.model.extractor:
        return Canvas(256, 32, enlarged=256, least_zoom=0.25)
    return Canvas(280, dinov2.PATCH, enlarged=280, least_zoom=0.25)


def check(config: ConfigDict) -> None:
    model, cnn = config.model, backbones.cnn_of(config)
    if model.compare == "cosine" and (model.extractor or not model.weights):
        raise UserError("model.compare=cosine is for DINOv2 alone: set model.compare=residual")
    if not (model.weights or model.extractor or cnn):
        raise UserError("features has no network: set model.weights, model.cnn or model.extractor")
    if not (cnn or model.extractor):
        rules.require_size(config.data.size, dinov2.PATCH)


def fit(key: Array, config: ConfigDict, tiles: TrainingSet) -> Weights:
    return _way(config).fit(key, config, tiles)


def score(
    key: Array, config: ConfigDict, weights: Weights, images: Images, excluded: Array | None = None
) -> Scores:
    return _way(config).score(config, weights, images, excluded)


def extend(key: Array, config: ConfigDict, weights: Weights, *tiles: np.ndarray) -> Weights:
    extend_fn = cosine.extend if config.model.compare == "cosine" else examples.extend
    return extend_fn(key, config, weights, *tiles)


def left_out(weights: Weights) -> np.ndarray:
    return np.asarray(weights.get("left_out", ()), bool)


def _way(config: ConfigDict) -> ModuleType:
    return cosine if config.model.compare == "cosine" else residual


METHOD = Method(
    defaults=defaults,
    rules=RULES,
    check=check,
    canvas=canvas,
    fit=fit,
    score=score,
    takes=("excluded",),
    extend=extend,
    left_out=left_out,
    reconstructs=False,
)
