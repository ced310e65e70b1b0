import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jax_anomaly as ja
from jax_anomaly import diffusion, noise

KEY = jax.random.key(0)
SCHEDULE = diffusion.linear_schedule()
BETA = np.linspace(1e-4, 0.02, 1000)
ALPHA_BAR = np.cumprod(1 - BETA)
IMAGES = np.random.default_rng(0).uniform(-0.9, 0.9, (3, 8, 8, 1)).astype(np.float32)


def oracle(x, t):
    """The exact noise, given that the image was IMAGES."""
    signal, rest = (jnp.float32(a)[t, None, None, None] for a in (ALPHA_BAR, 1 - ALPHA_BAR))
    return (x - jnp.sqrt(signal) * IMAGES) / jnp.sqrt(rest)


def toy(x, t):
    return jnp.tanh(x) * (t / 100)[:, None, None, None]


def test_schedules():
    np.testing.assert_allclose(SCHEDULE.beta, BETA, rtol=1e-6)
    f = np.cos((np.arange(1001) / 1000 + 0.008) / 1.008 * np.pi / 2) ** 2
    cosine = diffusion.cosine_schedule()
    np.testing.assert_allclose(cosine.alpha_bar[:-1], f[1:-1] / f[0], rtol=1e-5)
    assert cosine.beta.max() == pytest.approx(0.999)


@pytest.mark.parametrize("steps", [None, 7, 1, 500])
def test_an_exact_denoiser_recovers_the_image(steps):
    result = diffusion.reconstruct(KEY, oracle, IMAGES, SCHEDULE, noise.gaussian, 250, steps)
    np.testing.assert_allclose(result, IMAGES, atol=1e-4)


def test_the_chain_follows_the_papers_formulas():
    forward, reverse = jax.random.split(KEY)
    x = ALPHA_BAR[11] ** 0.5 * IMAGES
    x = by_step = x + (1 - ALPHA_BAR[11]) ** 0.5 * np.array(noise.gaussian(forward, x.shape))
    for t in reversed(range(12)):
        key = jax.random.fold_in(reverse, t)
        now, before = ALPHA_BAR[t], ALPHA_BAR[t - 1] if t else 1
        image = np.clip((x - (1 - now) ** 0.5 * np.tanh(x) * t / 100) / now**0.5, -1, 1)
        x = (BETA[t] * before**0.5 * image + (1 - before) * (1 - BETA[t]) ** 0.5 * x) / (1 - now)
        x += (t > 0) * BETA[t] ** 0.5 * np.array(noise.gaussian(key, x.shape))
        by_step = diffusion.step(key, toy, by_step, SCHEDULE, noise.gaussian, t)
    looped = diffusion.reconstruct(KEY, toy, IMAGES, SCHEDULE, noise.gaussian, depth=12)
    np.testing.assert_allclose(looped, x, atol=1e-5)
    np.testing.assert_allclose(by_step, x, atol=1e-5)


def test_strides_are_even_and_one_pass_each():
    seen = []

    def spy(x, t):
        jax.debug.callback(lambda t: seen.append(int(t[0])), t, ordered=True)
        return x

    diffusion.reconstruct(KEY, spy, IMAGES, SCHEDULE, noise.gaussian, 200, 4).block_until_ready()
    assert seen == [199, 149, 99, 49]


@pytest.mark.parametrize(("depth", "steps"), [(0, None), (1001, None), (10, 0)])
def test_impossible_depths_are_refused(depth, steps):
    with pytest.raises(ValueError, match="must be"):
        diffusion.reconstruct(KEY, toy, IMAGES, SCHEDULE, noise.gaussian, depth, steps)


def test_losses_have_their_closed_forms():
    blank = jnp.zeros((64, 16, 16, 1))

    def loss(kind):
        args = (lambda x, t: 0 * x, blank, SCHEDULE, noise.gaussian, 800, kind)
        return float(diffusion.loss(KEY, *args).mean())

    assert loss("l2") == pytest.approx(1, abs=0.03)
    assert loss("l1") == pytest.approx(np.sqrt(2 / np.pi), abs=0.02)
    assert loss("hybrid") > loss("l2")
    assert diffusion.loss(KEY, oracle, IMAGES, SCHEDULE, noise.gaussian).max() < 1e-6


def test_the_bound_is_the_divergence_between_two_normals():
    t, error = 40, 0.3
    x = diffusion.add_noise(SCHEDULE, IMAGES / 2, 0 * IMAGES, t)
    ours = diffusion.variational_bound(SCHEDULE, IMAGES / 2, x, 0 * x + error, t)
    true = stats.norm(0, (BETA[t] * (1 - ALPHA_BAR[t - 1]) / (1 - ALPHA_BAR[t])) ** 0.5)
    model = stats.norm(
        BETA[t] * error / ((1 - BETA[t]) * (1 - ALPHA_BAR[t])) ** 0.5, BETA[t] ** 0.5
    )
    grid = np.linspace(-0.3, 0.3, 6001)
    np.testing.assert_allclose(ours, stats.entropy(true.pdf(grid), model.pdf(grid), 2), rtol=5e-3)


def test_pmap_sampler_takes_any_number_of_images_and_compiles_once():
    traces = []

    def apply_fn(params, x, t):
        traces.append(1)
        return params * toy(x, t)

    sampler = ja.pmap_sampler(apply_fn, SCHEDULE, noise.gaussian, batch_size=2)
    together = sampler(KEY, np.float32(1), IMAGES, depth=30, steps=3)
    alone = diffusion.reconstruct(KEY, toy, IMAGES[2:], SCHEDULE, noise.gaussian, 30, 3)
    np.testing.assert_allclose(together[2:], alone, atol=1e-6)
    assert sampler(KEY, np.float32(2), IMAGES[:1], depth=9).shape == (1, 8, 8, 1)
    assert sampler(KEY, np.float32(2), IMAGES[:0]).shape == (0, 8, 8, 1)
    assert len(traces) == 1
