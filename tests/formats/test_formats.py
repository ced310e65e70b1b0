"""Run folders of every format version still open, score as they did, and could train on."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_anomaly as ja
from jax_anomaly import methods
from jax_anomaly.workflows import checkpoints, logs
from jax_anomaly.workflows.run import FORMAT_VERSION

HERE = Path(__file__).parent
RUNS = sorted(path.parent for path in HERE.glob("*/*/anomaly_run.json"))


def test_todays_format_has_a_run_of_each_method():
    stored = {run.name for run in RUNS if run.parent.name == str(FORMAT_VERSION)}
    assert stored == {*methods.REGISTRY, methods.BINNING}


@pytest.mark.parametrize("stored", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_it_opens_whole(stored, tmp_path):
    run, expected = (
        shutil.copytree(stored, tmp_path / "run"),
        np.load(stored.parent / "expected.npz"),
    )
    if stored.name == methods.BINNING:
        np.testing.assert_allclose(
            ja.bin(expected["noisy"], workdir=run), expected["binned"], atol=0.01
        )
        return
    # Its images are gone, so this fails if the stored thresholds are no longer accepted.
    model = ja.load(run)
    found = model.predict(expected["images"])
    for field in ("score", "anomalous", "anomaly_map"):
        np.testing.assert_allclose(
            getattr(found, field), expected[f"{stored.name}.{field}"], rtol=2e-3, atol=1e-5
        )
    assert logs.read(model.run)[-1]["step"] == model.checkpoint.step
    if not model.method.fit:
        size = model.input_format.size
        more = (
            {"count": len(model.run.read_arrays("data.npz")["train"])}
            if model.method.per_square
            else {}
        )
        like = jax.eval_shape(
            lambda x: model.method.init(jax.random.key(0), model.config, x, **more),
            np.zeros((2, size, size, 1), "f"),
        )
        state = checkpoints.load_state(model.run, model.checkpoint.step, like)
        assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, like)
