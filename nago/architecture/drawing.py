"""Recover an architecture's nested graphs, and draw them as arc diagrams: the cells, then a row for each level."""

import io
import itertools
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import matplotlib
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.path import Path

from nago.architecture.plan import JUNCTION, PAPER_OPERATIONS, STEM, Node, in_fixed_order
from nago.core import files, sizes, values
from nago.core.errors import ConfigError

if TYPE_CHECKING:
    from nago.architecture.network import Architecture

Place = tuple[int | None, ...]
FORMATS = ("svg", "png", "pdf")
_STEP, _MARGIN, _ROW = 19.0, 14.0, 66.0
_WRAP = 2_400
_MOST_LABELS, _MOST_PIXELS, _LONGEST_SIDE = 2_000, 40e6, 30_000
_PAPER_COLOURS = ("#8ecae6", "#b8a1e3", "#a7e0c8", "#ffd166", "#f4a261", "#f6bdd1", "#ef8a8a")
_OTHER_COLOURS = ("#b5d33d", "#d4a373", "#5fb3b3", "#e07be0", "#7f9cf5", "#fff275", "#a3a380", "#ff7f50")
_MARKERS = {"sum": "o", "mean": "o", "concat": "s", "attention": "D"}
_GROUP = "#e6e6e6"


@dataclass
class Graph:
    """`members` maps each cell, block or id, in running order, to its first operation."""

    members: dict[int | None, Node] = field(default_factory=dict)
    edges: set[tuple[int | None, int | None]] = field(default_factory=set)


def nested_graphs(arch: "Architecture") -> dict[Place, Graph]:
    """The graph of cells at `()`, each cell's blocks at `(cell,)`, and each block's operations at `(cell, block)`."""
    graphs: dict[Place, Graph] = defaultdict(Graph)
    for depth in range(3):
        # For each node, the graph that it lies in, and those members of that graph whose output it passes on.
        passes: dict[int, tuple[Place, set[int | None]]] = {STEM: ((), set())}
        for node in arch.nodes:
            path = node.cell, node.block, node.id
            place, member = path[:depth], path[depth]
            sources = {source for id in node.inputs if passes[id][0] == place for source in passes[id][1]}
            passes[node.id] = place, sources if node.op == JUNCTION else {member}
            if node.op != JUNCTION:
                graphs[place].members.setdefault(member, node)
                graphs[place].edges.update((source, member) for source in sources - {member})
    return dict(graphs)


# Draw the three levels as arc diagrams: the cells on top, then a row for each cell with its blocks' operations.
#
# A graph's members stand in a line in running order, and every edge points to the right, so nothing overlaps at any
# size. Lengths are in points, and y grows downwards.


class _Sheet:
    """Collects marks, and grows to hold them."""

    def __init__(self, arch: "Architecture") -> None:
        self.width = 560.0
        self.height = 0.0
        paper = dict(zip(PAPER_OPERATIONS, _PAPER_COLOURS, strict=True))
        spare = itertools.cycle(_OTHER_COLOURS)
        self.colours = {op: paper.get(op) or next(spare) for op in in_fixed_order(node.op for node in arch.operations)}
        self._labelled = len(arch.operations) <= _MOST_LABELS
        self._arcs: list[Path] = []
        self._dots: dict[tuple[str, str, bool], list[tuple[float, float]]] = defaultdict(list)
        self._texts: list[tuple[float, float, str, float, str]] = []

    def text(self, x: float, y: float, text: str, size: float = 8, align: str = "left") -> None:
        self._texts.append((x, y, text, size, align))
        self.width = max(self.width, x + (0.6 * size * len(text) if align == "left" else 0) + _MARGIN)
        self.height = max(self.height, y + _MARGIN)

    def dot(self, x: float, y: float, colour: str, marker: str = "o", ringed: bool = False) -> None:
        self._dots[colour, marker, ringed].append((x, y))
        self.width, self.height = max(self.width, x + _MARGIN), max(self.height, y + _MARGIN)

    def graph(self, x: float, y: float, graph: Graph, of_operations: bool, step: float = _STEP) -> None:
        """The first member stands at (x, y)."""
        at = {member: x + index * step for index, member in enumerate(graph.members)}
        for start, end in sorted((at[source], at[target]) for source, target in graph.edges):
            gap = round((end - start) / step)
            top = y if gap == 1 else y - 44 * (1 - math.exp(-abs(gap) / 4)) - 4
            curve = [(start, y), (start, top), (end, top), (end, y)]
            self._arcs.append(Path(curve, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4]))
        for member, node in graph.members.items():
            style = (self.colours[node.op], _marker(node), node.separable) if of_operations else (_GROUP, "o", False)
            self.dot(at[member], y, *style)
            if member is not None and (self._labelled or not of_operations):
                self.text(at[member], y, str(member), 6.5 if member < 100 else 5, "center")

    def figure(self) -> Figure:
        figure = Figure(figsize=(self.width / 72, self.height / 72))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(self.height, 0))
        axes.set_axis_off()
        arcs = PathCollection(self._arcs, facecolors="none", edgecolors="#555555", linewidths=0.6, zorder=1)
        arcs.set_transform(axes.transData)
        axes.add_collection(arcs, autolim=False)
        for (colour, marker, ringed), points in self._dots.items():
            xs, ys = zip(*points, strict=True)
            area = 170 if marker == "o" else 130
            axes.scatter(xs, ys, area, colour, marker=marker, edgecolors="black", linewidths=1.8 if ringed else 0.4)
        for x, y, text, size, align in self._texts:
            axes.text(x, y, text, fontsize=size, ha=align, va="center_baseline")
        return figure


def _marker(node: Node) -> str:
    return _MARKERS[node.merge if len(node.inputs) > 1 else "sum"]


def _legend(sheet: _Sheet, arch: "Architecture", y: float) -> None:
    markers = set(map(_marker, arch.operations)) - {"o"}
    entries = [(op, (colour, "o", False)) for op, colour in sheet.colours.items()]
    entries += [(merge, ("white", marker, False)) for merge, marker in _MARKERS.items() if marker in markers]
    if any(node.separable for node in arch.operations):
        entries.append(("separable", ("white", "o", True)))
    x = _MARGIN
    for name, style in entries:
        sheet.dot(x + 7, y, *style)
        sheet.text(x + 19, y, name)
        x += max(70, 25 + 5 * len(name))


def _lay_out(arch: "Architecture") -> _Sheet:
    graphs = nested_graphs(arch)
    sheet = _Sheet(arch)
    cells, left = graphs.get((), Graph()), _MARGIN + 7
    sheet.text(_MARGIN, 18, repr(arch).removeprefix("Architecture(").removesuffix(")"), 10)
    _legend(sheet, arch, 40)
    one_level = len(cells.members) == len(arch.operations)
    subject = "The operations" if one_level else "Top level: the cells"
    residual = sum(node.residual for node in arch.operations)
    note = f" {residual} of {len(arch.operations)} operations are residual." if residual else ""
    sheet.text(_MARGIN, 66, f"{subject}. Every edge points to the right.{note}", 9)
    step = _STEP if len(cells.members) > 30 else 2 * _STEP
    sheet.graph(left, 116, cells, one_level, step)
    stages = [node.stage for node in cells.members.values()]
    for stage in sorted(set(stages)):
        label = f"stage {stage}", sizes.text(arch.frame.stage_size(stage)), f"width {arch.widths[stage]}"
        for line, words in enumerate(label):
            sheet.text(left - 7 + step * stages.index(stage), 132 + 8 * line, words, 6.5)
    if one_level:
        return sheet

    most_blocks = max(len(graphs[cell,].members) for cell in cells.members)
    start = left + (max(most_blocks + 2, 8) * _STEP if most_blocks > 1 else 4 * _STEP)
    if most_blocks > 1:
        sheet.text(_MARGIN, 176, "Mid level: a cell's blocks", 9)
    sheet.text(start - 7, 176, "Bottom level: a block's operations, with their ids", 9)
    y = 176 - 10.0
    for cell, first in cells.members.items():
        x, y = start, y + _ROW
        sheet.text(_MARGIN, y + 16, f"cell {cell}, stage {first.stage}", 7)
        if most_blocks > 1:
            sheet.graph(left, y, graphs[cell,], False)
        for block in graphs[cell,].members:
            operations = graphs[cell, block]
            width = (max(2, len(operations.members)) + 1) * _STEP
            if x > start and x + width > _WRAP:
                x, y = start, y + _ROW
            sheet.graph(x, y, operations, True)
            sheet.text(x - 7, y + 16, f"block {block}", 7)
            x += width
    return sheet


def render(arch: "Architecture", format: str) -> bytes:
    sheet, picture = _lay_out(arch), io.BytesIO()
    scale = min(
        2, math.sqrt(_MOST_PIXELS / (sheet.width * sheet.height)), _LONGEST_SIDE / max(sheet.width, sheet.height)
    )
    with matplotlib.rc_context({"svg.hashsalt": "nago"}):
        metadata = {"Date": None} if format == "svg" else None
        sheet.figure().savefig(picture, format=format, dpi=72 * scale, metadata=metadata)
    return picture.getvalue()


def draw(arch: "Architecture", path: str | os.PathLike[str]) -> None:
    """Write a picture of `arch`. The suffix of `path` chooses SVG, PNG or PDF."""
    file = values.path("output", path)
    if (format := file.suffix.lower().lstrip(".")) not in FORMATS or file.is_dir():
        raise ConfigError(f"The picture {file} must be a file that ends in .svg, .png or .pdf.")
    files.write_bytes(file, render(arch, format))
