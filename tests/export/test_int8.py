import shutil
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest

import jax_anomaly as ja
from jax_anomaly.data import synthetic
from jax_anomaly.export import quantisation
from jax_anomaly.export.translator.lowering import translate
from jax_anomaly.tools.export import export
from tests.export import runtimes

RUNS = Path(__file__).parents[1] / "formats" / "2"


def test_a_product_keeps_its_small_channels_beside_a_very_large_one():
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=(2, 64, 32)).astype("f"), rng.normal(size=(32, 512)).astype("f")
    x[..., 0], matrix[0] = 500 * x[..., 0], matrix[0] / 500
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    model = translate(lambda x: [x @ matrix], {"x": like}, ["y"])
    plan = quantisation.planned(
        model, lambda m: [runtimes.in_onnx_runtime(m.SerializeToString())(x)]
    )
    content = quantisation.quantised(model, plan).SerializeToString()
    assert len(content) < 0.4 * model.ByteSize()
    for runtime in runtimes.BOTH:
        assert 0 < (runtime(content)(x)[0] - x @ matrix).std() < 0.03 * (x @ matrix).std()


def calibrated_on_new_images(name, tmp_path):
    """A run whose verdict threshold is simply the highest of 19 normal scores, and their images."""
    rng = np.random.default_rng(1)
    normal = np.stack([synthetic.washer(rng, "good", 16)[0][..., :1] for _ in range(19)])
    np.save(tmp_path / "normal.npy", normal)
    plain = {"threshold": {"jitter": 0.0, "margin": 0.0, "trim": None, "robust": False}}
    run = shutil.copytree(RUNS / name, tmp_path / "run")
    return ja.calibrate(run, tmp_path / "normal.npy", plain), normal


def test_the_thresholds_come_from_the_quantised_model(tmp_path):
    model, normal = calibrated_on_new_images("features", tmp_path)
    export(model, tmp_path / "int8.onnx", (16, 16), int8=True)
    stored = onnx.load(tmp_path / "int8.onnx")
    onnx.checker.check_model(stored, full_check=True)
    threshold = next(float(e.value) for e in stored.metadata_props if e.key == "verdict_threshold")
    scores = runtimes.in_onnx_runtime(stored.SerializeToString())(normal)[0]
    assert abs(threshold - scores.max()) < 0.2 * abs(threshold - model.thresholds.verdict)
    assert np.corrcoef(scores, model.predict(normal).score)[0, 1] > 0.9
    in_openvino = runtimes.in_openvino(stored.SerializeToString())(normal)[0]
    np.testing.assert_allclose(in_openvino, scores, atol=0.05 * np.ptp(scores))


def test_a_run_that_it_would_not_speed_up_is_refused(tmp_path):
    with pytest.raises(ja.UserError, match="leave out --int8"):
        export(
            calibrated_on_new_images("pca", tmp_path)[0],
            tmp_path / "int8.onnx",
            (16, 16),
            int8=True,
        )
