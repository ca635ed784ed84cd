"""The hierarchical network generator of Ru, Esperança and Carlucci (2020).

It draws nested graphs, lays them out as a flat list of nodes, and makes that as wide as its limits allow.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from nago.architecture.limits import COUNTED
from nago.architecture.network import Architecture, checked_shape, checked_taps, counted_costs
from nago.architecture.plan import (
    JUNCTION,
    KERNEL_SIZE,
    LARGE_IMAGE,
    MAX_EDGES,
    MAX_NODES,
    MAX_PARAMS,
    MAX_STAGES,
    MAX_WIDTH,
    MEAN,
    MERGES,
    OPERATIONS,
    PAPER_DOWNSAMPLES,
    STEM,
    Frame,
    Node,
    Pooling,
    has_separable_form,
    in_fixed_order,
    operation,
    plan_node,
)
from nago.core import seeds, sizes, values
from nago.core.errors import ConfigError, show
from nago.core.sizes import Size
from nago.generators.graphs import ER, WS, GraphModel, build_model, describe_model, draw_dag, split_spec

Weights = tuple[tuple[str, float], ...]
"""Names, each drawn with a probability in proportion to its weight."""
FULL_HEAD = 1280
LimitsLike = str | Mapping[str, float] | tuple[tuple[str, float], ...] | None
WANTED_SHARE = 0.85
"""Until a network uses this much of a limit, its stages may leave their proportions."""
_NARROWEST_HEAD = 4
LEVELS = ("top", "mid", "bottom")
Models = GraphModel | str | Sequence[GraphModel | str] | None
WeightsLike = str | Mapping[str, float] | Weights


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
        self,
        levels: Sequence[Level],
        stage_ratios: Sequence[float],
        ops: Weights,
        separable: float,
        residual: bool,
        seed: int,
    ) -> None:
        self._levels = levels
        self._ops = ops
        self._output_ops = tuple(entry for entry in ops if not isinstance(operation(entry[0]), Pooling))
        self._separable = separable
        self._residual = residual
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
        node = Node(len(self.nodes) + 1, op, tuple(inputs), 0, stage, cell, block, merge, separable, self._residual)
        return self._add(node)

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


def head_width(max_params: int, classes: int) -> int:
    """1280 from 2 M parameters on, and in proportion below. The classifier gets at most a quarter of the limit."""
    # In a tiny network a larger share, since dropout on a handful of features would keep it from learning.
    share = max(FULL_HEAD * max_params // 2_000_000, min(32, max_params // 200))
    return max(4, min(FULL_HEAD, share, max_params // (4 * classes)))


@dataclass(frozen=True)
class Skeleton:
    """An architecture that still lacks its widths."""

    frame: Frame
    output: int
    aux_input: int
    nodes: Sequence[Node]

    @classmethod
    def of(cls, arch: Architecture) -> Self:
        return cls(arch.frame, arch.output, arch.aux_input, arch.nodes)

    def _measure(self, widths: Sequence[int]) -> tuple[dict[int, int], int]:
        """Each node's width, and the parameters of them all, if the stages had `widths`."""
        found = {STEM: widths[0]}
        stages = {STEM: 0}
        params = 0
        taps = self.frame.taps
        for node in self.nodes:
            sources = tuple([(found[id], node.stage - stages[id]) for id in node.inputs])
            plan = plan_node(node, widths[node.stage], sources, self.frame.downsample, taps)
            found[node.id] = plan.width
            stages[node.id] = node.stage
            params += plan.params
        return found, params

    def params(self, widths: Sequence[int]) -> int:
        found, params = self._measure(widths)
        return params + self.frame.params(widths[0], found[self.output])

    def widest(self, ratios: Sequence[float], limit: int, step: int = 1) -> tuple[int, ...]:
        """Multiples of `step` near `ratios` whose parameters come as near `limit` as they can from below."""
        shares = [ratio / max(ratios) for ratio in ratios]

        def scaled(top: int) -> list[int]:
            return [step * max(1, round(top * share)) for share in shares]

        # Parameters grow about as the square of the width, which gives a far better guess than the middle does.
        low = 1
        high = MAX_WIDTH // step + 1
        guess = 64
        while high - low > 1:
            found = self.params(scaled(guess))
            if found <= limit:
                low = guess
            else:
                high = guess
            guess = min(high - 1, max(low + 1, int(guess * math.sqrt(limit / found))))

        widths = scaled(low)
        if low == 1 and (smallest := self.params(widths)) > limit:
            raise ConfigError(
                f"{sum(node.op != JUNCTION for node in self.nodes):,} operations and {self.frame.classes:,} "
                f"classes need at least {smallest:,} parameters, but max_params is {limit:,}. "
                "Raise max_params or use smaller graphs."
            )
        for stage in sorted(range(len(widths)), key=lambda stage: widths[stage] / shares[stage]):
            # Stages with one ratio grow together, since unequal widths would need projections between them.
            wider = [width + step * (ratios[other] == ratios[stage]) for other, width in enumerate(widths)]
            if wider[stage] <= min(MAX_WIDTH, scaled(low)[stage] + step) and self.params(wider) <= limit:
                widths = wider
        return tuple(widths)

    def architecture(self, widths: tuple[int, ...], origin: Mapping[str, Any]) -> Architecture:
        found, _ = self._measure(widths)
        nodes = (node if node.width == found[node.id] else replace(node, width=found[node.id]) for node in self.nodes)
        frame = replace(self.frame, head_width=self.frame.features(found[self.output]))
        return Architecture(
            **vars(frame),
            widths=widths,
            output=self.output,
            aux_input=self.aux_input,
            nodes=tuple(nodes),
            origin=origin,
        )


def checked_limits(*given: LimitsLike) -> tuple[tuple[str, float], ...]:
    """The limits of all that are `given`, the later on top, in the order of COUNTED."""
    limits: dict[str, float] = {}
    for one in given:
        named = values.keywords("counted cost", values.pairs("limits", one or {}), COUNTED)
        limits |= {cost: values.positive(f"The limit on {cost}", limit) for cost, limit in named.items()}
    return tuple((cost, limits[cost]) for cost in COUNTED if cost in limits)


def fit_to_limits(arch: Architecture, limits: Mapping[str, float], step: int = 1) -> Architecture:
    """`arch` if it keeps the limits, and else the widest narrower form that does. Widths stay multiples of `step`."""
    if not limits or _share(arch, limits) <= 1:
        return arch
    skeleton = Skeleton.of(arch)
    widest = max(arch.widths)

    def narrowed(widths: tuple[int, ...]) -> Architecture:
        # The wide head follows the parameters, as it does when a generator is given fewer.
        head = round(arch.head_width * (max(widths) / widest) ** 2 / step) * step
        head = min(arch.head_width, max(head, max(widths), _NARROWEST_HEAD))
        return replace(skeleton, frame=replace(arch.frame, head_width=head)).architecture(widths, arch.origin)

    @functools.cache
    def share(widths: tuple[int, ...]) -> float:
        return _share(narrowed(widths), limits)

    def scaled(top: int) -> tuple[int, ...]:
        return tuple(step * max(1, round(width * top / widest / step)) for width in arch.widths)

    if share(scaled(step)) > 1:
        raise _impossible(narrowed(scaled(step)), limits)
    tops = range(step, widest + 1, step)
    widths = scaled(tops[bisect.bisect_right(tops, 1.0, key=lambda top: share(scaled(top))) - 1])
    while True:
        before = widths
        for stage in sorted(range(len(widths)), key=lambda stage: widths[stage] / arch.widths[stage]):
            # Stages of one width grow together, since unequal widths would need projections between them.
            grows = [full == arch.widths[stage] for full in arch.widths]
            wider = tuple(width + step * grown for width, grown in zip(widths, grows, strict=True))
            if wider[stage] <= arch.widths[stage] and share(wider) <= 1:
                widths = wider
        if widths == before or share(widths) >= WANTED_SHARE:
            return narrowed(widths)


def _share(arch: Architecture, limits: Mapping[str, float]) -> float:
    """How much of the binding limit the network uses."""
    costs = counted_costs(arch)
    return float(max(costs[cost] / limit for cost, limit in limits.items()))


def _impossible(narrowest: Architecture, limits: Mapping[str, float]) -> ConfigError:
    costs = counted_costs(narrowest)
    cost = max(limits, key=lambda name: costs[name] / limits[name])
    operations = len(narrowest.operations)
    return ConfigError(
        f"At their narrowest, {operations:,} operations have {cost} {costs[cost]:.4g}, which is over the limit of "
        f"{limits[cost]:.4g}. Raise the limit, or use smaller graphs or a smaller --image-size than "
        f"{sizes.flag(narrowest.image_size)}."
    )


def default_max_params(image_size: Size) -> int:
    return 4_000_000 if sizes.side(image_size) < LARGE_IMAGE else 6_000_000


@dataclass(frozen=True)
class Generator:
    """A distribution over networks: cells wired by `top`, blocks in a cell by `mid`, operations in a block by `bottom`.

    Leave out `mid` for two levels, and `bottom` too for one. Either may be a list with one model a stage.

    `stage_ratios` splits the cells into stages (default: three equal ones), and `channel_ratios` sets their relative
    widths (default: doubling). `max_params` defaults to 4 M, and to 6 M for images of 40 px and more. `ops` and the
    merges take one name, or weights such as `{"conv3x3": 3, "pool3x3": 1}`. `separable` is the probability
    that a convolution larger than 1x1 is depthwise-separable. `downsample` is "pool" or "conv". `limits`, such as
    `{"flops": 1e9}`, narrow each sample that would pass one. On signals, whose `image_size` is (1, length), a 3x3
    convolution has the length `kernel_size` and the given `dilation`. With `residual`, each operation adds its input to
    its result.
    """

    top: GraphModel | str
    mid: Models = None
    bottom: Models = None
    max_params: float | None = None
    stage_ratios: Sequence[float] = ()
    channel_ratios: Sequence[float] = ()
    ops: WeightsLike = "conv3x3"
    separable: float = 0.0
    top_merge: WeightsLike = "sum"
    mid_merge: WeightsLike = "sum"
    bottom_merge: WeightsLike = "sum"
    downsample: str = "pool"
    limits: LimitsLike = ()
    kernel_size: int = KERNEL_SIZE
    dilation: int = 1
    residual: bool = False

    def __post_init__(self) -> None:
        stage_ratios = checked_ratios("stage_ratios", self.stage_ratios)
        channel_ratios = checked_ratios("channel_ratios", self.channel_ratios)
        stages = len(stage_ratios) or len(channel_ratios) or 3
        if channel_ratios and len(channel_ratios) != stages:
            raise ConfigError(
                f"stage_ratios has {stages} entries and channel_ratios {len(channel_ratios)}. Give each one a stage."
            )
        separable = float(self.separable) if isinstance(self.separable, bool) else self.separable
        values.settle(
            self,
            top=_model("top", self.top),
            mid=checked_models("mid", self.mid, stages),
            bottom=checked_models("bottom", self.bottom, stages),
            max_params=checked_max_params(self.max_params),
            stage_ratios=stage_ratios or (1.0,) * stages,
            channel_ratios=channel_ratios or tuple(2.0**stage for stage in range(stages)),
            ops=operation_weights(self.ops),
            separable=values.number("separable", separable, 0, 1),
            **{name: _weights(name, getattr(self, name), MERGES) for name in (f"{x}_merge" for x in LEVELS)},
            downsample=values.choice("downsample", self.downsample, PAPER_DOWNSAMPLES),
            residual=values.boolean("residual", self.residual),
            limits=checked_limits(self.limits),
            **checked_taps(self.kernel_size, self.dilation),
        )

    def sample(
        self, seed: int = 0, image_size: Size = 32, channels: int = 3, classes: int = 10, *, limits: LimitsLike = None
    ) -> Architecture:
        """Draw one network, as wide as `max_params` and the limits allow. A seed gives the same one in any process."""
        if limits:
            return replace(self, limits=checked_limits(self.limits, limits)).sample(seed, image_size, channels, classes)
        seed = values.seed(seed)
        shape = checked_shape(image_size, channels, classes)
        wiring = self.wiring(seed, len(self.stage_ratios))
        limit = int(self.max_params or default_max_params(shape["image_size"]))
        frame = Frame(**shape, head_width=head_width(limit, shape["classes"]), downsample=self.downsample)
        frame = with_taps(frame, self.kernel_size, self.dilation)
        skeleton = Skeleton(frame, wiring.output, wiring.aux_input, wiring.nodes)
        widths = skeleton.widest(self.channel_ratios[: wiring.stages], limit)
        arch = skeleton.architecture(widths, {"generator": self.to_dict(), "seed": seed})
        return fit_to_limits(arch, dict(checked_limits(self.limits)))

    def wiring(self, seed: int, stages: int) -> Wiring:
        """The nodes of that seed, in at most so many stages."""
        levels = [
            Level(models if isinstance(models, tuple) else (models,) * stages, merge)
            for models, merge in ((getattr(self, name), getattr(self, f"{name}_merge")) for name in LEVELS)
            if models is not None
        ]
        ops = operation_weights(self.ops)
        ratios = self.stage_ratios[:stages]
        return Wiring(levels, ratios, ops, self.separable, self.residual, seeds.derive(seed, "wiring"))

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `from_dict` reads. It names `residual` only if that is on."""
        return {name: value for name, value in generator_record(self).items() if name != "residual" or value}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(**values.keywords("generator setting", record, [spec.name for spec in fields(cls)]))


def with_taps(frame: Frame, kernel_size: int, dilation: int) -> Frame:
    """Only signals take them, so a generator that was searched on signals can also give networks for images."""
    return replace(frame, kernel_size=kernel_size, dilation=dilation) if frame.taps else frame


def generator_record(generator: Any) -> dict[str, Any]:
    """A built-in generator's fields as JSON. Those that the first release lacks are left out at their defaults."""
    record = {spec.name: getattr(generator, spec.name) for spec in fields(generator)}
    for name, value in record.items():
        if name in LEVELS and value is not None:
            record[name] = list(map(describe_model, value)) if isinstance(value, tuple) else describe_model(value)
        elif isinstance(value, tuple):
            record[name] = list(value) if name.endswith("ratios") else dict(value)
    unwritten = [("limits", {}), ("kernel_size", KERNEL_SIZE), ("dilation", 1)]
    return {name: value for name, value in record.items() if (name, value) not in unwritten}


def is_left_out(spec: object) -> bool:
    """Whether a level's setting says that there is no such level."""
    return spec is None or values.find(spec, ["none"]) is not None


def _model(level: str, spec: Any) -> Any:
    is_instance = callable(getattr(spec, "sample", None)) and not isinstance(spec, type)
    return spec if is_instance else build_model(*split_spec(level, spec))


def checked_models(level: str, spec: object, stages: int) -> Any:
    if not isinstance(spec, list | tuple):
        return None if is_left_out(spec) else _model(level, spec)
    if len(spec) != stages:
        raise ConfigError(f"{level} lists {len(spec)} graph models for {stages} stages. Give one, or one a stage.")
    return tuple(_model(level, entry) for entry in spec)


def checked_max_params(given: object) -> int | None:
    return None if given is None else int(values.number("max_params", given, 1, MAX_PARAMS))


def checked_ratios(name: str, given: object) -> tuple[float, ...]:
    listed = [] if given is None else values.items(given, ",:")
    values.integer(f"The number of stages in {name}", len(listed), 0, MAX_STAGES)
    return tuple(values.number(f"Each of {name}", ratio, 1e-6, 1e6) for ratio in listed)


def _named_weights(name: str, given: object) -> dict[str, Any]:
    listed = values.items(given)
    if all(isinstance(entry, str) and "=" not in entry for entry in listed):
        return dict.fromkeys(listed, 1)
    return values.pairs(name, given)


def _weights(name: str, given: object, known: Sequence[str]) -> Weights:
    """The entries above 0, in the order of `known`."""
    named = values.keywords(f"entry of {name}", _named_weights(name, given), known)
    weights = [(key, values.number(f"{name}[{key}]", named[key], 0, 1e9)) for key in known if key in named]
    if not any(weight for _, weight in weights):
        raise ConfigError(f"{name} needs at least one entry above 0, but is {show(given)}.")
    return tuple((key, weight) for key, weight in weights if weight)


def operation_weights(given: object) -> Weights:
    names = [OPERATIONS.resolve(name, "entry of ops") for name in _named_weights("ops", given)]
    return _weights("ops", given, in_fixed_order(names))


PRESETS = {"cifar10": Generator(WS(8, 5, 0.6), ER(1, 0.7), WS(5, 4, 0.2))}
"""The best generators of Ru, Esperança and Carlucci (2020), by the data set that they were found on."""


BENCHMARK_GENERATORS = {
    "paper": PRESETS["cifar10"],  # 40 operations.
    "median": Generator(WS(6, 4, 0.5), ER(5, 0.5), WS(6, 4, 0.5)),  # 180: typical of a search.
    "large": Generator(WS(8, 4, 0.5), ER(8, 0.4), WS(8, 4, 0.5)),  # 512.
}
