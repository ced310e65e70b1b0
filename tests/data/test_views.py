import numpy as np
import pytest

from jax_anomaly.data import views


@pytest.mark.parametrize("seed", range(10))
def test_blending_tiles_gives_back_the_image(seed):
    rng = np.random.default_rng(seed)
    image = rng.random((2, *rng.integers(16, 70, 2), 3), np.float32)
    mosaic = views.Mosaic(image.shape, 16)
    for window in views.windows(image.shape, 16):
        mosaic.add(window, image[window])
    np.testing.assert_allclose(mosaic.values, image, atol=1e-6)


def test_tiles_that_disagree_leave_no_seam():
    mosaic = views.Mosaic((1, 64, 500, 1), 64)
    for index, window in enumerate(views.windows((1, 64, 500), 64)):
        mosaic.add(window, np.full((64, 64, 1), index % 2, np.float32))
    assert np.abs(np.diff(mosaic.values, axis=2)).max() < 0.06
