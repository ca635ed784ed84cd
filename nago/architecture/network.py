"""The Architecture type and its JSON file."""

import json
import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import networkx as nx

from nago import files, sizes, values
from nago.architecture import nodes as terms
from nago.architecture.frame import Frame
from nago.architecture.layers import NodePlan, plan_node
from nago.architecture.nodes import JUNCTION, STEM, Node
from nago.architecture.wiring import checked_order
from nago.errors import ConfigError, show, unknown
from nago.operations import plugged_in
from nago.sizes import Size

VERSION = 2
_OF_SIGNALS = ("kernel_size", "dilation")


def checked_shape(image_size: object, channels: object, classes: object) -> dict[str, Any]:
    return {
        "image_size": sizes.checked("image_size", image_size),
        "channels": values.integer("channels", channels, 1, terms.MAX_CHANNELS),
        "classes": values.integer("classes", classes, 1, terms.MAX_CLASSES),
    }


def checked_taps(kernel_size: object, dilation: object) -> dict[str, Any]:
    length = values.integer("kernel_size", kernel_size, 1, terms.MAX_KERNEL_SIZE)
    if length % 2 == 0:
        raise ConfigError(f"kernel_size must be odd, but is {length}. Use {length + 1}.")
    return {"kernel_size": length, "dilation": values.integer("dilation", dilation, 1, terms.MAX_DILATION)}


@dataclass(frozen=True, repr=False)
class Architecture:
    """One network: a stem, a flat directed acyclic graph of nodes, and a head.

    `widths` has one entry a stage. `output` is the id of the node that feeds the head, and `aux_input` that of the
    one that feeds the auxiliary tower. `origin` notes the generator and seed; nothing is derived from it.
    `stem` is "paper", or one of `PlusGenerator`'s, which halve the resolution `stem_halvings` times. Unless `head` is
    "wide", it is only a global pool, and `head_width` is that of the output node. `activation` is "relu" or "silu".
    `image_size` is a side, or (height, width), or for signals (1, length). On signals, a 3x3 convolution has the length
    `kernel_size`, and behind the stem a `dilation`. `classes` is the number of outputs.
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
    kernel_size: int = terms.KERNEL_SIZE
    dilation: int = 1

    def __post_init__(self) -> None:
        listed = values.items(self.widths)
        values.integer("The number of stages in widths", len(listed), 1, terms.MAX_STAGES)
        widths = tuple(values.integer(f"widths[{i}]", width, 1, terms.MAX_WIDTH) for i, width in enumerate(listed))
        output = values.integer("output", self.output, 1)
        downsample = values.choice("downsample", self.downsample, terms.DOWNSAMPLES)
        values.settle(
            self,
            **checked_shape(self.image_size, self.channels, self.classes),
            **checked_taps(self.kernel_size, self.dilation),
            widths=widths,
            head_width=values.integer("head_width", self.head_width, 1, terms.MAX_WIDTH),
            downsample=downsample,
            stem=values.choice("stem", self.stem, terms.STEMS),
            stem_halvings=values.integer("stem_halvings", self.stem_halvings, 0, terms.MAX_STEM_HALVINGS),
            head=values.choice("head", self.head, terms.HEADS),
            activation=values.choice("activation", self.activation, terms.ACTIVATIONS),
            output=output,
            aux_input=values.integer("aux_input", self.aux_input, 0),
            nodes=checked_order(self.nodes, widths, output, downsample),
        )
        self._check_frame()
        if self.aux_input not in self.shapes:
            raise ConfigError(f"aux_input: node {self.aux_input} does not exist. Name a node, or {STEM} for the stem.")
        if not isinstance(self.origin, Mapping):
            raise ConfigError(f"origin must be an object, but is {show(self.origin)}.")
        if self.params > terms.MAX_PARAMS:
            raise ConfigError(
                f"widths {list(widths)}, head_width {self.head_width} and {self.classes} classes make "
                f"{self.params:,} parameters, over the limit of {terms.MAX_PARAMS:,}. Lower them."
            )
        plugged = plugged_in(self)
        for node in self.nodes:
            if node.op in plugged:  # Measuring runs the user's module, which shows a fault before any training.
                self.plan(node).body[0].costs(node.width, self.frame.stage_sides(node.stage))

    def _check_frame(self) -> None:
        if self.stem == "paper" and self.stem_halvings:
            raise ConfigError("stem_halvings has no effect on the paper's stem. Set it to 0, or choose another stem.")
        if (features := self.frame.features(self.shapes[self.output][0])) != self.head_width:
            raise ConfigError(f"head_width is {self.head_width}, but the head {self.head} has {features}. Use that.")
        if not self.frame.taps and (self.kernel_size, self.dilation) != (terms.KERNEL_SIZE, 1):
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
        """Every trainable parameter except the auxiliary tower's."""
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
        left_out = "nodes", *(() if self.frame.taps else _OF_SIGNALS)
        record = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.name not in left_out}
        nodes = [vars(node) | {"inputs": list(node.inputs)} for node in self.nodes]
        plain = {"widths": list(self.widths), "origin": dict(self.origin), "nodes": nodes}
        return files.stamp("architecture", VERSION) | record | plain

    @classmethod
    def from_dict(cls, record: object, place: object = "The record") -> Self:
        body = files.unstamp(record, "architecture", VERSION, place)
        try:
            _check_keys(cls, body, "")
            if not isinstance(body["nodes"], list):
                raise ConfigError(f"nodes must be a list, but is {show(body['nodes'])}.")
            values.integer("The number of nodes", len(body["nodes"]), 1, terms.MAX_NODES)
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
        return (
            f"Architecture({len(self.operations)} operations, widths {list(self.widths)}, {self.params:,} parameters, "
            f"{'x'.join(map(str, self.input_shape))} to {self.classes} classes)"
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
