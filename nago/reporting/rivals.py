"""Words for how a study's winner compares with its baselines and with random samples."""

import statistics
from dataclasses import dataclass

from nago.baselines.names import SPEEDRUN
from nago.reporting import checks
from nago.reporting.parts import BASELINES, RANDOM, Finding
from nago.reporting.subjects import Subject
from nago.reporting.units import counted, gap_verdict, gap_words
from nago.study.comparison import Comparison
from nago.study.estimators import deviation
from nago.study.noise import FEWEST_RANDOM
from nago.trial import FROM_A_PARENT, State, config_identity


@dataclass(frozen=True)
class Contest(Comparison):
    """A comparison, with the `subject` that has the words and the units for it."""

    subject: Subject

    @classmethod
    def of(cls, subject: Subject) -> "Contest":
        return cls(subject.study, subject.ranking[0], subject)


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
        lines.append(f"The winner is {gap_words(contest.baseline_gap(one), unit)}.")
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
        best = contest.gap_to(contest.random[0])
        lines.append(f"The winner is {gap_words(contest.random_gap, unit)}.")
        lines.append(f"Against the best of them, at {unit.text(found[0])}, it is {gap_words(best, unit)}.")
    return Finding(RANDOM, " ".join(lines))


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
