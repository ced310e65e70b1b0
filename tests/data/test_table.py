import os

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from jax_anomaly import UserError
from jax_anomaly.data import layouts
from jax_anomaly.data.survey import Survey

SPOT = np.zeros((16, 16), np.uint8)
SPOT[4:8, 5:10] = 255
TABLE = "image,kind,mask\nsub/größe.png,good,\na.png,good,\nb.png,Riß,spot.png\n"


@pytest.fixture
def table(tmp_path):
    """Writes a table beside a few images, volumes and masks, and returns its path."""
    rng = np.random.default_rng(0)
    (tmp_path / "sub").mkdir()
    files = {name: rng.integers(0, 255, SPOT.shape, np.uint8) for name in "abcd"}
    files |= {"sub/größe": files["a"].T, "spot": SPOT, "empty": 0 * SPOT}
    for name, pixels in files.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
        nib.save(nib.Nifti1Image(np.dstack([pixels] * 3), np.eye(4)), tmp_path / f"{name}.nii")

    def write(text, encoding="utf-8", name="data.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def parts(path):
    dataset = layouts.open_dataset(path)
    return [[(s.name, s.kind) for s in p] for p in (dataset.train, dataset.val, dataset.test)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE, "utf-8-sig"),
        (TABLE.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (TABLE.replace(",", ";"), "cp1252"),
        ("sep=;\n" + TABLE.replace(",", ";"), "utf-8"),
        ("Image list,,\n,,\n" + TABLE.replace("\n", "\n\n") + ",,\n", "utf-8"),
        (TABLE.replace("/", "\\").replace("\n", "\r"), "utf-8"),
        (TABLE.replace("image,kind", ' Image ,"KIND"').replace("good,", " OK ,NA"), "utf-8"),
        (TABLE.replace("good,", "good").replace("mask", "mask,notes,"), "utf-8"),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(text, encoding, table):
    train = [("sub/größe.png", "good"), ("a.png", "good")]
    assert parts(table(text, encoding)) == [train, [], [("b.png", "Riß")]]


def test_without_kinds_the_mask_decides_and_a_subject_stays_together(table):
    text = "image,mask,subject\na.png,,1\nb.png,empty.png,2\nc.png,spot.png,x\nd.png,empty.png,X"
    train, test = (
        [("a.png", "good"), ("b.png", "good")],
        [("c.png", "anomalous"), ("d.png", "good")],
    )
    assert parts(table(text)) == [train, [], test]
    sample = layouts.open_dataset(table(text)).test[0]
    assert sample.subject == "x"
    np.testing.assert_array_equal(sample.read_mask(sample.read())[0], SPOT > 0)


def test_a_volume_trains_with_its_mask(table):
    dataset = layouts.open_dataset(table("image,mask,split\na.nii,spot.nii,train\nb.nii,,Val"))
    assert dataset.train[0].read_mask(dataset.train[0].read()).sum() == 60
    assert [sample.name for sample in dataset.val] == ["b.nii"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file\na.png", "no column named image"),
        ("image\n", "no rows"),
        ("image,image_ir\na.png,b.png", "both image and image_ir"),
        ("image,kind,Kind\na.png,good,good", "two columns named kind"),
        ("image,label\na.png,crack", "column label but none named kind"),
        ("image,mask_path\na.png,spot.png", "none named mask"),
        ("image,Patient ID\na.png,1", "none named subject"),
        ("image,kind\na.png,good,b", "line 2 has more cells"),
        ("image,kind\n,good", "line 2 has no image"),
        ("image,kind\na.png,good\nb.png,", "line 3 has no kind"),
        ("image,kind,split\na.png,,train\nb.png,0,test", "line 3 has the kind '0': write good"),
        ("image\na.png\n./a.png", "lines 2 and 3"),
        ("image\na.png\nz.png", r"line 3: .*z\.png does not exist"),
        ("image,split\na.png,dev", "split 'dev'"),
        ("image,split,kind\na.png,train,crack", "train must be normal"),
        ("image,split,kind\na.nii,train,tumour", "train must be normal"),
        ("image,split,mask\na.png,train,spot.png", "train must be normal"),
        ("image,kind,mask\na.png,good,spot.png", "is good, but its mask is not empty"),
        ("image,split,subject\na.png,train,p1\nb.png,test,P1", "line 3 puts the subject p1"),
        ("PK\x03\x04", "save its sheet as CSV"),
    ],
)
def test_a_faulty_table_gets_a_message_that_names_the_cause(text, message, table):
    with pytest.raises(UserError, match=message):
        layouts.open_dataset(table(text))


def test_a_workbook_is_refused(table):
    with pytest.raises(UserError, match="save its sheet as CSV"):
        layouts.open_dataset(table(TABLE, name="data.xlsx"))


def test_channels_are_stacked_in_the_order_of_their_columns(table, tmp_path):
    (sample,) = layouts.open_dataset(table("image_z,image_a,region\nb.png,a.png,spot.png")).train
    expected = np.dstack([Image.open(tmp_path / name) for name in ("b.png", "a.png")])
    np.testing.assert_array_equal(sample.read().pixels[0], expected)
    np.testing.assert_array_equal(sample.read_region(sample.read())[0], SPOT > 0)
    assert sample.channel_names == ("z", "a")


def test_a_channel_may_be_in_colour_but_not_of_another_type(table, tmp_path):
    grey = np.asarray(Image.open(tmp_path / "b.png"))
    Image.fromarray(colour := np.dstack([grey, grey.T, grey[::-1]])).save(tmp_path / "b.png")
    (sample,) = layouts.table_samples(table("image_ir,image_rgb\na.png,b.png"))
    prepared = Survey.of([sample]).input_format((16, 16)).prepare(sample.read(), sample)
    np.testing.assert_allclose(prepared[0, ..., 1:], colour / 127.5 - 1, atol=1e-6)
    Image.fromarray(grey * np.uint16(257)).save(tmp_path / "b.png")
    with pytest.raises(UserError, match=r"b\.png is uint16 and .*a\.png is uint8"):
        sample.read()


def test_channels_must_share_a_grid_but_not_an_orientation(table, tmp_path):
    (sample,) = layouts.table_samples(table("image_1,image_2\na.nii,b.nii"))
    first = nib.load(tmp_path / "a.nii")
    nib.save(first.as_reoriented([[1, -1], [0, 1], [2, 1]]), tmp_path / "b.nii")
    np.testing.assert_array_equal(*np.moveaxis(sample.read().pixels, -1, 0))
    shifted = nib.affines.from_matvec(np.eye(3), [2, 0, 0])
    for other in (nib.Nifti1Image(first.get_fdata(), shifted), first.slicer[:8]):
        nib.save(other, tmp_path / "b.nii")
        with pytest.raises(UserError, match=r"b\.nii .* is not on the grid of"):
            sample.read()


def test_an_empty_region_is_refused(table):
    (sample,) = layouts.table_samples(table("image,region\na.png,empty.png"))
    with pytest.raises(UserError, match=r"empty\.png is empty"):
        sample.read_region(sample.read())


def test_every_row_can_be_scored_whatever_its_labels(table, tmp_path):
    samples = layouts.table_samples(table("image,label,split\na.png,1,x\nmissing.png,0,y"))
    folder = os.path.realpath(tmp_path)
    assert [sample.name for sample in samples] == [f"{folder}/a.png", f"{folder}/missing.png"]


def test_a_misnamed_region_is_not_passed_over_in_scoring(table):
    with pytest.raises(UserError, match="column roi but none named region"):
        layouts.table_samples(table("image,ROI\na.png,spot.png"))


def test_check_reads_the_known_bad_parts(table, tmp_path, cli):
    (tmp_path / "c.png").write_bytes(b"damaged")
    path = table("image,split,kind\na.png,train,good\nb.png,train,good\nc.png,val,crack")
    assert "c.png is not a readable image" in cli("check", path)[1]


def test_the_patients_of_lgg(shared):
    dataset = layouts.open_dataset(shared / "volumes/lgg/all_contrasts.csv")
    assert [len(part) for part in (dataset.train, dataset.val, dataset.test)] == [18, 4, 11]
    assert {sample.kind for sample in dataset.test} == {"anomalous"}
    scan = dataset.train[0].read()
    assert scan.pixels.shape[-1] == 3
    assert dataset.train[0].read_mask(scan).any()


@pytest.mark.parametrize("kind", ["Beë Tögü-Façnügü", "廓博换怠廓", "spot 🔧 ✅"])
def test_utf_8_is_never_taken_for_a_code_page(kind, table):
    test = parts(table(f"image,kind\nsub/größe.png,{kind}\n"))[2]
    assert test == [("sub/größe.png", kind)]


@pytest.mark.parametrize("kind", ["arañazo", "pièce cassée", "blåst", "corrosão"])
def test_western_accents_survive_windows_code_page(kind, table):
    assert parts(table(f"image;kind\r\na.png;{kind}\r\n", "cp1252"))[2] == [("a.png", kind)]


@pytest.mark.parametrize(("kind", "encoding"), [("pęknięcie", "cp1250"), ("正常", "gb18030")])
def test_a_guessed_code_page_is_never_silent(kind, encoding, table, capsys):
    parts(table(f"image;kind;notes\na.png;crack;{kind}\n", encoding))
    parts(table(f"image;kind\na.png;{kind}\n", "utf-16"))
    assert not capsys.readouterr().err
    parts(table(f"image;kind\na.png;{kind}\n", encoding))
    assert "code page was guessed and line 2 reads" in capsys.readouterr().err
