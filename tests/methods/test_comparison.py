import numpy as np
import pytest
from scipy import ndimage

import jax_anomaly as ja
from jax_anomaly import residuals
from jax_anomaly.data import synthetic
from jax_anomaly.methods import comparison


def washers(rng, count):
    return np.stack([synthetic.washer(rng, "good", 64)[0] for _ in range(count)])


def test_one_default_finds_a_small_spot_and_an_image_that_is_odd_all_over(tmp_path):
    rng = np.random.default_rng(0)
    ja.train(washers(rng, 160), tmp_path, "pca")
    model, good = ja.load(tmp_path), washers(rng, 40)
    spotted = good.copy()
    for image, angle in zip(spotted, rng.uniform(0, 7, 40), strict=True):
        y, x = (31 + 16 * np.array([np.sin(angle), np.cos(angle)])).astype(int)
        image[y : y + 3, x : x + 3] -= 70
    grainy = (good + rng.normal(0, 25, good.shape)).clip(0, 255).astype(np.uint8)
    assert model.predict(spotted).anomalous.mean() >= 0.95
    assert model.predict(grainy).anomalous.mean() >= 0.95
    assert model.predict(good).anomalous.mean() <= 0.15


def test_examples_and_fixed_thresholds_keep_the_yardstick_of_the_calibration(tmp_path):
    rng = np.random.default_rng(0)
    ja.train(washers(rng, 30), tmp_path, "pca")
    bad = synthetic.washer(rng, "rust", 64)[0]
    model = ja.update(tmp_path, bad=[bad])
    assert model.known.bad == pytest.approx(model.predict(bad).score)
    fixed = ja.load(tmp_path, {"threshold.value": 0.1})
    assert fixed.predict(bad).score == model.predict(bad).score


def test_contrast_equals_scipy():
    images, rebuilt = np.random.default_rng(0).uniform(-1, 1, (2, 2, 20, 24, 3)).astype("f")
    near = {"axes": (1, 2), "mode": "nearest"}
    low, high = (fn(rebuilt, 3, **near) for fn in (ndimage.minimum_filter, ndimage.maximum_filter))
    spots = ndimage.gaussian_filter(images - images.clip(low, high), 1, **near)
    slopes = [ndimage.correlate1d(images, [-0.5, 0, 0.5], axis, mode="nearest") for axis in (1, 2)]
    clutter = ndimage.gaussian_filter(np.square(slopes).sum(0).mean(-1), 4, **near)
    expected = np.sqrt((spots**2).mean(-1)) / (np.sqrt(clutter) + 0.05)
    np.testing.assert_allclose(comparison.contrast(images, rebuilt), expected, atol=1e-5)


def test_an_edge_may_be_one_pixel_out_of_place_but_not_two():
    edge = np.float32(np.indices((1, 64, 64, 1))[2] > 3)
    assert not residuals.nearest(np.roll(edge, 1, 2)[:, :, 2:], edge[:, :, 2:]).any()
    assert residuals.nearest(np.roll(edge, 2, 2)[:, :, 2:], edge[:, :, 2:]).sum() == 64
