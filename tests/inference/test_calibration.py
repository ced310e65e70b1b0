import shutil

import numpy as np
import pytest
from PIL import Image

import jax_anomaly as ja


def test_thresholds_are_the_stated_quantiles(trained, washers):
    model = ja.load(trained)
    normal = model.predict(washers / "val/good")
    assert model.thresholds.image == np.sort(normal.score)[19]
    expected = np.percentile(normal.anomaly_map, 99.5, method="inverted_cdf")
    assert model.thresholds.pixel == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("sampler", ["chain", "strided"])
def test_other_scoring_gets_its_own_thresholds_and_leaves_the_official_ones(sampler, run, washers):
    before = (run / "threshold.json").read_bytes()
    changes = {"score.sampler": sampler, "score.depth": 20}
    model = ja.load(run, changes)
    assert model.thresholds.image == model.predict(washers / "val/good").score.max()
    assert model.thresholds != ja.load(run).thresholds
    assert ja.evaluate(run, overrides=changes)["thresholds"]["image"] == model.thresholds.image
    assert (run / "threshold.json").read_bytes() == before
    ja.calibrate(run, overrides=changes)
    assert (ja.load(run).config.score.sampler, ja.load(run).thresholds) == (
        sampler,
        model.thresholds,
    )


def test_a_new_depth_compiles_nothing(run, washers):
    def score(depth):
        model = ja.load(run, {"score.depth": depth, "threshold.value": 1})
        return model.predict(washers / "test/chip").score[0], model.detector.on_devices[0]

    (a, program), (b, same) = score(30), score(90)
    assert a != b
    assert program is same


def test_without_its_data_a_run_predicts_but_refuses_new_scoring(data, run, tiny, washers):
    ja.train(data, run, config=tiny)  # the same images in another place
    ja.calibrate(run, data)
    shutil.rmtree(data)
    assert len(ja.load(run).predict(washers / "test/chip")) == 3
    with pytest.raises(ja.UserError, match="needs new thresholds"):
        ja.load(run, {"score.median": 1}).predict(washers / "test/chip")
    with pytest.raises(ja.UserError, match=r"data\.size is fixed by training"):
        ja.load(run, {"data.size": 32})


def test_training_images_never_calibrate(run, data, capsys):
    with pytest.raises(ja.UserError, match="no normal images that the run was not trained on"):
        ja.calibrate(run, data / "train/good")
    shutil.copytree(data / "test/good", data / "train/good/new")
    thresholds = ja.calibrate(run, data / "train/good").thresholds
    assert (thresholds.calibrated_on, thresholds.false_alarm_rate) == (9, 0.1)
    assert (
        "support a false-alarm rate of 10.0%, not 5.0%, which takes 19" in capsys.readouterr().err
    )


def test_calibrating_on_the_test_images_is_pointed_out(run, washers):
    assert not ja.evaluate(run)["calibrated_on_test"]
    ja.calibrate(run, washers / "test/good")
    assert ja.evaluate(run)["calibrated_on_test"]


def test_train_calibrates_again_when_the_validation_images_change(run, data, tiny):
    (data / "val/good/000.png").unlink()
    assert ja.train(data, run, config=tiny).thresholds.calibrated_on == 19


def test_floors_only_raise_thresholds(run):
    usual = ja.load(run).thresholds
    raised = ja.load(run, {"threshold.floor": 0.9, "threshold.score_floor": 1e-9}).thresholds
    assert (raised.pixel, raised.image) == (0.9, usual.image)
    assert ja.load(run, {"threshold.score_floor": 0.7}).thresholds.image == 0.7


def test_a_percentile_replaces_a_fixed_threshold(run):
    ja.calibrate(run, overrides={"threshold.value": 0.5})
    assert ja.load(run, {"threshold.percentile": 90}).thresholds.calibrated_on == 20


def test_masks_follow_the_verdict_unless_told_not_to(run, washers):
    following = ja.load(run).predict(washers / "test")
    assert 0 < following.anomalous.sum() < len(following)
    np.testing.assert_array_equal(following.mask.any((1, 2)), following.anomalous)
    strict = ja.load(run, {"threshold.percentile": 99.999, "threshold.false_alarm_rate": 0.9})
    found = strict.predict(washers / "test")
    np.testing.assert_array_equal(found.mask.any((1, 2)), found.anomalous)
    model = ja.load(run, {"mask.follow_verdict": False})
    free = model.predict(washers / "test")
    np.testing.assert_array_equal(free.mask, free.anomaly_map > model.thresholds.pixel)


def test_nothing_under_an_ignore_mask_counts(run, washers, tmp_path):
    ignored = np.zeros((32, 32), bool)
    ignored[:12, :12] = True
    Image.fromarray(ignored).save(tmp_path / "ignore.png")
    ja.calibrate(run, overrides={"score.ignore_mask": tmp_path / "ignore.png"})
    (tmp_path / "ignore.png").unlink()
    clean = np.array(Image.open(washers / "test/good/000.png"))
    a, b = ja.load(run).predict([clean, np.where(ignored[..., None], np.uint8(255), clean)])
    np.testing.assert_array_equal(a.anomaly_map, b.anomaly_map)
    assert not b.anomaly_map[ignored].any()

    from sklearn.metrics import roc_auc_score

    found = ja.load(run).predict([washers / "test/good", washers / "test/rust"])
    truth = [Image.open(path) for path in sorted(washers.glob("ground_truth/rust/*"))]
    truth = np.concatenate([np.zeros((9, 32, 32)), truth])[:, ~ignored] > 0
    expected = roc_auc_score(truth.ravel(), found.anomaly_map[:, ~ignored].ravel())
    assert ja.evaluate(run)["per_kind"]["rust"]["pixel_auroc"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", ["pca", "features"])
def test_new_scoring_is_calibrated_on_the_same_images_or_refused(
    method, tiny_settings, data, tmp_path
):
    normal, changes = data / "train/good", {"score.sigma": 1}
    ja.train(normal, tmp_path / "run", config=tiny_settings[method])
    before = sorted(path for path in (tmp_path / "run").rglob("*"))
    expected = ja.load(tmp_path / "run", changes).thresholds
    shutil.copytree(data / "test/rust", normal / "000")
    assert ja.load(tmp_path / "run", changes).thresholds == expected
    assert sorted((tmp_path / "run").rglob("*")) == before
    for path in normal.glob("*.png"):
        shutil.copy(data / "test/rust/000.png", path)
    for attempt in (ja.load, ja.calibrate):
        with pytest.raises(ja.UserError, match="have changed"):
            attempt(tmp_path / "run", overrides=changes)


def test_training_from_the_start_forgets_the_old_calibration(run, data, tiny):
    shutil.rmtree(run / "checkpoints")
    model = ja.train(data, run, config=tiny | {"score.sigma": 2.0, "train.steps": 2})
    assert model.config.score.sigma == 2


def test_it_tells_the_smallest_spot_that_it_finds_or_that_it_is_blind(
    washers, tiny_settings, tmp_path, capsys
):
    ja.train(washers, tmp_path / "a", config=tiny_settings["pca"])
    assert "it reliably finds synthetic spots" in capsys.readouterr().err
    ja.train(washers, tmp_path / "b", config=tiny_settings["pca"] | {"threshold.score_floor": 1e9})
    assert "this run is blind" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["pca", "features"])
def test_re_encoded_training_images_never_calibrate(method, tiny_settings, tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(60, 200, (50, 8, 8, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    trained = ja.train(images[:30], tmp_path / "run", config=tiny_settings[method])
    (tmp_path / "new").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"new/{index}.jpg", quality=90)
    model = ja.calibrate(tmp_path / "run", tmp_path / "new", {"threshold.trim": None})
    assert model.thresholds.calibrated_on == 50 - len(trained.detector.statistics.train)
