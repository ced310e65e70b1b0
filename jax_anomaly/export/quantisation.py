"""An ONNX model's large layers in 8 bits, as the nodes that runtimes fuse into int8 kernels.

Activations have fixed ranges, measured beforehand, so a result owes nothing to its batch. A plan
names layers by a hash of their weights, and so serves any model that has the same layers.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jax_anomaly.export import rounding
from jax_anomaly.export.rounding import Grid, Moments, Rounded
from jax_anomaly.export.translator.graph import Graph

# Smaller products gain little, and those that weigh residuals need their precision.
_WIDE, _LARGE = 512, 2**19
_FEWEST_ROWS = 16  # of one input. With fewer, a layer waits for memory and not for arithmetic
_SAMPLED_ROWS = 256


class Planned(NamedTuple):
    """A layer's weights, and a grid for each of its `tensors`."""

    weights: Rounded
    grids: list[Grid]


Plan = dict[bytes, Planned]


class _Layer(NamedTuple):
    """`tensors` are its input, and a convolution's output and sum with a shortcut as well."""

    node: onnx.NodeProto
    key: bytes
    matrix: np.ndarray
    tensors: list[str]


def planned(model: onnx.ModelProto, run_fn: Callable[[onnx.ModelProto], Iterable[Any]]) -> Plan:
    """The plan for typical inputs, on each of which `run_fn` gives the outputs of any model."""
    if not (layers := _layers(model.graph)):
        return {}
    names = sorted({name for layer in layers for name in layer.tensors})
    watcher = onnx.ModelProto()
    watcher.CopyFrom(model)
    del watcher.graph.output[:]
    watcher.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    ends, moments = defaultdict[Any, list](list), defaultdict[bytes, Moments](Moments)
    rng = np.random.default_rng(0)
    for outputs in run_fn(watcher):
        values = dict(zip(names, outputs, strict=True))
        for layer in layers:
            given = values[layer.tensors[0]]
            if len(rows := _rows(rng, layer.node, given)) >= _FEWEST_ROWS:
                moments[layer.key].add(rows)
            axes = tuple(range(given.ndim - 1)) if layer.node.op_type == "MatMul" else None
            for index, name in enumerate(layer.tensors):
                ends[layer.key, index] += [values[name].min(axes), values[name].max(axes)]
    plan = {}
    for key, layer in {layer.key: layer for layer in layers if layer.key in moments}.items():
        seen = [np.array(ends[key, index]) for index in range(len(layer.tensors))]
        gain = np.ones(len(layer.matrix), np.float32)
        if layer.node.op_type == "MatMul":
            gain = rounding.evening_gain(layer.matrix, seen[0])
            seen[0] *= gain
        weights = rounding.rounded(layer.matrix, moments.pop(key), gain)
        plan[key] = Planned(weights, [*map(Grid.covering, seen)])
    return plan


def quantised(model: onnx.ModelProto, plan: Plan) -> onnx.ModelProto:
    """The model with the plan's layers in int8."""
    old, graph = model.graph, Graph(prefix="int8_")
    arrays = {tensor.name: tensor for tensor in old.initializer}
    layers = {layer.node.name: layer for layer in _layers(old) if layer.key in plan}
    # Convolutions hand each other bytes, so each such tensor is rounded once for all its readers.
    grids: dict[str, Grid] = {}
    for layer in layers.values():
        if layer.node.op_type == "Conv":
            grids |= zip(layer.tensors, plan[layer.key].grids, strict=False)
    for node in old.node:
        if node.op_type == "MaxPool" and node.input[0] in grids:
            grids[node.output[0]] = grids[node.input[0]]

    def read(name: str) -> str:
        return _on_grid(graph, name, grids[name]) if name in grids else name

    for node in old.node:
        inputs = [*map(read, node.input)]
        if node.name not in layers:
            graph.keep(node, inputs)
            continue
        (gain, levels, steps, bias), (grid, *_) = plan[layers[node.name].key]
        if node.op_type == "MatMul":
            scaled = _on_grid(graph, graph.add("Mul", inputs[0], gain), grid)
            product = graph.add("MatMul", scaled, _widened(graph, levels, steps, 1))
            graph.keep(helper.make_node("Add", [], node.output), [product, graph.value(bias)])
            continue
        bias = bias + sum(numpy_helper.to_array(arrays[name]) for name in node.input[2:])
        unit = grids[node.input[0]].step * steps
        kernel = _widened(graph, levels.T.reshape(arrays[node.input[1]].dims), steps, 0)
        counts = np.round(bias / unit).clip(-(2**30), 2**30).astype(np.int32)
        graph.keep(node, [inputs[0], kernel, _widened(graph, counts, unit, 0)])
    new = graph.finished(old.input, old.output, old.initializer)
    return helper.make_model(new, opset_imports=model.opset_import, ir_version=model.ir_version)


def _layers(graph: onnx.GraphProto) -> list[_Layer]:
    """The layers that are worth quantising, each with its weights as (inputs, outputs)."""
    arrays = {tensor.name: tensor for tensor in graph.initializer}
    readers, layers = defaultdict(list), []
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def after(name: str, op: str) -> str:
        only = readers[name][0] if len(readers[name]) == 1 else None
        return only.output[0] if only and only.op_type == op else name

    # The first convolution reads the pixels, whose faint contrasts would not survive rounding.
    first = next((node.name for node in graph.node if node.op_type == "Conv"), None)
    for node in graph.node:
        if node.op_type not in ("Conv", "MatMul") or not all(n in arrays for n in node.input[1:]):
            continue
        matrix, tensors = numpy_helper.to_array(arrays[node.input[1]]), [node.input[0]]
        if node.op_type == "Conv":
            matrix, pays = matrix.reshape(len(matrix), -1).T, _attributes(node)["group"] == 1
            tensors.append(after(node.output[0], "Relu"))
            added = after(node.output[0], "Add")
            if added not in (node.output[0], after(added, "Relu")):  # a shortcut, then a ReLU
                tensors.append(after(added, "Relu"))
        else:
            pays = matrix.ndim == 2 and (matrix.shape[1] >= _WIDE or matrix.size >= _LARGE)
            pays &= 2 * np.count_nonzero(matrix) > matrix.size  # and so it is no resizing
        if pays and node.name != first:
            layers.append(_Layer(node, hashlib.sha1(matrix.tobytes()).digest(), matrix, tensors))
    return layers


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _rows(rng: np.random.Generator, node: onnx.NodeProto, x: np.ndarray) -> np.ndarray:
    """Some of the rows that the layer multiplies by its matrix: for a convolution, windows."""
    places = x.shape[:-1]
    if node.op_type == "Conv":
        own, axes = _attributes(node), tuple(range(2, x.ndim))
        x = np.pad(x, [(0, 0), (0, 0), *np.reshape(own["pads"], (2, -1)).T])
        spans = (np.array(own["kernel_shape"]) - 1) * own["dilations"] + 1
        windows = np.lib.stride_tricks.sliding_window_view(x, spans, axes)
        steps = (slice(None, None, step) for step in (1, 1, *own["strides"], *own["dilations"]))
        x = np.moveaxis(windows[tuple(steps)], 1, 1 + len(axes))
        places = x.shape[: 1 + len(axes)]
    chosen = rng.permutation(np.prod(places))[:_SAMPLED_ROWS]
    return x[np.unravel_index(chosen, places)].reshape(len(chosen), -1)


def _on_grid(graph: Graph, name: str, grid: Grid) -> str:
    return graph.add("DequantizeLinear", graph.add("QuantizeLinear", name, *grid), *grid)


def _widened(graph: Graph, levels: np.ndarray, steps: np.ndarray, axis: int) -> str:
    return graph.add(
        "DequantizeLinear", levels, steps, np.zeros_like(steps, levels.dtype), axis=axis
    )
