"""The smallest changes to an architecture. Node ids, stages and the running order never change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from nago import values
from nago.architecture import Architecture, Node
from nago.architecture.frame import WIDTH_STEP
from nago.architecture.nodes import JUNCTION, MAX_PARAMS, MEAN, MERGES, STEM
from nago.errors import ConfigError, show
from nago.generators.widths import Skeleton
from nago.operations.table import OPERATIONS, PAPER_OPERATIONS, has_separable_form, in_fixed_order
from nago.registry import REMEDY

KINDS = ("add", "remove", "op", "merge")
REACH = 3
"""`list_edits` offers a new edge between nodes that at most this many edges join, whatever their direction."""


def with_separable_forms(operations: Sequence[str]) -> tuple[str, ...]:
    return *operations, *(f"sep_{name}" for name in operations if has_separable_form(name))


def offered_operations(used: Iterable[str]) -> list[str]:
    """The operations among which edits choose by default: the paper's, and those that are `used` already."""
    return in_fixed_order({*PAPER_OPERATIONS, *used} - {JUNCTION})


@dataclass(frozen=True, order=True)
class Edit:
    """One change to the node with the id `node`. As text it reads `op 7 conv5x5` or `add 7 3`.

    "op" sets its operation, where `sep_conv3x3` is the separable form. "merge" sets how its two or more inputs merge.
    "add" makes the earlier node `value` its last input. "remove" takes the input `value` away, if the node has
    another and that input feeds another.
    """

    kind: str
    node: int
    value: str | int

    def __post_init__(self) -> None:
        kind = values.choice("kind of edit", self.kind, KINDS)
        value: str | int
        if kind == "op":
            value = values.choice(kind, self.value, with_separable_forms(OPERATIONS.names()), REMEDY)
        elif kind == "merge":
            value = values.choice(kind, self.value, (*MERGES, MEAN))
        else:
            value = values.integer("An input", self.value, STEM)
        values.settle(self, kind=kind, node=values.integer("The node of an edit", self.node, 1), value=value)

    def __str__(self) -> str:
        return f"{self.kind} {self.node} {self.value}"

    @classmethod
    def of(cls, edit: object) -> Self:
        if isinstance(edit, cls):
            return edit
        words: list[Any] = str(edit).split()
        if len(words) != 3:
            raise ConfigError(f"An edit is a kind, a node and a value, such as 'op 7 conv5x5', not {show(edit)}.")
        return cls(*words)


def op_name(node: Node) -> str:
    return f"sep_{node.op}" if node.separable else node.op


class Draft:
    """An architecture's nodes while they are edited. Their widths are out of date until `finish`."""

    def __init__(self, arch: Architecture, edits: Iterable[Edit] = ()) -> None:
        self._arch, self.nodes = arch, {node.id: node for node in arch.nodes}
        self.positions = {id: position for position, id in enumerate([STEM, *self.nodes])}
        self._consumers: dict[int, set[int]] = defaultdict(set)
        for node in arch.nodes:
            for source in node.inputs:
                self._consumers[source].add(node.id)
        for edit in edits:
            self.apply(edit)

    def _objection(self, node: Node, kind: str, value: Any) -> str | None:
        if kind == "op":
            return "a junction has no operation" if node.op == JUNCTION else None
        if kind == "merge":
            return "the node has one input" if len(node.inputs) == 1 else None
        if kind == "add":
            if self.positions.get(value, len(self.positions)) >= self.positions[node.id]:
                return f"no node {value} runs before it"
            if self._arch.shapes[value][1] > node.stage:
                return f"node {value} lies in a later stage"
            return "the edge exists" if value in node.inputs else None
        if value not in node.inputs:
            return "there is no such edge"
        if len(node.inputs) == 1:
            return "that is the node's only input"
        return f"nothing else uses node {value}" if len(self._consumers[value]) == 1 else None

    def apply(self, edit: Edit) -> None:
        node, value = self.nodes.get(edit.node), edit.value
        if node is None or (reason := self._objection(node, edit.kind, value)):
            raise ConfigError(f"The edit '{edit}' is not possible: {reason if node else 'there is no such node'}.")
        if edit.kind == "op":
            op = OPERATIONS.resolve(str(value).removeprefix("sep_"))
            node = replace(node, op=op, separable=str(value).startswith("sep_"))
        elif edit.kind == "merge":
            node = replace(node, merge=str(value))
        else:
            self._consumers[int(value)] ^= {node.id}
            others = tuple(source for source in node.inputs if source != value)
            node = replace(node, inputs=(*others, int(value)) if edit.kind == "add" else others)
        self.nodes[node.id] = node

    @contextmanager
    def trying(self, edit: Edit) -> Iterator[None]:
        """Apply `edit`, and take it back afterwards."""
        before = self.nodes[edit.node]
        self.apply(edit)
        yield
        for source in set(before.inputs) ^ set(self.nodes[edit.node].inputs):
            self._consumers[source] ^= {edit.node}
        self.nodes[edit.node] = before

    def edits_at(self, id: int, kind: str, ops: Sequence[str]) -> list[Edit]:
        """Every edit of one kind that changes the node. `ops` are the values that an "op" edit may have."""
        node = self.nodes[id]
        options: Iterable[str | int] = node.inputs
        if kind == "op":
            options = (name for name in ops if name != op_name(node))
        elif kind == "merge":
            options = (name for name in (*MERGES, *[MEAN] * (node.op == JUNCTION)) if name != node.merge)
        elif kind == "add":
            near = {id}
            for _ in range(REACH):
                near = near.union(*map(self._consumers.__getitem__, near), *(self._inputs(other) for other in near))
            options = sorted(near)
        return [Edit(kind, id, value) for value in options if not self._objection(node, kind, value)]

    def _inputs(self, id: int) -> tuple[int, ...]:
        return () if id == STEM else self.nodes[id].inputs

    def finish(self, limit: int, origin: Mapping[str, Any]) -> Architecture:
        """The stages keep their widths if those fit under `limit`, and else are narrowed in proportion."""
        arch = self._arch
        skeleton = replace(Skeleton.of(arch), nodes=list(self.nodes.values()))
        step = 1 if arch.stem == "paper" else WIDTH_STEP
        widths = arch.widths if skeleton.params(arch.widths) <= limit else skeleton.widest(arch.widths, limit, step)
        return skeleton.architecture(widths, origin)


def parameter_limit(arch: Architecture, max_params: float | str | None = None) -> int:
    """`max_params`, or else the limit that `arch` was made under, or else its own size."""
    if max_params is not None:
        return int(values.number("max_params", max_params, 1, MAX_PARAMS))
    generator = arch.origin.get("generator")
    noted = arch.origin.get("max_params") or (isinstance(generator, Mapping) and generator.get("max_params"))
    return max(arch.params, min(noted, MAX_PARAMS) if type(noted) is int else 0)


def apply_edits(
    arch: Architecture, edits: Iterable[Edit | str] | Edit | str, max_params: float | None = None
) -> Architecture:
    """`arch` after `edits`, in their order. An edit that is not possible raises ConfigError.

    The result has at most `max_params` parameters: by default the limit that `arch` was sampled under, or else as many
    as it has. Its stages are narrowed if that takes it.
    """
    listed, limit = list(map(Edit.of, values.items(edits))), parameter_limit(arch, max_params)
    history = [*values.items(arch.origin.get("edits", [])), *map(str, listed)]
    return Draft(arch, listed).finish(limit, dict(arch.origin) | {"edits": history, "max_params": limit})


def list_edits(arch: Architecture) -> list[Edit]:
    """The edits that a refinement may make next: all that change `arch`, with new edges between near nodes only.

    They offer the paper's operations, and any others that `arch` has.
    """
    draft = Draft(arch)
    ops = with_separable_forms(offered_operations(node.op for node in arch.nodes))
    return [edit for id in draft.nodes for kind in KINDS for edit in draft.edits_at(id, kind, ops)]
