"""A run as one ONNX model, from the camera's raw frames to scores, verdicts, maps and masks."""

from importlib import metadata

import jax
import numpy as np
from onnx import helper

from jax_anomaly.detection.inspection import Inspection, Results
from jax_anomaly.errors import UserError
from jax_anomaly.export import calibration, description, precision, quantisation
from jax_anomaly.export.translator.lowering import translate
from jax_anomaly.export.translator.terms import Untranslatable
from jax_anomaly.inference.model import Model
from jax_anomaly.runtime import sharding

_LARGEST = 2**31 - 2**24  # bytes of weights, which leave room for the graph in a protocol buffer


def build(model: Model, size: tuple[int, int] | None, int8: bool) -> tuple[bytes, str]:
    """The file's content for frames of `size`, and a description of its input and outputs."""
    form, thresholds = model.detector.input_format, model.thresholds
    if form.grid or thresholds.unit == "volume":
        raise UserError(
            "this run scores volumes, each by its own geometry and intensity range, which an ONNX "
            "file of single frames cannot hold: use `predict`"
        )
    if not (size := size or form.usual_size):
        raise UserError("this run does not know the size of its images: give --shape HEIGHT,WIDTH")
    sharding.require_memory(32 * size[0] * size[1] * form.channels, "a frame of that --shape")
    older = {255: "uint8", 65535: "uint16"}.get(int(form.intensity.full_scale), "float32")
    dtype = np.dtype(form.stored_type or older)
    low, high = form.intensity.range_of(np.zeros((1, 1, 1, 1), dtype), form.white)
    (batch,) = jax.export.symbolic_shape("batch")
    frames = jax.ShapeDtypeStruct((batch, *size, form.channels), dtype)
    try:
        plan = None
        if int8:
            plan, thresholds = calibration.through_int8(model)
        inspect_fn = Inspection(model.detector, thresholds, size, low, high)
        graph = translate(inspect_fn, {"image": frames}, Results._fields)
    except Untranslatable as error:
        raise _refusal(model, error) from None
    graph = graph if plan is None else quantisation.quantised(graph, plan)
    if sum(len(tensor.raw_data) for tensor in graph.graph.initializer) > _LARGEST:
        raise UserError(
            "the weights exceed the 2 GB of an ONNX file: use --int8, or a smaller model"
        )
    graph = precision.guarded(graph, "score")

    facts = description.facts(model, thresholds, low, high)
    sides = "batch, {}, {}".format(*size)
    rule = (
        f"its score is above {thresholds.verdict!r}"
        if thresholds.image is not None
        else "its mask marks anything"
    )
    text = (
        f"input image: {dtype} ({sides}, {form.channels}), upright, with the channels "
        f"{facts['channels']}; black at {low:g} and white at {high:g}\n"
        f"outputs: score float32 (batch), anomalous bool (batch), anomaly_map float32 ({sides}), "
        f"mask bool ({sides})\n"
        f"a frame is anomalous when {rule}, or when it has a NaN; pixels are marked from "
        f"{thresholds.pixel!r}\n"
        f"{precision.REMEDY}"
    )
    if int8:
        text += f"\nin int8, with its own thresholds; the run's is {model.thresholds.verdict!r}"
    graph.producer_name = description.PRODUCER
    graph.producer_version = metadata.version("jax-anomaly")
    graph.doc_string, graph.graph.name = text, "inspection"
    facts |= {"precision": "int8" if int8 else "float32", "description": text}
    helper.set_model_props(graph, {key: str(value) for key, value in facts.items()})
    return graph.SerializeToString(), text


def _refusal(model: Model, error: Untranslatable) -> UserError:
    if (sampler := model.config.score.get("sampler")) in ("chain", "strided"):
        return UserError(
            f"score.sampler={sampler} cannot be exported to ONNX with these settings, as it needs "
            f"{error}: use fewer steps, as with --set score.sampler=single, or a .bin file for JAX"
        )
    return UserError(
        f"this {model.config.method} run cannot be exported to ONNX, as it needs {error}: "
        "export to a .bin file for JAX"
    )
