"""Draw the nested graphs of one network and lay them out as a flat list of nodes, still without widths."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from nago import seeds
from nago.architecture.nodes import JUNCTION, MAX_EDGES, MAX_NODES, MEAN, STEM, Node
from nago.errors import ConfigError
from nago.generators.dags import draw_dag
from nago.generators.registry import GraphModel
from nago.operations.table import Pooling, has_separable_form, operation

Weights = tuple[tuple[str, float], ...]
"""Names, each drawn with a probability in proportion to its weight."""


@dataclass(frozen=True)
class Level:
    models: Sequence[GraphModel]
    """One a stage."""
    merge: Weights


def split_stages(cells: int, ratios: Sequence[float]) -> list[int]:
    """The stage of each cell. Every stage gets a cell; with too few cells, the last stages are left out."""
    ratios = ratios[:cells]
    found: list[int] = []
    for stage, total in enumerate(itertools.accumulate(ratios)):
        end = int(cells * total / sum(ratios) + 0.5)
        end = min(max(end, len(found) + 1), cells - (len(ratios) - 1 - stage))
        found += [stage] * (end - len(found))
    return found


class Wiring:
    """The `nodes` of one network, with its `output`, its `aux_input` and its number of `stages`."""

    def __init__(
        self, levels: Sequence[Level], stage_ratios: Sequence[float], ops: Weights, separable: float, seed: int
    ) -> None:
        self._levels = levels
        self._ops = ops
        self._output_ops = tuple(entry for entry in ops if not isinstance(operation(entry[0]), Pooling))
        self._separable = separable
        # Two streams, so that a change of probabilities leaves the graphs of a seed as they were.
        self._graphs, self._choices = seeds.stream(seed, "graphs"), seeds.stream(seed, "choices")
        self._edges = 0
        self.nodes: list[Node] = []

        dag = draw_dag(levels[0].models[0], self._graphs)
        stages, sinks = split_stages(len(dag), stage_ratios), _sinks(dag)
        self.stages = stages[-1] + 1
        outputs: list[int] = []
        for cell, (sources, stage) in enumerate(zip(dag, stages, strict=True)):
            entry = self._join([outputs[i] for i in sources] or [STEM], levels[0].merge, stage, cell, None)
            if cell == stages.index(stages[-1]):
                self.aux_input = entry
            if len(levels) == 1:
                outputs.append(self._operation([entry], cell in sinks, stage, cell, 0))
            else:
                outputs.append(self._graph(1, entry, stage, cell, 0 if len(levels) == 2 else None))
        self.output = self._join([outputs[i] for i in sinks], None, stages[-1], None, None)

    def _graph(self, depth: int, entry: int, stage: int, cell: int, block: int | None) -> int:
        """Wire a cell's blocks, or, given a `block`, that block's operations. Returns the id of the output."""
        level = self._levels[depth]
        dag = draw_dag(level.models[stage], self._graphs)
        sinks = _sinks(dag)
        outputs: list[int] = []
        for index, sources in enumerate(dag):
            inputs = [outputs[i] for i in sources] or [entry]
            if block is None:
                joined = self._join(inputs, level.merge, stage, cell, index)
                outputs.append(self._graph(depth + 1, joined, stage, cell, index))
            else:
                outputs.append(self._operation(inputs, index in sinks, stage, cell, block))
        return self._join([outputs[i] for i in sinks], None, stage, cell, block)

    def _join(self, inputs: list[int], merge: Weights | None, stage: int, cell: int | None, block: int | None) -> int:
        """Merge by the weights, or by the mean without them. One input of the same stage needs no junction."""
        if len(inputs) == 1 and stage == (0 if inputs[0] == STEM else self.nodes[inputs[0] - 1].stage):
            return inputs[0]
        how = MEAN if merge is None else self._merge(merge, inputs)
        return self._add(Node(len(self.nodes) + 1, JUNCTION, tuple(inputs), 0, stage, cell, block, how))

    def _operation(self, inputs: list[int], is_output: bool, stage: int, cell: int, block: int) -> int:
        op = self._pick((self._output_ops or (("conv3x3", 1.0),)) if is_output else self._ops)
        separable = bool(self._choices.random() < self._separable) and has_separable_form(op)
        merge = self._merge(self._levels[-1].merge, inputs)
        return self._add(Node(len(self.nodes) + 1, op, tuple(inputs), 0, stage, cell, block, merge, separable))

    def _merge(self, weights: Weights, inputs: list[int]) -> str:
        return self._pick(weights) if len(inputs) > 1 else "sum"

    def _pick(self, weights: Weights) -> str:
        totals = list(itertools.accumulate(weight for _, weight in weights))
        point = self._choices.random() * totals[-1]
        return next(name for (name, _), total in zip(weights, totals, strict=True) if point <= total)

    def _add(self, node: Node) -> int:
        self._edges += len(node.inputs)
        if node.id > MAX_NODES or self._edges > MAX_EDGES:
            raise ConfigError(
                f"The network passes the limit of {MAX_NODES:,} nodes or {MAX_EDGES:,} edges. Use smaller graphs."
            )
        self.nodes.append(node)
        return node.id


def _sinks(dag: list[list[int]]) -> list[int]:
    return sorted(set(range(len(dag))).difference(*dag))
