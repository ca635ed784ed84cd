"""Proposals from Gaussian processes: a pool of candidates, scored by their expected improvement at the largest budget.

Metrics that need no training are counted and not modelled. They may also serve as proxies of quality.

- Each objective is modelled as the logarithm of its distance from a floor below the best result. That gives the best
  results the most room, and tames a diverged one.
- The kernel is Matérn 5/2 with a lengthscale for each key, times a correlation between budgets. Each unordered choice
  also has an effect of its own, so that one never tried stays uncertain.
- Each result has its own noise, from the residuals of like configs: good generators vary little, and bad ones a lot.
- Running trials are taken to end as expected, so parallel proposals differ.
- A pool of random configs and of neighbours of the best is scored by expected hypervolume improvement, in closed form.
  For a short budget, only what that trial would teach about the full budget counts.
- Costs that need no training are not left to the trials. A model of 128 counted configs, and of each one proposed
  since, draws up a shortlist, and the shortlist is counted exactly. So `known` is called about 30 times a proposal.
- The kernel's settings are fitted again whenever a budget's results have grown by 40%, on at most 200 of them.
  Predictions rest on at most 1,000: the best, and others at random.

With proxies, which the settings call signals:

- The start. Of the first five trials, every other one is the best by the signals among 256 random configs, within the
  limits. The others are random, so that a wrong signal shows.
- Short trials are cheap, so there the signals get more. With several budgets, a local search raises the signals
  further. After the start, every other trial at the shortest budget is the model's choice among the configs with the
  highest signals. That ends after 16 trials, or once six more of them are in the worse half than in the better one.
- The model. The signals enter the Gaussian process as a linear trend. Its slope has a prior that favours higher
  signals, and results can flatten or reverse it. Short trials understate what size is worth, so the slope counts double
  at the full budget.
- What is left out. `memory` and `peak_memory` are no signals. Nor are `params` or `flops` where random configs spread
  by less than a tenth, as they do when widths are fitted to a limit. Timed latency is none either.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import skew

from nago.architecture.limits import breach
from nago.core.trial import Config, State, Trial, config_key, samples_of
from nago.methods.base import Problem, RandomProposer, best_first, non_dominated, thin
from nago.methods.schedules import HANDFUL
from nago.methods.surrogate import Belief, Improvement, Posterior, Surrogate, chance_within

PROBES = 128
_LATEST = 1_000
Metrics = Mapping[str, Any]
_LOWEST, _HIGHEST = -3, 4
_RIDGE = 1e-3
_LINEAR_WEIGHT = 10
_MEMORIES, _SIZES = ("memory", "peak_memory"), ("params", "flops")
_LEAST_SPREAD = 0.1
RANDOM_CANDIDATES, NEIGHBOURS, ROUNDS, PARENTS = 256, 192, 3, 8
_PROMOTABLE = 64
_CLIMBS, _MOST_SIGNAL_TRIALS, _PATIENCE = 3, 16, 6
Beliefs = Mapping[str, Belief | np.ndarray]


class StaticCosts:
    """Counting every candidate would take too long, so a model of counted configs draws up a shortlist.

    It starts from PROBES random configs, and adds the latest that the search proposes.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._told: dict[str, tuple[np.ndarray, Mapping[str, Any]]] = {}
        self._surrogates: dict[str, Surrogate] = {}
        self.names = list(problem.limits)

    def tell(self, trial: Trial, point: np.ndarray) -> None:
        """Hear of a trial that starts or is rejected. Its metrics are those that need no training."""
        wanted = dict.fromkeys((*self._problem.objectives, *self._problem.limits))
        self.names = [name for name in wanted if name in trial.metrics or name in self.names]
        self._told.setdefault(config_key(trial.config), (point, trial.metrics))
        if len(self._told) > _LATEST:
            del self._told[next(iter(self._told))]

    @cached_property
    def probes(self) -> list[tuple[np.ndarray, Mapping[str, Any]]]:
        """Random configs, each encoded and with its metrics."""
        space, rng = self._problem.space, np.random.default_rng(0)
        configs = [space.sample(rng) for _ in range(PROBES)]
        return [(space.encode(config), self._problem.counting.rough(config)) for config in configs]

    @property
    def told(self) -> list[tuple[np.ndarray, Mapping[str, Any]]]:
        """The latest proposed configs, as `probes`."""
        return list(self._told.values())

    def _counted(self, name: str) -> list[tuple[np.ndarray, Mapping[str, Any]]]:
        """The probes lack a cost that is too slow to find for them all, such as latency."""
        probes = self.probes if any(name in metrics for _, metrics in self.probes) else []
        return probes + self.told

    def values(self, name: str) -> np.ndarray:
        """Of all counted configs; NaN for those that cannot be built."""
        return np.array([metrics.get(name) for _, metrics in self._counted(name)], float)

    def posterior(self, name: str) -> Posterior:
        space = self._problem.space
        features = space.features(np.array([point for point, _ in self._counted(name)]))
        levels = np.zeros(len(features), int)
        surrogate = self._surrogates.setdefault(name, Surrogate(space.feature_keys, [1]))
        values = self.values(name)
        if name in self._problem.limits:  # Samples are narrowed to a limit, so no counted value need lie beyond it.
            limit = self._problem.limits[name]
            values = np.nan_to_num(values, nan=np.nanmax([*values, limit + abs(limit)]))
        return surrogate.posterior(features, levels, values, (features[:0], levels[:0]))


def _numbers(found: Sequence[Metrics], name: str) -> np.ndarray:
    """NaN for whatever is no finite number."""
    given = [metrics.get(name) for metrics in found]
    numbers = np.array([value if isinstance(value, int | float) else np.nan for value in given], float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _is_uninformative(name: str, numbers: np.ndarray) -> bool:
    """Memory is no measure of capacity. A size that widths are fitted to differs only by their rounding."""
    if name in _SIZES and not np.isnan(numbers).all():
        low, median, high = np.nanquantile(numbers, [0.16, 0.5, 0.84])
        return bool(high - low < _LEAST_SPREAD * median)
    return name in _MEMORIES


@dataclass(frozen=True)
class _Standardiser:
    """Takes a signal to about the standard deviations from the median of random configs, with its tails drawn in."""

    is_logarithmic: bool
    median: float
    deviation: float

    @classmethod
    def of(cls, numbers: np.ndarray) -> Self | None:
        """None if the numbers do not vary."""
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers) or np.ptp(numbers) <= 1e-9 * abs(numbers).max():
            return None
        is_logarithmic = numbers.min() > 0 and skew(numbers / numbers.max()) > 1
        numbers = np.log(numbers) if is_logarithmic else numbers
        low, median, high = np.quantile(numbers, [0.16, 0.5, 0.84])
        return cls(is_logarithmic, median, (high - low) / 2 or np.ptp(numbers) / 2)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """A missing number counts as the lowest."""
        numbers = np.log(np.maximum(numbers, 1e-300)) if self.is_logarithmic else numbers
        softened = 2 * np.arcsinh((numbers - self.median) / self.deviation / 2)
        return np.asarray(np.nan_to_num(softened, nan=_LOWEST).clip(_LOWEST, _HIGHEST))


def _similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(_LINEAR_WEIGHT * (1 + first @ second.T) + np.exp(-cdist(first, second)))


class SignalModel:
    """Kernel ridge regression of standardised signals, since counting every candidate would take too long."""

    def __init__(self, features: np.ndarray, signals: np.ndarray) -> None:
        self._features = features
        self._weights = np.linalg.solve(_similarity(features, features) + _RIDGE * np.eye(len(features)), signals)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """(candidates, signals)."""
        return np.asarray(_similarity(features, self._features) @ self._weights).clip(_LOWEST, _HIGHEST)


class Signals:
    """Each known metric that differs among random configs. A study without the setting `signals` has none."""

    def __init__(self, problem: Problem, known: StaticCosts) -> None:
        self._problem = problem
        self._known = known

    @cached_property
    def _standardisers(self) -> dict[str, _Standardiser]:
        if not self._problem.signals:
            return {}
        probed = [metrics for _, metrics in self._known.probes]
        names = sorted(set().union(*probed))
        if not set(self._problem.objectives).isdisjoint(names):  # The objective itself needs no training.
            return {}
        columns = {name: _numbers(probed, name) for name in names}
        kept = {name: numbers for name, numbers in columns.items() if not _is_uninformative(name, numbers)}
        return {name: found for name, numbers in kept.items() if (found := _Standardiser.of(numbers))}

    def __len__(self) -> int:
        return len(self._standardisers)

    def of(self, found: Sequence[Metrics]) -> np.ndarray:
        """(configs, signals), standardised."""
        columns = [standardise(_numbers(found, name)) for name, standardise in self._standardisers.items()]
        return np.array(columns).reshape(len(self), len(found)).T

    def model(self) -> SignalModel:
        """Of all configs that have been counted."""
        points, found = zip(*self._known.probes, *self._known.told, strict=True)
        return SignalModel(self._problem.space.features(np.array(points)), self.of(found))


def _keys(points: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.nan_to_num(points, nan=-1).round(9)]


def _column(metrics: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    return np.array([found.get(name) for found in metrics], float)


class GpProposer(RandomProposer):
    keeps_limits = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.known = StaticCosts(problem)
        self.signals = Signals(problem, self.known)
        self.ended: dict[int, Trial] = {}
        self._by_budget: dict[int, dict[int, Trial]] = defaultdict(dict)
        self.running: dict[int, Trial] = {}
        self.points: dict[int, np.ndarray] = {}
        self.counted: dict[int, Mapping[str, Any]] = {}
        self._configs: dict[bytes, Config] = {}
        self._longest: dict[bytes, float] = {}  # The largest budget that a config has had. Rejected ones get no more.
        self._signal_trials: set[int] = set()

    @cached_property
    def surrogates(self) -> dict[str, Surrogate]:
        return {name: Surrogate(self.space.feature_keys, self.problem.budgets) for name in self.problem.objectives}

    def tell(self, trial: Trial) -> None:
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

    def discount(self, points: np.ndarray) -> np.ndarray:
        """For each encoded config, a factor for its score."""
        return np.ones(len(points))

    def _by_model(self, rng: np.random.Generator, budget: int, acquisition: "_Acquisition") -> Config:
        pool: dict[bytes, tuple[bool, float, np.ndarray]] = {}
        parents = acquisition.elite
        points = np.vstack([self.space.snap(rng.random((RANDOM_CANDIDATES, parents.shape[1]))), parents])
        for _ in range(ROUNDS):
            points = np.vstack([points, self._neighbours(parents[:PARENTS], rng)])
            fresh = {key: point for key, point in zip(_keys(points), points, strict=True) if key not in pool}
            if fresh:
                scored = np.array(list(fresh.values()))
                scores = acquisition.score(acquisition.beliefs(scored)) * self.discount(scored)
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
        scores = scores * self.discount(np.array(shortlist))
        within = np.all([found <= self.problem.limits.get(name, 1e300) for name, found in exact.items()], axis=0)
        return configs[int(np.where(within, scores, -1).argmax())]

    def _is_turn_of_signals(self, budget: int, has_model: bool) -> bool:
        """Every other start is random, so that the first results can show a signal to be wrong.

        Short trials are cheap, so there the signals keep their turns until they have too often been in the worse half.
        """
        if len(self.points) % 2 or not self.signals:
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

    def _reference(self, expected: np.ndarray, known: StaticCosts) -> np.ndarray:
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
