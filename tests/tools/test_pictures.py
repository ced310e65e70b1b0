import csv

import numpy as np
import pytest
from PIL import Image, ImageSequence


def test_preview_shows_several_depths(washers, tiny_flags, tmp_path, cli):
    assert cli("preview", washers, "--out", tmp_path, *tiny_flags)[0] == 0
    picture = np.asarray(Image.open(tmp_path / "preview.png"))
    rows = picture.reshape(-1, 150, *picture.shape[1:])[:, 18:].astype(float)
    distance = np.abs(rows[3:] - rows[1]).mean((1, 2, 3))
    assert len(distance) == 5
    assert (np.diff(distance) > 0).all()


def test_samples_differ_and_repeat_with_the_seed(trained, tmp_path, cli):
    for name in "ab":
        assert cli("sample", trained, "--out", tmp_path / name, "--count", 11, "--steps", 4)[0] == 0
    a, b = ([path.read_bytes() for path in sorted(tmp_path.glob(f"{n}/0*.png"))] for n in "ab")
    assert a == b
    assert len(set(a)) == 11
    flags = "--count", 3, "--steps", 4, "--set", "score.batch_size=3"
    assert cli("sample", trained, "--out", tmp_path / "c", *flags)[0] == 0
    first, again = (np.asarray(Image.open(tmp_path / name / "0002.png"), int) for name in "ac")
    np.testing.assert_allclose(again, first, atol=1)


def test_the_animation_goes_into_noise_and_back(trained, washers, tmp_path, cli):
    assert cli("animate", trained, washers / "test/rust/000.png", "--out", tmp_path)[0] == 0
    frames = ImageSequence.Iterator(Image.open(tmp_path / "000.gif"))
    middles = [np.asarray(frame.convert("RGB"), float)[18:, 260:516] for frame in frames]
    distance = [np.abs(frame - middles[0]).mean() for frame in middles]
    assert len(distance) == 51
    assert distance[-1] < distance[25] > distance[3]


@pytest.mark.parametrize(
    "args",
    [
        ("depth", "--values", 20, 200),
        pytest.param(("period", "--values", 2, 8, "--steps", 5), marks=pytest.mark.slow),
    ],
)
def test_a_sweep_varies_its_setting_and_changes_nothing(args, run, cli):
    before = [
        (run / name).read_bytes() for name in ("threshold.json", "checkpoints/60/checkpoint.json")
    ]
    assert cli("sweep", run, *args)[0] == 0
    out = run / "sweeps" / args[0]
    with (out / "sweep.csv").open() as stream:
        low, high = csv.DictReader(stream)
    assert (float(low[args[0]]), float(high[args[0]])) == args[2:4]
    assert low["pixel_ap"] != high["pixel_ap"]
    if args[0] == "depth":
        assert float(low["removed_4px"]) < float(high["removed_4px"])
    assert {path.name for path in out.glob("*.png")} == {"figures.png", "grid.png", "sizes.png"}
    assert before == [
        (run / name).read_bytes() for name in ("threshold.json", "checkpoints/60/checkpoint.json")
    ]
