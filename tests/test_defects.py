import jax
import numpy as np
import pytest

from jax_anomaly import defects, noise

KEY = jax.random.key(0)
corrupt = jax.jit(defects.corrupt, static_argnames="on_object")


@pytest.mark.parametrize("shape", [(64, 37, 50, 3), (64, 16, 16, 1)])
def test_nothing_changes_outside_the_mask_at_any_size(shape):
    images = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    textures = jax.jit(defects.generated_textures, static_argnums=1)(KEY, (4, *shape[1:]))
    corrupted, masks = map(np.asarray, corrupt(KEY, images, textures, own_share=0.3))
    np.testing.assert_array_equal(corrupted[~masks], images[~masks])
    assert (corrupted != images).any(-1)[masks].mean() > 0.99
    assert np.abs(corrupted).max() <= 1
    assert 0.25 < masks.any((1, 2)).mean() < 0.6


def test_defects_can_be_kept_on_the_object():
    disc = np.hypot(*np.ogrid[-16:16, -16:16]) < 9
    images = np.tile(np.where(disc, -0.5, 1).astype(np.float32)[..., None], (32, 1, 1, 1))
    masks = np.asarray(corrupt(KEY, images, 0 * images, clean_share=0.0, on_object=True)[1])
    assert masks[:, disc].any()
    assert not masks[:, ~disc].any()


def test_perlin_noise_has_zeros_and_unit_slopes_on_the_lattice():
    x, y = np.mgrid[-9:9, -9:9].astype(np.float32)
    seed = jax.numpy.uint32(5)
    assert not noise.perlin(seed, x, y).any()
    slopes = jax.grad(lambda x, y: noise.perlin(seed, x, y).sum(), (0, 1))(x, y)
    np.testing.assert_allclose(np.hypot(*slopes), 2**0.5, rtol=1e-5)
    assert np.abs(np.mean(slopes)) < 0.15
