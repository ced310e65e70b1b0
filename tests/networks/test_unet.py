import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_anomaly.networks.layers import GroupNorm
from jax_anomaly.networks.unet import UNet

KEY = jax.random.key(0)


def test_group_norm_matches_flax():
    x = 3 + 2 * jax.random.normal(KEY, (2, 5, 7, 64))
    params = {"params": dict(zip(("scale", "bias"), jax.random.normal(KEY, (2, 64)), strict=True))}
    expected = nn.GroupNorm(32, epsilon=1e-5).apply(params, x)
    np.testing.assert_allclose(GroupNorm().apply(params, x), expected, atol=1e-4)


def test_bfloat16_computes_nearly_the_same_from_float32_weights():
    x, t = jax.random.normal(KEY, (2, 8, 12, 3)), jnp.array([3, 500])
    full, half = (UNet(16, (1, 2), fold=2, dtype=d) for d in (jnp.float32, jnp.bfloat16))
    shapes = jax.eval_shape(half.init, KEY, x, t)
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} == {np.dtype("float32")}
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda s: rng.normal(0, 0.1, s.shape).astype(np.float32), shapes)
    exact, rough = (jax.jit(network.apply)(params, x, t) for network in (full, half))
    assert rough.dtype == jnp.float32
    assert 0 < np.abs(rough - exact).max() < 0.05 * np.abs(exact).max()


def test_a_size_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match="divide by 4"):
        UNet().init(KEY, jnp.zeros((1, 10, 8, 1)), jnp.zeros(1))
