import os
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_anomaly.workflows import traces


def test_a_program_is_traced_once_for_each_identity_and_shape(request):
    seen = []

    def result(factor, size=3):
        def scale(x):
            seen.append(factor)
            return x * factor

        identity = f"{request.node.name} {factor}"
        return float(jax.jit(lambda x: traces.call(scale, identity, x))(jnp.ones(size)).sum())

    assert [result(2), result(2), result(5), result(2, size=4)] == [6, 6, 15, 8]
    assert seen == [2, 5, 2]
    for path in Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "traces").iterdir():
        if path.stat().st_size < 5000:
            path.write_bytes(b"damaged")
    assert result(2) == 6
