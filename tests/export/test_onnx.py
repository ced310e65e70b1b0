from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import jax_anomaly as ja
from jax_anomaly import methods
from jax_anomaly.data.intensity import Intensity
from jax_anomaly.export.translator import tracing
from jax_anomaly.tools.export import export
from tests.export import runtimes

FORMATS = Path(__file__).parents[1] / "formats"


def frames_of(folder, pattern):
    return np.stack([Image.open(path) for path in sorted(folder.glob(pattern))])


def exported(model, path, *options):
    export(model, path, *options)
    onnx.checker.check_model(path, full_check=True)
    return path.read_bytes()


def assert_as_predicted(content, model, frames, in_runtimes=runtimes.BOTH):
    wanted = model.predict(frames)
    for runtime in in_runtimes:
        score, anomalous, anomaly_map, mask = runtime(content)(frames)
        np.testing.assert_allclose(score, wanted.score, 1e-3, 1e-5)
        np.testing.assert_allclose(anomaly_map, wanted.anomaly_map, 1e-3, 1e-4)
        np.testing.assert_array_equal(anomalous, wanted.anomalous, strict=True)
        assert (mask != wanted.mask).sum() <= 0.02 * wanted.mask.sum()
    return wanted


def metadata_of(content):
    return {entry.key: entry.value for entry in onnx.load_from_string(content).metadata_props}


@pytest.mark.parametrize("stored", [*(f"2/{name}" for name in methods.REGISTRY), "1/features"])
def test_every_method_gives_what_predict_recorded_in_both_runtimes(stored, tmp_path):
    model, run = ja.load(FORMATS / stored), FORMATS / stored
    expected = np.load(run.parent / "expected.npz")
    # These runs are grey and the record is of colour images, whose grey is no whole number.
    frames = expected["images"] @ np.float32([[0.299], [0.587], [0.114]])
    floats = {"stored_type": "float32", "intensity": Intensity(0, 255, full_scale=1.0)}
    form = replace(model.detector.input_format, **floats)
    model = replace(model, detector=replace(model.detector, input_format=form))
    content = exported(model, tmp_path / "model.onnx", frames.shape[1:3])
    for runtime in runtimes.BOTH:
        *found, mask = runtime(content)(frames)
        for field, values in zip(("score", "anomalous", "anomaly_map"), found, strict=True):
            np.testing.assert_allclose(values, expected[f"{run.name}.{field}"], 2e-3, 1e-5)
        np.testing.assert_array_equal(mask.any((1, 2)), found[1])


def test_tiles_the_ignore_mask_and_smoothing_are_inside(washers, tiny_settings, tmp_path):
    hidden = np.zeros((32, 32), np.uint8)
    hidden[:, :9] = 255
    Image.fromarray(hidden).save(tmp_path / "ignore.png")
    more = {"data.tile": True, "score.ignore_mask": str(tmp_path / "ignore.png"), "score.sigma": 1}
    more |= {"mask.closing": 1, "mask.min_area": 3, "mask.peak_share": 0.6, "mask.wide_share": 0.4}
    model = ja.train(washers, tmp_path / "run", config=tiny_settings["pca"] | more)
    frames = frames_of(washers, "test/*/*")
    wanted = assert_as_predicted(exported(model, tmp_path / "model.onnx"), model, frames)
    assert 0 < wanted.anomalous.sum() < len(frames)
    assert not wanted.mask[:, :, :9].any()


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_frames_have_the_type_of_the_training_files(dtype, washers, tiny_settings, tmp_path):
    normal, frames = (
        (frames_of(washers, pattern)[..., :1] * 3.1 + 40_000).astype(dtype)
        for pattern in ("train/good/*", "test/*/*")
    )
    model = ja.train(normal, tmp_path / "run", config=tiny_settings["pca"])
    content = exported(model, tmp_path / "model.onnx")
    assert f"input image: {dtype} (batch, 32, 32, 1)" in metadata_of(content)["description"]
    assert float(metadata_of(content)["verdict_threshold"]) == model.thresholds.verdict
    good = frames[~assert_as_predicted(content, model, frames).anomalous][[0, 0, 0]]
    if dtype == "float32":
        good[1:, 3, 4, 0] = np.nan, -np.inf
        for runtime in runtimes.BOTH:
            score, anomalous, _, mask = runtime(content)(good)
            assert anomalous.tolist() == (score == np.inf).tolist() == [False, True, True]
            assert mask[1:].all()


def test_bfloat16_gives_an_error_with_the_remedy_and_no_verdict(tmp_path):
    core = pytest.importorskip("openvino").Core()
    if "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("this processor has no bfloat16")
    export(ja.load(FORMATS / "2" / "pca"), tmp_path / "a.onnx", (16, 16))
    compiled = core.compile_model(tmp_path / "a.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    with pytest.raises(RuntimeError, match="set INFERENCE_PRECISION_HINT to f32"):
        compiled(np.zeros((1, 16, 16, 1), np.uint8))


def test_a_sampler_is_exported_or_refused_by_name(tmp_path, monkeypatch):
    def with_sampler(name):
        return ja.load(
            FORMATS / "2" / "anoddpm", {"score.sampler": name, "threshold.value": 0.1} | more
        )

    more = {"noise.kind": "gaussian", "score.steps": 2, "score.median": 1, "score.bilateral": 0.0}
    model, frames = with_sampler("strided"), np.load(FORMATS / "2" / "expected.npz")["images"]
    content = exported(model, tmp_path / "a.onnx", (16, 16))
    assert_as_predicted(content, model, frames[..., :1], [runtimes.in_onnx_runtime])
    monkeypatch.setattr(tracing, "_UNROLLED", 500)  # so that it gives up sooner
    with pytest.raises(ja.UserError, match=r"score\.sampler=chain cannot be exported"):
        export(with_sampler("chain"), tmp_path / "b.onnx", (16, 16))
    assert not (tmp_path / "b.onnx").exists()


def test_it_refuses_what_it_cannot_do_and_replaces_only_its_own(tmp_path):
    def refusal(name, *options):
        with pytest.raises(ja.UserError) as caught:
            export(model, tmp_path / name, *options)
        return str(caught.value)

    model = ja.load(FORMATS / "1" / "pca")
    for _ in range(2):
        assert "uint8 (batch, 20, 30, 1)" in export(model, tmp_path / "a.ONNX", (20, 30))
    theirs = onnx.load(tmp_path / "a.ONNX")
    theirs.producer_name = "pytorch"
    onnx.save(theirs, tmp_path / "theirs.onnx")
    assert "is not an export" in refusal("theirs.onnx", (16, 16))
    assert "give --shape" in refusal("b.onnx")
    assert "writes no .xml" in refusal("b.xml")
    assert "name the file b.onnx" in refusal("b.bin", None, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.ONNX", "theirs.onnx"]
