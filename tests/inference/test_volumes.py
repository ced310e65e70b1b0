import csv
import itertools
import shutil

import nibabel as nib
import numpy as np
import pytest
from nibabel import processing

import jax_anomaly as ja

AFFINE = np.array([[2, 0.1, 0, -20], [-0.1, 2, 0, -25], [0, 0, 3, 7], [0, 0, 0, 1]])
LESION = (slice(12, 17), slice(9, 15), slice(4, 8))


def head(seed, lesion=False):
    rng = np.random.default_rng(seed)
    x, y, z = np.ogrid[-1:1:22j, -1:1:26j, -1:1:12j]
    voxels = (x**2 + y**2 + z**2 / 2 < 0.8) * rng.normal(300, 8, (22, 26, 12))
    voxels[LESION] += 300 * lesion
    return (voxels * rng.uniform(0.5, 2)).astype(np.int16)


@pytest.fixture(scope="module")
def scans(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("scans")
    truth = np.zeros((22, 26, 12), np.uint8)
    truth[LESION] = 2
    files = {f"train/good/{i}.nii.gz": head(i) for i in range(9)}
    files |= {"test/good/a.nii": head(20), "test/lesion/b.nii.gz": head(21, True)}
    for name, voxels in (files | {"ground_truth/lesion/b_mask.nii.gz": truth}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(voxels, AFFINE), root / name)
    longer = {"train.steps": 300, "train.checkpoint_every": 300, "train.optimizer": "muon"}
    ja.train(root, root / "run", config=tiny | longer)
    return root


def test_one_verdict_and_one_dice_per_volume(scans):
    summary = ja.evaluate(scans / "run")
    assert (summary["thresholds"]["unit"], summary["thresholds"]["calibrated_on"]) == ("volume", 3)
    with (scans / "run/evaluation/per_image.csv").open() as stream:
        _, sick = csv.DictReader(stream)
    assert sick["anomalous"] == "1"
    assert float(sick["f1"]) > 0.3


def test_outputs_overlay_on_the_input(scans, tmp_path, cli):
    source = nib.load(scans / "test/lesion/b.nii.gz")
    assert cli("predict", scans / "run", source.get_filename(), "--out", tmp_path)[0] == 0
    anomaly_map, mask = (nib.load(tmp_path / kind / "b.nii.gz") for kind in ("maps", "masks"))
    for image, kind in ((anomaly_map, np.float32), (mask, np.uint8)):
        assert (image.shape, image.get_data_dtype()) == (source.shape, kind)
        np.testing.assert_array_equal(image.affine, source.affine)
    values = anomaly_map.get_fdata()
    assert values[LESION].max() == values.max()
    with (tmp_path / "regions.csv").open() as stream:
        region = max(csv.DictReader(stream), key=lambda row: float(row["peak"]))
    spans = zip("xyz", ("width", "height", "depth"), strict=True)
    centre = [int(region[start]) + int(region[side]) / 2 for start, side in spans]
    assert centre == pytest.approx([14.5, 12, 6], abs=1.5)


def test_any_orientation_byte_order_and_scaling_gives_the_same_map(scans, tmp_path):
    model = ja.load(scans / "run", {"score.slice_median": 3, "threshold.value": 0.1})
    source = nib.load(scans / "test/lesion/b.nii.gz")
    expected = model.predict(source.get_filename())[0].anomaly_map
    signs = np.random.default_rng(0).choice([-1, 1], (6, 3))
    for order, flips in zip(itertools.permutations(range(3)), signs, strict=True):
        turn = np.column_stack([order, flips])
        turned = source.as_reoriented(turn)
        stored = nib.Nifti1Image(
            np.asarray(turned.dataobj)[..., None], turned.affine, nib.Nifti1Header(endianness=">")
        )
        stored.header.set_slope_inter(0.25, -40)
        nib.save(stored, tmp_path / "turned.nii")
        found = model.predict(tmp_path / "turned.nii")[0].anomaly_map
        np.testing.assert_allclose(found[..., 0], nib.apply_orientation(expected, turn), atol=1e-5)
    unfiltered = ja.load(scans / "run").predict(source.get_filename())[0].anomaly_map
    assert unfiltered.max() > expected.max()


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.slicer[1:-1, 1:-1],
        lambda image: nib.Nifti1Image(np.pad(image.get_fdata(), (0, 9)), image.affine),
        lambda image: nib.Nifti1Image((image.get_fdata() - 200) / 50, image.affine),
        lambda image: processing.resample_to_output(image, 1.5, order=1),
    ],
)
def test_a_scan_saved_another_way_keeps_its_verdict_and_its_lesion(scans, change):
    source = nib.load(scans / "test/lesion/b.nii.gz")
    images = [source, change(source)]
    results = ja.load(scans / "run").predict(images)
    assert results.anomalous.all()
    sizes = [r.mask.sum() * np.linalg.det(i.affine) for r, i in zip(results, images, strict=True)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.2)
    assert not results[0].anomaly_map[source.get_fdata() == 0].any()


def test_the_grid_is_stored_and_can_be_chosen(scans, tmp_path):
    chosen = {"data.spacing": (4, 3, 6), "model.latent": 2}
    ja.train(scans, tmp_path, "pca", overrides=chosen)
    model = ja.train(scans, tmp_path, "pca", overrides=chosen)  # which resumes
    form = model.detector.input_format
    assert form.grid.spacing == (6, 3, 4)
    assert form.size == pytest.approx((44 / 3, 38 / 4), abs=1.5)


def test_check_gives_voxel_sizes_and_names_a_scan_of_another_sort(scans, tmp_path, cli):
    shutil.copytree(scans / "train", tmp_path / "train")
    nib.save(
        nib.Nifti1Image(head(30), np.diag([0.5, 0.5, 0.5, 1])), tmp_path / "train/good/small.nii.gz"
    )
    status, output, _ = cli("check", tmp_path)
    assert "voxels of 2.002x2.002x3 mm (9)" in output
    assert "a field of view of 44.05x52.06x36 mm (9)" in output
    assert status == 2
    assert "small.nii.gz shows something" in output


@pytest.mark.parametrize("flags", [[], ["--set", "threshold.value=0.5"]])
@pytest.mark.parametrize("name", ["scorer.bin", "scorer.onnx"])
def test_a_run_on_volumes_is_not_exported(scans, tmp_path, cli, name, flags):
    status, _, error = cli("export", scans / "run", "--out", tmp_path / name, *flags)
    assert (status, "use `predict`" in error) == (2, True)


def test_a_verdict_is_never_borrowed_from_the_other_kind(scans, trained, washers):
    with pytest.raises(ja.UserError, match="calibrated on images"):
        ja.load(trained).predict(scans / "test/good")
    with pytest.raises(ja.UserError, match="calibrated on volumes"):
        ja.load(scans / "run").predict(washers / "test/good")
    assert ja.load(trained, {"threshold.value": 1}).predict(scans / "test/good")[0].mask.ndim == 3


def test_a_run_on_volumes_is_updated_and_undone(scans, washers, tmp_path):
    run = shutil.copytree(scans / "run", tmp_path / "run")
    before, sick = ja.load(run), scans / "test/lesion/b.nii.gz"
    healthy = nib.Nifti1Image(head(22), AFFINE)
    known = ja.update(run, good=healthy, bad=sick, overrides={"threshold.escape_rate": 0.5}).known
    assert [*known.good, *known.bad] == pytest.approx(before.predict([healthy, sick]).score)
    assert ja.load(run).predict([healthy, sick]).anomalous.tolist() == [False, True]
    with pytest.raises(ja.UserError, match="calibrated on volumes"):
        ja.update(run, bad=washers / "test/chip")
    assert ja.update(run, undo=True).thresholds == before.thresholds


def test_examples_of_the_other_kind_do_not_count(run, scans, washers):
    ja.update(run, bad=washers / "test/chip/000.png")
    assert not ja.calibrate(run, scans).known.bad


def test_real_volumes(trained, shared, tmp_path, cli):
    inputs = [shared / "volumes" / name for name in ("nibabel", "dcm_qa")]
    status, _, error = cli("predict", trained, *inputs, "--out", tmp_path, "--threshold", 1)
    assert (status, error.count("is a 4D series")) == (2, 6)
    with (tmp_path / "predictions.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert len(rows) == 3
    for row in rows:
        source, result = nib.load(row["path"]), nib.load(tmp_path / row["map"])
        assert result.shape == source.shape
        np.testing.assert_allclose(result.affine, source.affine)
