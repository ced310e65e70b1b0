import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFilter

from jax_anomaly import UserError
from jax_anomaly.data import checks, layouts, masks
from jax_anomaly.data.samples import Sample

Y, X = np.mgrid[:96, :96]
DISC = np.hypot(Y - 40, X - 50) < 14
WHITE = DISC * np.uint8(255)


def photograph(seed=0):
    noise = np.random.default_rng(seed).normal(0, 4, X.shape)
    return (120 + 60 * np.cos(Y / 9) + noise).astype(np.uint8)


def compressed(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(stream))


def flag(pixels, lossy=False):
    return masks.looks_like_labels(replace(Sample("a", pixels).read(), lossy=lossy))


LABELS = {
    "white": WHITE,
    "ones": DISC.astype(np.uint8),
    "floats": DISC.astype(np.float32),
    "classes": (DISC * (1 + (Y > 40) + (X > 50))).astype(np.uint8),
    "diagonal crack": (X == Y) * np.uint8(255),
    "red on white": np.where(DISC[..., None], (255, 0, 0), 255).astype(np.uint8),
    "green on brown": np.where(DISC[..., None], (0, 140, 0), (140, 70, 20)).astype(np.uint8),
    "soft": np.asarray(Image.fromarray(WHITE).filter(ImageFilter.GaussianBlur(1))),
    "jpeg": compressed(WHITE),
}
FRAMES = {
    "photograph": photograph(),
    "object on black": photograph() * DISC,
    "lamp off": 0 * WHITE,
    "hot pixels": (np.random.default_rng(0).random(X.shape) < 0.01) * np.uint8(255),
    "dark noise": np.random.default_rng(0).poisson(0.3, X.shape).astype(np.uint8),
    "underexposed": photograph() // 128,
    "saturated": np.full(X.shape, 255, np.uint8),
    "overexposed": np.clip(photograph() * 3.5, 0, 255).astype(np.uint8),
    "spot on flat grey": np.where(DISC, 240, 110).astype(np.uint8),
}


@pytest.mark.parametrize("name", LABELS)
def test_label_images_are_noticed(name):
    assert flag(LABELS[name], lossy=name == "jpeg")


@pytest.mark.parametrize("name", FRAMES)
def test_a_faulty_frame_is_not_a_label_image(name):
    assert not flag(FRAMES[name])
    assert not flag(compressed(FRAMES[name]), lossy=True)


def refused(pixels):
    return masks.is_plainly_labels(Sample("a", pixels).read())


def test_a_nearly_black_frame_is_not_refused_though_it_may_be_labels():
    levels = LABELS["classes"]
    for frame in (LABELS["ones"], levels, levels * np.uint16(257), levels / 255, levels * 1.0):
        assert flag(frame)
        assert not refused(frame)
    assert all(refused(LABELS[name]) for name in ("white", "floats", "soft", "red on white"))


@pytest.mark.parametrize("gain", [0.005, 0.02, 0.1, 2, 8])
def test_no_slice_of_a_scan_is_refused_however_it_is_exposed(gain, shared):
    slices = (np.asarray(Image.open(f)) for f in sorted(shared.glob("lgg/test/*/*.png"))[::2])
    assert not any(refused((one * float(gain)).clip(0, 255).astype(np.uint8)) for one in slices)


def judged(images):
    samples = [Sample(f"{index}.png", image) for index, image in enumerate(images)]
    return checks.refuse_label_images(samples, [flag(image) for image in images])


def test_label_images_are_refused_only_among_continuous_tone_ones():
    photographs = [photograph(seed) for seed in range(5)]
    with pytest.raises(UserError, match=r"5\.png looks like a mask.*table"):
        judged([*photographs, WHITE])
    assert judged([*photographs, 0 * WHITE]) is False
    assert judged([WHITE, 0 * WHITE, LABELS["soft"], FRAMES["hot pixels"]]) is True
    assert judged([0 * WHITE] * 3) is True


def test_digits_may_be_trained_on_grey_or_binarised(shared):
    with np.load(shared / "mnist.npz") as mnist:
        digits = mnist["x_train"][:3000]
    assert judged(digits) is True
    assert judged((digits > 127) * np.uint8(255)) is True


@pytest.mark.parametrize("name", ["bottle", "magnetic_tile", "parts/paper", "volumes/brains"])
def test_real_masks_are_told_from_their_images(name, shared):
    test = layouts.open_dataset(shared / name).test
    assert not any(masks.looks_like_labels(sample.read()) for sample in test)
    flags = [masks.looks_like_labels(Sample(s.mask, s.mask).read()) for s in test if s.mask]
    assert np.mean(flags) > 0.9


def test_check_names_a_mask_whatever_it_is_called(data, cli):
    Image.fromarray(WHITE).save(data / "test/chip/extra.png")
    status, output, _ = cli("check", data)
    assert status == 2
    assert "test/chip/extra.png looks like a mask or label image" in output
    assert "the background, 0, is anomalous (data.masks=labels)" in output
