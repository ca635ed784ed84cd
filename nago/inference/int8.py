"""Quantise a graph by ONNX Runtime, and keep its most sensitive layers wider until it validates as before.

One scale for a whole feature map wipes out its faint channels, which is what ruins a plainly quantised MobileNet. So a
wider layer computes in float32. Its weights still take 8 bits, or in the smallest layers 16.

These forms are tried in turn:

1. All layers but the last compute in int8.
2. Only those do that bear it, as measured on twelve stretches of the network. The others compute in float32.
3. All compute in float32, from weights of 8 bits. MobileNets and EfficientNets often end here: the file is as small,
and as fast as the float32 one.
4. The smallest layers, up to a fifth of all weights, get 16 bits.

Up to 500 validation inputs judge a form, or else training inputs that did not calibrate it. It passes if it loses under
a point or at most one input, and its rounding adds under 0.2% to the outputs' variance. The test split has no say.
"""

import copy
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.models.exporter import INPUT, quietly, session_of

if TYPE_CHECKING:
    from onnx import ModelProto

_WEIGHTED = ("Conv", "Gemm", "MatMul")
_QUANTISED = (*_WEIGHTED, "Add", "Mul", "Concat", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool")
MOST_NOISE = 0.002
"""By `noise`. That changes up to one answer in fifty, about as many for the better as for the worse."""
_STRETCHES = 12
_WIDE_SHARES = 0.02, 0.2
"""Of all weights, those that may take 16 bits: at first, and at last."""


@dataclass(frozen=True)
class Quantised:
    """Of the `layers` that have weights, `integer` compute in int8."""

    graph: "ModelProto"
    layers: int
    integer: int


def _with_direct_weights(network: "ModelProto") -> "ModelProto":
    """The tracer stores equal tensors once, behind Identity nodes, where the quantiser takes them for feature maps."""
    from onnx import TensorProto

    found = copy.deepcopy(network)
    graph = found.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for place, node in enumerate(list(graph.node)):
        node.name = f"node {place}"
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = TensorProto()
            stored[node.output[0]].CopyFrom(stored[node.input[0]])
            stored[node.output[0]].name = node.output[0]
            graph.initializer.append(stored[node.output[0]])
            graph.node.remove(node)
    return found


def _candidates(network: "ModelProto") -> list[Any]:
    """The nodes that lead to a layer with weights. So the outputs keep their resolution."""
    needed: set[str] = set()
    found = []
    for node in reversed(network.graph.node):
        if is_inner := not needed.isdisjoint(node.output):
            found += [node] * (node.op_type in _QUANTISED)
        if is_inner or node.op_type in _WEIGHTED:
            needed.update(node.input)
    return found[::-1]


def noise(outputs: np.ndarray, exact: np.ndarray) -> float:
    """What rounding has added to each output, as a share of its variance, in the mean over all."""
    errors = np.square(outputs - exact, dtype=np.float64).mean(0)
    return float(np.mean(errors / np.maximum(exact.var(0, dtype=np.float64), 1e-12)))


def _robust(network: "ModelProto", batches: Sequence[np.ndarray]) -> list[str]:
    """As many nodes as bear int8 together. Each stretch of layers is quantised alone, and their noise adds up."""
    nodes = _candidates(network)
    layers = np.cumsum([node.op_type in _WEIGHTED for node in nodes])
    stretches = defaultdict(list)
    for node, layer in zip(nodes, layers, strict=True):
        stretches[max(0, layer - 1) * _STRETCHES // max(1, layers[-1])].append(node.name)

    def outputs(graph: "ModelProto") -> np.ndarray:
        session = session_of(graph.SerializeToString())
        return np.concatenate([session.run(None, {INPUT: batch})[0] for batch in batches])

    exact = outputs(network)
    ranked = sorted(
        (noise(outputs(_in_integers(network, names, batches)), exact), names) for names in stretches.values()
    )
    totals = np.cumsum([own for own, _ in ranked])
    return [name for total, (_, names) in zip(totals, ranked, strict=True) if total < MOST_NOISE / 2 for name in names]


def _in_integers(network: "ModelProto", names: Sequence[str], batches: Sequence[np.ndarray]) -> "ModelProto":
    """Weights take 7 of their bits, since sums of 8 overflow on x86 processors without VNNI."""
    import onnx
    from onnxruntime import quantization

    if not names:
        return copy.deepcopy(network)
    feeds = ({INPUT: batch} for batch in batches)
    with tempfile.TemporaryDirectory() as scratch, quietly():
        source, result = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        onnx.save(network, source)
        quantization.quantize_static(
            source,
            result,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=list(_QUANTISED),
            nodes_to_quantize=list(names),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"QuantizeBias": False},
        )
        return onnx.load(result)


def _narrow_weights(model: "ModelProto", most_wide: float) -> None:
    """Store those that are still float32 in 8 bits, and the smallest in 16. A runtime widens them once, as it loads."""
    from onnx import TensorProto, helper, numpy_helper

    graph = model.graph
    stored = {one.name: one for one in graph.initializer if one.data_type == TensorProto.FLOAT and len(one.dims) > 1}
    users = {node.input[1]: node for node in graph.node if node.op_type in _WEIGHTED and node.input[1] in stored}
    nodes = []
    for name in sorted(users, key=lambda name: np.prod(stored[name].dims)):
        weights = numpy_helper.to_array(stored[name])
        graph.initializer.remove(stored[name])
        most_wide -= weights.size
        if most_wide >= 0 and np.abs(weights).max() < np.finfo(np.float16).max:
            graph.initializer.append(numpy_helper.from_array(weights.astype(np.float16), f"{name} narrow"))
            nodes.append(helper.make_node("Cast", [f"{name} narrow"], [name], to=TensorProto.FLOAT))
            continue
        is_turned = any(one.name == "transB" and one.i for one in users[name].attribute)
        axes = tuple(range(1, weights.ndim)) if users[name].op_type == "Conv" or is_turned else -2
        scales = np.maximum(np.abs(weights).max(axes, keepdims=True), 1e-30) / np.float32(127)
        graph.initializer.append(numpy_helper.from_array((weights / scales).round().astype(np.int8), f"{name} narrow"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name} scales"))
        nodes.append(helper.make_node("Cast", [f"{name} narrow"], [f"{name} levels"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Mul", [f"{name} levels", f"{name} scales"], [name]))
    nodes += copy.deepcopy(list(graph.node))
    del graph.node[:]
    graph.node.extend(nodes)


def quantised(network: "ModelProto", batches: Sequence[np.ndarray]) -> Iterator[Quantised]:
    """Ever wider forms of the network, calibrated on those `batches` of its inputs."""
    network = _with_direct_weights(network)
    layers = {node.name for node in network.graph.node if node.op_type in _WEIGHTED}
    weights = sum(int(np.prod(tensor.dims)) for tensor in network.graph.initializer)

    def form(names: Sequence[str], wide_share: float) -> Quantised:
        found = _in_integers(network, names, batches)
        _narrow_weights(found, wide_share * weights)
        return Quantised(found, len(layers), len(layers.intersection(names)))

    yield form([node.name for node in _candidates(network)], 0)
    if robust := _robust(network, batches[: -(-len(batches) // 4)]):
        yield form(robust, _WIDE_SHARES[0])
    for share in _WIDE_SHARES:
        yield form([], share)
