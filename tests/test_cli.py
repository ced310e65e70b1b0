import os
import subprocess
import sys

import pytest

import jax_anomaly as ja
from jax_anomaly.config import dotted
from jax_anomaly.settings import Settings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set train.step=5", "did you mean train.steps?"),
        ("--set steps=5", "did you mean train.steps or score.steps?"),
        ("--set train.steps=many", "train.steps=many is not valid: it must be a whole number"),
        ("--set train.steps=-1", "at least 1"),
        ("--set train.steps", "write KEY=VALUE"),
        ("--set score.sampler=fast", "one of chain, strided, single"),
        ("--set score.depth=900", "deeper than training goes"),
        ("--method anoddpm --set data.size=50", "use 64"),
        ("--set threshold.value=1e999", "must be a number"),
        ("--method magic", "choose from anoddpm"),
        ("--preset huge", "choose small or paper"),
        ("--config nowhere.py", "nowhere.py is not a usable config"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(flags, message, washers, tmp_path, cli):
    status, _, error = cli("train", washers, "--workdir", tmp_path / "run", *flags.split())
    assert (status, error.count("\n")) == (2, 1)
    assert message in error
    assert not (tmp_path / "run").exists()


def test_missing_and_damaged_runs(run, tmp_path, cli):
    assert "is not a run folder" in cli("evaluate", tmp_path / "nothing")[2]
    for path in (run / "checkpoints").rglob("manifest.ocdbt"):
        path.write_bytes(b"")
    assert "checkpoints/60/weights is damaged" in cli("evaluate", run)[2]
    (run / "anomaly_run.json").write_text('{"format_version": 99}')
    assert "upgrade jax-anomaly" in cli("evaluate", run)[2]


def test_values_are_read_as_people_type_them():
    typed = ["train.steps=1e4", "score.depth=50", "mask.follow_verdict=False", "augment.gain=0"]
    config = Settings.resolve(dotted.parse([*typed, "model.multipliers=[1, 2]"])).config
    assert (config.train.steps, config.score.depth) == (10_000, (50,))
    assert type(config.augment.gain) is float
    assert (config.mask.follow_verdict, config.model.multipliers) == (False, (1, 2))


def test_imports_are_light_and_change_no_setting():
    program = """
import sys
import jax_anomaly as ja, jax_anomaly.cli
assert "jax" not in sys.modules and "numpy" not in sys.modules
import jax
before = dict(jax.config.values)
ja.noise, ja.diffusion, ja.metrics, ja.filters, ja.pmap_sampler
assert all(jax.config.values[key] == value for key, value in before.items())
assert not {"orbax", "matplotlib", "tensorflow_datasets", "tensorflow"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    "setting",
    [
        "model.width=1e9",
        "model.width=16384",
        "model.blocks=1e6",
        "train.batch_size=1e12",
        "train.dispatch_steps=1e9",
        "diffusion.length=1e12",
        "score.batch_size=1e9",
        "score.sigma=1e9",
        "train.steps=1e30",
    ],
)
def test_an_absurd_size_is_refused(setting, washers, cli, tmp_path):
    flags = ["--method=anoddpm", "--set=model.multipliers=1,16", "--set", setting]
    status, _, error = cli("train", washers, "--workdir", tmp_path, *flags)
    assert status == 2
    assert setting.split("=")[0] in error or "GB of memory" in error


def test_commands_that_do_not_suit_a_run(tiny_settings, data, cli, tmp_path):
    ja.train(data, tmp_path / "run", config=tiny_settings["pca"])
    assert "not a diffusion model" in cli("sweep", tmp_path / "run", "period", "--values=4")[2]
    assert "--steps is for" in cli("sweep", tmp_path / "run", "threshold", "--steps=4")[2]
    assert "inside the data set" in cli("evaluate", tmp_path / "run", "--out", data / "test/x")[2]
    assert not (data / "test/x").exists()


def test_deterministic_adds_a_flag_that_xla_knows(tmp_path):
    program = f"""
import os, jax_anomaly.cli
jax_anomaly.cli.main(["train", "nowhere", "--workdir", {str(tmp_path)!r}, "--deterministic"])
import jax
print(jax.device_count(), os.environ["XLA_FLAGS"])  # XLA aborts on a flag that it does not know
"""
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["3", env["XLA_FLAGS"], "--xla_gpu_deterministic_ops=true"]
