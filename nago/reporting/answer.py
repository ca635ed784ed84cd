"""The opening of a report on studies: what was found, how it compares, what that cost, and how sure it is.

Where evidence is lacking, it gives the command that adds it.
"""

import contextlib
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nago import targets
from nago.core.errors import ConfigError
from nago.core.trial import FROM_A_PARENT, State, Trial, config_identity, samples_of
from nago.core.values import command_line
from nago.methods.base import is_finite_number
from nago.methods.registry import REGISTRY
from nago.models.baselines import SPEEDRUN
from nago.reporting import units
from nago.reporting.failures import NOTABLE_SHARE, chief_failure, failed_share
from nago.reporting.parts import (
    AGAINST_BASELINES,
    AGAINST_RANDOM,
    BLACK,
    CERTAINTY,
    COST,
    GREY,
    WHAT_WAS_FOUND,
    Answer,
    Finding,
    Plot,
    Section,
    Series,
    opening,
)
from nago.reporting.subjects import Subject, by_objective, differences
from nago.reporting.units import COSTS, counted, gap_verdict, gap_words
from nago.study.comparison import Comparison, fresh_folder, fresh_results, random_study
from nago.study.latency import CUSTOM_FUNCTION
from nago.study.results import Results
from nago.study.statistics import FEWEST_RANDOM, deviation
from nago.train.run import Run, follow

RANDOM_SAMPLES, FRESH_SAMPLES = 8, 3
_ABOUT_NOISE = (
    "The noise is half a 95% interval, from the number of any validation inputs and, where configs were tried several "
    "times, from their spread. For a lead it is wider, to allow for the winner being the best of many."
)


def obstacle(study: Results) -> str | None:
    """Why no command can train as the study did, if none can."""
    manifest = study.manifest
    if not manifest.trains:
        return "its trials call a task of your own"
    if not manifest.dataset:
        return "it trained on arrays from Python"
    metrics = {*COSTS, *targets.named(manifest.settings.target).validation_metrics}
    has_own_metrics = not metrics.issuperset([*study.objectives, *manifest.limits])
    has_own_timer = manifest.settings.latency == CUSTOM_FUNCTION
    if has_own_metrics or has_own_timer or manifest.settings.code:
        return "it ran with a function of your own"
    places = (follow(reference, study.folder) for reference in (manifest.dataset, manifest.data_dir))
    if gone := [place for place in places if isinstance(place, Path) and not place.exists()]:
        return f"its data are no longer at {gone[0]}"
    return None


def resume_command(study: Results, **changes: object) -> str | None:
    """None for a study that only Python can resume."""
    has_method = study.manifest.plugins or study.manifest.settings.method in REGISTRY.names()
    return command_line("search", study.folder.resolve(), **changes) if has_method and not obstacle(study) else None


def random_command(study: Results) -> str | None:
    return None if obstacle(study) else command_line("search", study.folder.resolve(), random_samples=RANDOM_SAMPLES)


def fresh_command(study: Results, trial: int) -> str | None:
    if obstacle(study):
        return None
    like_trials = {"epochs": study.trial(trial).budget, "train_size": study.manifest.settings.train_size}
    words = "train", study.folder.resolve(), "--trial", trial, "-n", FRESH_SAMPLES
    return command_line(*words, **like_trials, output=fresh_folder(study, trial))


@dataclass(frozen=True)
class Contest(Comparison):
    """A comparison, with the `subject` that has the words and the units for it."""

    subject: Subject

    @classmethod
    def of(cls, subject: Subject) -> "Contest":
        return cls(subject.study, subject.ranking[0], subject)


def _without_command(subject: Subject) -> str:
    reason = obstacle(subject.study) or "its method is a class of your own"
    return f"No command can add that, since {reason}."


def against_baselines(contest: Contest) -> Finding:
    subject = contest.subject
    study = subject.study
    unit = subject.plain_unit(subject.objective)
    if not study.baselines():
        lack = "Unknown. No network made by hand was trained beside the search."
        if subject.state == "running":
            return Finding(AGAINST_BASELINES, f"{lack} Once it has ended, resume it with --baseline {SPEEDRUN}.")
        command = resume_command(study, baseline=SPEEDRUN)
        remedy = "This trains one as the trials were trained:" if command else _without_command(subject)
        return Finding(AGAINST_BASELINES, f"{lack} {remedy}", command)
    if not contest.is_final:
        return Finding(
            AGAINST_BASELINES, "Unknown until a trial has trained from scratch for the largest budget, as they do."
        )
    lines = []
    for one in contest.baselines:
        costs = " and ".join(
            f"{subject.plain_unit(name).text(one[name])} {subject.plain_unit(name).name}"
            for name in ("params", "flops")
        )
        over = ", which is over your limits" if one["over_limits"] else ""
        lines.append(f"{one['name']} reaches {unit.text(one[subject.objective])} with {costs}{over}.")
        lines.append(f"The winner is {gap_words(contest.baseline_gap(one), unit)}.")
    lacking = [one for one in study.baselines() if one["state"] != State.DONE]
    lines += [f"{one['name']} has {'failed' if one['error'] else 'not finished'}." for one in lacking]
    command = resume_command(study) if lacking and subject.state != "running" else None
    lines += ["This trains what is missing:"] if command else []
    return Finding(AGAINST_BASELINES, " ".join(lines) or f"Unknown. The baselines have no {unit.name}.", command)


def against_random(contest: Contest) -> Finding:
    subject = contest.subject
    unit = subject.plain_unit(subject.objective)
    found = subject.values(contest.random)
    if contest.winner.source in FROM_A_PARENT:
        return Finding(AGAINST_RANDOM, "Unknown. The winner began with a parent's weights, and random samples do not.")
    random = counted(len(found), f"random {subject.kind}")
    budget = subject.effort(contest.winner.budget)
    if not contest.random_gap:
        lack = f"Unknown. The study has {random} with {budget}, as the winner, and a comparison takes {FEWEST_RANDOM}."
        if not contest.is_final:
            return Finding(AGAINST_RANDOM, f"{lack} Let the search reach its largest budget.")
        if not subject.study.manifest.trains:
            return Finding(AGAINST_RANDOM, f'{lack} Search again with method="random", and report on both studies.')
        command = random_command(subject.study)
        remedy = f"This trains {RANDOM_SAMPLES} for the next report:" if command else _without_command(subject)
        return Finding(AGAINST_RANDOM, f"{lack} {remedy}", command)
    lines = [
        f"With the same budget, {random} reach {unit.text(statistics.mean(found))} on average, with a standard "
        f"deviation of {unit.gap(deviation([found]))}."
    ]
    if failed := len(contest.drawn) - len(found):
        lines.append(f"That leaves out {failed:,} that failed or were pruned.")
    if config_identity(contest.winner.config) in {config_identity(trial.config) for trial in contest.random}:
        lines.append("The winner is one of them, so the search found nothing better than drawing at random did.")
    else:
        best = contest.gap_to(contest.random[0])
        lines.append(f"The winner is {gap_words(contest.random_gap, unit)}.")
        lines.append(f"Against the best of them, at {unit.text(found[0])}, it is {gap_words(best, unit)}.")
    return Finding(AGAINST_RANDOM, " ".join(lines))


def verdicts(contest: Contest) -> str:
    """Both comparisons in a sentence or two."""
    found = [gap_verdict(contest.baseline_gap(one), f"the baseline {one['name']}") for one in contest.baselines]
    lacking = [] if found or not contest.subject.study.manifest.trains else ["a baseline"]
    if not contest.random_gap:
        lacking.append("random samples")
    elif contest.is_random_search:
        found.append(f"is one of {len(contest.random):,} random samples")
    else:
        found.append(gap_verdict(contest.random_gap, f"the mean of {len(contest.random):,} random samples"))
    sentences = [f"It {', and '.join(found)}."] if found else []
    sentences += [f"It has not been compared with {' or with '.join(lacking)}."] if lacking else []
    return " ".join(sentences)


def _costs(contest: Contest) -> list[str]:
    """The costs to name: the size, and those that the search had an eye on."""
    study = contest.subject.study
    names = dict.fromkeys(["params", "flops", *study.objectives[1:], *study.manifest.limits])
    ours = [name for name in names if contest.subject.plain_unit(name) == units.COSTS.get(name)]
    return [name for name in ours if name != contest.subject.objective and name in contest.winner.metrics]


def _found(contest: Contest) -> Finding:
    subject = contest.subject
    study = subject.study
    winner = contest.winner
    unit = subject.unit()
    data = ""
    if study.manifest.trains:
        data = f" on {counted(subject.settings.train_size or 0, subject.inputs)} of {study.manifest.dataset_name}"
    lines = [
        f"The {subject.kind} of trial {winner.id} is the best of {max(1, len(contest.peers)):,} that had "
        f"{subject.effort(winner.budget)}{data}."
    ]
    if contest.peers and subject.losses(leader := subject.best_first(contest.peers)[:1]) < subject.losses([winner]):
        lines.append(
            f"Trial {leader[0].id} scored {unit.text(subject.values(leader)[0])}, but the results of like "
            f"{subject.kind}s suggest that this was luck."
        )
    given = (config_identity(trial.config) for trial in study.trials if trial.source == "given")
    if config_identity(winner.config) in given:
        lines.append("The search began with it, and has found nothing better.")
    if subject.searches_generators:
        lines.append("Its costs are means over its networks.")
    if len(study.objectives) > 1:
        lines.append(f"The Pareto front has {counted(len(study.pareto_front()), subject.kind)} to choose from.")
    return Finding(WHAT_WAS_FOUND, " ".join(lines))


def _device(subject: Subject, trial: Trial) -> str:
    with contextlib.suppress(ConfigError, KeyError):
        if result := Run(subject.study.trial_folder(trial.id)).metrics().result:
            return f" The winner trained on {result['device']}."
    return ""


def _cost(subject: Subject) -> Finding:
    study = subject.study
    ended = [trial for trial in study.trials if trial.state is not State.RUNNING]
    states = Counter(trial.state for trial in ended)
    epochs = sum(trial.epochs for trial in ended)
    text = f"{counted(len(ended), 'trial')}, with {subject.effort(epochs)} in all, took "
    text += units.duration(study.seconds)
    if study.elapsed < 0.9 * study.seconds:
        text += f", or {units.duration(study.elapsed)} on the clock"
    spoilt = [f"{states[State.FAILED]:,} failed"] if states[State.FAILED] else []
    spoilt += [f"{states[State.PRUNED]:,} stopped early"] if states[State.PRUNED] else []
    text += f". Of those, {' and '.join(spoilt)}." if spoilt else "."
    if seconds := sum(one.get("train_seconds", 0) for one in study.baselines()):
        text += f" Baselines trained for {units.duration(seconds)} more."
    if random := random_study(study):
        text += f" Further random samples took {units.duration(random.seconds)}."
    return Finding(COST, text + "".join(_device(subject, winner) for winner in subject.ranking[:1]))


def _unfinished(subject: Subject) -> list[str]:
    if subject.state == "finished":
        return []
    return ["The search is still running." if subject.state == "running" else "The search stopped before its end."]


def _fresh(contest: Contest) -> tuple[str, str | None]:
    """What fresh trainings of the winner scored, or the command that makes them."""
    subject = contest.subject
    what = "fresh samples" if subject.searches_generators else "new trainings"
    results = fresh_results(subject.study, contest.winner.id)
    if len(results) < 2:
        command = fresh_command(subject.study, contest.winner.id) if contest.is_final else None
        remedy = f"This scores {FRESH_SAMPLES} {what} on the test split, for the next report:"
        return remedy if command else "", command
    metric = subject.target.headline
    found = [result[metric] for result in results]
    if subject.objective == "val_error" and subject.target.has_classes:
        metric = "test_error"
        found = [1 - accuracy for accuracy in found]
    unit = subject.plain_unit(metric)
    return (
        f"Free of that luck, {len(found)} {what} have a mean {unit.name} of {unit.text(statistics.mean(found))} after "
        f"{counted(results[0]['epochs'], 'epoch')}, with a standard deviation of {unit.gap(statistics.stdev(found))}."
    ), None


def _certainty(contest: Contest) -> Finding:
    subject = contest.subject
    unit = subject.unit()
    lines = _unfinished(subject) + subject.study.warnings()
    if subject.objective in subject.study.space.costs:
        return Finding(CERTAINTY, " ".join([*lines, f"The {unit.name} are counted, and have no noise."]))
    if contest.winner.source in FROM_A_PARENT:
        lines.append("The winner began with a parent's weights, and has yet to train from scratch.")
    trainings = counted(len(samples_of(contest.winner)), "training" if subject.study.manifest.trains else "trial")
    groups = contest.winner.metrics.get("val_group_count") if subject.study.manifest.trains else None
    if doubt := units.uncertainty(unit, contest.interval(contest.value), groups and round(groups)):
        inputs = counted(subject.settings.val_size or 0, f"validation {subject.inputs}")
        lines.append(f"The figure rests on {trainings} and {inputs}. {doubt}")
    else:
        lines.append(f"The figure rests on {trainings}.")
    if contest.repeats:
        lines.append(f"Trials of one {subject.kind} have a standard deviation of {unit.gap(contest.repeats.measured)}.")
    else:
        lines.append(f"No {subject.kind} was tried twice, so the luck of a trial is not measured.")
    if len(contest.peers) > 1:
        lines.append(f"Being the best of {len(contest.peers):,} flatters the winner.")
    fresh, command = _fresh(contest)
    return Finding(CERTAINTY, " ".join([*lines, fresh]).strip(), command)


def _plot(contest: Contest) -> Plot | None:
    """All that had the winner's budget: against a cost, or without one in columns."""
    subject = contest.subject
    objective = subject.objective
    if contest.winner.source in FROM_A_PARENT:
        return None
    drawn = {config_identity(trial.config) for trial in [*contest.random, contest.winner]}
    searched = [trial for trial in contest.peers if config_identity(trial.config) not in drawn]
    everyone = [one.metrics for one in [*contest.peers, *contest.random]] + contest.baselines
    costs = [name for name in [*subject.study.objectives, "flops", "params"] if name in _costs(contest)]
    cost = next((name for name in costs if all(is_finite_number(one.get(name)) for one in everyone)), None)

    def marks(name: str, trials: Sequence[Trial], colour: int) -> Series:
        x = subject.values(trials, cost) if cost else [name] * len(trials)
        return replace(subject.series(x, subject.values(trials), "cloud", trials), name=name, colour=colour)

    def intervals(found: Sequence[float]) -> list[tuple[float, float]]:
        return [ends for ends in map(contest.interval, found) if ends]

    series = [marks("random", contest.random, GREY), marks("searched", searched, subject.colour)]
    series[0] = replace(series[0], notes=[subject.named("random")] * len(contest.random))
    for index, one in enumerate(contest.baselines):
        x, y = [one[cost] if cost else one["name"]], [one[objective]]
        colour = BLACK if subject.has_rivals else 2 + index
        series.append(Series(one["name"], x, y, "diamonds", colour, [subject.named(one["name"])], intervals(y)))
    winner = marks("winner", [contest.winner], subject.colour if subject.has_rivals else 1)
    series.append(replace(winner, style="star", intervals=intervals([contest.value])))
    title = subject.named(f"Results with {subject.effort(contest.winner.budget)}")
    title += ", with 95% intervals" if series[-1].intervals else ""
    x_unit = subject.plain_unit(cost) if cost else ""
    if cost and subject.is_mean(cost):
        x_unit = subject.plain_unit(cost).named(f"{subject.plain_unit(cost).name}, for a generator the mean")
    return Plot(x_unit, subject.unit(), [one for one in series if one.x], title, True, subject.maximized)


def _answer(subject: Subject) -> Answer:
    if not subject.ranking:
        command = None if subject.state != "stopped" else resume_command(subject.study)
        lines = ["Nothing yet.", *_unfinished(subject), *(["This goes on with it:"] if command else [])]
        findings = [Finding(WHAT_WAS_FOUND, " ".join(lines), command), _cost(subject)]
        findings += [chief_failure(subject)] if failed_share(subject) else []
        return Answer(subject.name, "No trial has a result within the limits.", findings=findings)
    contest = Contest.of(subject)
    unit = subject.unit()
    so_far = "" if subject.state == "finished" else " so far"
    headline = f"The best {subject.kind}{so_far} reaches {unit.text(contest.value)} {unit.name}."
    if unit.name == subject.objective:
        headline = f"The best {subject.kind}{so_far} has {unit.name} {unit.text(contest.value)}."
    shown = dict.fromkeys([*subject.study.objectives, *_costs(contest)])
    figures = {subject.unit(name).name: subject.unit(name).text(contest.winner.metrics[name]) for name in shown}
    figures["time of all trials"] = units.duration(subject.study.seconds)
    findings = [
        _found(contest),
        *([against_baselines(contest)] if subject.trains else []),
        against_random(contest),
        _cost(subject),
        _certainty(contest),
    ]
    headline += f" {verdicts(contest)}"
    commands = subject.commands(contest.winner.id) if subject.study.space.costs else {}
    first = [Finding(what.capitalize(), "", command) for what, command in commands.items()]
    if (share := failed_share(subject)) >= NOTABLE_SHARE:
        headline += f" Of its trials, {share:.0%} failed."
        first.insert(0, chief_failure(subject))
    return Answer(subject.name, headline, figures, first + findings, _plot(contest))


def _standings(subjects: Sequence[Subject]) -> list[str]:
    """Which of several studies did best, or why that cannot be told."""
    groups = by_objective(subjects)
    lines = []
    for (unit, _), group in groups.items():
        names = " and ".join(one.name for one in group)
        if len(group) > 1 and (differences(group) or len({one.ranking[0].budget for one in group}) > 1):
            lines.append(f"{names} cannot be ranked, since their winners did not have the same data and budget.")
        elif len(group) > 1:
            first, second, *others = sorted(group, key=lambda one: one.losses(one.ranking[:1]))
            gap = Contest.of(first).lead_over(Contest.of(second))
            rest = f" Then come {', '.join(one.name for one in others)}." * bool(others)
            lines.append(
                f"In {unit.name}, the winner of {first.name} leads. Against that of {second.name} it is "
                f"{units.gap_words(gap, unit)}.{rest} Each study is one search, so this says little about methods."
            )
    if len(groups) > 1:
        lines.append("Studies with different objectives cannot be ranked against each other.")
    if subjects[1:] and (empty := [one.name for one in subjects if not one.scores]):
        lines.append(f"Without a result, {' and '.join(empty)} cannot be ranked.")
    return lines


def answer(subjects: Sequence[Subject]) -> Section:
    about = [_ABOUT_NOISE] + [units.ABOUT_COSTS] * any(one.study.space.costs for one in subjects)
    answers = list(map(_answer, subjects))
    if standings := _standings(subjects):
        answers.insert(0, Answer("All studies", " ".join(standings)))
    section = opening(answers, " ".join(about), "study")
    if found := differences(subjects):
        section.notes.append(f"These studies differ in {' and in '.join(found)}, so their results do too.")
    return section
