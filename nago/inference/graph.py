"""From a network's ONNX graph to a compact one that takes raw inputs."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.core import sizes
from nago.data import sound
from nago.models.exporter import INPUT, OUTPUT
from nago.models.modules import is_far
from nago.targets.base import Moments

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

_DEFAULTS = {"dilations": 1, "strides": 1, "pads": 0}


class Prefix:
    """Nodes that go before those of a graph. A call adds one and names its result. Arrays become constants."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def _named(self, value: str | np.ndarray) -> str:
        from onnx import numpy_helper

        if isinstance(value, str):
            return value
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"prefix constant {len(self.constants)}"))
        return str(self.constants[-1].name)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        from onnx import helper

        name = f"prefix {len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self._named, inputs)), [name], **attributes))
        return name


def standalone(network: "ModelProto", scaling: Moments | None, is_sound: bool = False) -> "ModelProto":
    """A compact copy that standardises its own input. It takes float64 where float32 would round the values away."""
    import onnx

    found = copy.deepcopy(network)
    graph = found.graph
    declared = graph.input[0].type.tensor_type
    add = Prefix()
    x = INPUT
    if is_sound:
        x = sound.add_spectrogram(add, x, sizes.of(*(side.dim_value for side in declared.shape.dim[2:])))
    if scaling:
        kind = np.float64 if is_far(*scaling) else np.float32
        mean, std = (np.array(one, kind).reshape(-1, *[1] * (len(declared.shape.dim) - 2)) for one in scaling)
        x = add("Div", add("Sub", x, mean), std)
        if kind is np.float64:
            declared.elem_type = onnx.TensorProto.DOUBLE
            x = add("Cast", x, to=onnx.TensorProto.FLOAT)
    if is_sound:
        declared.shape.dim.pop()
        declared.shape.dim[2].dim_param = "samples"
    _rename(graph, lambda name: x if name == INPUT else name)
    graph.input[0].name = INPUT
    nodes = [*add.nodes, *copy.deepcopy(list(graph.node))]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(add.constants)
    _compact(found)
    return found


def _graphs_in(graph: "GraphProto") -> Iterator["GraphProto"]:
    """Itself, and the branches and loops within it."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs_in(attribute.g)


def _rename(graph: "GraphProto", renamed: Callable[[str], str]) -> None:
    for one in _graphs_in(graph):
        for named in *one.input, *one.output, *one.initializer:
            named.name = renamed(named.name)
        for node in one.node:
            node.input[:] = map(renamed, node.input)
            node.output[:] = map(renamed, node.output)


def _compact(model: "ModelProto") -> None:
    """In a small network, names and notes take more bytes than int8 weights. The notes hold this machine's paths."""
    graph = model.graph
    firsts: dict[tuple[Any, ...], str] = {}
    names = {"": "", INPUT: INPUT, OUTPUT: OUTPUT}
    numbers = itertools.count()
    for tensor in graph.initializer:
        content = tensor.data_type, tuple(tensor.dims), tensor.raw_data or str(tensor)
        names[tensor.name] = firsts.setdefault(content, f"{next(numbers):x}")
    _rename(graph, lambda name: names.setdefault(name, f"{next(numbers):x}"))
    used = {name for one in _graphs_in(graph) for node in one.node for name in node.input}
    kept = copy.deepcopy(list({tensor.name: tensor for tensor in graph.initializer if tensor.name in used}.values()))
    del graph.initializer[:]
    graph.initializer.extend(kept)
    for one in _graphs_in(graph):
        del one.value_info[:]
        for noted in one, *one.node, *one.initializer, *one.input, *one.output:
            noted.ClearField("doc_string")
            noted.ClearField("metadata_props")
        for node in one.node:
            node.ClearField("name")
            for attribute in list(node.attribute) if node.op_type == "Conv" else ():
                if set(attribute.ints) == {_DEFAULTS.get(attribute.name)}:
                    node.attribute.remove(attribute)
    domains = {node.domain for one in _graphs_in(graph) for node in one.node}
    for imported in [one for one in model.opset_import if one.domain and one.domain not in domains]:
        model.opset_import.remove(imported)
    del model.metadata_props[:]
