"""Write a trained network as ONNX. Its few kinds of layer are translated directly, which takes no tracing."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from nago import files, values
from nago.architecture.nodes import STEM
from nago.errors import ConfigError, need
from nago.models import Network
from nago.models.blocks import MASK_EPSILON, NodeModule
from nago.train.run import Run
from nago.train.weights import load_model

OPSET, _IR_VERSION = 17, 8
MAX_PARAMS = 500_000_000
"""An ONNX file holds at most 2 GiB."""


class _Graph:
    """Each method adds operators, and returns the name of their result."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, kind: str, *inputs: str | Tensor, **attributes: Any) -> str:
        from onnx import helper, numpy_helper

        names = []
        for value in inputs:
            if isinstance(value, Tensor):
                array = np.ascontiguousarray(value.detach().cpu().float())
                self.constants.append(numpy_helper.from_array(array, value := f"constant{len(self.constants)}"))
            names.append(value)
        self.nodes.append(helper.make_node(kind, names, [name := f"{kind}{len(self.nodes)}"], name, **attributes))
        return name

    def layers(self, layers: nn.Module, x: str) -> str:
        listed = list(layers.children())
        for layer, following in zip(listed, [*listed[1:], None], strict=False):
            if isinstance(layer, nn.Conv2d):
                x = self._convolution(layer, following, x)
            elif isinstance(layer, nn.ReLU):
                x = self.add("Relu", x)
            elif isinstance(layer, nn.AvgPool2d):
                shape = {"kernel_shape": [layer.kernel_size] * 2, "strides": [layer.stride] * 2}
                x = self.add("AveragePool", x, **shape, pads=[layer.padding] * 4, ceil_mode=int(layer.ceil_mode))
            elif not isinstance(layer, nn.BatchNorm2d):
                raise ConfigError(f"The model has been given a {type(layer).__name__}. Use torch.onnx.export for it.")
        return x

    def _convolution(self, conv: nn.Conv2d, following: Any, x: str) -> str:
        """Every BatchNorm follows a convolution, and is folded into it."""
        weights = [conv.weight]
        if isinstance(following, nn.BatchNorm2d):
            norm: Any = following
            scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
            weights = [conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale]
        shape = {"kernel_shape": conv.kernel_size, "strides": conv.stride, "pads": conv.padding * 2}
        return self.add("Conv", x, *weights, **shape, group=conv.groups)

    def _weighted(self, inputs: Sequence[str], weights: Tensor) -> str:
        return self.add("Sum", *(self.add("Mul", x, weight) for x, weight in zip(inputs, weights, strict=True)))

    def node(self, module: NodeModule, inputs: Sequence[str]) -> str:
        adapters = module.adapters
        first, *others = (self.layers(adapters[str(i)], x) if str(i) in adapters else x for i, x in enumerate(inputs))
        if not others:
            merged = first
        elif module.merge == "concat":
            merged = self.add("Concat", first, *others, axis=1)
        elif module.merge == "attention":
            gates = module.weights(None, torch.device("cpu"))
            low, high = (self.add(kind, first, axes=[1, 2, 3]) for kind in ("ReduceMin", "ReduceMax"))
            span = self.add("Add", self.add("Sub", high, low), torch.tensor([MASK_EPSILON]))
            factor = self.add("Add", self.add("Div", self.add("Sub", first, low), span), gates[0])
            merged = self.add("Mul", factor, self._weighted(others, gates[1:]))
        else:
            merged = self._weighted([first, *others], module.weights(None, torch.device("cpu")))
        return self.layers(module.body, merged)


def export(run: str | os.PathLike[str] | Network, output: str | os.PathLike[str]) -> Path:
    """Write a run, or a model in evaluation mode, as an ONNX file that takes any number of images.

    Its input `images` is the normalised NCHW tensor that the model takes, and its output is `logits`. Its metadata
    hold `mean`, `std`, `class_names` and, for a run, `centre_crop`, each as JSON.
    """
    need("onnx", "Export", extra="onnx")
    from onnx import TensorProto, helper

    path, model = values.path("output", output), run if isinstance(run, Network) else load_model(run)
    arch, graph = model.arch, _Graph()
    if path.is_dir() or path.suffix.lower() != ".onnx":
        raise ConfigError(f"The output must be a file that ends in .onnx, but is {path}.")
    if arch.params > MAX_PARAMS:
        raise ConfigError(f"The network has {arch.params:,} parameters, and an ONNX file holds {MAX_PARAMS:,}.")
    maps = {STEM: graph.layers(model.stem, "images")}
    for node in arch.nodes:
        maps[node.id] = graph.node(cast(NodeModule, model.nodes[str(node.id)]), [maps[id] for id in node.inputs])
    features = graph.add("Flatten", graph.add("GlobalAveragePool", graph.layers(model.head, maps[arch.output])))
    graph.add("Gemm", features, *model.classifier[1].parameters(), transB=1)
    graph.nodes[-1].output[0] = "logits"

    side = arch.image_size
    shapes: dict[str, list[Any]] = {"images": ["batch", arch.channels, side, side], "logits": ["batch", arch.classes]}
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, "nago", ends[0], ends[1], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="nago",
    )
    notes: dict[str, Any] = {"mean": model.mean, "std": model.std, "class_names": model.class_names}
    if not isinstance(run, Network):
        notes["centre_crop"] = Run.existing(run).manifest()["centre_crop"]
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in notes.items()})
    files.write_bytes(path, proto.SerializeToString())
    return path
