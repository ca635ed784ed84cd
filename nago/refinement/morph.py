"""Refine by edits that start from their parent's weights.

A round trains a parent on for a short time, and so its children, each one move away. The moves that gain most are
joined in one network, which is trained from scratch for the full budget and may be the next parent.
"""

import functools
import json
import math
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from nago.architecture import COSTS, Architecture, count_costs
from nago.optimizers.problem import Problem
from nago.optimizers.rounds import CHILDREN, STARTS
from nago.refinement.edits import Draft, Edit, with_separable_forms
from nago.refinement.gains import LEVEL, TO_LEARN, Regression, Traits, difference, relative, traits_of
from nago.refinement.moves import Move, fitted, random_move
from nago.refinement.own import OwnNetworks
from nago.refinement.refiner import MOST_RESULTS, Refiner
from nago.trial import CONTROL, FROM_A_PARENT, INHERITED, Config, Proposal, State, Trial, config_key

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


def _edits(config: Config) -> list[Edit]:
    return list(map(Edit.of, config["edits"]))


def _of_nodes(config: Config) -> tuple[Edit, ...]:
    return tuple(edit for edit in _edits(config) if edit.kind != "width")


class Morph(Refiner):
    """A config's edits are in the order in which they were made, so a child's begin with its parent's."""

    space: OwnNetworks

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
        limits = {name: limit for name, limit in self.problem.limits.items() if name in COSTS}
        limits["params"] = min(limits.get("params", math.inf), self.space.record["max_params"])
        if "flops" not in limits:
            pool = map(self.space.member, range(min(self.space.size, _COMPARED)))
            limits["flops"] = max(count_costs(self.space.architecture(config)).flops for config in pool)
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
