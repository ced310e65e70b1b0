import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA

import jax_anomaly as ja
from jax_anomaly.data.preprocess import digest, quantised
from jax_anomaly.methods import pca


def low_rank(count, side, seed=0):
    """8-bit images near a five-dimensional plane, far from mid grey."""
    rng = np.random.default_rng(seed)
    codes, axes = rng.normal(size=(count, 5)) * [9, 7, 5, 3, 2], rng.normal(size=(5, side * side))
    pixels = 180 + codes @ axes + rng.normal(size=(count, side * side))
    return pixels.round().clip(0, 255).astype(np.uint8).reshape(count, side, side)


def fitted(images, workdir, method="pca", **changes):
    """The model, and the images that it was trained on, as rows in [-1, 1]."""
    overrides = {"model.latent": 4, "train.batch_size": 32, "score.bilateral": 0} | changes
    model = ja.train(images, workdir, method, overrides=overrides)
    levels = quantised(
        model.detector.input_format, model.samples(images[..., None]), lambda x, *_: x
    )
    trained_on = np.isin(
        np.uint64([digest(image) for image in levels]), model.detector.statistics.train
    )
    return model, rows(images)[trained_on]


def rows(images):
    return images.reshape(len(images), -1) / 127.5 - 1


@pytest.mark.parametrize("side", [7, 48], ids=["covariance", "subspace iteration"])
def test_pca_equals_scikit_learn(side, tmp_path):
    images = low_rank(130, side)
    model, seen = fitted(images[:120], tmp_path, **{"score.by": "error"})
    reference, new = PCA(4, svd_solver="full").fit(seen), images[120:]
    codes = reference.transform(rows(new))
    np.testing.assert_allclose(model.encode(new), codes, atol=2e-3)
    rebuilt = reference.inverse_transform(codes)
    np.testing.assert_allclose(model.decode(codes).reshape(10, -1), rebuilt.clip(-1, 1), atol=1e-3)
    errors = ((rows(new) - rebuilt) ** 2).mean(1)
    np.testing.assert_allclose(model.predict(new).score, errors, rtol=2e-3)


def test_ppca_has_the_likelihood_and_posterior_of_its_gaussian(tmp_path):
    images = low_rank(130, 6)
    model, seen = fitted(images[:120], tmp_path, "ppca", **{"score.by": "likelihood"})
    reference, new = PCA(4).fit(seen), rows(images[120:])
    shrink = (len(seen) - 1) / len(seen)  # scikit-learn's is unbiased, and ours the most likely
    covariance = shrink * reference.get_covariance()
    expected = -stats.multivariate_normal(reference.mean_, covariance).logpdf(new)
    np.testing.assert_allclose(model.predict(images[120:]).score, expected, atol=0.05)

    spread = np.sqrt(shrink * (reference.explained_variance_ - reference.noise_variance_))
    w = reference.components_.T * spread
    posterior = (new - reference.mean_) @ np.linalg.solve(covariance, w)
    np.testing.assert_allclose(model.encode(images[120:]), posterior, atol=2e-3)
    decoded = model.decode(posterior).reshape(10, -1)
    np.testing.assert_allclose(decoded, (posterior @ w.T + reference.mean_).clip(-1, 1), atol=1e-3)


def test_large_images_get_no_matrix_of_pixels_by_pixels(tmp_path, monkeypatch):
    shapes, add = set(), pca._add

    def watched(*args):
        sums = add(*args)
        shapes.add(sums[2].shape)
        return sums

    monkeypatch.setattr(pca, "_add", watched)
    fitted(low_rank(12, 128), tmp_path, **{"data.size": 128})
    assert shapes == {(128 * 128, 40)}


@pytest.mark.parametrize("method", ["pca", "ppca"])
def test_identical_images_leave_no_arbitrary_axis(method, tmp_path):
    images = np.full((9, 7, 7), 90, np.uint8)
    model, _ = fitted(images, tmp_path, method)
    marked = images[0].copy()
    marked[np.unravel_index(range(0, 49, 6), (7, 7))] = 200
    assert model.predict([images[0], marked]).anomalous.tolist() == [False, True]
    np.testing.assert_allclose(model.predict(marked)[0].reconstruction, 90 / 127.5 - 1, atol=1e-4)


def test_temperature_scales_the_samples_around_the_mean(cli, tmp_path):
    from PIL import Image

    model, seen = fitted(low_rank(120, 6), tmp_path / "run", "ppca")

    def sampled(temperature):
        assert (
            cli("sample", model.run.path, "--out", tmp_path / "out", "--temperature", temperature)[
                0
            ]
            == 0
        )
        files = sorted((tmp_path / "out").glob("0*.png"))
        return rows(np.stack([np.asarray(Image.open(file))[..., 0] for file in files])) - seen.mean(
            0
        )

    assert np.abs(sampled(0)).max() < 0.005
    np.testing.assert_allclose(sampled(0.5), sampled(1) / 2, atol=0.01)
    assert sampled(1).std() == pytest.approx((seen - seen.mean(0)).std(), rel=0.35)
    assert (
        "from 0 to 100" in cli("sample", model.run.path, "--out", tmp_path, "--temperature=nan")[2]
    )
    with pytest.raises(ja.UserError, match=r"\(n, 4\)"):
        model.decode(np.zeros((2, 3)))
