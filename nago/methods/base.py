"""The interface of a search method, the problem that it is given, and which results are better.

It needs NumPy alone, so that reading a study stays quick.
"""

import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import moocore
import numpy as np
from threadpoolctl import threadpool_limits

from nago.core.trial import Config, Proposal, State, Trial, samples_of

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

ENCODER, PROXIES = "encoder.safetensors", "proxies.json"
"""What a refinement prepares once, and keeps in the study's folder."""
GOOD_SHARE = 0.15
MOST_RESULTS = 500
"""Beyond these, a budget's model keeps the best and the latest, so that a proposal's cost stays the same."""
MOST_CONFIGS = 300
FEWEST_TO_SMOOTH = 8
EVIDENCE = 3.0
"""By how many nats noise must explain the results better than roughness does, where nothing else shows noise."""
_LARGEST = 1e100
_LENGTHS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
_NOISES, _SCALES = np.geomspace(1e-3, 1, 13), np.geomspace(1e-2, 1e3, 21)


class Optimizer:
    """A search method. Subclass it, and pass the class as `method` or name it by `register_method`.

    `ask` only reads, and `tell` alone changes state, so a study resumes by telling its stored trials again. It always
    minimises: `objectives` names a maximised `accuracy` as `-accuracy`, which each trial's metrics hold too.
    """

    keeps_limits = False
    """Whether proposals from its model allow for the limits on costs. If not, the study asks until one looks fit."""

    def __init__(self, space: "SearchSpace", budgets: Sequence[int], objectives: Sequence[str]) -> None:
        self.space, self.budgets, self.objectives = space, tuple(budgets), tuple(objectives)
        self.max_budget = self.budgets[-1]
        self.done: dict[int, Trial] = {}

    def loss(self, trial: Trial) -> float:
        """The first objective; lower is better. A trial without a result ranks last."""
        return float(trial.metrics[self.objectives[0]]) if trial.state is State.DONE else math.inf

    def tell(self, trial: Trial) -> None:
        """Hear that a trial has started or ended, or that a proposal was rejected.

        With `repeats`, the samples of a proposal are heard as one trial with their mean metrics.
        """
        if trial.state is State.DONE:
            self.done[trial.id] = trial

    def ask(self, rng: np.random.Generator) -> Proposal:
        raise NotImplementedError(f"{type(self).__name__} must define ask(self, rng).")


# Which results are better: by one objective, or by Pareto front and crowding as in NSGA-II (Deb et al., 2002).


def _crowding(front: np.ndarray) -> np.ndarray:
    """The room around each point of a front. Its ends have infinite room, and the repeats of a point none."""
    points, first = np.unique(front, axis=0, return_index=True)
    room = np.zeros(len(front))
    for column in points.T:
        order = np.argsort(column, kind="stable")
        if span := np.ptp(column):
            room[first[order[1:-1]]] += (column[order[2:]] - column[order[:-2]]) / span
            room[first[order[[0, -1]]]] = np.inf
    return room


def best_first(losses: np.ndarray) -> list[int]:
    """The rows of (trials, objectives), lower being better. Ties go to the first objective, then to the earlier row.

    A row that is not finite ranks last, so a diverged run is never promoted ahead of a finished one.
    """
    finite = np.isfinite(losses).all(1)
    fronts, room = np.where(finite, 0, len(losses)), np.zeros(len(losses))
    if losses.shape[1] > 1 and finite.any():
        fronts[finite] = moocore.pareto_rank(losses[finite])
        for front in np.unique(fronts[finite]):
            room[fronts == front] = _crowding(losses[fronts == front])
    return list(map(int, np.lexsort((losses[:, 0], -room, fronts))))


def non_dominated(losses: np.ndarray) -> np.ndarray:
    """Marks the finite rows that no other beats in one objective without losing in another. Equal rows both count."""
    if losses.shape[1] == 1 or not len(losses):
        return np.asarray(losses[:, 0] <= losses.min(initial=np.inf))
    return np.asarray(moocore.is_nondominated(losses, keep_weakly=True))


@dataclass(frozen=True)
class Counting:
    """Gives the metrics that need no training; a config that cannot be built has none.

    `rough` may be quicker than `exact`, of which a proposal can afford `shortlist` calls.
    """

    exact: Callable[[Config], Mapping[str, Any]]
    rough: Callable[[Config], Mapping[str, Any]]
    shortlist: int


@dataclass(frozen=True)
class Problem:
    space: "SearchSpace"
    budgets: tuple[int, ...]
    objectives: tuple[str, ...]
    limits: Mapping[str, float]
    counting: Counting
    folder: Path
    seed: int
    options: Mapping[str, Any]
    """The method's own settings."""
    signals: str | None = None

    def losses(self, trial: Trial) -> list[float]:
        """Lower is better, and infinite for a trial without a result."""
        return [trial.metrics[name] if trial.state is State.DONE else math.inf for name in self.objectives]

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        """The best first, whatever order the results came in."""
        listed = sorted(trials, key=lambda trial: trial.id)
        losses = np.array([self.losses(trial) for trial in listed], float).reshape(-1, len(self.objectives))
        return [listed[row] for row in best_first(losses)]


class RandomProposer:
    keeps_limits = False
    """Whether the proposals of its model already allow for the limits on costs."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.space = problem, problem.space

    def tell(self, trial: Trial) -> None:
        """Chance learns nothing."""

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        """A config to train for `budget` epochs, and its `Proposal.source`."""
        return self.space.sample(rng), "random"


def thin(results: dict[int, Trial], problem: Problem) -> list[int]:
    """Cut `results`, in the order of their ends, down to MOST_RESULTS once they are a fifth more. Gives the ids cut."""
    if len(results) <= 1.2 * MOST_RESULTS:
        return []
    best = {trial.id for trial in problem.ranked(results.values())[: math.ceil(GOOD_SHARE * MOST_RESULTS)]}
    cut = [id for id in results if id not in best][: len(results) - MOST_RESULTS]
    for id in cut:
        del results[id]
    return cut


def is_finite_number(value: object) -> bool:
    """Whether a float can hold `value`. A boolean is no number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def magnitude(value: float) -> float:
    """A power of two near `value`. Dividing by it loses no digit, and keeps sums and squares from overflowing."""
    return math.ldexp(0.5, math.frexp(value)[1])


def _gaps(column: Sequence[Any]) -> np.ndarray:
    """Squared distances within one key: numbers on the scale that spreads them best, all else as equal or not."""
    if all(map(is_finite_number, column)):
        numbers = np.array(column, float)
        scales = [numbers / magnitude(abs(numbers).max()), *([np.log(numbers)] if numbers.min() > 0 else [])]
        units = [(scale - scale.min()) / (np.ptp(scale) or 1) for scale in scales]
        even = min(units, key=lambda unit: abs(np.unique(unit).mean() - 0.5))
        return np.asarray(np.square(even[:, None] - even))
    codes = np.unique([json.dumps(value) for value in column], return_inverse=True)[1]
    return np.asarray(0.25 * (codes[:, None] != codes))


def _distances(configs: Sequence[Config]) -> np.ndarray:
    gaps = [_gaps([config.get(key) for config in configs]) for key in sorted(set().union(*configs))]
    return np.asarray(np.sqrt(sum(gaps) / max(1, sum(map(np.any, gaps)))))


def _smoothed(kernel: np.ndarray, y: np.ndarray, counts: np.ndarray, noises: np.ndarray) -> tuple[float, np.ndarray]:
    """The log evidence and the posterior means of a Gaussian process, at its best scale and noise."""
    root = np.sqrt(counts)
    spectrum, axes = np.linalg.eigh(root[:, None] * kernel * root)
    along, signal = axes.T @ (root * y), _SCALES[:, None, None] * spectrum.clip(0)
    total = signal + noises[:, None]
    evidence = -0.5 * (np.log(total) + along**2 / total).sum(2)
    scale, noise = np.unravel_index(evidence.argmax(), evidence.shape)
    return float(evidence.max()), axes @ (along * signal[scale, 0] / total[scale, noise]) / root


def _samples(scores: Sequence[Trial], objective: str) -> list[np.ndarray]:
    """Each score's samples in units of a typical one, cut off where their squares would overflow."""
    unit = magnitude(sorted(abs(score.metrics[objective]) for score in scores)[len(scores) // 2])
    scaled = ([metrics[objective] / unit for metrics in samples_of(score)] for score in scores)
    return [np.clip(found, -_LARGEST, _LARGEST) for found in scaled]


def by_estimate(scores: Sequence[Trial], objective: str, noisy: bool) -> list[Trial]:
    """`scores`, one for each config, best first once each has been drawn towards its neighbours.

    They keep the order of their means unless there is noise: `noisy` says so, or samples of one config disagree, or
    noise explains the results clearly better than a rough function does.
    """
    ranked = sorted(scores, key=lambda score: (score.metrics[objective], score.id))
    half = MOST_CONFIGS // 2
    used = ranked[:half] + ranked[half :: max(1, -(-(len(ranked) - half) // half))]
    if len(used) < 3:
        return ranked
    samples = _samples(used, objective)
    counts, means = np.array(list(map(len, samples))), np.array(list(map(np.mean, samples)))
    if means.min() <= -_LARGEST or not (gaps := means - means.min()).any():
        return ranked
    cap = 4 * np.quantile(gaps[gaps > 0], 0.5, method="lower")  # Diverged runs must not set the scale.
    good, gaps = gaps < cap, np.tanh(gaps / cap)
    y, unit = (gaps - gaps.mean()) / (gaps.std() or 1), cap * gaps.std()

    noises = _NOISES
    if freedom := (counts[good] - 1).sum():
        if not any(map(np.ptp, samples)):
            return ranked
        squares = sum(len(found) * found.var() for found, kept in zip(samples, good, strict=True) if kept)
        noises, noisy = np.array([max(squares / freedom / unit**2, 1e-9)]), True
    kernels, rough = [np.eye(len(used))] if freedom else [], [np.eye(len(used))]
    if len(used) >= FEWEST_TO_SMOOTH:
        distances = _distances([score.config for score in used])
        for r in (distances / length for length in _LENGTHS):
            kernels.append((1 + 3**0.5 * r) * np.exp(-(3**0.5) * r) + 1)
            rough += [np.exp(-r) + 1, kernels[-1]]
    if not kernels:
        return ranked
    with threadpool_limits(1, "blas"):  # Beside a running search, threads that wait for a core take many seconds.
        evidence, estimates = max((_smoothed(kernel, y, counts, noises) for kernel in kernels), key=lambda fit: fit[0])
        if not noisy and any(_smoothed(k, y, counts, np.array([1e-8]))[0] > evidence - EVIDENCE for k in rough):
            return ranked
    first = [used[row] for row in np.argsort(estimates[:half].round(9), kind="stable")]
    return first + ranked[half:]
