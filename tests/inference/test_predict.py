import csv
import dataclasses
import os
import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jax_anomaly as ja
from jax_anomaly.inference.predict import output_stems


def table(path):
    with path.open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_the_command_writes_what_python_returns(trained, washers, tmp_path, cli):
    assert cli("predict", trained, washers / "test", "--out", tmp_path)[0] == 0
    rows, found = table(tmp_path / "predictions.csv"), ja.load(trained).predict(washers / "test")
    assert list(rows[0]) == ["path", "score", "anomalous", "map", "mask"]
    assert len({row["map"] for row in rows}) == len(list(tmp_path.glob("panels/*/*.png"))) == 18
    regions = table(tmp_path / "regions.csv")
    for row, one in zip(rows, found, strict=True):
        assert (row["path"], float(row["score"]), row["anomalous"]) == (
            one.path,
            one.score,
            "01"[one.anomalous],
        )
        np.testing.assert_array_equal(np.load(tmp_path / row["map"]), one.anomaly_map, strict=True)
        np.testing.assert_array_equal(Image.open(tmp_path / row["mask"]), one.mask * 255)
        boxes = [
            [int(r[k]) for k in ("x", "y", "width", "height", "area")]
            for r in regions
            if r["path"] == one.path
        ]
        assert sum(box[4] for box in boxes) == one.mask.sum()
        assert all(one.mask[y : y + h, x : x + w].sum() >= area for x, y, w, h, area in boxes)


@pytest.mark.parametrize("sampler", ["single", "chain"])
def test_an_image_scores_the_same_alone_in_a_batch_and_as_an_array(sampler, trained, washers):
    model = ja.load(trained, {"score.sampler": sampler, "score.depth": 20, "threshold.value": 1})
    batch = model.predict(washers / "test")[13]
    pixels = np.asarray(Image.open(batch.path))
    for alone in (batch.path, pixels, pixels[None] / 255, [pixels]):
        np.testing.assert_allclose(
            model.predict(alone).anomaly_map[0], batch.anomaly_map, atol=1e-6
        )


def test_names_that_clash_or_look_like_formulas(trained, washers, tmp_path, cli, monkeypatch):
    names = ["a.png", "a.bmp", "A.PNG", "a-2.png", "=cmd|' x'!A1.png", "é ü.png"]
    for name in names:
        Image.open(washers / "test/good/000.png").save(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # the second run must not take the first one's results for inputs
        assert cli("predict", trained, ".", "--out", ".")[0] == 0
    rows = table(tmp_path / "predictions.csv")
    assert len({row["mask"].lower() for row in rows}) == len(rows) == len(names)
    assert all((tmp_path / row["path"]).exists() and row["path"][0] != "=" for row in rows)


def test_one_bad_file_does_not_lose_the_rest(trained, data, tmp_path, cli):
    inputs, out = data / "test/chip", tmp_path / "out"
    (inputs / "broken.png").write_text("no image")
    (inputs / "photo.heic").touch()
    tifffile.imwrite(inputs / "nan.tif", np.full((32, 32), np.nan, np.float32))
    status, _, error = cli("predict", trained, inputs, "gone.png", "--out", out)
    assert status == 2
    assert all(name in error for name in ("broken.png", "nan.tif", "gone.png", "photo.heic"))
    assert (len(table(out / "predictions.csv")), len(table(out / "errors.csv"))) == (3, 3)
    assert cli("predict", trained, "gone.png", "--out", out)[0] == 2
    assert len(table(out / "predictions.csv")) == 3
    assert cli("predict", trained, inputs / "broken.png", "--out", out)[0] == 2
    assert (len(table(out / "predictions.csv")), len(table(out / "errors.csv"))) == (3, 3)
    assert cli("predict", trained, inputs / "000.png", "--out", out)[0] == 0
    left = {path.name for path in out.rglob("[!.]*.*")}
    assert left == {"000.npy", "000.png", "predictions.csv", "regions.csv"}


def test_a_fixed_threshold_always_takes_effect(trained, washers, tmp_path, cli):
    for threshold, verdict in ((1e-9, "1"), (99, "0")):
        cli("predict", trained, washers / "test", "--out", tmp_path, "--threshold", threshold)
        assert {row["anomalous"] for row in table(tmp_path / "predictions.csv")} == {verdict}


def test_an_empty_frame_is_anomalous(trained):
    frames = [np.full((40, 40), level, np.uint8) for level in (0, 128, 255)]
    assert ja.load(trained).predict(frames).anomalous.all()


def test_a_moved_run_gives_the_same_results(run, trained, washers, tmp_path):
    moved = shutil.move(run, tmp_path / "some where [else]")
    scores = (ja.load(folder).predict(washers / "test/chip").score for folder in (moved, trained))
    np.testing.assert_array_equal(*scores)


def plain(rng, height, width):
    return rng.normal(100, 3, (height, width)).astype(np.uint8)


@pytest.mark.parametrize(("tile", "dot"), [(False, 1 / 8), (True, 1 / 40)])
def test_a_dot_near_a_corner_peaks_on_the_dot(tile, dot, tiny, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    for index in range(12):
        Image.fromarray(plain(rng, *rng.integers(10, 90, 2))).save(tmp_path / f"data/{index}.png")
    model = ja.train(
        tmp_path / "data", tmp_path / "run", config=tiny | {"data.tile": tile, "score.median": 1}
    )
    for height, width in ((120, 333), (250, 130)):
        image = plain(rng, height, width)
        where = np.zeros(image.shape, bool)
        where[-3 - int(height * dot) : -3, 4 : 4 + int(width * dot)] = True
        image[where] = 190
        grey, colour = model.predict([image, np.dstack([image] * 3)])
        assert grey.anomalous
        assert grey.anomaly_map.shape == grey.reconstruction.shape[:2] == image.shape
        assert grey.anomaly_map[where].max() == grey.score
        assert colour.score == pytest.approx(grey.score, rel=1e-4)
    assert model.predict(plain(rng, 5, 40)).mask.shape == (1, 5, 40)


NAMES = st.lists(st.text("aAé\u0301-2. ", min_size=1, max_size=3), min_size=1, max_size=3)


@given(st.lists(st.tuples(NAMES, st.sampled_from([".png", ".JPG", ".nii.gz"])), min_size=1))
def test_output_names_are_distinct_and_stay_in_their_folder(files):
    names = list({"/".join(["/in", *parts]) + ending for parts, ending in files})
    stems = output_stems(names).values()
    assert len({unicodedata.normalize("NFC", stem).casefold() for stem in stems}) == len(names)
    assert all(os.path.normpath(f"/out/{stem}.png").startswith("/out/") for stem in stems)


def test_save_chooses_which_inputs_get_files(trained, washers, tmp_path, cli):
    found = {}
    for saved in ("all", "flagged", "verdicts"):
        _, output, _ = cli("predict", trained, washers / "test", "--out", tmp_path, "--save", saved)
        assert output.count("cpu device(s)") == 1
        rows = table(tmp_path / "predictions.csv")
        found[saved] = [(row["path"], row["score"], row["anomalous"]) for row in rows]
        wanted = [saved == "all" or (saved, row["anomalous"]) == ("flagged", "1") for row in rows]
        assert [bool(row["map"]) for row in rows] == wanted
        assert len(list(tmp_path.glob("*/*/*.*"))) == 3 * sum(wanted)
    assert found["all"] == found["flagged"] == found["verdicts"]
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["predictions.csv"]


def test_one_frame_computes_its_arrays_only_when_they_are_read(trained, washers):
    model = ja.load(trained)
    expected = model.predict(washers / "test")[0]
    frame = np.array(Image.open(expected.path))
    (one,) = model.predict(frame)
    frame[:] = 0  # as a camera's driver would, which fills one buffer again and again
    assert not {"anomaly_map", "mask", "reconstruction"} & vars(one).keys()
    for copy in (dataclasses.asdict(one), vars(pickle.loads(pickle.dumps(one)))):
        for name in ("score", "anomalous", "anomaly_map", "mask", "reconstruction"):
            np.testing.assert_allclose(copy[name], getattr(expected, name), atol=1e-5)


def test_bgr_frames_are_taken_when_told_and_pointed_out_once_when_not(
    tiny_settings, tmp_path, capsys
):
    rng = np.random.default_rng(0)
    red = rng.normal((180, 90, 60), 3, (33, 16, 16, 3)).astype(np.uint8)
    model, red = ja.train(red[:30], tmp_path / "run", config=tiny_settings["pca"]), red[30:]
    bgra = np.concatenate([red[..., ::-1], np.full((3, 16, 16, 1), 255, np.uint8)], -1)
    Image.fromarray(red[0]).save(tmp_path / "red.png")
    expected = model.predict(red).score
    for frames in (red[..., ::-1], bgra, [tmp_path / "red.png", *bgra[1:]]):
        np.testing.assert_allclose(model.predict(frames, "bgr").score, expected, rtol=1e-5)
    others = [
        red[0, ..., 1],
        red[0] // 2,
        0 * red[0],
        red[0][..., [1, 0, 2]],
        red[0][..., [2, 0, 1]],
        red[0][..., ::-1] // 2,  # dark blue, with the very hue of a swapped frame
    ]
    assert model.predict(others).anomalous.all()
    assert "swapped" not in capsys.readouterr().err
    assert all(model.predict(frame[..., ::-1]).anomalous for frame in red)
    assert capsys.readouterr().err.count('channel_order="bgr"') == 1
    with pytest.raises(ja.UserError, match="must be rgb or bgr"):
        model.predict(red, channel_order="BRG")
