"""Say what a search gained."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nago import files
from nago.reporting.page import page
from nago.reporting.parts import Section
from nago.reporting.subjects import subjects_of
from nago.reporting.writing import sections_of
from nago.study.results import Results
from nago.targets import CLASS, LABELS, NUMBER

FOUND, RANDOM, BASELINE = "search", "random", "baseline"
"""Where a contender comes from."""
Contender = Mapping[str, Any]
_COLUMNS = ("name", "val_error", "params", "flops", "latency", "budget", "train_size")
_ERRORS = {LABELS: "1 minus the mean average precision", NUMBER: "the RMSE over the targets' deviation"}


def augment_verdict(errors: Mapping[str, float], target: str) -> list[str]:
    """What the error is, and which augmentation was chosen. `errors` has that of each, the best first."""
    lines = [f"The error is {_ERRORS[target]}."] if target in _ERRORS else []
    if errors:
        tried = ", ".join(f"{name} {error:.1%}" for name, error in errors.items())
        lines.append(f"The augmentation is {next(iter(errors))}, which validated best in one trial each ({tried}).")
    return lines


def verdict(contenders: Sequence[Contender], chosen: Contender, val_size: int, target: str = CLASS) -> list[str]:
    """Sentences on contenders that were each trained once, and validated on the same `val_size` images."""
    errors = {
        kind: [one["val_error"] for one in contenders if one["kind"] == kind] for kind in (FOUND, RANDOM, BASELINE)
    }
    lines = []
    if errors[FOUND]:
        best = min(errors[FOUND])
        lines.append(
            f"Trained afresh, the best of {len(errors[FOUND])} from the search has a validation error of {best:.1%}."
        )
        for one in contenders:
            if one["kind"] == BASELINE:
                over = "" if one["keeps_limits"] else ", which is over your limits"
                lines.append(_comparison(f"The baseline {one['name']}{over}", one["val_error"], best, val_size, target))
        if errors[RANDOM]:
            subject = f"The mean of {len(errors[RANDOM])} random sample{'s' * (len(errors[RANDOM]) > 1)}"
            lines.append(_comparison(subject, statistics.fmean(errors[RANDOM]), best, val_size, target))
    if any(one["val_error"] < chosen["val_error"] and one["keeps_limits"] for one in contenders):
        lines.append("A network that validated better was too slow for its final training.")
    return [*lines, f"The final network is {chosen['name']}."]


def standard_error(error: float, images: int, target: str) -> float:
    """That of a difference of two errors of about this size. It leaves out the noise of training.

    An RMSE's is that of normal errors. A mean average precision is treated as a rate, which is rough.
    """
    rate = max(error, 1 / images)
    variance = error**2 / 2 if target == NUMBER else rate * (1 - rate)
    return math.sqrt(2 * variance / images)


def _comparison(subject: str, error: float, best: float, images: int, target: str) -> str:
    noise = 2 * standard_error((error + best) / 2, images, target)
    gap = error - best
    if abs(gap) <= noise:
        return f"{subject}: {error:.1%}. That is within the noise of {100 * noise:.1f} points, so no gain is shown."
    return f"{subject}: {error:.1%}. The search {'gained' if gap > 0 else 'lost'} {100 * abs(gap):.1f} points."


def write_report(path: Path, lines: Sequence[str], contenders: Sequence[Contender], study: Path | None) -> None:
    """The verdict, and then the usual report on the search, if there was one."""
    rows: list[Mapping[str, Any]] = [{key: one.get(key) for key in _COLUMNS} for one in contenders]
    sections = [Section("result", "The result", " ".join(lines), rows=rows)]
    sections += sections_of(subjects_of([Results(study)])) if study else []
    files.write_bytes(path, page([path.parent.name], sections, False).encode())
