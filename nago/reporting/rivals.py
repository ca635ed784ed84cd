"""A study's winner beside its baselines and beside random samples."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nago.baselines.names import SPEEDRUN
from nago.reporting import checks, noise
from nago.reporting.estimators import deviation
from nago.reporting.noise import FEWEST_RANDOM, Gap, Noise
from nago.reporting.parts import BASELINES, RANDOM, Finding
from nago.reporting.subjects import Subject
from nago.reporting.units import counted
from nago.study.estimates import is_finite_number
from nago.study.repeats import merged
from nago.targets import Target
from nago.trial import FROM_A_PARENT, State, Trial, config_identity, samples_of


@dataclass(frozen=True)
class Contest:
    """The `winner` of a study, and all that had its budget."""

    subject: Subject
    winner: Trial

    @property
    def value(self) -> float:
        return float(self.winner.metrics[self.subject.objective])

    @property
    def peers(self) -> list[Trial]:
        """The configs with a result from scratch at the winner's budget."""
        return self.subject.scores.get(self.winner.budget, [])

    @property
    def is_final(self) -> bool:
        """Whether the winner trained as baselines do: from scratch, for the largest budget."""
        return self.winner.source not in FROM_A_PARENT and self.winner.budget == self.subject.study.budgets[-1]

    @cached_property
    def repeats(self) -> Noise | None:
        """The deviation of one training, pooled over the configs that have several."""
        groups = [found for found in map(self.subject.samples, self.peers) if len(found) > 1]
        return Noise(0, deviation(groups), sum(map(len, groups)) - len(groups)) if groups else None

    def _scoring(self, value: float) -> tuple[str, float, int, Target] | None:
        subject = self.subject
        if not subject.study.manifest.trains or not subject.objective.startswith("val_"):
            return None
        return subject.objective, value, subject.settings["val_size"], subject.target

    def interval(self, value: float) -> tuple[float, float] | None:
        """From the choice of validation images alone."""
        return noise.interval(*scoring) if (scoring := self._scoring(value)) else None

    def noise_of(self, value: float, trainings: int = 1) -> Noise | None:
        """That of the validation images and that of training, as far as the study knows them."""
        if self.subject.objective in self.subject.study.space.costs:
            return Noise()
        of_images = noise.sampling_error(*scoring) if (scoring := self._scoring(value)) else None
        if not self.repeats:
            return None if of_images is None else Noise(of_images)
        return Noise(of_images or 0, self.repeats.measured / math.sqrt(trainings), self.repeats.freedom)

    def gap(self, value: float, other: Noise | None) -> Gap:
        """The winner's lead over a figure with that noise."""
        own = self.noise_of(self.value, len(samples_of(self.winner)))
        size = self.subject.study.goal.sign(self.subject.objective) * (value - self.value)
        return Gap(size, own + other if own and other else None, max(1, len(self.peers)))

    @cached_property
    def baselines(self) -> list[dict[str, Any]]:
        """Those that the winner can be compared with."""
        found = self.subject.study.baselines() if self.is_final else []
        return [
            one for one in found if one["state"] == State.DONE and is_finite_number(one.get(self.subject.objective))
        ]

    def baseline_gap(self, baseline: Mapping[str, Any]) -> Gap:
        value = baseline[self.subject.objective]
        return self.gap(value, self.noise_of(value))

    @cached_property
    def drawn(self) -> list[Trial]:
        """How each config ended that was drawn at random for the winner's budget."""
        study = self.subject.study
        if self.winner.source in FROM_A_PARENT:
            return []
        groups: dict[Hashable, list[Trial]] = {}
        for source in filter(None, (checks.random_study(study), study)):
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
        return self.subject.best_first([trial for trial in self.drawn if trial.state is State.DONE])

    @cached_property
    def random_gap(self) -> Gap | None:
        """The lead over their mean. None if they are too few."""
        found = self.subject.values(self.random)
        return self.gap(statistics.mean(found), spread) if (spread := noise.of_mean(found)) else None

    @property
    def is_random_search(self) -> bool:
        return bool(self.subject.settings["method"] == "random") and self.winner.source == "random"


def _without_command(subject: Subject) -> str:
    reason = checks.obstacle(subject.study) or "its method is a class of your own"
    return f"No command can add that, since {reason}."


def against_baselines(contest: Contest) -> Finding:
    subject = contest.subject
    study = subject.study
    unit = subject.plain_unit(subject.objective)
    if not study.manifest.trains:
        return Finding(BASELINES, "Unknown. A search with a task of your own trains no baseline.")
    if not study.baselines():
        lack = "Unknown. No network made by hand was trained beside the search."
        if subject.state == "running":
            return Finding(BASELINES, f"{lack} Once it has ended, resume it with --baseline {SPEEDRUN}.")
        command = checks.resume_command(study, baseline=SPEEDRUN)
        remedy = "This trains one as the trials were trained:" if command else _without_command(subject)
        return Finding(BASELINES, f"{lack} {remedy}", command)
    if not contest.is_final:
        return Finding(BASELINES, "Unknown until a trial has trained from scratch for the largest budget, as they do.")
    lines = []
    for one in contest.baselines:
        costs = " and ".join(
            f"{subject.plain_unit(name).text(one[name])} {subject.plain_unit(name).name}"
            for name in ("params", "flops")
        )
        over = ", which is over your limits" if one["over_limits"] else ""
        lines.append(f"{one['name']} reaches {unit.text(one[subject.objective])} with {costs}{over}.")
        lines.append(f"The winner is {contest.baseline_gap(one).words(unit)}.")
    lacking = [one for one in study.baselines() if one["state"] != State.DONE]
    lines += [f"{one['name']} has {'failed' if one['error'] else 'not finished'}." for one in lacking]
    command = checks.resume_command(study) if lacking and subject.state != "running" else None
    lines += ["This trains what is missing:"] if command else []
    return Finding(BASELINES, " ".join(lines) or f"Unknown. The baselines have no {unit.name}.", command)


def against_random(contest: Contest) -> Finding:
    subject = contest.subject
    unit = subject.plain_unit(subject.objective)
    found = subject.values(contest.random)
    if contest.winner.source in FROM_A_PARENT:
        return Finding(RANDOM, "Unknown. The winner began with a parent's weights, and random samples do not.")
    random = counted(len(found), f"random {subject.kind}")
    budget = counted(contest.winner.budget, "epoch")
    if not contest.random_gap:
        lack = f"Unknown. The study has {random} with the winner's {budget}, and a comparison takes {FEWEST_RANDOM}."
        if not contest.is_final:
            return Finding(RANDOM, f"{lack} Let the search reach its largest budget.")
        if not subject.study.manifest.trains:
            return Finding(RANDOM, f'{lack} Search again with method="random", and report on both studies.')
        command = checks.random_command(subject.study)
        remedy = f"This trains {checks.RANDOM_SAMPLES} for the next report:" if command else _without_command(subject)
        return Finding(RANDOM, f"{lack} {remedy}", command)
    lines = [
        f"With the same budget, {random} reach {unit.text(statistics.mean(found))} on average, with a standard "
        f"deviation of {unit.gap(deviation([found]))}."
    ]
    if failed := len(contest.drawn) - len(found):
        lines.append(f"That leaves out {failed:,} that failed or were pruned.")
    if config_identity(contest.winner.config) in {config_identity(trial.config) for trial in contest.random}:
        lines.append("The winner is one of them, so the search found nothing better than drawing at random did.")
    else:
        best = contest.gap(found[0], contest.noise_of(found[0], len(samples_of(contest.random[0]))))
        lines.append(f"The winner is {contest.random_gap.words(unit)}.")
        lines.append(f"Against the best of them, at {unit.text(found[0])}, it is {best.words(unit)}.")
    return Finding(RANDOM, " ".join(lines))


def verdicts(contest: Contest) -> str:
    """Both comparisons in a sentence or two."""
    found = [contest.baseline_gap(one).verdict(f"the baseline {one['name']}") for one in contest.baselines]
    lacking = [] if found or not contest.subject.study.manifest.trains else ["a baseline"]
    if not contest.random_gap:
        lacking.append("random samples")
    elif contest.is_random_search:
        found.append(f"is one of {len(contest.random):,} random samples")
    else:
        found.append(contest.random_gap.verdict(f"the mean of {len(contest.random):,} random samples"))
    sentences = [f"It {', and '.join(found)}."] if found else []
    sentences += [f"It has not been compared with {' or with '.join(lacking)}."] if lacking else []
    return " ".join(sentences)
