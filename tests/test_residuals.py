import numpy as np
import pytest

from jax_anomaly import residuals

IMAGES, REBUILT = (
    np.array([0.5, -0.5]).reshape(1, 1, 2, 1),
    np.array([0.2, 0.0]).reshape(1, 1, 2, 1),
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("squared", [0.09, 0.25]),
        ("absolute", [0.3, 0.5]),
        ("brighter", [0.3, 0]),
        ("darker", [0, 0.5]),
    ],
)
def test_values(name, expected):
    assert np.ravel(residuals.BY_NAME[name](IMAGES, REBUILT)) == pytest.approx(expected)


def test_ssim_sees_lost_texture_where_the_mean_is_kept():
    texture = np.random.default_rng(0).uniform(-0.3, 0.3, (1, 32, 32, 1)).astype(np.float32)
    flattened = np.where(np.arange(32)[None, None, :, None] < 16, texture, 0)
    result = np.asarray(residuals.ssim(flattened, texture))[0]
    assert result[:, :10].max() < 1e-3 < 0.3 < result[:, 22:].min()
