"""Which images a run may be calibrated on: normal ones that it was not trained on."""

from contextlib import closing
from typing import Any

import numpy as np

from jax_anomaly.data import audit, batches, files, layouts
from jax_anomaly.data.samples import Sample
from jax_anomaly.errors import UserError
from jax_anomaly.workflows.run import Run


def location(run: Run, official: dict[str, Any]) -> str | None:
    """Where the images of the last calibration were."""
    return official["data"] if official.get("own_data") else run.facts()["data"]


def remembered(run: Run, official: dict[str, Any]) -> list[Sample]:
    data = location(run, official)
    if data is None or not layouts.exists(data):
        raise UserError(
            f"{run.path} needs new thresholds, and its normal images are "
            f"{'gone from ' + data if data else 'not on disk'}: "
            "run `jax-anomaly calibrate RUN DATA` with the settings that you want"
        )
    return held_out(run, data)


def held_out(run: Run, data: files.PathLike | np.ndarray) -> list[Sample]:
    """The training's own validation set, or else the images of `data` that are new to the run."""
    config = run.config()
    dataset = layouts.open_dataset(data, config.data.normal_label)
    trained_on = set(run.read_arrays("data.npz")["train"].tolist())
    candidates = dataset.val or dataset.train
    audit.require_one_kind(candidates)

    def digests(samples: list[Sample]) -> list[int]:
        with closing(batches.Store(run.input_format())) as store:
            return list(store.fill(samples, range(len(samples))))

    if len(dataset.train) > 1:
        split = dataset.with_validation(config.seed, config.data.validation_fraction)
        if split.signature() == run.facts()["names"] and digests(split.train[:1])[0] in trained_on:
            return split.val
    contents = zip(candidates, digests(candidates), strict=True)
    unseen = [sample for sample, content in contents if content not in trained_on]
    if not unseen:
        raise UserError(
            f"{dataset.location or 'the array'} has no normal images that the run was not trained "
            "on: give a folder of new ones"
        )
    return unseen
