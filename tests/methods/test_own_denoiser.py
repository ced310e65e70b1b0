import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_anomaly as ja
from jax_anomaly.methods import anoddpm
from jax_anomaly.settings import Settings

PAGE = Path(__file__).parents[2] / "docs/anoddpm.md"
SHORT = {"data.size": 18, "train.steps": 60, "train.warmup_steps": 5, "score.bilateral": 0}


def test_the_documented_denoiser_trains_scores_and_opens_again(washers, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    model = ja.train(washers, tmp_path / "run", config=tmp_path / "mine.py", overrides=SHORT)
    assert sorted(model.params) == ["Conv_0", "Conv_1", "Dense_0"]
    log = np.genfromtxt(tmp_path / "run/training_log.csv", delimiter=",", names=True)
    assert log["loss"][-1] < log["loss"][0]
    again = ja.load(tmp_path / "run").predict(washers / "test")
    np.testing.assert_array_equal(again.score, model.predict(washers / "test").score)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_module:Net", "PYTHONPATH"),
        ("builtins:dict", "must be a Flax Linen module"),
        ("math:pi", "must be a Flax Linen module"),
        ("Net", "package.module:function"),
    ],
)
def test_a_wrong_denoiser_gets_a_message(washers, tmp_path, name, message):
    with pytest.raises(ja.UserError, match=message):
        ja.train(washers, tmp_path, overrides=SHORT | {"model.denoiser": name})


class WantsAStepForEachImage(nn.Module):
    @nn.compact
    def __call__(self, x, t):
        return nn.Dense(x.shape[-1])(x) * t.reshape(len(x), 1, 1, 1)


def test_a_denoiser_gets_a_step_for_each_contrast():
    name, key = f"{__name__}:WantsAStepForEachImage", jax.random.key(0)
    config = Settings.resolve({"model.denoiser": name, "lesions.share": 0.5}).config
    state = jax.eval_shape(lambda: anoddpm.init(key, config, jnp.zeros((2, 8, 8, 3))))
    assert state.weights["Dense_0"]["kernel"].shape == (2, 2)
