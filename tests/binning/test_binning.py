import signal
from contextlib import nullcontext

import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from skimage.transform import downscale_local_mean

import jax_anomaly as ja
from jax_anomaly.binning import binner
from jax_anomaly.data import discovery
from jax_anomaly.runtime import paths
from jax_anomaly.training import loop

TINY = {"data.size": 16, "model.widths": (8,), "train.batch_size": 8}
TINY |= {"train.steps": 150, "train.warmup_steps": 5, "train.learning_rate": 0.01}


def scene(h, w, seed=0):
    """Clean and noisy, with negative values."""
    y, x = np.indices((h, w))
    clean = 30 * np.sin(y / 9) * np.cos(x / 13) + 40 * (x > w / 2) - 50
    return clean, (clean + np.random.default_rng(seed).normal(0, 20, (h, w))).astype("f")


def gain(result, clean, noisy, factor=2):
    h, w = result.shape
    truth, mean = (
        downscale_local_mean(x[: h * factor, : w * factor], factor) for x in (clean, noisy)
    )
    return 10 * np.log10(np.mean((mean - truth) ** 2) / np.mean((result - truth) ** 2))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    ja.bin(scene(128, 128)[1], workdir=(run := tmp_path_factory.mktemp("binner")), overrides=TINY)
    return run


def test_a_saved_network_beats_the_mean_on_new_images_in_any_units(network):
    before = next(network.glob("checkpoints/*/checkpoint.json")).read_bytes()
    clean, noisy = scene(301, 83, seed=1)  # several tiles
    result, in_volts = ja.bin([noisy, noisy.astype("f8") * 1e-9 + 5], workdir=network)
    assert (result.shape, result.dtype, in_volts.dtype) == ((150, 41), "f4", "f8")
    assert gain(result, clean, noisy) > 5
    assert result.mean() == pytest.approx(noisy[:300, :82].mean(), rel=1e-5)
    np.testing.assert_allclose((in_volts - 5) * 1e9, result, atol=0.01)
    assert next(network.glob("checkpoints/*/checkpoint.json")).read_bytes() == before


def test_correlated_noise_is_measured_and_removed_and_white_noise_beside_it_too(tmp_path, capsys):
    clean, white = scene(256, 256)
    blurred = [
        clean + 3 * ndimage.gaussian_filter(scene(256, 256, s)[1] - clean, 1) for s in (1, 2)
    ]
    given = [*blurred, white]
    results = ja.bin(given, workdir=tmp_path, overrides=TINY)
    assert "the noise is correlated, by 0.4" in capsys.readouterr().err
    assert min(gain(result, clean, noisy) for result, noisy in zip(results, given, strict=True)) > 2
    fewer = ja.bin(blurred[0], workdir=tmp_path, overrides={"model.passes": 2})
    assert 2 < gain(fewer, clean, blurred[0]) != gain(results[0], clean, blurred[0])


def test_factor_4_on_a_stack_from_the_command_line(cli, tmp_path):
    clean, noisy = zip(*(scene(70, 90, seed) for seed in range(6)), strict=True)
    mrcfile.write(tmp_path / "in.mrc", np.stack(noisy), voxel_size=1.5)
    flags = [f"--set={key}={value}" for key, value in TINY.items()]
    status, out, err = cli(
        "bin", tmp_path / "in.mrc", "--out", tmp_path / "out.mrc", "--factor", 4, *flags
    )
    assert status == 0
    assert "correlated" not in err
    with mrcfile.open(tmp_path / "out.mrc") as result:
        assert (result.data.shape, result.voxel_size.item()) == ((6, 17, 22), (6, 6, 1.5))
        assert gain(result.data[3], clean[3], noisy[3], 4) > 1
    assert Image.open(out.split()[-1]).width > 3 * 88


def test_a_folder_keeps_its_names_and_can_be_trained_on(network, cli, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    (source / "day 2").mkdir(parents=True)
    grey = (scene(40, 50)[1] + 150).astype("u1")
    images = {
        "a.png": grey,
        "a.jpg": grey,
        "day 2/a.png": np.dstack([grey, grey[::-1], grey]),
        "flat.png": 0 * grey + 7,
    }
    for name, pixels in images.items():
        Image.fromarray(pixels).save(source / name)
    (source / "notes.txt").write_text("dose")
    for _ in range(2):
        status, _, err = cli("bin", source, "--out", out, "--workdir", network)
        assert status == 0
    assert "a.jpg has noise that looks correlated" in err
    assert "notes.txt" in err
    assert discovery.find_images(paths.absolute(out)) == sorted(images)
    for name in images:
        old, new = (np.asarray(Image.open(folder / name)) for folder in (source, out))
        assert new.shape == (20, 25, *old.shape[2:])
        np.testing.assert_allclose(new.mean((0, 1)), old.mean((0, 1)), rtol=0.005)


def test_mistakes_are_refused_and_nothing_is_lost(network, trained, cli, tmp_path):
    np.save(good := tmp_path / "a.npy", scene(20, 20)[1])
    np.save(tmp_path / "nan.npy", np.full((6, 20, 20), np.nan))
    np.save(tmp_path / "line.npy", np.zeros((1, 20)))
    (tmp_path / "mine.npy").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for given, out, more, message in [
        (good, good, [], "would be replaced"),
        (good, tmp_path, [], "would be replaced"),
        (good, tmp_path / "mine.npy", [], "not this command's"),
        (good, tmp_path / "b.png", [], "end it in .npy"),
        (tmp_path, tmp_path / "inner", [], "within the input"),
        (tmp_path / "nan.npy", tmp_path / "b.npy", [], "NaN"),
        (tmp_path / "line.npy", tmp_path / "b.npy", [], "smaller than one block"),
        (tmp_path / "absent.npy", tmp_path / "b.npy", [], "absent.npy"),
        (good, tmp_path / "b.npy", ["--factor", 4], "data.factor is 2 there"),
        (good, tmp_path / "b.npy", ["--workdir", trained], "anoddpm does not bin"),
    ]:
        status, _, err = cli("bin", given, "--out", out, "--workdir", network, *more)
        assert status == 2
        assert message in err
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before
    assert "bins images" in cli("evaluate", network)[2]
    assert (
        "jax-anomaly bin"
        in cli("train", good, "--workdir", tmp_path / "r", "--method=noise2noise")[2]
    )


def test_other_inputs_never_replace_earlier_results(network, cli, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    for name, status in [("a.npy", 0), ("b.npy", 0), ("a.npy", 2)]:
        np.save(raw / name, scene(20, 20, seed=status)[1])
        assert cli("bin", raw, "--out", tmp_path / "out", "--workdir", network)[0] == status
        (raw / name).unlink()
    kept = [np.load(path) for path in sorted((tmp_path / "out").glob("*.npy"))]
    np.testing.assert_array_equal(*kept)


def test_a_stopped_job_does_not_look_like_success(monkeypatch):
    monkeypatch.setattr(loop, "stop_requests", lambda: nullcontext(lambda: signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        ja.bin(scene(20, 20)[1], overrides=TINY)


@pytest.mark.parametrize("channels", [2, 4, 6])
def test_every_channel_of_an_array_is_denoised(channels, network):
    clean, noisy = zip(*(scene(64, 80, seed) for seed in range(channels)), strict=True)
    result = ja.bin(np.dstack(noisy), workdir=network)
    assert result.shape == (32, 40, channels)
    for c in range(channels):
        assert gain(result[..., c], clean[c], noisy[c]) > 4


def test_only_declared_transparency_gets_the_plain_mean(network, tmp_path):
    (clean, first), (_, second) = scene(64, 80, 1), scene(64, 80, 2)
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    for kind in ("unassalpha", "unspecified"):
        bands = np.dstack([first, second])
        tifffile.imwrite(tmp_path / f"{kind}.tif", bands, extrasamples=[kind], **options)
    alpha, measured = ja.bin(tmp_path, workdir=network)
    np.testing.assert_allclose(alpha[..., 1], downscale_local_mean(second, 2), atol=1e-4)
    assert gain(measured[..., 1], clean, second) > 4


def test_bad_files_do_not_lose_a_folders_others(network, cli, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    clean, noisy = scene(40, 40)
    np.save(raw / "good.npy", noisy)
    np.save(raw / "last is nan.npy", np.stack([noisy] * 4 + [noisy * np.nan]))
    (raw / "broken.png").write_text("no image")
    (raw / "gone.tif").symlink_to(tmp_path / "nowhere")
    status, _, err = cli("bin", raw, "--out", tmp_path / "out", "--workdir", network)
    assert status == 2
    assert all(text in err for text in ("broken.png", "last is nan.npy", "gone.tif", "3 of 4"))
    assert [path.name for path in (tmp_path / "out").glob("*.npy")] == ["good.npy"]
    assert gain(np.load(tmp_path / "out/good.npy"), clean, noisy) > 4


def test_a_result_that_cannot_be_written_is_found_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(binner, "obtain", lambda *_: pytest.fail("training began"))
    (tmp_path / "raw/day").mkdir(parents=True)
    tifffile.imwrite(source := tmp_path / "raw/day/a.tif", scene(20, 20)[1])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/day").write_text("a file where a folder is needed")
    with pytest.raises(ja.UserError, match="out/day"):
        ja.bin(tmp_path / "raw", out=tmp_path / "out")

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tifffile, "imwrite", full)
    with pytest.raises(ja.UserError, match=r"a\.tif cannot be written back .*No space"):
        ja.bin(source, out=tmp_path / "b.tif")
