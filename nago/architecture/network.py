"""The Architecture type: the checks of its nodes, which a user may have edited, its JSON file, and its costs."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import networkx as nx

from nago.architecture.layers import Layers, Norm
from nago.architecture.limits import FILE_COSTS, file_costs, with_file_costs
from nago.architecture.plan import (
    ACTIVATIONS,
    DOWNSAMPLES,
    HEADS,
    JUNCTION,
    KERNEL_SIZE,
    MAX_CHANNELS,
    MAX_CLASSES,
    MAX_DILATION,
    MAX_EDGES,
    MAX_KERNEL_SIZE,
    MAX_NODES,
    MAX_PARAMS,
    MAX_STAGES,
    MAX_STEM_HALVINGS,
    MAX_WIDTH,
    MEAN,
    MERGES,
    OPERATIONS,
    STEM,
    STEMS,
    TRUNK_STEMS,
    Convolution,
    Frame,
    Node,
    NodePlan,
    count_params,
    plan_node,
    plugged_in,
)
from nago.architecture.trunk import Trunk
from nago.core import files, sizes, values
from nago.core.errors import ConfigError, printable, show, unknown
from nago.core.sizes import Sides, Size

_MAX_ID = 10**9
VERSION = 3
_OF_SIGNALS = ("kernel_size", "dilation")
MIB_PER_FLOAT = 4 / 2**20
_HEAD_STEPS = 8


def _whole(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ConfigError(f"{name} must be a whole number from {low} to {high:,}, but is {show(value)}.")


def _check_fields(node: Node, stages: int) -> None:
    _whole("id", node.id, 1, _MAX_ID)
    _whole("stage", node.stage, 0, stages - 1)
    _whole("width", node.width, 1, MAX_WIDTH * 16)
    for name, index in ("cell", node.cell), ("block", node.block):
        if index is not None:
            _whole(name, index, 0, MAX_NODES)
    if node.op != JUNCTION and (spelling := OPERATIONS.resolve(node.op, "op")) != node.op:
        raise unknown("op", node.op, [spelling])
    if node.merge not in (*MERGES, MEAN):
        raise unknown("merge", node.merge, (*MERGES, MEAN))
    is_convolution = isinstance(OPERATIONS.entries.get(node.op), Convolution)
    if not isinstance(node.separable, bool) or (node.separable and not is_convolution):
        raise ConfigError(f"separable must be false, or true on a convolution, but is {show(node.separable)}.")
    if not isinstance(node.residual, bool) or (node.residual and node.op == JUNCTION):
        raise ConfigError(f"residual must be false, or true on an operation, but is {show(node.residual)}.")
    if not isinstance(node.inputs, tuple) or not node.inputs:
        raise ConfigError(f"inputs must list at least one id ({STEM} is the stem), but is {show(node.inputs)}.")
    for source in node.inputs:
        _whole("an input", source, STEM, _MAX_ID)
    if len(set(node.inputs)) < len(node.inputs):
        raise ConfigError(f"inputs {show(list(node.inputs))} names a node twice. Keep one.")


def _index(nodes: Sequence[Node], stages: int) -> dict[int, Node]:
    values.integer("The number of nodes", len(nodes), 1, MAX_NODES)
    by_id: dict[int, Node] = {}
    edges = 0
    for given in nodes:
        node = replace(given, inputs=tuple(given.inputs)) if isinstance(given.inputs, list) else given
        try:
            _check_fields(node, stages)
        except ConfigError as error:
            raise type(error)(f"node {show(node.id)}: {error}") from error.__cause__
        if by_id.setdefault(node.id, node) is not node:
            raise ConfigError(f"node {node.id}: two nodes have this id. Give one of them a new one.")
        if (edges := edges + len(node.inputs)) > MAX_EDGES:
            raise ConfigError(f"node {node.id}: the network passes the limit of {MAX_EDGES:,} edges.")
    return by_id


def _running_order(by_id: dict[int, Node]) -> list[Node]:
    """The order as listed if that works, and else the nearest one that does."""
    position = {STEM: -1} | {id: index for index, id in enumerate(by_id)}
    for node in by_id.values():
        for source in node.inputs:
            if source not in position:
                raise ConfigError(f"node {node.id}: its input {source} does not exist. Add it, or remove the edge.")
    edges = [(source, node.id) for node in by_id.values() for source in node.inputs]
    if all(position[source] < position[target] for source, target in edges):
        return list(by_id.values())
    graph = nx.DiGraph(edges)
    try:
        return [by_id[id] for id in nx.lexicographical_topological_sort(graph, position.get) if id != STEM]
    except nx.NetworkXUnfeasible:
        source, target = next(
            (source, target)
            for knot in nx.strongly_connected_components(graph)
            for target in sorted(knot)
            for source in by_id[target].inputs
            if source in knot and position[source] >= position[target]
        )
        cycle = [*nx.shortest_path(graph, target, source), target]
        route = " -> ".join(map(str, cycle if len(cycle) < 12 else [*cycle[:5], "...", *cycle[-5:]]))
        raise ConfigError(
            f"node {target}: its input {source} closes the cycle {route}. Remove an edge of it."
        ) from None


def checked_order(nodes: Sequence[Node], widths: Sequence[int], output: int, downsample: str) -> tuple[Node, ...]:
    """`nodes` with every input before its consumers. A ConfigError names the first node that is wrong."""
    by_id = _index(nodes, len(widths))
    order = _running_order(by_id)
    if output not in by_id:
        raise ConfigError(f"output: node {output} does not exist. Name the node that feeds the head.")
    used = {output}.union(*(node.inputs for node in order))
    for node in order:
        sources = [by_id[id] for id in node.inputs if id != STEM]
        if late := [source.id for source in sources if source.stage > node.stage]:
            raise ConfigError(f"node {node.id}: its input {late[0]} lies in a later stage. Resolution cannot grow.")
        if node.op == JUNCTION:
            shapes = [(by_id[id].width, by_id[id].stage) if id != STEM else (widths[0], 0) for id in node.inputs]
            inputs = tuple((width, node.stage - stage) for width, stage in shapes)
            expected = plan_node(node, widths[node.stage], inputs, downsample).width
            reason = f"the {node.merge} of its inputs"
        else:
            expected, reason = widths[node.stage], f"an operation in stage {node.stage}"
        if node.width != expected:
            raise ConfigError(f"node {node.id}: width is {node.width}, but {reason} has width {expected}. Use that.")
        if node.id not in used:
            raise ConfigError(f"node {node.id}: nothing uses its output. Make it an input of a node, or remove it.")
    if by_id[output].stage != len(widths) - 1:
        raise ConfigError(f"output: node {output} must lie in the last stage, {len(widths) - 1}.")
    return tuple(order)


def checked_shape(image_size: object, channels: object, classes: object) -> dict[str, Any]:
    return {
        "image_size": sizes.checked("image_size", image_size),
        "channels": values.integer("channels", channels, 1, MAX_CHANNELS),
        "classes": values.integer("classes", classes, 1, MAX_CLASSES),
    }


def checked_taps(kernel_size: object, dilation: object) -> dict[str, Any]:
    length = values.integer("kernel_size", kernel_size, 1, MAX_KERNEL_SIZE)
    if length % 2 == 0:
        raise ConfigError(f"kernel_size must be odd, but is {length}. Use {length + 1}.")
    return {"kernel_size": length, "dilation": values.integer("dilation", dilation, 1, MAX_DILATION)}


@dataclass(frozen=True, repr=False)
class Architecture:
    """One network: a stem, a flat directed acyclic graph of nodes, and a head.

    `widths` has one entry a stage. `output` is the id of the node that feeds the head, and `aux_input` that of the
    one that feeds the auxiliary tower. `origin` notes the generator and seed; nothing is derived from it.
    `stem` is "paper", or one of `PlusGenerator`'s, which halve the resolution `stem_halvings` times. Unless `head` is
    "wide", it is only a global pool, and `head_width` is that of the output node. `activation` is "relu" or "silu".
    `image_size` is a side, or (height, width), or for signals (1, length). On signals, a 3x3 convolution has the length
    `kernel_size`, and behind the stem a `dilation`. `classes` is the number of outputs.
    With a `trunk`, the stem takes its maps and not the images, and is a 3x3 "conv" or a "conv1x1".
    An Architecture that exists is valid, and its `nodes` are in running order.
    """

    image_size: Size
    channels: int
    classes: int
    widths: tuple[int, ...]
    head_width: int
    downsample: str
    output: int
    aux_input: int
    nodes: tuple[Node, ...]
    origin: Mapping[str, Any] = field(default_factory=dict, compare=False)
    stem: str = "paper"
    stem_halvings: int = 0
    head: str = "wide"
    activation: str = "relu"
    kernel_size: int = KERNEL_SIZE
    dilation: int = 1
    trunk: Trunk | None = None

    def __post_init__(self) -> None:
        listed = values.items(self.widths)
        values.integer("The number of stages in widths", len(listed), 1, MAX_STAGES)
        widths = tuple(values.integer(f"widths[{i}]", width, 1, MAX_WIDTH) for i, width in enumerate(listed))
        output = values.integer("output", self.output, 1)
        downsample = values.choice("downsample", self.downsample, DOWNSAMPLES)
        values.settle(
            self,
            **checked_shape(self.image_size, self.channels, self.classes),
            **checked_taps(self.kernel_size, self.dilation),
            widths=widths,
            head_width=values.integer("head_width", self.head_width, 1, MAX_WIDTH),
            downsample=downsample,
            trunk=None if self.trunk is None else Trunk.of(self.trunk),
            stem=values.choice("stem", self.stem, STEMS if self.trunk is None else TRUNK_STEMS),
            stem_halvings=values.integer("stem_halvings", self.stem_halvings, 0, MAX_STEM_HALVINGS),
            head=values.choice("head", self.head, HEADS),
            activation=values.choice("activation", self.activation, ACTIVATIONS),
            output=output,
            aux_input=values.integer("aux_input", self.aux_input, 0),
            nodes=checked_order(self.nodes, widths, output, downsample),
        )
        self._check_frame()
        if self.aux_input not in self.shapes:
            raise ConfigError(f"aux_input: node {self.aux_input} does not exist. Name a node, or {STEM} for the stem.")
        if not isinstance(self.origin, Mapping):
            raise ConfigError(f"origin must be an object, but is {show(self.origin)}.")
        if self.params > MAX_PARAMS:
            raise ConfigError(
                f"widths {list(widths)}, head_width {self.head_width} and {self.classes} classes make "
                f"{self.params:,} parameters, over the limit of {MAX_PARAMS:,}. Lower them."
            )
        plugged = plugged_in(self)
        for node in self.nodes:
            if node.op in plugged:  # Measuring runs the user's module, which shows a fault before any training.
                self.plan(node).body[0].costs(node.width, self.frame.stage_sides(node.stage))

    def _check_frame(self) -> None:
        if self.trunk and self.trunk.input_shape != self.input_shape:
            raise ConfigError(
                f"The trunk is for inputs of {self.trunk.input_shape}, not {self.input_shape}. For others, run nago "
                "sample on its study."
            )
        if self.trunk and self.stem_halvings > (self.stem == "conv"):
            raise ConfigError("On a trunk, only the stem conv halves the maps, and only once. Lower stem_halvings.")
        if self.stem == "paper" and self.stem_halvings:
            raise ConfigError("stem_halvings has no effect on the paper's stem. Set it to 0, or choose another stem.")
        if (features := self.frame.features(self.shapes[self.output][0])) != self.head_width:
            raise ConfigError(f"head_width is {self.head_width}, but the head {self.head} has {features}. Use that.")
        if not self.frame.taps and (self.kernel_size, self.dilation) != (KERNEL_SIZE, 1):
            raise ConfigError("kernel_size and dilation have no effect on images. Leave them out, or choose other ops.")
        if self.frame.room(len(self.widths) - 1) < 1:
            raise ConfigError(
                f"Inputs of {sizes.text(self.image_size)} leave no pixel after this stem and {len(self.widths)} "
                "stages. Use fewer stages or stem_halvings."
            )

    @cached_property
    def frame(self) -> Frame:
        return Frame(**{spec.name: getattr(self, spec.name) for spec in fields(Frame)})

    @property
    def input_shape(self) -> tuple[int, ...]:
        """(channels, height, width), or for signals (channels, length)."""
        return sizes.input_shape(self.channels, self.image_size)

    @cached_property
    def shapes(self) -> dict[int, tuple[int, int]]:
        """The width and stage of the stem and of each node, by id."""
        return {STEM: (self.widths[0], 0)} | {node.id: (node.width, node.stage) for node in self.nodes}

    def plan(self, node: Node) -> NodePlan:
        sources = tuple((self.shapes[id][0], node.stage - self.shapes[id][1]) for id in node.inputs)
        plan = plan_node(node, self.widths[node.stage], sources, self.downsample, self.frame.taps)
        return plan.with_activation(self.activation)

    @cached_property
    def last_use(self) -> dict[int, int]:
        """For each id, the position in `nodes` of its last consumer. The head comes after them all."""
        uses = {id: position for position, node in enumerate(self.nodes) for id in node.inputs}
        return uses | {self.output: len(self.nodes)}

    @cached_property
    def params(self) -> int:
        """Every parameter, a trunk's too, except the auxiliary tower's."""
        outer = self.frame.params(self.widths[0], self.shapes[self.output][0])
        return outer + sum(self.plan(node).params for node in self.nodes)

    @property
    def operations(self) -> tuple[Node, ...]:
        """The nodes that are not junctions."""
        return tuple(node for node in self.nodes if node.op != JUNCTION)

    def to_networkx(self) -> nx.DiGraph:
        """The graph, with each node's fields as its attributes. Node 0 is the stem."""
        graph = nx.DiGraph()
        graph.add_node(STEM, op="stem", width=self.widths[0], stage=0)
        for node in self.nodes:
            attributes = {key: value for key, value in vars(node).items() if key not in ("id", "inputs")}
            graph.add_node(node.id, **{key: value for key, value in attributes.items() if value is not None})
            graph.add_edges_from((source, node.id, {"position": i}) for i, source in enumerate(node.inputs))
        return graph

    def to_dict(self) -> dict[str, Any]:
        left_out = "nodes", "trunk", *(() if self.frame.taps else _OF_SIGNALS)
        record = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.name not in left_out}
        nodes = [vars(node) | {"inputs": list(node.inputs)} for node in self.nodes]
        plain = {"widths": list(self.widths), "origin": dict(self.origin), "nodes": nodes}
        trunk = {"trunk": self.trunk.to_dict()} if self.trunk else {}
        return files.stamp("architecture", VERSION) | record | trunk | plain

    @classmethod
    def from_dict(cls, record: object, place: object = "The record") -> Self:
        body = files.unstamp(record, "architecture", VERSION, place)
        try:
            _check_keys(cls, body, "")
            if not isinstance(body["nodes"], list):
                raise ConfigError(f"nodes must be a list, but is {show(body['nodes'])}.")
            values.integer("The number of nodes", len(body["nodes"]), 1, MAX_NODES)
            for index, entry in enumerate(body["nodes"]):
                named = isinstance(entry, dict) and "id" in entry
                _check_keys(Node, entry, f"node {show(entry['id'])}: " if named else f"nodes[{index}]: ")
            body["nodes"] = tuple(Node(**entry) for entry in body["nodes"])
            return cls(**body)
        except ConfigError as error:
            raise type(error)(f"{place}: {error}") from error.__cause__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON with one node a line, which suits editors and diffs."""
        record = self.to_dict()
        nodes = ",\n".join(f"    {json.dumps(node)}" for node in record.pop("nodes"))
        header = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in record.items())
        files.write_bytes(values.path("path", path), f'{{\n{header}  "nodes": [\n{nodes}\n  ]\n}}\n'.encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        file = values.path("path", path)
        return cls.from_dict(files.read_json(file), file)

    def __repr__(self) -> str:
        trunk = f", on {printable(self.trunk.label)}" if self.trunk else ""
        return (
            f"Architecture({len(self.operations)} operations, widths {list(self.widths)}, {self.params:,} parameters, "
            f"{'x'.join(map(str, self.input_shape))} to {self.classes} classes{trunk})"
        )

    def _repr_svg_(self) -> str:
        from nago.architecture.drawing import render

        return render(self, "svg").decode()


def _check_keys(kind: type, record: object, place: str) -> None:
    if not isinstance(record, dict):
        raise ConfigError(f"{place}expected an object, but found {show(record)}.")
    specs = {spec.name: spec for spec in fields(kind)}
    if strange := [key for key in record if key not in specs]:
        raise ConfigError(f"{place}{unknown('key', strange[0], specs)}")
    for name, spec in specs.items():
        if name not in record and spec.default is MISSING and spec.default_factory is MISSING:
            raise ConfigError(f"{place}the key {name!r} is missing. Add it.")


@dataclass(frozen=True)
class Costs:
    """The costs of the plain float32 network for one image, without the auxiliary head and DropPath.

    `flops` counts two for each multiply-add of the convolutions and the classifier. `memory` is the MiB of
    activations kept for the backward pass, and `peak_memory` the most MiB of them alive at once in inference.
    """

    params: int
    flops: int
    memory: float
    peak_memory: float


@dataclass(eq=False)
class _Map:
    """Stands for one tensor."""

    width: int
    sides: Sides = (1, 1)

    @property
    def size(self) -> int:
        return self.width * self.sides[0] * self.sides[1]


class _Tally:
    """Totals by part of the network, which is "trunk", "stem", a stage's number or "head"."""

    def __init__(self, arch: Architecture) -> None:
        self.params: Counter[str | int] = Counter()
        self.flops: Counter[str | int] = Counter()
        self.kept: dict[str | int, float] = defaultdict(float)
        self.peak: dict[str | int, float] = defaultdict(float)
        self.channels = self.steps = 0
        self._saved: set[_Map] = set()
        self._part: str | int = "stem"
        self._alive: Counter[_Map] = Counter()
        self._alive_size = 0

        if trunk := arch.trunk:
            self.params["trunk"], self.flops["trunk"] = trunk.params, trunk.flops
            self.kept["trunk"], self.peak["trunk"] = trunk.memory / MIB_PER_FLOAT, trunk.peak_memory / MIB_PER_FLOAT
        image = self._hold(_Map(*arch.frame.stem_input))
        maps = {STEM: self._hold(self._run(arch.frame.stem_layers(arch.widths[0]), image))}
        for position, node in enumerate(arch.nodes):
            self._part = node.stage
            maps[node.id] = self._hold(self._node(arch, node, [maps[id] for id in node.inputs]))
            self._release([maps[id] for id in node.inputs if arch.last_use[id] == position])
        self._part = "head"
        self._run(arch.frame.head_layers(maps[arch.output].width), maps[arch.output])
        self._save(_Map(arch.head_width))  # The classifier's input.
        if arch.head != "average":
            self._save(_Map(arch.head_width))  # Dropout's mask, or the maxima.
        self.params["head"] += (arch.head_width + 1) * arch.classes
        self.flops["head"] += 2 * arch.head_width * arch.classes

    def costs(self) -> Costs:
        memory, peak = sum(self.kept.values()), max(self.peak.values())
        return Costs(self.params.total(), self.flops.total(), memory * MIB_PER_FLOAT, peak * MIB_PER_FLOAT)

    def _hold(self, x: _Map) -> _Map:
        self._alive_size += 0 if self._alive[x] else x.size
        self._alive[x] += 1
        return x

    def _release(self, maps: list[_Map]) -> None:
        for x in maps:
            self._alive[x] -= 1
            self._alive_size -= 0 if self._alive[x] else x.size

    def _touch(self, *maps: _Map, scratch: float = 0) -> None:
        """Note a moment at which `maps` and `scratch` more floats exist beside the maps that are held."""
        size = self._alive_size + sum(x.size for x in maps if not self._alive[x]) + scratch
        self.peak[self._part] = max(self.peak[self._part], size)

    def _save(self, *maps: _Map) -> None:
        """Autograd keeps a tensor once, however many steps need it."""
        for x in maps:
            if x not in self._saved:
                self._saved.add(x)
                self.kept[self._part] += x.size

    def _run(self, layers: Layers, x: _Map) -> _Map:
        self.params[self._part] += count_params(layers)
        for layer in layers:
            y = _Map(*layer.shape(x.width, x.sides))
            self.channels += y.width * (bool(layer.params) and not isinstance(layer, Norm))
            self.steps += layer.steps
            costs = layer.costs(y.width, y.sides)
            self.flops[self._part] += costs.flops
            self.kept[self._part] += costs.kept
            if costs.keeps_input:
                self._save(x)
            if costs.keeps_output:
                self._save(y)
            self._touch(x, y, scratch=costs.scratch)
            x = y
        return x

    def _node(self, arch: Architecture, node: Node, inputs: list[_Map]) -> _Map:
        plan = arch.plan(node)
        self.params[self._part] += plan.gates
        inputs = [self._hold(self._run(adapter, x)) for adapter, x in zip(plan.adapters, inputs, strict=True)]
        merged = self._hold(inputs[0] if len(inputs) == 1 else self._merge(node.merge, inputs))
        self._release(inputs)
        result = self._run(plan.body, merged)
        if plan.shortcut is not None:
            self.steps += 1
            terms = [self._hold(result), self._hold(self._run(plan.shortcut, merged))]
            result = _Map(result.width, result.sides)
            self._touch(result)
            self._release(terms)
        self._release([merged])
        return result

    def _merge(self, merge: str, inputs: list[_Map]) -> _Map:
        width = inputs[0].width
        sides = inputs[0].sides
        self.steps += 3 * len(inputs)
        result = _Map(sum(x.width for x in inputs) if merge == "concat" else width, sides)
        if merge in ("sum", "attention"):
            self._save(*inputs)
        if merge == "attention":
            self._save(_Map(3 * width, sides))  # The shifted first input, the mask and the sum of the others.
        scratch = {"concat": 0, "attention": 3}.get(merge, 1)
        self._touch(result, scratch=scratch * inputs[0].size)
        return result


def architecture_costs(arch: Architecture) -> Costs:
    """The costs of one image in the plain float32 network, counted without PyTorch."""
    return _Tally(arch).costs()


def counted_costs(arch: Architecture) -> dict[str, Any]:
    """Those, and the most bytes that its ONNX file takes."""
    tally = _Tally(arch)
    own = file_costs(
        tally.params.total() - tally.params["trunk"], tally.channels, tally.steps + _HEAD_STEPS, arch.classes
    )
    trunk = with_file_costs(vars(arch.trunk)) if arch.trunk else {}
    return vars(tally.costs()) | {cost: own[cost] + trunk.get(cost, 0) for cost in FILE_COSTS}


def stage_costs(arch: Architecture) -> list[dict[str, Any]]:
    """A row for any trunk, the stem, each stage and the head. `nodes` counts operations; `size` is as `image_size`."""
    tally, last = _Tally(arch), len(arch.widths) - 1
    size = arch.frame.stage_size
    parts: list[tuple[str | int, Size, int]] = [
        *([("trunk", sizes.of(*arch.trunk.sides), arch.trunk.width)] if arch.trunk else []),
        ("stem", size(0), arch.widths[0]),
        *((stage, size(stage), width) for stage, width in enumerate(arch.widths)),
        ("head", size(last), arch.head_width),
    ]
    return [
        {
            "stage": part,
            "size": map_size,
            "width": width,
            "cells": len({node.cell for node in arch.operations if node.stage == part}),
            "nodes": sum(node.stage == part for node in arch.operations),
            "params": tally.params[part],
            "flops": tally.flops[part],
            "memory": tally.kept[part] * MIB_PER_FLOAT,
        }
        for part, map_size, width in parts
    ]
