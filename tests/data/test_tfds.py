import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import jax_anomaly as ja
from jax_anomaly.data import layouts
from jax_anomaly.data import tfds as records

tfds = pytest.importorskip("tensorflow_datasets")


@pytest.fixture(autouse=True)
def reads(tmp_path, monkeypatch):
    """The keys of the records that have been read, with a cache folder that starts empty."""
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    keys = []
    for name in ("__getitem__", "__getitems__"):

        def counted(source, key, read=getattr(ArrayRecordDataSource, name)):  # noqa: B008
            keys.append(key)
            return read(source, key)

        monkeypatch.setattr(ArrayRecordDataSource, name, counted)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return keys


def described(dataset):
    samples = dataset.train + dataset.val + dataset.test
    return [(s.name, s.kind, s.is_volume, s.mask is None) for s in samples]


def test_opening_reads_no_record(washers, tmp_path, cli, reads):
    folder, expected = tmp_path / "records", described(layouts.open_dataset(washers))
    assert cli("prepare", washers, "--out", folder, "--set=data.masks=labels")[0] == 0
    dataset = layouts.open_dataset(folder)
    assert (described(dataset), dataset.mask_set.setting, reads) == (expected, "labels", [])
    dataset.train[5].read()
    assert reads == [5]

    for file in folder.glob("*.samples.json"):  # as folders were prepared at first
        file.unlink()
    for count in (len(expected), 0):
        reads.clear()
        dataset = layouts.open_dataset(folder)
        assert (described(dataset), dataset.mask_set.setting) == (expected, "labels")
        assert len(reads) == count


def test_training_from_records_equals_training_from_the_folder(
    washers, trained, tiny, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(records, "SHARD_BYTES", 10_000)
    assert cli("prepare", washers, "--out", tmp_path / "records")[0] == 0
    assert len(list(tmp_path.glob("records/*train*"))) > 3
    assert len(tfds.builder_from_directory(tmp_path / "records").as_data_source("test")) == 18
    model = ja.train(tmp_path / "records", tmp_path / "run", config=tiny)
    assert model.checkpoint == ja.load(trained).checkpoint
    ours, theirs = ja.evaluate(tmp_path / "run"), ja.evaluate(trained, out=tmp_path / "out")
    assert (ours["per_kind"], ours["synthetic"]) == (theirs["per_kind"], True)


def test_a_table_keeps_files_that_folders_pass_over(tmp_path, cli):
    image, mask = np.arange(80, dtype=np.uint8).reshape(8, 10), np.eye(8, 10, dtype=bool)
    np.save(tmp_path / "a.npy", image)
    Image.fromarray(mask).save(tmp_path / "mask.gif")
    (tmp_path / "data.csv").write_text("image,mask\na.npy,mask.gif")
    assert cli("prepare", tmp_path / "data.csv", "--out", tmp_path / "records")[0] == 0
    (sample,) = layouts.open_dataset(tmp_path / "records").test
    np.testing.assert_array_equal(sample.read().pixels[0, ..., 0], image)
    np.testing.assert_array_equal(sample.read_mask(sample.read())[0], mask)


def test_volumes_survive(tmp_path, cli):
    voxels = np.random.default_rng(0).random((5, 6, 7), np.float32)
    (tmp_path / "scans").mkdir()
    nib.save(nib.Nifti1Image(voxels, np.diag([-1, 2, 3, 1])), tmp_path / "scans/a.nii.gz")
    assert cli("prepare", tmp_path / "scans", "--out", tmp_path / "records")[0] == 0
    (sample,) = layouts.open_dataset(tmp_path / "records").train
    scan = sample.read()
    assert sample.is_volume
    np.testing.assert_array_equal(scan.as_stored(scan.pixels[..., 0]), voxels)


def test_mnist_keeps_its_labels(shared, tmp_path, cli):
    with np.load(shared / "mnist.npz") as mnist:
        few = {key: mnist[key][:300] for key in mnist}
    np.savez(tmp_path / "few.npz", **few)
    assert cli("prepare", tmp_path / "few.npz", "--out", tmp_path / "records")[0] == 0
    dataset = layouts.open_dataset(tmp_path / "records", normal_label=4)
    images = [sample.read().pixels[0, ..., 0] for sample in dataset.train]
    np.testing.assert_array_equal(images, few["x_train"][few["y_train"] == 4])
    assert [s.kind == "good" for s in dataset.test] == list(few["y_test"] == 4)


class Squares(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(num_classes=2),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {split: self._generate_examples() for split in ("train", "test")}

    def _generate_examples(self):
        for index in range(6):
            yield index, {"image": Image.new("RGB", (8, 8), (index, 0, 0)), "label": index % 2}


class NeedsTensorflow(Squares):
    def _generate_examples(self):
        from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow

        yield 0, tensorflow.io.gfile


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", tmp_path)
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


@pytest.mark.usefixtures("offline")
def test_a_data_set_by_name(reads):
    for count in (12, 0):  # prepared and listed, then found
        reads.clear()
        dataset = layouts.open_dataset("tfds:squares", normal_label=1)
        assert len(reads) == count
        assert sorted(sample.read().pixels.max() for sample in dataset.train) == [1, 3, 5]
        assert sorted(sample.kind for sample in dataset.test) == ["0"] * 3 + ["good"] * 3


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("name", "message"), [("needs_tensorflow", "tfds-catalogue"), ("no_such", "check the name")]
)
def test_a_name_that_cannot_be_prepared_gets_one_line(name, message):
    with pytest.raises(ja.UserError, match=message) as caught:
        layouts.open_dataset(f"tfds:{name}")
    assert "\n" not in str(caught.value)


def test_a_tables_fields_and_mask_rule_survive(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (4, 8, 8), np.uint8)
    pixels[3] = 255 * (pixels[3] > 60)
    for name, plane in zip("abcm", pixels, strict=True):
        Image.fromarray(plane).save(tmp_path / f"{name}.png")
    (tmp_path / "t.csv").write_text(
        "image_x,image_y,kind,mask,region,subject\na.png,b.png,good,,m.png,p1\nc.png,a.png,cut,m.png,,"
    )
    given = layouts.open_dataset(tmp_path / "t.csv", masks="labels:255")
    (tmp_path / "records").mkdir()
    parts = {"train": given.train, "val": [], "test": given.test, "bad": given.test}
    records.write(parts, tmp_path / "records", lambda items, _: items)
    dataset = layouts.open_dataset(tmp_path / "records")
    (good,), (bad,) = dataset.train, dataset.test
    assert [(sample.name, sample.kind) for sample in dataset.bad] == [("c.png", "cut")]
    assert (good.subject, good.channel_names, bad.subject) == ("p1", ("x", "y"), None)
    np.testing.assert_array_equal(good.read().pixels[0], np.dstack(pixels[:2]))
    np.testing.assert_array_equal(good.read_region(good.read())[0], pixels[3] > 0)
    np.testing.assert_array_equal(bad.read_mask(bad.read())[0], pixels[3] == 0)
    (bad,) = layouts.open_dataset(tmp_path / "records", masks="labels").test
    np.testing.assert_array_equal(bad.read_mask(bad.read())[0], pixels[3] > 0)
