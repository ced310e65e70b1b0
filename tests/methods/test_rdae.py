import csv

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import optimize

import jax_anomaly as ja
from jax_anomaly.methods import rdae
from jax_anomaly.settings import Settings

SMALL = {"method": "rdae", "model.hidden": (32,), "model.latent": 3, "score.bilateral": 0}
SMALL |= {"train.steps": 600, "train.learning_rate": 5e-3, "train.checkpoint_every": 300}


def waves(count):
    phases = np.random.default_rng(0).uniform(0, 7, (count, 1, 1))
    return (128 + 80 * np.sin(np.indices((8, 8)).sum(0) / 2 + phases)).astype(np.uint8)


@pytest.mark.parametrize("penalty", ["l1", "l21"])
@pytest.mark.parametrize("amount", [0.3, 5])
def test_shrinking_minimises_the_penalised_distance(penalty, amount):
    residual = np.random.default_rng(0).normal(size=(1, 2, 2, 1))
    size = {"l1": lambda s: np.abs(s).mean(), "l21": lambda s: np.sqrt(np.mean(s**2))}[penalty]

    def cost(s):
        return np.mean((s - residual.ravel()) ** 2) / 2 + amount * size(s)

    best = optimize.minimize(cost, np.zeros(4), method="Powell", tol=1e-10).x
    model = Settings.resolve(
        SMALL, {"model.penalty": penalty, "model.relative": False}
    ).config.model
    shrunk = rdae.shrink(residual, amount, rdae.sizes(model, {}, residual, residual))
    np.testing.assert_allclose(shrunk.ravel(), best, atol=1e-3)


def test_it_lists_the_outliers_of_a_folder_and_does_not_calibrate_on_them(tmp_path):
    images, odd = waves(150), range(0, 150, 10)
    images[odd] = np.random.default_rng(1).integers(0, 256, (15, 8, 8))
    names = [f"{'=<i>' * (index in odd)}{index}.png".replace("/", "") for index in range(150)]
    (folder := tmp_path / "data").mkdir()
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(folder / name)
    model = ja.train(folder, tmp_path / "run", config=SMALL | {"score.by": "peak"})

    def table(name):
        return list(csv.DictReader((tmp_path / "run/outliers" / name).read_text().splitlines()))

    listed = [row["path"] for row in table("outliers.csv")]
    assert set(listed[:15]) == {f"./{names[index]}" for index in odd}
    assert len(listed) < 22
    counts = [int(row["outliers"]) for row in table("counts.csv")]
    assert counts == sorted(counts, reverse=True)
    assert "<i>" not in (tmp_path / "run/outliers/report.html").read_text()
    for judge in (model, ja.calibrate(tmp_path / "run")):
        assert judge.predict(images[odd]).anomalous.all()
    assert model.predict(waves(400)[150:]).anomalous.mean() < 0.15
    _, sparse = model.split(images)
    assert sparse[odd].any((1, 2, 3)).all()
    assert sparse.any((1, 2, 3)).sum() < 22


def test_l1_takes_out_sparse_noise_and_resuming_keeps_each_images_state(tmp_path):
    clean, config = waves(150), SMALL | {"model.penalty": "l1"}
    noisy = np.where(np.random.default_rng(1).random(clean.shape) < 0.08, 255, clean).astype("u1")
    model = ja.train(noisy, tmp_path / "whole", config=config)
    regular, sparse = (part[..., 0] * 127.5 for part in model.split(noisy))
    assert np.mean((regular + 127.5 - clean) ** 2) < np.mean((noisy - 1.0 * clean) ** 2) / 10
    assert (sparse[noisy == 255] > 0).all()
    ja.train(noisy, tmp_path / "halves", config=config | {"train.steps": 300})
    assert ja.train(noisy, tmp_path / "halves", config=config).checkpoint == model.checkpoint


@pytest.mark.parametrize(
    ("changes", "rounds"),
    [
        ({"model.shrinkage": 1e-6}, 1),  # S takes everything, so nothing is unexplained
        ({"model.shrinkage": 9, "train.learning_rate": 1e-12}, 2),  # S is empty, and L stands still
        ({"model.shrinkage": 9}, None),
    ],
)
def test_either_test_of_convergence_stops_it(changes, rounds):
    config, key = Settings.resolve(SMALL, changes).config, jax.random.key(0)
    images = waves(4)[..., None] / np.float32(127.5) - 1

    @jax.jit
    def one_round(state):
        return jax.lax.fori_loop(
            0, 100, lambda _, s: rdae.step(key, config, s, images, np.arange(4))[0], state
        )

    first = one_round(rdae.init(key, config, images, 4))
    stopped = [bool(rdae.converged(config, state)) for state in (first, one_round(first))]
    assert stopped == [rounds == 1, rounds is not None]


@pytest.mark.parametrize(("count", "last"), [(4, 1000), (1920, 2000)])
def test_it_stops_after_its_epochs_but_not_too_soon(count, last):
    config = Settings.resolve(SMALL).config
    state = rdae.init(jax.random.key(0), config, np.zeros((2, 8, 8, 1), "f"), count)
    stopped = [bool(rdae.converged(config, state._replace(step=n))) for n in (last - 1, last)]
    assert stopped == [False, True]


def test_too_many_images_are_refused():
    with pytest.raises(ja.UserError, match=r"lower data\.size"):
        rdae.init(
            jax.random.key(0), Settings.resolve(SMALL).config, np.zeros((1, 64, 64, 3)), 10**5
        )
