import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import jax_anomaly as ja
from jax_anomaly.methods import alocc
from jax_anomaly.run import log as logs

DIGITS, LABELS = load_digits(return_X_y=True)
IMAGES = (DIGITS.reshape(-1, 8, 8) * 15).astype(np.uint8)
SMALL = {"method": "alocc", "model.widths": (8,), "model.latent": 8, "score.bilateral": 0}


def test_every_score_of_d_finds_other_digits(tmp_path):
    normal, new = IMAGES[:1400][LABELS[:1400] == 0], slice(1400, None)
    ja.train(normal, tmp_path / "run", config=SMALL | {"train.steps": 800})
    np.save(tmp_path / "normal.npy", normal)
    for by, least in {"both": 0.97, "combined": 0.97, "drx": 0.8}.items():
        model = ja.calibrate(tmp_path / "run", tmp_path / "normal.npy", {"score.by": by})
        assert roc_auc_score(LABELS[new] != 0, model.predict(IMAGES[new]).score) > least


def test_it_stops_at_one_step_whatever_the_dispatch_and_stays_stopped(tmp_path):
    config = SMALL | {"train.steps": 3000, "train.stop_error": 0.9}
    normal, other = IMAGES[LABELS == 1], {"train.log_every": 33}
    first = ja.train(normal, tmp_path / "a", config=config)
    assert first.checkpoint.final
    assert 100 <= first.checkpoint.step == logs.read(first.run)[-1]["step"] < 3000
    running = first.params["running"]
    assert running["error"] < 0.9 * running["variance"]
    assert running["variance"] == pytest.approx((normal / 127.5).var(0).mean(), rel=0.15)
    assert ja.train(normal, tmp_path / "b", config=config | other).checkpoint == first.checkpoint
    longer = ja.train(normal, tmp_path / "a", config=config | {"train.steps": 4000})
    assert longer.checkpoint == first.checkpoint


def test_distortions_move_pixels_and_invent_none():
    images = np.random.default_rng(0).normal(size=(16, 14, 14, 1)).astype("f")
    distorted = np.asarray(alocc.distort(jax.random.key(0), images))
    assert np.isin(distorted, images).all()
    assert (distorted != images).mean() > 0.4
