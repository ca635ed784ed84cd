"""A study's winner beside its baselines, beside random samples, and beside fresh trainings of itself.

The further trainings that a report asks for lie within the study, where the next report finds them.
"""

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nago import targets
from nago.core.errors import ConfigError
from nago.core.trial import FROM_A_PARENT, State, Trial, config_identity, samples_of
from nago.methods.base import is_finite_number
from nago.study.journal import merged
from nago.study.results import Results
from nago.study.statistics import Gap, Noise, deviation, interval, noise_of_mean, sampling_error
from nago.targets import Target
from nago.targets.groups import inputs_counted
from nago.train.run import RUN_FILE, Run

_CHECKS = "checks"
_ALIKE = (
    "dataset",
    "split",
    "seed",
    "shape",
    "train_size",
    "val_size",
    "avoid_seed",
    "objectives",
    "directions",
    "recipe",
)


def random_folder(study: Results) -> Path:
    return study.folder.resolve() / _CHECKS / "random"


def fresh_folder(study: Results, trial: int) -> Path:
    return study.folder.resolve() / _CHECKS / f"trial-{trial}"


def random_study(study: Results) -> Results | None:
    """The study of random samples, unless the study has begun again with other settings since."""
    with contextlib.suppress(ConfigError):
        found = Results(random_folder(study))
        theirs, ours = (one.manifest.settings.to_dict() for one in (found, study))
        if all(theirs.get(key) == ours.get(key) for key in _ALIKE):
            return found
    return None


def fresh_results(study: Results, trial: int) -> list[dict[str, Any]]:
    """The results of those fresh trainings of a trial that have finished."""
    with contextlib.suppress(ConfigError):
        runs = (Run(path.parent) for path in sorted(fresh_folder(study, trial).glob(f"*/{RUN_FILE}")))
        return [result for run in runs if (result := run.metrics().result)]
    return []


@dataclass(frozen=True)
class Comparison:
    """The `winner` of a study, and all that had its budget."""

    study: Results
    winner: Trial

    @property
    def objective(self) -> str:
        return self.study.objectives[0]

    @property
    def value(self) -> float:
        return float(self.winner.metrics[self.objective])

    @cached_property
    def peers(self) -> list[Trial]:
        """The configs with a result from scratch at the winner's budget."""
        return self.study.scores(from_scratch=True).get(self.winner.budget, [])

    @property
    def is_final(self) -> bool:
        """Whether the winner trained as baselines do: from scratch, for the largest budget."""
        return self.winner.source not in FROM_A_PARENT and self.winner.budget == self.study.budgets[-1]

    @cached_property
    def repeats(self) -> Noise | None:
        """The deviation of one training, pooled over the configs that have several."""
        repeated = (found for found in map(samples_of, self.peers) if len(found) > 1)
        groups = [[float(sample[self.objective]) for sample in found] for found in repeated]
        return Noise(0, deviation(groups), sum(map(len, groups)) - len(groups)) if groups else None

    def _scoring(self, value: float) -> tuple[str, float, float, Target] | None:
        settings = self.study.manifest.settings
        if not settings.val_size or not self.objective.startswith("val_"):
            return None
        counted = inputs_counted(self.winner.metrics, "val", settings.val_size)
        return self.objective, value, counted, targets.named(settings.target)

    def interval(self, value: float) -> tuple[float, float] | None:
        """From the choice of validation images alone."""
        return interval(*scoring) if (scoring := self._scoring(value)) else None

    def noise_of(self, value: float, trainings: int = 1) -> Noise | None:
        """That of the validation images and that of training, as far as the study knows them."""
        if self.objective in self.study.space.costs:
            return Noise()
        of_images = sampling_error(*scoring) if (scoring := self._scoring(value)) else None
        if not self.repeats or (scoring and not scoring[2]):
            return None if of_images is None else Noise(of_images)
        return Noise(of_images or 0, self.repeats.measured / math.sqrt(trainings), self.repeats.freedom)

    def gap(self, value: float, other: Noise | None) -> Gap:
        """The winner's lead over a figure with that noise."""
        own = self.noise_of(self.value, len(samples_of(self.winner)))
        size = self.study.goal.sign(self.objective) * (value - self.value)
        return Gap(size, own + other if own and other else None, max(1, len(self.peers)))

    @cached_property
    def baselines(self) -> list[dict[str, Any]]:
        """Those that the winner can be compared with."""
        found = self.study.baselines() if self.is_final else []
        return [one for one in found if one["state"] == State.DONE and is_finite_number(one.get(self.objective))]

    def baseline_gap(self, baseline: Mapping[str, Any]) -> Gap:
        value = baseline[self.objective]
        return self.gap(value, self.noise_of(value))

    @cached_property
    def drawn(self) -> list[Trial]:
        """How each config ended that was drawn at random for the winner's budget."""
        study = self.study
        if self.winner.source in FROM_A_PARENT:
            return []
        groups: dict[Hashable, list[Trial]] = {}
        for source in filter(None, (random_study(study), study)):
            own: dict[Hashable, list[Trial]] = defaultdict(list)
            for trial in source.trials:
                has_ended = study.counts(trial) or (trial.state in (State.FAILED, State.PRUNED) and not trial.lost)
                if trial.source == "random" and trial.budget == self.winner.budget and has_ended:
                    own[config_identity(trial.config)].append(trial)
            groups |= own
        return list(map(merged, groups.values()))

    @cached_property
    def random(self) -> list[Trial]:
        """Those of `drawn` that have a result, the best first."""
        done = (trial for trial in self.drawn if trial.state is State.DONE)
        is_maximized = self.study.goal.is_maximized(self.objective)
        return sorted(done, key=lambda trial: trial.metrics[self.objective], reverse=is_maximized)

    @cached_property
    def random_gap(self) -> Gap | None:
        """The lead over their mean. None if they are too few."""
        found = [float(trial.metrics[self.objective]) for trial in self.random]
        return self.gap(statistics.mean(found), spread) if (spread := noise_of_mean(found)) else None

    def gap_to(self, other: Trial) -> Gap:
        """The lead over another config of the study."""
        value = float(other.metrics[self.objective])
        return self.gap(value, self.noise_of(value, len(samples_of(other))))

    def lead_over(self, other: "Comparison") -> Gap:
        """That over the winner of another study."""
        return self.gap(other.value, other.noise_of(other.value, len(samples_of(other.winner))))

    @property
    def is_random_search(self) -> bool:
        return self.study.manifest.settings.method == "random" and self.winner.source == "random"
