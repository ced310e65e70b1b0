"""A check inside an ONNX model, which stops a runtime that computes in bfloat16.

OpenVINO chooses bfloat16 by itself where a processor has it. That raises scores while the
thresholds stay, and an ONNX file cannot ask for float32: the precision is not among the options
that OpenVINO reads from a model. So the file fails, and the failing node's name is the remedy.
"""

import numpy as np
import onnx
from onnx import helper

from jax_anomaly.export.translator.graph import Graph

REMEDY = "bfloat16 would change the verdicts: in OpenVINO, set INFERENCE_PRECISION_HINT to f32"

_FINE = 1 + 2**-9  # which bfloat16 rounds to 1, while float16 and a GPU's TF32 keep it
_OUT_OF_RANGE = 2**30


def guarded(model: onnx.ModelProto, output: str) -> onnx.ModelProto:
    """The model, with the check on the way to a (batch,) float `output`, whose values stay."""
    old, graph = model.graph, Graph(prefix="precision_")
    for node in old.node:
        if output in node.output:
            (values,) = node.input  # every output comes from an Identity
        else:
            graph.keep(node, node.input)
    # These are zeros that a runtime cannot know in advance, or it would do the product exactly.
    zeros = graph.cast(graph.add("IsNaN", values), np.float32)
    pairs = graph.add("Add", graph.add("Unsqueeze", zeros, [1]), np.array([_FINE, 1], "f"))
    gaps = graph.add("Squeeze", graph.add("MatMul", pairs, np.array([[1], [-1]], "f")), [1])
    is_exact = graph.add("Greater", gaps, np.float32(0))
    places = graph.add("Where", is_exact, np.int32(0), np.int32(_OUT_OF_RANGE))
    checked = helper.make_node("ScatterElements", [], [REMEDY], REMEDY)
    graph.keep(checked, [zeros, places, zeros])
    graph.keep(helper.make_node("Add", [], [output]), [values, REMEDY])
    new = graph.finished(old.input, old.output, old.initializer)
    return helper.make_model(new, opset_imports=model.opset_import, ir_version=model.ir_version)
