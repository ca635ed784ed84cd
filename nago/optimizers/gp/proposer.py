"""Score a pool of candidates by their expected improvement at the largest budget that has results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nago.optimizers.gp.improvement import Improvement, chance_within
from nago.optimizers.gp.known import KnownCosts
from nago.optimizers.gp.signals import Signals
from nago.optimizers.gp.surrogate import Belief, Surrogate
from nago.optimizers.problem import Problem
from nago.optimizers.proposers import RandomProposer, thin
from nago.optimizers.rankings import best_first, non_dominated
from nago.optimizers.schedules import HANDFUL
from nago.optimizers.time_model import TimeModel
from nago.search_spaces.base import breach
from nago.trial import Config, State, Trial, samples_of

RANDOM_CANDIDATES, NEIGHBOURS, ROUNDS, PARENTS = 256, 192, 3, 8
_PROMOTABLE = 64
_CLIMBS, _MOST_SIGNAL_TRIALS, _PATIENCE = 3, 16, 6
Beliefs = Mapping[str, Belief | np.ndarray]


def _keys(points: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.nan_to_num(points, nan=-1).round(9)]


def _column(metrics: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    return np.array([found.get(name) for found in metrics], float)


class GpProposer(RandomProposer):
    keeps_limits = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.known = KnownCosts(problem)
        self.signals = Signals(problem, self.known)
        self.surrogates = {name: Surrogate(self.space.feature_keys, problem.budgets) for name in problem.objectives}
        self.ended: dict[int, Trial] = {}
        self._by_budget: dict[int, dict[int, Trial]] = defaultdict(dict)
        self.running: dict[int, Trial] = {}
        self.points: dict[int, np.ndarray] = {}
        self.counted: dict[int, Mapping[str, Any]] = {}
        self._configs: dict[bytes, Config] = {}
        self._longest: dict[bytes, float] = {}  # The largest budget that a config has had. Rejected ones get no more.
        self._times = TimeModel(problem)
        self._signal_trials: set[int] = set()

    def tell(self, trial: Trial) -> None:
        self._times.tell(trial)
        if trial.state in (State.DONE, State.FAILED):
            self.running.pop(trial.id, None)
            if not trial.lost:
                self.ended[trial.id] = self._by_budget[trial.budget][trial.id] = trial
                for id in thin(self._by_budget[trial.budget], self.problem):
                    del self.ended[id]
            return
        point, rejected = self.space.encode(trial.config), trial.state is State.REJECTED
        [key] = _keys(point[None])
        self.known.tell(trial, point)
        self._configs[key] = trial.config
        self._longest[key] = max(self._longest.get(key, 0), np.inf if rejected else trial.budget)
        if not rejected:
            self.running[trial.id] = trial
            self.points[trial.id] = point
            self.counted[trial.id] = trial.metrics
            if trial.source == "signal":
                self._signal_trials.add(trial.id)

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        done = sum(trial.state is State.DONE for trial in self.ended.values())
        if not len(self.space.feature_keys):
            return super().propose(rng, budget)
        has_model = len(self.ended) >= HANDFUL and done >= 2
        acquisition = _Acquisition(self, budget) if has_model else None
        if self._is_turn_of_signals(budget, has_model) and (config := self._by_signals(rng, acquisition)):
            return config, "signal"
        return (self._by_model(rng, budget, acquisition), "model") if acquisition else super().propose(rng, budget)

    def _by_model(self, rng: np.random.Generator, budget: int, acquisition: "_Acquisition") -> Config:
        pool: dict[bytes, tuple[bool, float, np.ndarray]] = {}
        parents = acquisition.elite
        points = np.vstack([self.space.snap(rng.random((RANDOM_CANDIDATES, parents.shape[1]))), parents])
        for _ in range(ROUNDS):
            points = np.vstack([points, self._neighbours(parents[:PARENTS], rng)])
            fresh = {key: point for key, point in zip(_keys(points), points, strict=True) if key not in pool}
            if fresh:
                scored = np.array(list(fresh.values()))
                scores = acquisition.score(acquisition.beliefs(scored)) * np.exp(self._times.log_discount(scored))
                for (key, point), score in zip(fresh.items(), scores, strict=True):
                    pool[key] = self._longest.get(key, 0) < budget, score, point
            best = sorted(pool.values(), key=lambda entry: entry[:2], reverse=True)
            parents, points = np.array([point for *_, point in best[:PARENTS]]), points[:0]

        # A config is trained again at a budget that it has had only once the pool holds nothing new.
        length = self.problem.counting.shortlist if self.known.names or self.signals else 1
        shortlist = [point for is_new, _, point in best[:length] if is_new == best[0][0]]
        configs = [self._configs.get(_keys(point[None])[0]) or self.space.config_at(point) for point in shortlist]
        if not self.known.names and not self.signals:
            return configs[0]
        counted = [self.problem.counting.exact(config) for config in configs]
        exact = {name: np.nan_to_num(_column(counted, name), nan=np.inf) for name in self.known.names}
        scores = acquisition.score(acquisition.beliefs(np.array(shortlist), counted) | exact)
        scores = scores * np.exp(self._times.log_discount(np.array(shortlist)))
        within = np.all([found <= self.problem.limits.get(name, 1e300) for name, found in exact.items()], axis=0)
        return configs[int(np.where(within, scores, -1).argmax())]

    def _is_turn_of_signals(self, budget: int, has_model: bool) -> bool:
        """Every other start is random, so that the first results can show a signal to be wrong.

        Short trials are cheap, so there the signals keep their turns until they have too often been in the worse half.
        Against the clock they have none: the largest networks take the longest.
        """
        if self.problem.weighs_time or len(self.points) % 2 or not self.signals:
            return False
        if not has_model:
            return True
        if budget != self.problem.budgets[0] or len(self.problem.budgets) == 1:
            return False
        if len(self._signal_trials) >= _MOST_SIGNAL_TRIALS:
            return False
        ranked = self.problem.ranked(self._by_budget[budget].values())
        is_worse = [2 * place >= len(ranked) for place, trial in enumerate(ranked) if trial.source == "signal"]
        return is_worse.count(True) - is_worse.count(False) < _PATIENCE

    def _by_signals(self, rng: np.random.Generator, acquisition: "_Acquisition | None") -> Config | None:
        """Of the new configs with the highest signals that keep the limits, the model's choice or else the highest."""
        points = self._climb_signals(rng)[: self.problem.counting.shortlist]
        if not len(points):
            return None
        configs = list(map(self.space.config_at, points))
        counted = list(map(self.problem.counting.exact, configs))
        if acquisition:
            scores = acquisition.score(acquisition.beliefs(points, counted))
        else:
            scores = self.signals.of(counted).mean(1)
        for row in map(int, np.argsort(-scores, kind="stable")):
            if counted[row] and not breach(counted[row], self.problem.limits):
                return configs[row]
        return None

    def _climb_signals(self, rng: np.random.Generator) -> np.ndarray:
        """New configs from a local search, in the order of their predicted signals and chances to keep the limits."""
        model, limits = self.signals.model(), self.problem.limits.items()
        limited = [(self.known.posterior(name), limit) for name, limit in limits if len(self.known.values(name)) > 1]
        points = self.space.snap(rng.random((RANDOM_CANDIDATES, len(self.space.dimensions))))
        climbs = _CLIMBS if len(self.problem.budgets) > 1 else 0  # An extreme config is worth only a short trial.
        for step in range(1 + climbs):
            if step and len(points):
                points = np.vstack([points[:PARENTS], self._neighbours(points[:PARENTS], rng)])
            new_rows = {key: row for row, key in enumerate(_keys(points)) if key not in self._longest}
            points = points[list(new_rows.values())]
            features = self.space.features(points)
            scores = np.exp(model.predict(features).mean(1))
            for posterior, limit in limited:
                scores *= chance_within(posterior.belief(features, 0), limit) ** 4
            points = points[np.argsort(-scores, kind="stable")]
        return points

    def _neighbours(self, parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each changes one key or a few: a choice is drawn anew, and a number takes a step of random length."""
        points = parents[rng.integers(len(parents), size=NEIGHBOURS)]
        count, keys = points.shape
        levels = np.array([dimension.levels for dimension in self.space.dimensions])
        changed = rng.random(points.shape) < np.maximum(1 / keys, rng.random((count, 1)) ** 4)
        changed[np.arange(count), rng.choice(np.flatnonzero(levels != 1), count)] = True
        lengths = np.maximum(0.3 * 10 ** rng.uniform(-1.5, 0, (count, 1)), np.where(levels, 1 / levels.clip(1), 0))
        stepped = (points + lengths * rng.standard_normal(points.shape)).clip(0, 1)
        anew = np.isnan(points) | (changed & [not dimension.ordered for dimension in self.space.dimensions])
        return self.space.snap(np.where(anew, rng.random(points.shape), np.where(changed, stepped, points)))


class _Acquisition:
    """What one proposal believes. The front is that of expected values, so that a lucky result does not set it."""

    def __init__(self, source: GpProposer, budget: int) -> None:
        problem, known, space = source.problem, source.known, source.space
        self._problem, self._known = problem, known.names
        self._signals = source.signals
        self._signal_model = source.signals.model() if source.signals else None
        level_of = problem.budgets.index

        def inputs(trials: Sequence[Trial]) -> np.ndarray:
            features = space.features(np.array([source.points[trial.id] for trial in trials]))
            return np.hstack([features, source.signals.of([source.counted[trial.id] for trial in trials])])

        rows = [(trial, metrics) for trial in source.ended.values() for metrics in samples_of(trial) or [{}]]
        levels = np.array([level_of(trial.budget) for trial, _ in rows])
        features = inputs([trial for trial, _ in rows])
        running = list(source.running.values())
        pending = inputs(running), np.array([level_of(trial.budget) for trial in running])
        self._posteriors = {name: known.posterior(name) for name in known.names} | {
            name: surrogate.posterior(features, levels, _column([metrics for _, metrics in rows], name), pending)
            for name, surrogate in source.surrogates.items()
            if name not in known.names
        }
        done = [trial for trial in source.ended.values() if trial.state is State.DONE]
        target = max(trial.budget for trial in done)
        self._target, self._trained_at = level_of(target), level_of(budget)

        trials = done + running
        points = np.array([source.points[trial.id] for trial in trials])
        costs = {name: _column([trial.metrics for trial in trials], name) for name in known.names}
        learned, features = self._posteriors.keys() - costs.keys(), inputs(trials)
        medians = costs | {name: self._posteriors[name].belief(features, self._target).median for name in learned}
        expected = np.column_stack([medians[name] for name in problem.objectives])
        within = np.all([costs[name] <= limit for name, limit in problem.limits.items()], axis=0)
        self.elite = points[best_first(expected)[:_PROMOTABLE]]
        settled = np.array([trial.budget >= target for trial in trials])
        self._improvement = Improvement(expected[settled & within], self._reference(expected[settled], known))

    def _reference(self, expected: np.ndarray, known: KnownCosts) -> np.ndarray:
        """A little beyond the front and most results. A known cost counts up to its limit, or the largest seen."""
        worst = np.maximum(expected[non_dominated(expected)].max(0), np.quantile(expected, 0.75, axis=0))
        for axis, name in enumerate(self._problem.objectives):
            if name in self._known:
                worst[axis] = min(np.nanmax(known.values(name)), self._problem.limits.get(name, np.inf))
        span = abs(worst - expected.min(0))
        return np.asarray(worst + 0.1 * np.where(span > 0, span, abs(worst) + 1e-9))

    def beliefs(self, points: np.ndarray, counted: Sequence[Mapping[str, Any]] = ()) -> dict[str, Belief | np.ndarray]:
        """The signals are those in `counted`, which has each point's known metrics, or else predicted."""
        inputs = features = self._problem.space.features(points)
        if self._signal_model:
            signals = self._signals.of(counted) if counted else self._signal_model.predict(features)
            inputs = np.hstack([features, signals])
        return {
            name: posterior.belief(features, 0)
            if name in self._known
            else posterior.belief(inputs, self._target, self._trained_at)
            for name, posterior in self._posteriors.items()
        }

    def score(self, beliefs: Beliefs) -> np.ndarray:
        scores: np.ndarray = self._improvement.expected([beliefs[name] for name in self._problem.objectives]) + 1e-150
        for name, limit in self._problem.limits.items():
            scores = scores * chance_within(beliefs[name], limit)
        return scores
