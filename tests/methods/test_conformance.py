"""What the loop and the evaluator rely on, for every method in the registry."""

import json

import numpy as np
import pytest

import jax_anomaly as ja
from jax_anomaly import methods
from jax_anomaly.workflows import logs, settings

pytestmark = pytest.mark.parametrize("name", methods.REGISTRY)


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_defaults_obey_their_own_rules(name, preset):
    config = settings.resolve({"method": name, "preset": preset})
    assert settings.resolve(config).to_dict() == config.to_dict()


def test_it_learns_scores_each_image_on_its_own_and_is_evaluated(
    name, tiny_settings, washers, tmp_path
):
    model = ja.train(washers, tmp_path, config=tiny_settings[name])
    if not model.method.fit:
        first, last = (
            row["validation_loss"] for row in logs.read(model.run) if "validation_loss" in row
        )
        assert last < first

    found = model.predict(washers / "test")
    assert found.anomaly_map.shape == (len(found), 32, 32)
    assert found.reconstruction.shape == (len(found), 32, 32, 3)
    backwards = model.predict(list(found.path[::-1][:5]))
    np.testing.assert_allclose(backwards.anomaly_map, found.anomaly_map[::-1][:5], atol=1e-6)
    np.testing.assert_allclose(backwards.score, found.score[::-1][:5], rtol=1e-5, atol=1e-6)
    stripes = np.broadcast_to(np.uint8([0, 0, 0, 0, 255, 255, 255, 255] * 4)[:, None], (32, 32, 3))
    # After sixty steps DRAEM's verdict is luck. test_inspection.py checks its maps instead.
    assert name == "draem" or model.predict(stripes)[0].anomalous

    summary = ja.evaluate(tmp_path)
    assert summary == json.loads((tmp_path / "evaluation/summary.json").read_text()) | {
        "settings": summary["settings"]
    }
    assert 0 < summary["pixel_auroc"] < 1
    has_embedding = "Embedding" in (tmp_path / "evaluation/report.html").read_text()
    assert has_embedding == (model.method.latent is not None)

    again = ja.train(washers, tmp_path, config=tiny_settings[name])
    assert (again.checkpoint, again.thresholds) == (model.checkpoint, model.thresholds)
