import io

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data, transform

from jax_anomaly.binning import binner, blocks, correlation, noise2noise

KEY = jax.random.key(0)


def views(image, factor, pairs="diagonal"):
    found = blocks.Blocks.of(image, factor)
    folded = found.values.reshape(1, *found.values.shape[:2], -1)
    halves = noise2noise.halves(KEY, binner.resolve({"data.pairs": pairs}).data, folded)
    return [np.asarray(half[0]) * (found.unit or 1) + found.mean for half in halves]


@pytest.mark.parametrize("factor", [2, 4])
@pytest.mark.parametrize("channels", [1, 3])
def test_both_views_of_a_ramp_are_its_value_at_the_centre_of_the_block(factor, channels):
    def ramp(y, x):
        return np.dstack([(3 + c) * y - (7 - 2 * c) * x for c in range(channels)]).astype("f")

    centres = np.indices((17 // factor, 22 // factor)) * factor + (factor - 1) / 2
    for view in views(ramp(*np.indices((17, 22))), factor):
        np.testing.assert_allclose(view, ramp(*centres), atol=1e-4)


def test_random_views_share_a_centre_on_average_and_no_pixel():
    ramp = np.indices((200, 200)).sum(0)[..., None].astype("f")
    first, second = views(ramp, 2, "random")
    np.testing.assert_allclose(
        (first + second) / 2, transform.downscale_local_mean(ramp, (2, 2, 1)), atol=1e-3
    )
    assert abs((first - second).mean()) < 0.03 < (first - second).std()


@pytest.mark.parametrize("pairs", ["diagonal", "random"])
@pytest.mark.parametrize("lean", [0.5, 1])
def test_the_noise_of_the_input_says_nothing_of_the_targets(pairs, lean):
    noise = np.random.default_rng(0).poisson(3, (300, 300, 3)).astype("f")
    given, target = noise2noise.pair(*views(noise, 2, pairs), lean)
    assert abs(np.corrcoef(given.ravel(), target.ravel())[0, 1]) < 0.015


@pytest.mark.parametrize(("rate", "dtype"), [(0.05, "u1"), (2.3, "u2"), (250, "u1"), (-3.4, "i2")])
def test_rounding_and_clipping_keep_the_mean(rate, dtype):
    rng = np.random.default_rng(0)
    image = (np.sign(rate) * rng.poisson(abs(rate), (128, 128, 1)).clip(0, 255)).astype(dtype)
    found = blocks.Blocks.of(image, 2)
    for spread in (0.01, 1):
        result = found.restored(spread * rng.normal(size=(64, 64, 1)), image.dtype)
        assert result.dtype == dtype
        assert result.mean() == pytest.approx(image.mean(), rel=0.003)


def test_correlated_noise_is_told_from_white_noise():
    rng, clean = np.random.default_rng(0), data.astronaut()[:256, :256].astype(float)
    white = clean + rng.normal(0, 15, clean.shape)
    Image.fromarray(white.clip(0, 255).astype("u1")).save(
        stream := io.BytesIO(), "JPEG", quality=85
    )
    mosaic = np.zeros_like(white)
    for c, y, x in [(0, 0, 0), (1, 0, 1), (1, 1, 0), (2, 1, 1)]:
        mosaic[y::2, x::2, c] = white[y::2, x::2, c] * (2 if c == 1 else 4)
    demosaiced = ndimage.convolve(mosaic, np.outer([1, 2, 1], [1, 2, 1])[..., None] / 16)
    for image in (white, white[..., :1], rng.poisson(clean / 10), np.zeros_like(clean)):
        assert not blocks.looks_correlated(image)
    for image in (np.asarray(Image.open(stream)), demosaiced, demosaiced[..., 1:2]):
        assert blocks.looks_correlated(image)


def test_the_halves_of_a_grey_image_stay_grey():
    """Different halves in its three channels would give away the target."""
    grey = np.random.default_rng(0).normal(size=(20, 20, 1)).repeat(3, -1)
    assert not any(np.ptp(view, -1).any() for view in views(grey, 2))


@pytest.mark.parametrize(("sigma", "channels"), [(0.6, 1), (1.0, 1), (1.0, 3)])
def test_synthetic_noise_has_the_covariance_of_the_binned_images(sigma, channels):
    rng, (y, x) = np.random.default_rng(0), np.indices((512, 512))
    mix = np.tril(np.ones((channels, channels)))
    noise = ndimage.gaussian_filter(rng.normal(size=(512, 512, channels)) @ mix, sigma, axes=(0, 1))
    image = noise + (np.sin(y / 40) + 5 * (x > 200))[..., None]
    found = tuple(correlation.measure([blocks.Blocks.of(image, 2).values]).ravel().tolist())
    prepared, config = (
        blocks.Blocks.of(image, 2, found),
        binner.resolve({"data.correlation": found}),
    )
    a, b = noise2noise.halves(KEY, config.data, prepared.values.reshape(1, 256, 256, -1))

    def covariance(values):  # of the channels of a pixel and of its two neighbours
        near = np.dstack([values[:-1, :-1], values[1:, :-1], values[:-1, 1:]])
        return np.cov(near.reshape(-1, 3 * channels).T)

    ours, true = (
        covariance(np.array(a - b)[0] / 2 * prepared.unit),
        covariance(blocks.mean_binned(noise, 2)),
    )
    scale = ours[0, 0] / true[0, 0]
    assert 0.7 < scale < 1.1  # it errs on the low side, which is safe
    np.testing.assert_allclose(ours / scale, true, atol=0.12 * true.max())


@pytest.mark.parametrize("deviation", [0, 2, 10, 30])
def test_detail_and_white_noise_are_not_taken_for_correlated_noise(deviation):
    rng = np.random.default_rng(0)
    for clean in (data.astronaut(), data.camera()[..., None], data.grass()[..., None]):
        image = clean + rng.normal(0, deviation, clean.shape)
        assert correlation.measure([blocks.Blocks.of(image, 2).values]) is None


def test_restraint_keeps_a_right_answer_and_undoes_changes_beyond_the_noise():
    rng, clean = np.random.default_rng(0), blocks.mean_binned(data.camera()[..., None] / 1, 2)
    truth = blocks.mean_binned(clean, 2)

    def errors(noisy, answer):
        found = blocks.Blocks.of(noisy, 2)
        kept = found.restrained(((answer - found.mean) / found.unit).astype("f"))
        return [np.std(x * found.unit + found.mean - truth) for x in (kept, found.plain())]

    for noisy in (clean + rng.normal(0, 30, clean.shape), 10.0 * rng.poisson(clean / 10)):
        ours, mean = errors(noisy, truth)
        assert ours < 0.2 * mean
    ours, mean = errors(clean + rng.normal(0, 1, clean.shape), ndimage.gaussian_filter(truth, 1))
    assert ours < 1.15 * mean


@pytest.mark.parametrize(("rate", "lean"), [(0.5, 1), (10, 0.6), (2000, 0.4)])
def test_the_lower_the_counts_the_nearer_the_plain_halves(rate, lean):
    found = blocks.Blocks.of(np.random.default_rng(0).poisson(rate, (800, 800, 1)), 2)
    chosen = noise2noise.suited(binner.resolve({}), 10**6, found.ties(), found.skew())
    assert (chosen["data.lean"], chosen["data.slopes"]) == (lean, rate > 100)
    assert found.skew() == pytest.approx(rate**-0.5, rel=0.25, abs=0.02)
