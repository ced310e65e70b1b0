"""What the loop and the evaluator rely on, for every method in the registry."""

from functools import partial

import jax
import numpy as np
import pytest

from jax_anomaly import methods
from jax_anomaly.workflows import settings

pytestmark = pytest.mark.parametrize("name", methods.REGISTRY)
KEY = jax.random.key(0)


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_defaults_obey_their_own_rules(name, preset):
    config = settings.resolve({"method": name, "preset": preset})
    assert settings.resolve(config).to_dict() == config.to_dict()


def test_it_learns_and_scores_each_image_on_its_own(name, tiny, tiny_draem):
    config = settings.resolve({"anoddpm": tiny, "draem": tiny_draem}[name])
    method, size = methods.get(name), config.data.size
    init, step, validate, score = (
        jax.jit(partial(lambda fn, key, *args: fn(key, config, *args), fn))
        for fn in (method.init, method.step, method.validate, method.score)
    )
    ramp = np.linspace(-0.5, 0.5, size, dtype=np.float32)[None, :, None, None]
    images = ramp + np.random.default_rng(0).normal(0, 0.02, (8, size, size, 1)).astype("f")

    state = first = init(KEY, images)
    for index in range(40):
        state, losses = step(jax.random.key(index), state, images)
    assert state.step == 40
    assert np.isfinite(losses["loss"])
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)
    before, after = (validate(KEY, s.weights, images) for s in (first, state))
    assert after.shape == (8,)
    assert after.mean() < before.mean()

    scores, reversed_scores = (score(KEY, state.weights, x) for x in (images, images[::-1]))
    assert scores.maps.shape == images.shape[:3]
    assert scores.reconstructions.shape == images.shape
    np.testing.assert_allclose(scores.maps, reversed_scores.maps[::-1], atol=1e-6)
