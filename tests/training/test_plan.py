"""What `train` decides from the normal images."""

import numpy as np
import pytest
from PIL import Image

import jax_anomaly as ja
from jax_anomaly import methods
from jax_anomaly.data import layouts
from jax_anomaly.data.survey import Survey
from jax_anomaly.training import plan


def decided(data, **stated):
    dataset = layouts.open_dataset(data)
    stated = {key.replace("__", "."): value for key, value in stated.items()}
    settings, input_format = plan.decide(stated, dataset, Survey.of(dataset.train))
    return settings.config.method, input_format


def photographs(h, w, channels=3):
    return np.random.default_rng(0).integers(60, 200, (2, h, w, channels), np.uint8)


def discs(radii):
    y, x = np.ogrid[-64:64, -64:64]
    return np.stack([(np.hypot(y, x) < radius) * np.uint8(150) for radius in radii])


@pytest.mark.parametrize(
    ("images", "method"),
    [
        (photographs(200, 200), "features"),
        (photographs(200, 200, 1), "features"),
        (discs([40] * 20), "features"),  # a part on black
        (discs(range(20, 60, 2)), "anoddpm"),  # slices through a body
        (photographs(28, 28, 1), "anoddpm"),
        (photographs(200, 200, 5), "anoddpm"),
    ],
)
def test_the_images_choose_the_method_and_it_says_why(images, method, capsys):
    assert decided(images)[0] == method
    assert f"method {method}, since" in capsys.readouterr().err


def test_the_public_sets_get_the_method_that_is_better_on_them(shared):
    parts = [shared / "bottle", shared / "magnetic_tile", *(shared / "parts").iterdir()]
    assert {decided(data)[0] for data in parts} == {"features"}
    assert {decided(shared / name)[0] for name in ("lgg", "volumes/brains", "mnist.npz")} == {
        "anoddpm"
    }


@pytest.mark.parametrize(
    "stated",
    [{"preset": "small"}, {"score__sampler": "chain"}, {"train__steps": 5}, {"model__width": 16}],
)
def test_settings_of_anoddpm_still_mean_anoddpm(stated):
    assert decided(photographs(200, 200), **stated)[0] == "anoddpm"


def test_other_settings_leave_the_choice_open_or_mean_features():
    assert decided(photographs(200, 200), seed=1, threshold__false_alarm_rate=0.1)[0] == "features"
    assert decided(photographs(28, 28), model__bank=99)[0] == "features"
    with pytest.raises(ja.UserError, match=r"model\.bank=1 is not valid"):
        decided(photographs(28, 28), model__bank=1)


def test_a_size_does_not_choose_the_method():
    plan.provisional({"data.size": 100})
    assert decided(photographs(200, 200), data__size=100)[0] == "features"
    with pytest.raises(ja.UserError, match="must divide by 16: use 112"):
        decided(discs(range(20, 60, 2)), data__size=100)


def test_cosine_sizes_its_input_for_dinov2_whatever_the_cnn():
    stated = {"model__compare": "cosine", "model__cnn": "timm/resnet18.a1_in1k"}
    assert decided(photographs(300, 300), **stated)[1].size == (280, 280)


@pytest.mark.parametrize("name", methods.REGISTRY)
@pytest.mark.parametrize("shape", [(600, 200), (300, 450)])
def test_every_method_keeps_the_aspect_ratio(name, shape):
    _, found = decided(photographs(*shape), method=name)
    assert not found.tile
    assert found.size[0] / found.size[1] == pytest.approx(shape[0] / shape[1], rel=0.2)


@pytest.mark.parametrize(
    ("shape", "count"), [((256, 4096), 8), ((3000, 200), 7), ((2048, 2448), 4)]
)
def test_strips_and_large_images_are_tiled(shape, count):
    _, found = decided(photographs(*shape, 1))
    scaled = found.to_network_size(np.zeros((1, *shape, 1), "f"))
    assert len(found.tiling.corners(scaled.shape)) == count
    assert not decided(photographs(*shape, 1), data__tile=False)[1].tile


@pytest.mark.parametrize("name", methods.REGISTRY)
def test_a_rectangular_input_trains_and_finds_a_defect_in_its_place(name, tiny_settings, tmp_path):
    normal = np.random.default_rng(0).normal(100, 3, (25, 32, 64, 3)).astype("u1")
    side = tiny_settings[name]["data.size"]
    model = ja.train(
        normal[1:], tmp_path, config=tiny_settings[name] | {"data.size": (side, 2 * side)}
    )
    normal[0, 2:14, 48:62] = (250, 0, 250)
    (found,) = model.predict(normal[0])
    assert found.anomaly_map[2:14, 48:62].mean() > found.anomaly_map[18:, :32].mean()


@pytest.mark.slow
def test_a_strip_is_tiled_at_its_own_scale_and_resumed_as_it_began(tiny, tmp_path):
    rng, config = np.random.default_rng(0), {k: v for k, v in tiny.items() if k != "data.size"}
    (tmp_path / "data").mkdir()
    for index in range(9):
        Image.fromarray(rng.normal(100, 3, (80, 900)).astype("u1")).save(
            tmp_path / f"data/{index}.png"
        )
    for steps in (30, 60):
        model = ja.train(
            tmp_path / "data", tmp_path / "run", config=config | {"train.steps": steps}
        )
    assert model.config.data.tile
    image = rng.normal(100, 3, (80, 1500)).astype("u1")
    image[30:42, 1400:1412] = 250
    (found,) = model.predict(image)
    assert found.anomalous
    assert found.mask[30:42, 1400:1412].mean() > 0.6 > found.mask.sum() / 1000


@pytest.mark.parametrize("shape", [(1, 2048), (16, 2048), (9000, 40)])
def test_a_very_narrow_strip_takes_few_tiles(shape):
    _, found = decided(photographs(*shape, 1), method="features")
    scaled = found.to_network_size(np.zeros((1, *shape, 1), "f"))
    assert len(found.tiling.corners(scaled.shape)) <= 20
