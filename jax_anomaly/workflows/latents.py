"""A run's codes: encoding, decoding, and the two-dimensional embedding of its report."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_anomaly.data import views
from jax_anomaly.data.samples import Sample
from jax_anomaly.errors import UserError
from jax_anomaly.methods.record import Latent
from jax_anomaly.workflows import sharding

if TYPE_CHECKING:
    from jax_anomaly.workflows.model import Model


def squares(input_format: views.InputFormat, samples: Sequence[Sample]) -> Iterator[np.ndarray]:
    for sample in samples:
        images = input_format.prepare(sample.read(), sample.name)
        yield from (images[window] for window in views.windows(images.shape, input_format.size))


def encode(model: "Model", images: Iterable[np.ndarray]) -> np.ndarray:
    return np.array(_each(model, _latent(model).encode, images))


def decode(model: "Model", codes: Any) -> np.ndarray:
    codes, width = np.atleast_2d(np.asarray(codes, np.float32)), dimensions(model)
    if codes.shape[1:] != (width,) or not np.isfinite(codes).all():
        raise UserError(f"codes must be finite numbers of shape (n, {width}), not {codes.shape}")
    return np.clip(_each(model, _latent(model).decode, codes, model.input_format.shape), -1, 1)


def split(model: "Model", images: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    if not model.method.robust:
        raise UserError(f"{model.run.path} is a {model.config.method} run, which has no L and S")
    parts = np.reshape(
        _each(model, model.method.robust.split, images), (-1, 2, *model.input_format.shape)
    )
    return parts[:, 0], parts[:, 1]


@lru_cache(maxsize=4)
def dimensions(model: "Model") -> int:
    blank, encode = np.zeros((1, *model.input_format.shape), np.float32), _latent(model).encode
    return jax.eval_shape(lambda *args: encode(model.config, *args), model.params, blank).shape[1]


def in_two_dimensions(codes: np.ndarray) -> np.ndarray:
    """Longer codes are projected on their first two principal axes."""
    if codes.shape[1] > 2:
        centred = codes - codes.mean(0)
        codes = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    return np.pad(codes, ((0, 0), (0, 2 - codes.shape[1])))


def _latent(model: "Model") -> Latent:
    if model.method.latent is None:
        raise UserError(f"{model.run.path} is a {model.config.method} run, which has no codes")
    return model.method.latent


def _each(model: "Model", fn: Any, items: Iterable[np.ndarray], *fixed: Any) -> list[Any]:
    return list(
        sharding.each_image(*_program(model, fn, fixed), items, model.config.score.batch_size)
    )


@lru_cache(maxsize=4)
def _program(model: "Model", fn: Any, fixed: tuple[Any, ...]) -> tuple[Any, Any]:
    mapped = sharding.over_devices(lambda weights, x: fn(model.config, weights, x, *fixed))
    return mapped, sharding.on_local_devices(model.params)
