"""The smallest changes to an architecture. A node keeps its id, its stage and its place in the running order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from nago.architecture.network import Architecture
from nago.architecture.plan import (
    JUNCTION,
    MAX_PARAMS,
    MAX_STAGES,
    MAX_WIDTH,
    MEAN,
    MERGES,
    OPERATIONS,
    PAPER_OPERATIONS,
    STEM,
    WIDTH_STEP,
    Node,
    has_separable_form,
    in_fixed_order,
)
from nago.core import values
from nago.core.errors import ConfigError, show
from nago.core.registry import REMEDY
from nago.generators.generator import Skeleton

KINDS = ("add", "remove", "op", "merge")
"""The edits that keep the nodes and the widths."""
RESHAPING = ("insert", "delete", "width")
WIDTH_FACTOR = 1.3
"""`list_edits` offers each stage's width times and over this."""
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
    another and that input feeds another. "insert" puts a new node with the operation `value` behind it. "delete" has
    no value: the node goes, or stays as a junction if it merges inputs or begins a stage. In `width 1 48`, the numbers
    are a stage, counted from 0, and its new width.
    """

    kind: str
    node: int
    value: str | int = ""

    def __post_init__(self) -> None:
        kind = values.choice("kind of edit", self.kind, KINDS + RESHAPING)
        value: str | int
        if kind in ("op", "insert"):
            value = values.choice(kind, self.value, with_separable_forms(OPERATIONS.names()), REMEDY)
        elif kind == "merge":
            value = values.choice(kind, self.value, (*MERGES, MEAN))
        elif kind == "delete":
            if (value := self.value) != "":
                raise ConfigError(f"delete takes only a node, as in 'delete 7'. Leave {show(value)} out.")
        elif kind == "width":
            value = values.integer("A stage's width", self.value, 1, MAX_WIDTH)
        else:
            value = values.integer("An input", self.value, STEM)
        if kind == "width":
            node = values.integer("The stage of an edit", self.node, 0, MAX_STAGES - 1)
        else:
            node = values.integer("The node of an edit", self.node, STEM if kind == "insert" else 1)
        values.settle(self, kind=kind, node=node, value=value)

    def __str__(self) -> str:
        return f"{self.kind} {self.node} {self.value}".rstrip()

    @classmethod
    def of(cls, edit: object) -> Self:
        if isinstance(edit, cls):
            return edit
        words: list[Any] = str(edit).split()
        if len(words) != 3 and (len(words) != 2 or not values.find(words[0], ["delete"])):
            raise ConfigError(f"An edit is a kind, a node and a value, such as 'op 7 conv5x5', not {show(edit)}.")
        return cls(*words)


def op_name(node: Node) -> str:
    return f"sep_{node.op}" if node.separable else node.op


def width_step(arch: Architecture) -> int:
    return 1 if arch.stem == "paper" else WIDTH_STEP


def _with_op(node: Node, name: str) -> Node:
    return replace(node, op=OPERATIONS.resolve(name.removeprefix("sep_")), separable=name.startswith("sep_"))


class Draft:
    """An architecture's nodes while they are edited. Their widths are out of date until `finish`."""

    def __init__(self, arch: Architecture, edits: Iterable[Edit] = ()) -> None:
        self._arch = arch
        self._output = arch.output
        self._aux_input = arch.aux_input
        self._next_id = max(arch.shapes) + 1
        self.widths = list(arch.widths)
        self._set_nodes(arch.nodes)
        for edit in edits:
            self.apply(edit)

    def _set_nodes(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.id: node for node in nodes}
        self.positions = {id: position for position, id in enumerate([STEM, *self.nodes])}
        self._consumers: dict[int, set[int]] = defaultdict(set)
        for node in self.nodes.values():
            for source in node.inputs:
                self._consumers[source].add(node.id)

    def _stage(self, id: int) -> int:
        return 0 if id == STEM else self.nodes[id].stage

    def _objection(self, node: Node, kind: str, value: Any) -> str | None:
        if kind in ("op", "delete") and node.op == JUNCTION:
            return "a junction has no operation"
        if kind == "op":
            return None
        if kind == "delete":
            return "it is the only node" if len(self.nodes) == 1 else None
        if kind == "merge":
            return "the node has one input" if len(node.inputs) == 1 else None
        if kind == "add":
            if self.positions.get(value, len(self.positions)) >= self.positions[node.id]:
                return f"no node {value} runs before it"
            if self._stage(value) > node.stage:
                return f"node {value} lies in a later stage"
            return "the edge exists" if value in node.inputs else None
        if value not in node.inputs:
            return "there is no such edge"
        if len(node.inputs) == 1:
            return "that is the node's only input"
        return f"nothing else uses node {value}" if len(self._consumers[value]) == 1 else None

    def _refusal(self, edit: Edit) -> str | None:
        if edit.kind == "width":
            return None if edit.node < len(self.widths) else f"the stages are 0 to {len(self.widths) - 1}"
        if edit.node not in self.positions:
            return "there is no such node"
        return None if edit.kind == "insert" else self._objection(self.nodes[edit.node], edit.kind, edit.value)

    def apply(self, edit: Edit) -> None:
        if reason := self._refusal(edit):
            raise ConfigError(f"The edit '{edit}' is not possible: {reason}.")
        if edit.kind == "width":
            self.widths[edit.node] = int(edit.value)
        elif edit.kind == "insert":
            self._insert(edit.node, str(edit.value))
        elif edit.kind == "delete":
            self._delete(self.nodes[edit.node])
        else:
            self._change(self.nodes[edit.node], edit)

    def _redirected(self, old: int, new: int) -> list[Node]:
        """The nodes, with all that read `old` reading `new`. So do the heads."""
        self._output = new if self._output == old else self._output
        self._aux_input = new if self._aux_input == old else self._aux_input
        return [
            replace(node, inputs=tuple(new if id == old else id for id in node.inputs)) if old in node.inputs else node
            for node in self.nodes.values()
        ]

    def _insert(self, source: int, op: str) -> None:
        """The new node lies in its source's cell and block, and is residual if the network's operations are."""
        like = self.nodes.get(source, Node(STEM, JUNCTION, (), 1, 0))
        is_residual = any(node.residual for node in self.nodes.values())
        new = _with_op(replace(like, id=self._next_id, inputs=(source,), merge="sum", residual=is_residual), op)
        self._next_id += 1
        nodes = self._redirected(source, new.id)
        nodes.insert(self.positions[source], new)
        self._set_nodes(nodes)

    def _delete(self, node: Node) -> None:
        source = node.inputs[0]
        is_needed = len(node.inputs) > 1 or self._stage(source) < node.stage
        is_needed |= bool(self._consumers[node.id] & self._consumers[source])  # One would read the source twice.
        if is_needed or (source == STEM and node.id == self._output):
            self.nodes[node.id] = replace(node, op=JUNCTION, separable=False, residual=False)
        else:
            self._set_nodes(other for other in self._redirected(node.id, source) if other.id != node.id)

    def _change(self, node: Node, edit: Edit) -> None:
        value = edit.value
        if edit.kind == "op":
            node = _with_op(node, str(value))
        elif edit.kind == "merge":
            node = replace(node, merge=str(value))
        else:
            self._consumers[int(value)] ^= {node.id}
            others = tuple(source for source in node.inputs if source != value)
            node = replace(node, inputs=(*others, int(value)) if edit.kind == "add" else others)
        self.nodes[node.id] = node

    @contextmanager
    def trying(self, edit: Edit) -> Iterator[None]:
        """Apply `edit`, which is of KINDS, and take it back afterwards."""
        before = self.nodes[edit.node]
        self.apply(edit)
        yield
        for source in set(before.inputs) ^ set(self.nodes[edit.node].inputs):
            self._consumers[source] ^= {edit.node}
        self.nodes[edit.node] = before

    def edits_at(self, id: int, kind: str, ops: Sequence[str]) -> list[Edit]:
        """Every edit of one kind at the node. `ops` are the operations to choose from."""
        if kind == "insert":
            return [Edit(kind, id, name) for name in ops]
        node = self.nodes[id]
        options: Iterable[str | int] = node.inputs
        if kind == "delete":
            options = [""]
        elif kind == "op":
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

    def width_edits(self) -> list[Edit]:
        """Each stage wider and narrower, by at least one step."""
        step = width_step(self._arch)
        found = []
        for stage, width in enumerate(self.widths):
            wider = max(width + step, step * round(width * WIDTH_FACTOR / step))
            narrower = min(width - step, step * round(width / WIDTH_FACTOR / step))
            found += [Edit("width", stage, new) for new in (narrower, wider) if 1 <= new <= MAX_WIDTH]
        return found

    @property
    def skeleton(self) -> Skeleton:
        return Skeleton(self._arch.frame, self._output, self._aux_input, list(self.nodes.values()))

    def finish(self, limit: int, origin: Mapping[str, Any]) -> Architecture:
        """The stages keep their widths if those fit under `limit`, and else are narrowed in proportion."""
        skeleton = self.skeleton
        widths = tuple(self.widths)
        if skeleton.params(widths) > limit:
            widths = skeleton.widest(widths, limit, width_step(self._arch))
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


def list_edits(arch: Architecture, kinds: Iterable[str] | str = KINDS) -> list[Edit]:
    """The edits of these `kinds` that change `arch`, with new edges between near nodes only.

    They offer the paper's operations, and any others that `arch` has. The default kinds keep the nodes and the
    widths; the others are "insert", "delete" and "width".
    """
    wanted = [values.choice("kind of edit", kind, KINDS + RESHAPING) for kind in values.items(kinds)]
    draft = Draft(arch)
    ops = with_separable_forms(offered_operations(node.op for node in arch.nodes))
    found = [edit for id in draft.nodes for kind in wanted if kind != "width" for edit in draft.edits_at(id, kind, ops)]
    return found + (draft.width_edits() if "width" in wanted else [])
