"""A plan for int8 from a run's normal images, and thresholds from the model that it gives."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import onnx

from jax_anomaly.detection import probes
from jax_anomaly.detection.detector import Detector
from jax_anomaly.detection.thresholds import Thresholds
from jax_anomaly.errors import UserError
from jax_anomaly.export import quantisation
from jax_anomaly.export.quantisation import Plan
from jax_anomaly.export.translator.lowering import translate
from jax_anomaly.inference import calibration_set, load
from jax_anomaly.inference.model import Model
from jax_anomaly.methods.record import Scores
from jax_anomaly.runtime import progress

_MEASURED = 16  # tiles
_SPOT = 0.1  # of the network's side


def through_int8(model: Model) -> tuple[Plan, Thresholds]:
    """The plan, and the thresholds that the run's calibration gives with it in ONNX Runtime."""
    detector, scorer = model.detector, _scorer(model.detector)

    def on_tiles(watcher: onnx.ModelProto) -> Iterator[list[np.ndarray]]:
        tiles, session, flags = _tiles(model), _session(watcher), detector.nothing_excluded()[None]
        for tile in progress.bar(tiles, "measuring the layers", len(tiles), "tile"):
            yield session.run(None, {"tiles": tile[None], "excluded": flags})

    if not (plan := quantisation.planned(scorer, on_tiles)):
        raise UserError(
            f"int8 would speed up no layer of this {model.config.method} run: leave out --int8"
        )
    trial = scoring_with(detector, quantisation.quantised(scorer, plan))
    return plan, load.fresh_thresholds(model.run, trial)


def scoring_with(detector: Detector, scorer: onnx.ModelProto) -> Detector:
    """The detector with ONNX Runtime in place of its method, and all else as it was."""
    session, outputs = _session(scorer), scorer.graph.output
    sides = [[dim.dim_value for dim in info.type.tensor_type.shape.dim[1:]] for info in outputs]

    def run(tiles: Any, excluded: Any) -> list[np.ndarray]:
        return session.run(None, {"tiles": np.asarray(tiles), "excluded": np.asarray(excluded)})

    def score(
        key: Any, config: Any, weights: Any, images: Any, excluded: Any = None, **_: Any
    ) -> Scores:
        count = images.shape[0]
        flags = np.tile(detector.nothing_excluded(), (count, 1)) if excluded is None else excluded
        like = [jax.ShapeDtypeStruct((count, *own), np.float32) for own in sides]
        return Scores(*jax.pure_callback(run, like, images, flags))

    # The scorer holds its bounds and its yardstick already.
    takes = tuple(name for name in detector.settings.method.takes if name == "excluded")
    method = replace(detector.settings.method, score=score, takes=takes)
    return replace(detector, settings=replace(detector.settings, method=method))


def _scorer(detector: Detector) -> onnx.ModelProto:
    """The method alone, from tiles to `Scores`. `excluded` flags training files not to match."""
    program, shared = detector.program()
    shared, (batch,) = jax.device_put(shared), jax.export.symbolic_shape("batch")
    inputs = {
        "tiles": jax.ShapeDtypeStruct((batch, *detector.input_format.shape), np.float32),
        "excluded": jax.ShapeDtypeStruct((batch, len(detector.nothing_excluded())), bool),
    }
    return translate(lambda *given: program(shared, given), inputs, Scores._fields)


def _tiles(model: Model) -> list[np.ndarray]:
    """Network inputs from the run's calibration images, and each again with a spot on it."""
    form, rng = model.detector.input_format, np.random.default_rng(0)
    normal = calibration_set.remembered(model.detector, load.calibration_images(model.run)).samples
    tiles = []
    for index in rng.permutation(len(normal))[:_MEASURED]:
        own = form.tiling.cut(form.prepare(normal[index].read(), normal[index]))
        tile = own[rng.integers(len(own))][None]
        hidden = np.zeros(tile.shape[:3], bool)
        tiles += [tile[0], probes.spotted(rng, tile, hidden, _SPOT * min(form.size))[0]]
    return [tile.astype(np.float32) for tile in tiles]


def _session(model: onnx.ModelProto) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports its use to Microsoft
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # JAX works meanwhile
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
