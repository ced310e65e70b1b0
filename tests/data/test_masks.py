import io

import nibabel as nib
import numpy as np
import pytest
from PIL import Image, ImageFilter

from jax_anomaly import UserError
from jax_anomaly.data.samples import Sample

TRUTH = np.zeros((40, 40), bool)
TRUTH[4:14, 6:20] = TRUTH[22:36, 18:30] = True
LOWER = np.arange(40)[:, None] > 18


def truth_in(mask, shape=(40, 40)):
    sample = Sample(
        "x", np.zeros(shape), "crack", mask if isinstance(mask, np.ndarray) else str(mask)
    )
    return sample.read_mask(sample.read())


def paletted(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


MASKS = {
    "ones.png": TRUTH * np.uint8(1),
    "white.png": TRUTH * np.uint8(255),
    "bits.png": TRUTH,
    "bits.tif": TRUTH,
    "lossy.jpg": TRUTH * np.uint8(255),
    "lossy.webp": TRUTH * np.uint8(255),
    "viridis.png": np.where(TRUTH[..., None], (253, 231, 36), (68, 1, 84)).astype(np.uint8),
    "scaled labels.tif": TRUTH * np.where(LOWER, 4, 1.004).astype(np.float32),
    "labels.png": TRUTH * np.where(LOWER, 4, 1).astype(np.uint8),
    "far labels.png": TRUTH * np.where(LOWER, 255, 1).astype(np.uint8),
    "deep labels.png": TRUTH * np.where(LOWER, 900, 2).astype(np.uint16),
    "float.tif": TRUTH * np.float32(1),
    "colours.png": TRUTH[..., None]
    * np.where(LOWER[..., None], (255, 0, 0), (0, 0, 90)).astype("u1"),
    "opaque.png": np.dstack([TRUTH, TRUTH, TRUTH, TRUTH | True]) * np.uint8(255),
    "clear layer.png": np.dstack([0 * TRUTH] * 3 + [TRUTH]).astype(np.uint8) * 255,
    "palette.png": paletted(TRUTH * (1 + LOWER), [0, 0, 0, 128, 0, 0, 0, 255, 0]),
    "black last.png": paletted(~TRUTH, [255, 255, 255, 0, 0, 0]),
    "purple background.png": paletted(TRUTH, [68, 1, 84, 253, 231, 36]),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_form_of_mask(name, tmp_path):
    mask = MASKS[name]
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(tmp_path / name)
    read = truth_in(tmp_path / name)
    np.testing.assert_array_equal(read[0], TRUTH)


@pytest.mark.parametrize("top", [255, 120, 20])
@pytest.mark.parametrize("radius", [0.5, 2])
def test_soft_edges_are_cut_at_half_their_own_maximum(top, radius):
    soft = np.asarray(
        Image.fromarray(TRUTH * np.uint8(top)).filter(ImageFilter.GaussianBlur(radius))
    )
    np.testing.assert_array_equal(truth_in(soft)[0], soft > soft.max() / 2)


def test_a_thin_faint_label_is_not_taken_for_a_soft_edge():
    labels = TRUTH * np.uint8(255)
    labels[17, 3:35] = 60
    np.testing.assert_array_equal(truth_in(labels)[0], labels > 0)


def test_the_soft_masks_of_magnetic_tile(shared):
    for path in (shared / "magnetic_tile/ground_truth").rglob("*.png"):
        soft = np.asarray(Image.open(path))
        read = truth_in(path, soft.shape)
        np.testing.assert_array_equal(read[0], soft > soft.max() / 2, path.name)


def test_a_jpeg_saved_again_as_png():
    Image.fromarray(TRUTH * np.uint8(255)).save(stream := io.BytesIO(), "JPEG")
    np.testing.assert_array_equal(truth_in(np.asarray(Image.open(stream)))[0], TRUTH)


def test_an_empty_layer_is_empty_and_black_on_white_is_refused():
    assert not truth_in(np.full((40, 40, 4), (255, 255, 255, 0), np.uint8)).any()
    with pytest.raises(UserError, match="looks inverted"):
        truth_in(~TRUTH)


def test_a_volumes_mask_must_lie_where_its_scan_does(tmp_path):
    labels = np.repeat((TRUTH * (1.0 + 3 * LOWER))[..., None], 3, -1)
    scan = nib.Nifti1Image(labels.astype(np.uint8), np.diag([-1, -1, 2, 1]))
    nib.save(scan, tmp_path / "a.nii")
    sample = Sample("a.nii", str(tmp_path / "a.nii"), "lesion", str(tmp_path / "m.nii"))
    for mask in (nib.Nifti1Image(labels, scan.affine, scan.header), nib.as_closest_canonical(scan)):
        nib.save(mask, sample.mask)
        np.testing.assert_array_equal(
            sample.read_mask(sample.read()), sample.read().pixels[..., 0] > 0
        )
    nib.save(nib.Nifti1Image(labels, np.eye(4)), sample.mask)
    with pytest.raises(UserError, match="not aligned"):
        sample.read_mask(sample.read())
