"""The table for a paper: a row for each method or network, in LaTeX or Markdown."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nago.core import files
from nago.core.errors import ConfigError, printable
from nago.models.spec import BASELINE
from nago.reporting import units
from nago.reporting.subjects import Subject, Trained
from nago.reporting.units import Unit
from nago.study.contenders import StoredAuto

_COSTS = ("params", "flops")
_LATEX = {mark: rf"\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "²": r"\textsuperscript{2}",
}


@dataclass(frozen=True)
class Result:
    """One search or training. Those with one `key` differ only by their seed or fold, and share a row."""

    key: str
    name: str
    folder: str
    data: str
    unit: Unit
    value: float
    costs: Mapping[str, Any]
    seconds: float


def _key(*parts: object) -> str:
    return json.dumps(parts, sort_keys=True, default=str)


def _of_study(subject: Subject) -> Result:
    """Its winner's figure is one of validation, which picking the best flatters."""
    manifest, winner = subject.study.manifest, subject.ranking[0]
    unit = subject.plain_unit(subject.objective)
    return Result(
        _key(vars(replace(manifest.settings, seed=0)), manifest.space, manifest.limits, manifest.stop),
        manifest.settings.method,
        subject.name,
        manifest.dataset_name or "",
        unit.named(f"best {unit.name}"),
        winner.metrics[subject.objective],
        winner.metrics,
        subject.study.seconds,
    )


def _of_run(trained: Trained) -> Result:
    settings, home = trained.settings, trained.run.folder.parent
    name, seconds = str(settings.model).removeprefix(BASELINE), trained.seconds
    if weights := trained.manifest.pretrained:
        name = weights.name
    # Folds and subsets differ in their inputs. The data's reference tells them from other data.
    alike = replace(settings, seed=0, fold=None, split="", dataset="", train_size=0, val_size=None).to_dict()
    inputs = settings.fold.folds if settings.fold else (settings.train_size, trained.test_split)
    key: tuple[Any, ...] = alike, inputs, trained.image_size, trained.manifest.class_names
    if (home / files.AUTO).is_file():
        stored = StoredAuto.read(home)
        key, name, seconds = (stored.settings | {"seed": 0},), "auto", stored.seconds
    elif not settings.model:
        origin = trained.architecture.origin.get("generator") if trained.architecture else None
        key += (origin or (trained.architecture.to_dict() if trained.architecture else trained.name),)
        name = ""
    data = trained.manifest.dataset_name
    value, unit = trained.result[trained.headline], trained.unit(trained.headline)
    return Result(_key(data, *key), name, trained.name, data, unit, value, trained.costs, seconds)


def _folder_of(results: Sequence[Result]) -> str:
    """The one that holds them all, or else the first's."""
    parents = {Path(one.folder).parent for one in results}
    return str(parents.pop()) if results[1:] and len(parents) == 1 and parents != {Path()} else results[0].folder


def rows_of(studies: Sequence[Subject], runs: Sequence[Trained]) -> list[dict[str, str]]:
    groups = defaultdict(list)
    for result in [_of_study(one) for one in studies if one.ranking] + [_of_run(one) for one in runs if one.result]:
        groups[result.key].append(result)
    if not groups:
        raise ConfigError("No study or run has a result yet, so there is no table. Leave that format out.")
    names = [results[0].name for results in groups.values()]
    rows = []
    for results in groups.values():
        first, found = results[0], [one.value for one in results]
        folder = _folder_of(results)
        row = {
            "Name": f"{first.name} ({folder})" if first.name and names.count(first.name) > 1 else first.name or folder
        }
        row |= {"Data": first.data, "Metric": first.unit.name, "Mean": first.unit.text(statistics.fmean(found))}
        row |= {"SD": first.unit.gap(statistics.stdev(found)) if found[1:] else "", "Count": str(len(found))}
        for cost in _COSTS:
            known = [one.costs[cost] for one in results if cost in one.costs]
            unit = units.COSTS[cost]
            row[unit.name[0].upper() + unit.name[1:]] = unit.text(statistics.fmean(known)) if known else ""
        rows.append(row | {"Time": units.duration(statistics.fmean(one.seconds for one in results))})
    return rows


def _lines(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    return [list(rows[0]), *([printable(cell).replace("\n", " ") for cell in row.values()] for row in rows)]


def latex(rows: Sequence[Mapping[str, str]]) -> str:
    """It needs no package."""
    head, *body = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in line) + r" \\" for line in _lines(rows))
    columns = "lll".ljust(len(rows[0]), "r")
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", "\\end{tabular}\n"]
    )


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    head, *body = ([re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", cell) for cell in line] for line in _lines(rows))
    rule = ["---"] * 3 + ["---:"] * (len(head) - 3)
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, rule, *body))
