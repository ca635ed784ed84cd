"""The sections on how far a search can be trusted, and on what it shows of its space."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from nago.core.trial import FROM_A_PARENT, State, config_key, samples_of
from nago.methods.base import is_finite_number
from nago.reporting.parts import Cell, Plot, Section, Series
from nago.reporting.subjects import Subject, by_objective, label
from nago.reporting.units import Unit, counted
from nago.study.statistics import Interval, importance, quantiles, rank_correlation, variance_components

FEWEST_PAIRS, FEWEST_REPEATED, FEWEST_CONFIGS, FEWEST_RANDOM = 8, 4, 20, 10
LOWEST_FIT = 0.1
_KEYS_PLOTTED = 2


def _too_few(subject: Subject, what: str, found: int, needed: int) -> str:
    return f"Too few trials to tell. That takes {needed} {what}, and {subject.name} has {found}."


def _rounded(value: float) -> Cell:
    return Cell(value, f"{value:.2f}")


def _with_interval(name: str, found: Interval) -> dict[str, Any]:
    return dict(zip((name, "95% from", "95% to"), map(_rounded, found), strict=True))


def budgets(subjects: Sequence[Subject]) -> Section:
    about = (
        "Spearman's rank correlation between successive budgets, over the configs that have a result at both, with its "
        "95% interval. A search promotes only good configs, which are alike, so the whole space's figure is usually "
        "higher."
    )
    section = Section("budgets", "Do short budgets rank as long ones do?", about)
    for subject in subjects:
        if len(subject.study.budgets) == 1:
            section.notes.append(f"{subject.name} has one budget.")
        if heirs := sum(trial.source in FROM_A_PARENT for trial in subject.study.trials):
            section.notes.append(
                f"In {subject.name}, this leaves out {counted(heirs, 'trial')} that began with a parent's weights."
            )
        for short, long in itertools.pairwise(subject.study.budgets):
            earlier = {config_key(score.config): score for score in subject.scores.get(short, [])}
            both = [score for score in subject.scores.get(long, []) if config_key(score.config) in earlier]
            x = subject.losses([earlier[config_key(score.config)] for score in both])
            y = subject.losses(both)
            what = f"configs with results at both the budgets {short} and {long}"
            if len(both) < FEWEST_PAIRS:
                section.notes.append(_too_few(subject, what, len(both), FEWEST_PAIRS))
            elif len(set(x)) == 1 or len(set(y)) == 1:
                section.notes.append(f"{subject.name} has no ranks, since results at budget {short} or {long} all tie.")
            else:
                row = {"study": subject.name, "short": short, "long": long, "configs": len(both)}
                found = rank_correlation(x, y)
                section.rows.append(row | _with_interval("correlation", found))
                series = [subject.series(rankdata(x).tolist(), rankdata(y).tolist(), "points", both)]
                section.plots.append(Plot(f"rank at budget {short}", f"rank at budget {long}", series, subject.name))
    return section


def spread(subjects: Sequence[Subject]) -> Section:
    about = (
        "Searching generators pays if samples of one differ less than generators do. Each column of dots is one config "
        "with several samples. The share is that of the variance which lies between configs, with its 95% interval."
    )
    section = Section("spread", "Spread within and between generators", about)
    for subject in subjects:
        repeated = {b: [s for s in scores if len(samples_of(s)) > 1] for b, scores in subject.scores.items()}
        budget, scores = max(repeated.items(), key=lambda entry: len(entry[1]), default=(0, []))
        scores = subject.best_first(scores)
        groups = list(map(subject.samples, scores))
        if len(groups) < FEWEST_REPEATED:
            what = "configs with several samples at one budget"
            section.notes.append(f"{_too_few(subject, what, len(groups), FEWEST_REPEATED)} Search with --repeats 3.")
        elif len(set(itertools.chain(*groups))) == 1:
            section.notes.append(f"In {subject.name}, all samples have one result.")
        else:
            found = variance_components(groups)
            row = {"study": subject.name, "budget": budget, "configs": len(groups), "samples": sum(map(len, groups))}
            for name, value in ("sd within", found.within), ("sd between", found.between):
                row[name] = Cell(value, subject.unit().gap(value))
            section.rows.append(row | _with_interval("share between", found.share))
            x, y = zip(*((place, one) for place, group in enumerate(groups, 1) for one in group), strict=True)
            series = [
                Series("samples", x, y, "cloud", subject.colour),
                Series("mean", range(1, len(groups) + 1), subject.values(scores), "line", subject.colour),
            ]
            section.plots.append(Plot("configs, best first", subject.unit(), series, subject.name))
    return section


def settings(subjects: Sequence[Subject]) -> Section:
    about = (
        "A random forest learns the ranks of the results at the budget with the most configs. The fit is its R² on "
        "results that it has not seen, and a setting's importance is the R² that is lost when that setting is shuffled."
    )
    section = Section("settings", "Which settings matter", about)
    for subject in subjects:
        budget, scores = max(subject.scores.items(), key=lambda entry: len(entry[1]), default=(0, []))
        if not subject.study.space.has_settings:
            section.notes.append(f"{subject.name} searched single networks, which have no settings.")
            continue
        if len(scores) < FEWEST_CONFIGS:
            what = "configs with a result at one budget"
            section.notes.append(_too_few(subject, what, len(scores), FEWEST_CONFIGS))
            continue
        fit, lost = importance([score.config for score in scores], subject.losses(scores))
        if fit < LOWEST_FIT:
            section.notes.append(
                f"Too few trials to tell, or too much noise: in {subject.name}, the settings of {len(scores)} configs "
                f"do not predict their results (the fit is {fit:.2f})."
            )
            continue
        row = {"study": subject.name, "budget": budget, "configs": len(scores), "fit": _rounded(fit)}
        section.rows += [row | {"setting": key, "importance": _rounded(share)} for key, share in lost.items()]
        bars = [subject.series(list(lost.values()), list(lost), "bars")]
        section.plots.append(Plot("importance (R² lost)", "", bars, subject.name))
        for key in list(lost)[:_KEYS_PLOTTED]:
            having = [score for score in scores if key in score.config]
            x = [score.config[key] for score in having]
            marks = x if all(map(is_finite_number, x)) else list(map(label, x))
            series = [subject.series(marks, subject.values(having), "cloud", having)]
            plot = Plot(key, subject.unit(), series, subject.name, zoomed=True, maximized=subject.maximized)
            section.plots.append(plot)
    return section


def distribution(subjects: Sequence[Subject]) -> Section:
    about = (
        "The share of random configs that reach a result (Radosavovic et al., 2019). Only configs drawn at random "
        "count, at the budget with the most of them, and a failed one reaches nothing. A higher curve is better."
    )
    section = Section("distribution", "Error distribution of the design space", about)
    section.notes += [f"{one.name} has no finished trial yet." for one in subjects if not one.scores]
    for (objective, maximized), group in by_objective(subjects).items():
        series = []
        for subject in group:
            drawn = [
                trial
                for trial in subject.study.trials
                if trial.source == "random"
                and trial.repeat_of is None
                and trial.finished is not None
                and not trial.lost
            ]
            budget = max(subject.study.budgets[::-1], key=[trial.budget for trial in drawn].count)
            drawn = [trial for trial in drawn if trial.budget == budget]
            found = sorted(subject.values([trial for trial in drawn if trial.state is State.DONE]), reverse=maximized)
            if len(found) < FEWEST_RANDOM:
                what = "random configs with a result at one budget"
                section.notes.append(_too_few(subject, what, len(found), FEWEST_RANDOM))
                continue
            shares = (np.arange(len(found) + 1) / len(drawn)).tolist()
            series.append(
                Series(f"{subject.name}, budget {budget}", [found[0], *found], shares, "steps", subject.colour)
            )
            row = {"study": subject.name, "budget": budget, "configs": len(drawn), "failed": len(drawn) - len(found)}
            figures = {"highest" if maximized else "lowest": found[0]}
            figures |= zip(("25%", "median", "75%"), quantiles(found, [0.25, 0.5, 0.75]), strict=True)
            section.rows.append(row | {name: Cell(value, objective.text(value)) for name, value in figures.items()})
        y_label = Unit(f"share of configs at or {'above' if maximized else 'below'}", "share")
        section.plots += [Plot(objective, y_label, series)] if series else []
    return section
