"""What a network costs, counted by following its plan with shapes in place of tensors."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from nago import sizes
from nago.architecture.layers import count_params
from nago.architecture.network import Architecture
from nago.architecture.nodes import STEM, Node
from nago.operations.layers import Layers
from nago.sizes import Sides

COSTS = ("params", "flops", "memory", "peak_memory")
MIB_PER_FLOAT = 4 / 2**20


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
    """Totals by part of the network, which is "stem", a stage's number or "head"."""

    def __init__(self, arch: Architecture) -> None:
        self.params: Counter[str | int] = Counter()
        self.flops: Counter[str | int] = Counter()
        self.kept: dict[str | int, float] = defaultdict(float)
        self.peak: dict[str | int, float] = defaultdict(float)
        self._saved: set[_Map] = set()
        self._part: str | int = "stem"
        self._alive: Counter[_Map] = Counter()
        self._alive_size = 0

        image = self._hold(_Map(arch.channels, sizes.sides(arch.image_size)))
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
            terms = [self._hold(result), self._hold(self._run(plan.shortcut, merged))]
            result = _Map(result.width, result.sides)
            self._touch(result)
            self._release(terms)
        self._release([merged])
        return result

    def _merge(self, merge: str, inputs: list[_Map]) -> _Map:
        width = inputs[0].width
        sides = inputs[0].sides
        result = _Map(sum(x.width for x in inputs) if merge == "concat" else width, sides)
        if merge in ("sum", "attention"):
            self._save(*inputs)
        if merge == "attention":
            self._save(_Map(3 * width, sides))  # The shifted first input, the mask and the sum of the others.
        scratch = {"concat": 0, "attention": 3}.get(merge, 1)
        self._touch(result, scratch=scratch * inputs[0].size)
        return result


def count_costs(arch: Architecture) -> Costs:
    """The costs of one image in the plain float32 network, counted without PyTorch."""
    tally = _Tally(arch)
    memory = sum(tally.kept.values())
    peak = max(tally.peak.values())
    return Costs(tally.params.total(), tally.flops.total(), memory * MIB_PER_FLOAT, peak * MIB_PER_FLOAT)


def stage_costs(arch: Architecture) -> list[dict[str, Any]]:
    """A row for the stem, each stage and the head. `nodes` counts operations, and `size` is as `image_size`."""
    tally, last = _Tally(arch), len(arch.widths) - 1
    parts: list[tuple[str | int, int, int]] = [
        ("stem", 0, arch.widths[0]),
        *((stage, stage, width) for stage, width in enumerate(arch.widths)),
        ("head", last, arch.head_width),
    ]
    return [
        {
            "stage": part,
            "size": arch.frame.stage_size(stage),
            "width": width,
            "cells": len({node.cell for node in arch.operations if node.stage == part}),
            "nodes": sum(node.stage == part for node in arch.operations),
            "params": tally.params[part],
            "flops": tally.flops[part],
            "memory": tally.kept[part] * MIB_PER_FLOAT,
        }
        for part, stage, width in parts
    ]
