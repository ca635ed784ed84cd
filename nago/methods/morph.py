"""Refine by moves, which are edits large enough to measure, and which start from their parent's weights.

A parent and its children share their initial weights and their batches, so their differences are mostly the edits'.
Their scores cannot be compared with those of full trials, and only a full trial can win. `--trials 42` runs four whole
rounds. A parent that serves again keeps its control, and parallel workers try more children while they wait.

- A move is one edit, or in a larger network a like edit at one node in 24. All stages are then made as wide as the
  limits allow, so that what a move saves goes into width.
- Costs. Networks keep `max_params` and any `--limit`. Without a limit on FLOPs, they have no more than the costliest of
  the pool's first 32 networks.
- Inheriting. Kernels are cropped or padded, and a narrower stage keeps its first channels. New channels start unread, a
  new convolution as the identity, and a new edge with a small weight.
- Evidence is pooled. A Bayesian linear regression explains all results by traits of the networks: counts of operations,
  merges and edges, the lengths of paths, and the widths. It picks the children, the moves to keep and the next parent.
  It expects each further operation to slow a training from scratch, which an inherited trial cannot feel.
"""

import bisect
import functools
import json
import math
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from nago.architecture.limits import COUNTED
from nago.architecture.network import Architecture, architecture_costs
from nago.architecture.plan import JUNCTION, MAX_WIDTH, STEM
from nago.core.errors import ConfigError
from nago.core.trial import CONTROL, FROM_A_PARENT, INHERITED, Config, Proposal, State, Trial, config_key
from nago.generators.edits import WIDTH_FACTOR, Draft, Edit, op_name, width_step, with_separable_forms
from nago.methods.base import Problem
from nago.methods.refiner import MOST_RESULTS, Refiner, fit_noise
from nago.methods.schedules import CHILDREN, STARTS
from nago.search_spaces.networks import GeneratedNetworks

SHARES = {"op": 3, "delete": 3, "width": 3, "insert": 1, "add": 2, "remove": 1, "merge": 1}
"""How often each kind of edit is drawn."""
NODES_PER_EDIT = 24
"""A move has an edit for every so many nodes, since one edit of a large network is lost in the noise."""
_SCALES = np.geomspace(0.25, 2, 128).tolist()
Traits = Mapping[Hashable, float]
"""Each is scaled so that its weight has the variance 1 before any result."""
NOISES = np.geomspace(1, 30, 6)
"""The variances of a result that are tried, in the same unit."""
LEVEL = 30.0
"""The value of a trait that stands for a free constant."""
TO_LEARN = "operations to learn from scratch"
"""Each slows a training down. A trial that starts from its parent's weights does not feel that."""
CANDIDATES = 16
"""The moves among which a child is chosen. A network of many nodes gets fewer."""
_CANDIDATE_NODES = 2_000
MOST_OF_A_KIND = 3
"""Among the children of a round, so that the model hears of other kinds of edit too."""
MOST_MOVES = 3
"""In one full trial."""
_LUCK = 3.0
"""The deviation that initial weights cause, beside 1 for a trait. A parent's short trials all share their luck."""
_FARTHEST = 4
"""In median distances from the median, beyond which a worse result tells no more."""
_TOLL = 1.5
"""In the same unit, what one more operation is expected to cost a training from scratch."""
_COMPARED = 32


def random_edit(draft: Draft, ops: Sequence[str], rng: np.random.Generator) -> Edit:
    ids = list(draft.nodes)
    weights = np.array(list(SHARES.values()))
    while True:
        kind = list(SHARES)[rng.choice(len(SHARES), p=weights / weights.sum())]
        options = draft.width_edits() if kind == "width" else draft.edits_at(ids[rng.integers(len(ids))], kind, ops)
        if options:
            return options[int(rng.integers(len(options)))]


def random_move(draft: Draft, ops: Sequence[str], rng: np.random.Generator) -> list[Edit]:
    """A random edit, and in a large network more of its like in the same stage. They are applied to `draft`."""
    move = [first := random_edit(draft, ops, rng)]
    if first.kind == "width":
        draft.apply(first)
        return move
    wanted = len(draft.nodes) // NODES_PER_EDIT
    stage = draft.nodes[first.node].stage
    others = [id for id, node in draft.nodes.items() if node.stage == stage and id != first.node]
    draft.apply(first)
    for id in rng.permutation(others).tolist():
        if len(move) >= wanted:
            break
        options = draft.edits_at(id, first.kind, ops)
        if alike := [edit for edit in options if isinstance(edit.value, int) or edit.value == first.value]:
            move.append(alike[int(rng.integers(len(alike)))])
            draft.apply(move[-1])
    return move


@dataclass(frozen=True)
class Move:
    """What sets a child apart from its parent: edits of nodes, or else a factor for the width of each stage."""

    edits: tuple[Edit, ...]
    factors: tuple[float, ...] = ()

    @property
    def kind(self) -> str:
        return self.edits[0].kind if self.edits else "width"

    def after(self, edits: Sequence[Edit], widths: Sequence[int]) -> list[Edit]:
        """The `edits` that made a network of these `widths`, and then this move."""
        wider = (min(MAX_WIDTH, max(1, round(width * by))) for width, by in zip(widths, self.factors, strict=False))
        return [*edits, *self.edits, *(Edit("width", stage, width) for stage, width in enumerate(wider))]


def fitted(base: Architecture, edits: Sequence[Edit], limits: Mapping[str, float]) -> list[Edit] | None:
    """`edits`, with all stages scaled as far as the `limits` on counted costs allow. Edits of widths come last.

    None if an edit is not possible, or if no widths keep the limits.
    """
    try:
        draft = Draft(base, edits)
    except ConfigError:
        return None
    skeleton = draft.skeleton
    step = width_step(base)

    def scaled(scale: float) -> tuple[int, ...]:
        return tuple(min(MAX_WIDTH, step * max(1, round(width * scale / step))) for width in draft.widths)

    def is_over(widths: tuple[int, ...]) -> bool:
        try:
            costs = architecture_costs(skeleton.architecture(widths, {}))
        except ConfigError:  # Past the limits on any network's size.
            return True
        return any(getattr(costs, name) > limit for name, limit in limits.items())

    count = bisect.bisect_left(_SCALES, True, key=lambda scale: is_over(scaled(scale)))
    if not count:
        return None
    widths = scaled(_SCALES[count - 1])
    for stage in reversed(range(len(widths))):  # Rounding leaves room, and a late stage's step costs the fewest FLOPs.
        wider = tuple(width + step * (width == widths[stage]) for width in widths)
        widths = widths if is_over(wider) else wider
    changed = [Edit("width", stage, width) for stage, width in enumerate(widths) if width != base.widths[stage]]
    return [edit for edit in edits if edit.kind != "width"] + changed


# Estimate what edits gain from noisy trials, by Bayesian linear regression on the traits of networks.
#
# One trial says little about one edit. But edits share traits, so that each trial says something about many.


def traits_of(arch: Architecture) -> dict[Hashable, float]:
    """Counts of operations, merges and edges; the lengths of paths; and the logarithms of the widths."""
    counts = Counter[Hashable]()
    longest, shortest = {STEM: 0}, {STEM: 0}
    for node in arch.nodes:
        is_operation = node.op != JUNCTION
        longest[node.id] = is_operation + max(longest[id] for id in node.inputs)
        shortest[node.id] = is_operation + min(shortest[id] for id in node.inputs)
        if is_operation:
            counts.update([("op", op_name(node)), ("op", op_name(node), node.stage), ("operations", node.stage)])
            counts.update({"separable": int(node.separable), TO_LEARN: 1})
        if len(node.inputs) > 1:
            counts["merge", node.merge] += 1
            counts["edges"] += len(node.inputs) - 1
    counts.update({"longest path": longest[arch.output], "shortest path": shortest[arch.output]})
    found: dict[Hashable, float] = {name: float(count) for name, count in counts.items()}
    return found | {("width", stage): math.log(width, WIDTH_FACTOR) for stage, width in enumerate(arch.widths)}


def relative(traits: Traits, base: Architecture) -> dict[Hashable, float]:
    """Counts in units of a move of `base`, which in a large network has many edits."""
    edits = max(1, len(base.nodes) // NODES_PER_EDIT)
    return {name: x if isinstance(name, tuple) and name[0] == "width" else x / edits for name, x in traits.items()}


def difference(first: Traits, second: Traits) -> dict[Hashable, float]:
    return {name: first.get(name, 0) - second.get(name, 0) for name in {**first, **second}}


class Regression:
    """Of `scores` on `rows`, with the noise that explains them best. `prior` has the weights' means that are not 0."""

    def __init__(self, rows: Sequence[Traits], scores: Sequence[float], prior: Traits) -> None:
        self._prior = prior
        self._columns = {name: index for index, name in enumerate({name: 0 for row in rows for name in row})}
        self._x = self._matrix(rows)
        spectrum, axes = linalg.eigh(self._x @ self._x.T, driver="evd")
        along = axes.T @ (np.asarray(scores, float) - self._expected(rows))
        _, self._scale, noise = fit_noise(spectrum, along, NOISES, 1e-18)
        total = spectrum.clip(0) + noise
        self._whiten = axes / np.sqrt(total)
        self._along = along / np.sqrt(total)

    def _expected(self, rows: Sequence[Traits]) -> np.ndarray:
        return np.array([sum(row.get(name, 0) * weight for name, weight in self._prior.items()) for row in rows])

    def _matrix(self, rows: Sequence[Traits]) -> np.ndarray:
        matrix = np.zeros((len(rows), len(self._columns)))
        for index, row in enumerate(rows):
            for name in row.keys() & self._columns.keys():
                matrix[index, self._columns[name]] = row[name]
        return matrix

    def __call__(self, rows: Sequence[Traits]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each row's score, without the noise."""
        explained = self._matrix(rows) @ self._x.T @ self._whiten
        variance = np.array([sum(x**2 for x in row.values()) for row in rows]) - np.square(explained).sum(1)
        return self._expected(rows) + explained @ self._along, np.sqrt(self._scale * variance.clip(0))


# Refine by edits that start from their parent's weights.
#
# A round trains a parent on for a short time, and so its children, each one move away. The moves that gain most are
# joined in one network, which is trained from scratch for the full budget and may be the next parent.


def _edits(config: Config) -> list[Edit]:
    return list(map(Edit.of, config["edits"]))


def _of_nodes(config: Config) -> tuple[Edit, ...]:
    return tuple(edit for edit in _edits(config) if edit.kind != "width")


class Morph(Refiner):
    """A config's edits are in the order in which they were made, so a child's begin with its parent's."""

    space: GeneratedNetworks

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._trials: dict[int, Trial] = {}
        self._full: set[Hashable] = set()
        self._controlled: set[int | None] = set()
        self._parent: int | None = None  # It lasts until a full trial ends.
        self._children = 0  # Those that have ended since a full trial began.
        self._described = functools.lru_cache(4 * MOST_RESULTS)(self._describe)

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        if trial.source == CONTROL:
            self._controlled.add(trial.parent)
        elif trial.source != INHERITED:
            self._full.add(self.space.identity(trial.config))
        if trial.state is State.REJECTED:
            return
        self._trials[trial.id] = trial
        is_running = trial.state is State.RUNNING
        if trial.source in FROM_A_PARENT:
            self._parent = trial.parent if is_running else self._parent
            self._children += trial.source == INHERITED and not is_running
        elif is_running:
            self._children = 0
        else:
            self._parent = None

    def ask(self, rng: np.random.Generator) -> Proposal:
        full = [trial for trial in self._trials.values() if trial.source not in FROM_A_PARENT]
        finished = [trial for trial in full if trial.state is State.DONE][-MOST_RESULTS:]
        if len(full) < STARTS or not finished:
            return super().ask(rng)
        model = self._model(finished)
        parent = self._best(finished, model) if self._parent is None else self._trials[self._parent]
        if self._children >= CHILDREN and (joined := self._joined(parent, model)):
            return Proposal(joined, self.max_budget, "model")
        if parent.id not in self._controlled:
            return Proposal(parent.config, self.budgets[0], CONTROL, parent=parent.id)
        if child := self._child(parent, model, rng):
            return Proposal(child, self.budgets[0], INHERITED, parent=parent.id)
        return super().ask(rng)

    def choose(self, rng: np.random.Generator) -> None:
        """The first parents come from the pool, by chance."""

    def _base(self, config: Config) -> Architecture:
        return self.space.base(config["sample"])

    def _describe(self, key: str) -> tuple[Traits, tuple[int, ...]]:
        config = json.loads(key)
        arch = self.space.architecture(config)
        return {**relative(traits_of(arch), self._base(config)), ("sample", config["sample"]): 1.0}, arch.widths

    def _traits(self, config: Config) -> Traits:
        return self._described(config_key(config))[0]

    def _widths(self, config: Config) -> tuple[int, ...]:
        return self._described(config_key(config))[1]

    def _move(self, child: Trial) -> Move:
        assert child.parent is not None
        parent = self._trials[child.parent].config
        if edits := _of_nodes(child.config)[len(_of_nodes(parent)) :]:
            return Move(edits)
        return Move((), tuple(np.divide(self._widths(child.config), self._widths(parent)).tolist()))

    def _short(self) -> list[Trial]:
        found = [trial for trial in self._trials.values() if trial.source in FROM_A_PARENT]
        return [trial for trial in found if trial.state is State.DONE][-MOST_RESULTS:]

    def _model(self, finished: Sequence[Trial]) -> Regression:
        """Full trials share a level, and so do the short ones of a parent, whose control is that level alone.

        Some kinds of edit lose more of the parent's weights than others. That cost is a trait of short trials only.
        """
        families: dict[int | None, list[Trial]] = {None: list(finished)}
        for trial in self._short():
            families.setdefault(trial.parent, []).append(trial)
        rows, scores = [], []
        for parent, trials in families.items():
            origin = self._traits(trials[0].config if parent is None else self._trials[parent].config)
            middle = statistics.median(map(self.loss, trials))
            for trial in trials:
                row = difference(self._traits(trial.config), origin) | {("level", parent): LEVEL}
                if trial.source == INHERITED:
                    row.pop(TO_LEARN, None)
                    row["cost of inheriting", self._move(trial).kind] = 1.0
                elif parent is None:
                    row["luck", trial.id] = _LUCK
                rows.append(row)
                scores.append(middle - self.loss(trial))
        usual = statistics.median([abs(score) for score in scores if score] or [0.0])
        return Regression(rows, [max(score, -_FARTHEST * usual) for score in scores], {TO_LEARN: -_TOLL * usual})

    def _gains(self, parent: Config, others: Sequence[Config], model: Regression) -> tuple[np.ndarray, np.ndarray]:
        return model([difference(self._traits(other), self._traits(parent)) for other in others])

    def _best(self, finished: Sequence[Trial], model: Regression) -> Trial:
        gains, _ = self._gains(finished[0].config, [trial.config for trial in finished], model)
        return finished[int(gains.argmax())]

    @functools.cached_property
    def _limits(self) -> dict[str, float]:
        """Without a limit on FLOPs, a network has no more than the costliest of the first ones in the pool."""
        limits = {name: limit for name, limit in self.problem.limits.items() if name in COUNTED}
        limits["params"] = min(limits.get("params", math.inf), self.space.record["max_params"])
        if "flops" not in limits:
            pool = map(self.space.member, range(min(self.space.size, _COMPARED)))
            limits["flops"] = max(architecture_costs(self.space.architecture(config)).flops for config in pool)
        return limits

    def _within_limits(self, config: Config, edits: Sequence[Edit]) -> Config | None:
        found = fitted(self._base(config), edits, self._limits)
        return None if found is None else {"sample": config["sample"], "edits": list(map(str, found))}

    def _child(self, parent: Trial, model: Regression, rng: np.random.Generator) -> Config | None:
        """Of some new ones, that with the highest gain, after each has got a random share of its deviation."""
        base = self._base(parent.config)
        edits = _edits(parent.config)
        ops = with_separable_forms(self.space.operations)
        wanted = min(CANDIDATES, max(2, _CANDIDATE_NODES // len(base.nodes)))
        latest = [trial for trial in self._trials.values() if trial.source == INHERITED][1 - CHILDREN :]
        kinds = Counter(self._move(trial).kind for trial in latest)
        found: list[Config] = []
        for _ in range(8 * CANDIDATES):
            move = random_move(Draft(base, edits), ops, rng)
            if kinds[move[0].kind] >= MOST_OF_A_KIND:
                continue
            child = self._within_limits(parent.config, edits + move)
            if child and self.space.identity(child) not in self.seen:
                found.append(child)
            if len(found) == wanted:
                break
        if not found:
            return None
        mean, deviation = self._gains(parent.config, found, model)
        return found[int(np.argmax(mean + deviation * rng.random(len(found))))]

    def _joined(self, parent: Trial, model: Regression) -> Config | None:
        """The parent after the tried move that gains most, and after each next one for as long as that gains more."""
        config = parent.config
        tried = [t for t in self._short() if t.source == INHERITED and t.config["sample"] == config["sample"]]
        made = set(_of_nodes(config))
        moves = [move for move in map(self._move, tried[-2 * CHILDREN :]) if made.isdisjoint(move.edits)]
        for count in range(MOST_MOVES):
            moved = (self._within_limits(config, move.after(_edits(config), self._widths(config))) for move in moves)
            options = {
                index: option
                for index, option in enumerate(moved)
                if option and self.space.identity(option) not in self._full
            }
            if not options:
                break
            gains, _ = self._gains(config, list(options.values()), model)
            if count and gains.max() <= 0:
                break
            best = list(options)[int(gains.argmax())]
            config = options[best]
            del moves[best]
        return None if config is parent.config else config
