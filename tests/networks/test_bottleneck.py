import jax
import numpy as np
import pytest

from jax_anomaly.networks.bottleneck import Decoder, Encoder

KEY = jax.random.key(0)


def test_the_encoder_starts_with_a_4x4_convolution_of_stride_2():
    x, encoder = jax.random.normal(KEY, (2, 8, 6, 3)), Encoder((5,), (), 1)
    variables = encoder.init(KEY, x)
    kernel = variables["params"]["Dense_0"]["kernel"].reshape(2, 2, 2, 2, 3, 5)
    kernel, layout = kernel.swapaxes(1, 2).reshape(4, 4, 3, 5), ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=layout)
    features = encoder.apply(variables, x)[1]
    np.testing.assert_allclose(features, jax.nn.leaky_relu(expected, 0.2).reshape(2, -1), atol=1e-5)


@pytest.mark.parametrize("shape", [(28, 28, 1), (13, 13, 3), (4, 4, 1)])
def test_any_size_goes_in_and_comes_out(shape):
    def through(x):
        (codes, _), _ = Encoder((2, 2, 2), (3,), 5).init_with_output(KEY, x)
        return Decoder((2, 2, 2), (3,), shape).init_with_output(KEY, codes)[0]

    assert jax.eval_shape(through, np.zeros((2, *shape), "f")).shape == (2, *shape)
