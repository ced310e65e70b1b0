import dataclasses
import json

import numpy as np
import pytest

from jax_anomaly import UserError
from jax_anomaly.data.intensity import Intensity, Levels

RNG = np.random.default_rng(0)
PICTURE = RNG.integers(0, 256, (1, 40, 40, 1), np.uint8)
DEEP = RNG.integers(1000, 3000, PICTURE.shape, np.uint16)
NOISE = RNG.random(PICTURE.shape)


def fitted(*images):
    """As a run stores and loads it."""
    intensity = Intensity.fit([Levels.of(image) for image in images])
    return Intensity(**json.loads(json.dumps(dataclasses.asdict(intensity))))


@pytest.mark.parametrize(
    "trained", [PICTURE, PICTURE * np.uint16(257), PICTURE / 255, PICTURE * 1.0, DEEP, DEEP / 4095]
)
def test_the_training_type_has_one_range_whatever_a_frame_shows(trained):
    intensity = fitted(trained)
    expected = intensity.range_of(trained)
    assert expected[0] <= trained.min() < trained.max() <= expected[1]
    top = 1e6 if trained.dtype.kind == "f" else np.iinfo(trained.dtype).max
    for frame in (0 * NOISE, 1.5 * NOISE, 15 * NOISE, 0 * NOISE + top):
        assert intensity.range_of(frame.astype(trained.dtype), white=7) == expected


@pytest.mark.parametrize(
    ("frame", "white"),
    [
        (1.5 * NOISE, 255),
        (15 * NOISE, 255),
        ((3 * NOISE).round(), 255),
        (0 * NOISE + 255, 255),
        (NOISE, 1),
        (0.02 * NOISE, 1),
        (1.05 * NOISE, 1),
        (0 * NOISE + 1, 1),
        (PICTURE / 255 + (NOISE > 0.97), 1),
    ],
)
def test_floats_for_an_8_bit_run(frame, white):
    assert fitted(PICTURE).range_of(frame) == (0, white)


@pytest.mark.parametrize(
    ("frame", "white"), [(NOISE.round(), 255), (1.2 * NOISE, 1), (DEEP, 4095), (DEEP * 1.0, 4095)]
)
def test_an_unclear_scale_needs_the_setting(frame, white):
    with pytest.raises(UserError, match=r"score\.white"):
        fitted(PICTURE).range_of(frame)
    assert fitted(PICTURE).range_of(frame, white) == pytest.approx((0, white))


def test_a_run_on_floats_to_255_reads_integers():
    intensity = fitted(PICTURE * 1.0)
    low, high = intensity.range_of(PICTURE * 1.0)
    for same in (PICTURE, PICTURE // 40, PICTURE.astype(int)):
        assert intensity.range_of(same) == (low, high)
    assert intensity.range_of(PICTURE * np.uint16(257)) == pytest.approx((257 * low, 257 * high))


def test_a_lamp_off_frame_of_counts_in_floats_is_dark():
    intensity = fitted(DEEP + 30_000)
    assert intensity.range_of(20 * NOISE) == (intensity.low, intensity.high)


def test_a_record_without_types_still_loads():
    intensity = Intensity(low=500, high=3500, full_scale=65535)
    assert intensity.range_of(DEEP) == intensity.range_of(DEEP * 1.0) == (500, 3500)
    assert intensity.range_of(DEEP / 65535) == pytest.approx((500 / 65535, 3500 / 65535))
    assert intensity.describe() == "black to white is 500 to 3500 in 16-bit images"


def test_a_set_of_mixed_types_is_described():
    expected = "black to white is 0 to 255 in 8-bit images, and 0 to 1 in float images"
    assert fitted(PICTURE, PICTURE / 255).describe() == expected
