import json
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jax_anomaly as ja
from jax_anomaly.config.specs import ThresholdSpec
from jax_anomaly.data import layouts
from jax_anomaly.data.samples import Sample
from jax_anomaly.detection.known_parts import KnownScores
from jax_anomaly.detection.thresholds import Thresholds
from jax_anomaly.evaluation import measure
from jax_anomaly.run import detectors, updates
from jax_anomaly.run.folder import Run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files}


def test_bad_parts_set_the_verdict_and_no_mask_and_need_no_files(run, data, tiny, washers, cli):
    ja.train(data, run, config=tiny)  # the same images in another place
    before = ja.load(run)
    expected = before.predict(washers / "test")
    bad = np.array(["/good/" not in path for path in expected.path])
    kinds = [path for path in (data / "test").iterdir() if path.name != "good"]
    shutil.rmtree(data / "val")
    status, output, _ = cli("update", run, "--bad", *kinds)
    assert (status, ja.load(run).thresholds) == (0, before.thresholds)
    escapes = np.sum(bad & ~expected.anomalous)
    assert f"{escapes} of 9 0 of 20 <- in use" in " ".join(output.split())

    assert measure.provenance(ja.load(run), layouts.open_dataset(data))["calibrated_on_test"]

    shutil.rmtree(data)
    for rate, most in ((0, 0), (0.5, 4)):
        model = ja.update(run, overrides={"threshold.escape_rate": rate})
        found = ja.load(run).predict(washers / "test")
        assert np.sum(bad & ~found.anomalous) == most
        both = found.anomalous & expected.anomalous
        np.testing.assert_array_equal(found.mask[both], expected.mask[both])
    assert ja.load(run, {"threshold.escape_rate": None}).thresholds == before.thresholds
    assert ja.update(run, undo=True).thresholds.image < model.thresholds.image
    assert ja.update(run, undo=True).thresholds == before.thresholds
    assert not ja.update(run, undo=True).known.bad
    assert "no update to undo" in cli("update", run, "--undo")[2]


def test_bad_parts_in_val_count_and_a_false_alarm_rate_moves_no_mask(run, data, tiny, capsys):
    shutil.copytree(data / "test/chip", data / "val/chip")
    scores = ja.train(data, run, config=tiny).predict(data / "val/chip").score
    model = ja.calibrate(run, overrides={"threshold.escape_rate": 0.5})
    assert np.sum(scores <= model.thresholds.image) == 1
    shutil.rmtree(data / "val/chip")
    other = ja.calibrate(run, overrides={"threshold.false_alarm_rate": 0.5}).thresholds
    assert "3 bad part(s) no longer count" in (error := capsys.readouterr().err)
    assert "threshold.escape_rate has no effect" in error
    assert other.image < model.known.usual.image
    assert (other.pixel, other.peak) == (model.thresholds.pixel, model.thresholds.peak)


def test_a_trained_method_recalibrates_but_is_not_blinded(run, washers, tiny, capsys):
    before = ja.calibrate(run, overrides={"threshold.false_alarm_rate": 0.3})
    good = before.predict(washers / "test/good")
    alarms = [*good.path[good.anomalous]]
    model = ja.update(run, good=[*alarms, np.zeros((32, 32, 3), np.uint8)])
    pooled = np.sort([*before.predict(washers / "val/good").score, *good.score[good.anomalous]])
    expected = pooled[int(np.ceil(0.7 * (len(pooled) + 1))) - 1]
    assert before.thresholds.image < model.thresholds.image == pytest.approx(expected, rel=1e-3)
    error = capsys.readouterr().err
    assert "would still be rejected" in error
    assert "with a new --workdir" in error
    assert ja.calibrate(run).thresholds.image == pytest.approx(model.thresholds.image)
    longer = ja.train(washers, run, config=tiny | {"train.steps": 70})
    assert len(longer.known.good) == len(alarms) + 1
    relabelled = ja.update(run, bad=alarms[0]).known
    assert (len(relabelled.good), len(relabelled.bad)) == (len(alarms), 1)


def test_a_failed_or_killed_update_leaves_the_run_whole(run, washers, tmp_path, cli, monkeypatch):
    good, before, expected = washers / "test/good/000.png", contents(run), ja.load(run).known
    (tmp_path / "broken.png").write_text("no image")
    for arguments, message in (
        (["--good", good, tmp_path / "broken.png"], "broken.png"),
        (["--good", good, "--bad", good], "both good and bad"),
        (["--good", good, "--undo"], "--undo alone"),
        (["--good", good, "--set", "data.size=32"], "fixed by training"),
        ([], "give either"),
    ):
        status, _, error = cli("update", run, *arguments)
        assert (status, error.count("\n"), contents(run)) == (2, 1, before)
        assert message in error
    with monkeypatch.context() as patch:  # at the last moment, when all else is written
        patch.setattr(detectors, "save_calibration", lambda *_: sys.exit(1))
        with pytest.raises(SystemExit):
            ja.update(run, bad=washers / "test/chip")
    assert ja.load(run).known == expected
    assert len(ja.update(run, bad=washers / "test/rust/000.png").known.bad) == 1
    assert len(list(run.glob("updates/*/bad/*"))) == 1


def test_labels_that_say_the_opposite_are_refused(run, washers, tmp_path, cli):
    good, bad = washers / "test/good/000.png", washers / "test/chip/000.png"
    (mask,) = washers.glob("ground_truth/chip/000*")
    (tmp_path / "kinds.csv").write_text(f"image,kind\n{good},good\n{bad},chip\n")
    (tmp_path / "masks.csv").write_text(f"image,mask\n{good},\n{bad},{mask}\n")
    before = contents(run)
    for inputs in (tmp_path / "kinds.csv", tmp_path / "masks.csv", washers):
        assert "chip/000.png as defective" in cli("update", run, "--good", inputs)[2]
        assert "good/000.png as good" in cli("update", run, "--bad", inputs)[2]
    assert cli("update", run, "--good", washers / "test")[0] == 2
    assert contents(run) == before
    (tmp_path / "plain.csv").write_text(f"image\n{bad}\n")
    known = ja.update(run, good=washers / "test/good", bad=tmp_path / "plain.csv").known
    assert (len(known.good), len(known.bad)) == (len(list(good.parent.iterdir())), 1)


def test_an_update_does_not_delete_the_undone_files_that_it_is_given(run, washers, cli):
    path = washers / "test/chip/000.png"
    ja.update(run, good=[path, 255 - np.asarray(Image.open(path))])
    ja.update(run, undo=True)
    before, (image, array) = contents(run), sorted(run.glob("updates/1/good/*"))
    for inputs in (image, array, image.parent):
        assert "give the copies" in cli("update", run, "--bad", inputs)[2]
    assert contents(run) == before


def test_a_handful_of_images_does_not_replace_a_calibration(run, data, cli):
    for path in sorted((data / "test/good").iterdir())[3:]:
        path.unlink()
    before = contents(run)
    status, _, error = cli("calibrate", run, data / "test/good")
    assert (status, contents(run)) == (2, before)
    assert "update RUN --good" in error
    (flag,) = (word.strip(",") for word in error.split() if "false_alarm_rate" in word)
    assert (
        "3 normal image(s) replace the 20"
        in cli("calibrate", run, data / "test/good", "--set", flag)[2]
    )
    assert ja.load(run).thresholds.calibrated_on == 3


@pytest.mark.parametrize("name", ["pca", "features"])
def test_a_run_of_format_1_updates_once_it_has_images(name, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "formats/1" / name, tmp_path / "run")
    images = np.random.default_rng(0).integers(0, 256, (21, 16, 16, 3), np.uint8)
    before = contents(run)
    with pytest.raises(ja.UserError, match="run `jax-anomaly calibrate RUN DATA`"):
        ja.update(run, good=images[0])
    assert contents(run) == before
    score = ja.calibrate(run, images[1:]).predict(images[0]).score[0]
    ja.update(run, good=images[0])
    model = ja.load(run)
    assert not model.predict(images[0])[0].anomalous
    assert (model.predict(images[0]).score[0] < score / 2) == (name == "features")


def test_copies_read_as_their_sources_did(tmp_path):
    run, rng = Run(tmp_path / "run"), np.random.default_rng(0)
    planes = rng.integers(0, 60000, (2, 9, 8), np.uint16)
    files = [tmp_path / folder / "a.png" for folder in "xy"]
    for file, plane in zip(files, planes, strict=True):
        file.parent.mkdir()
        Image.fromarray(plane).save(file)
    voxels = rng.random((5, 6, 7), np.float32)
    voxels[0] = np.nan
    volume = nibabel.Nifti1Image(voxels, np.diag([-2, 1, 3, 1]))
    for index, source in enumerate([tuple(map(str, files)), planes[0][::-1], volume]):
        sample = Sample("../a", source)
        copy = updates.sample(run, updates.keep(run, 1, index, sample, True, 0)).read()
        np.testing.assert_array_equal(copy.pixels, sample.read().pixels, strict=True)
    assert len(list((tmp_path / "run/updates/1/good").iterdir())) == 4


def test_a_damaged_calibration_is_made_again_with_its_examples(run, washers, cli):
    expected = ja.update(run, bad=washers / "test/chip")
    (run / "threshold.json").write_text("{")
    assert (
        "run `jax-anomaly calibrate`"
        in cli("predict", run, washers / "test", "--out", run / "x")[2]
    )
    assert "is damaged" in cli("calibrate", run)[2]
    assert (ja.load(run).thresholds, ja.load(run).known) == (expected.thresholds, expected.known)
    assert json.loads((run / "threshold.json").read_text())["updates"] == 1


def test_new_bad_parts_escape_no_more_often_than_asked():
    rng, spec = np.random.default_rng(0), ThresholdSpec(escape_rate=0.1)
    escaped = []
    for good, (new, *bad) in zip(
        rng.normal(0, 1, (2000, 30)), rng.normal(2, 1, (2000, 20)), strict=True
    ):
        known = KnownScores(Thresholds(1.0, good.max()), tuple(good), bad=tuple(bad))
        escaped.append(new <= known.thresholds(spec).image)
    assert 0.05 < np.mean(escaped) < 0.11


SCORES = st.lists(st.integers(-5, 5).map(float), min_size=1, max_size=12).map(tuple)


@given(SCORES, SCORES, st.sampled_from([0, 0.05, 0.2, 0.5, 0.9]))
def test_known_escapes_keep_to_the_rate_whatever_the_ties(good, bad, rate):
    known = KnownScores(Thresholds(1.0, max(good)), good, bad=bad)
    threshold = known.thresholds(ThresholdSpec(escape_rate=rate)).image
    assert sum(score <= threshold for score in bad) <= rate * len(bad)
    assert threshold <= max(good) or (len(bad) + 1) * rate >= 1
