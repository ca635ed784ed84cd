"""A report as plain values, which the page and the printed figures both draw. All text is plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from nago.architecture import Architecture
from nago.errors import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
"""After Okabe and Ito, for readers who are colour-blind."""
_HUGE = 1e200


@dataclass(frozen=True)
class Series:
    """`colour` is an index, and `notes` say what each point is. "cloud" is faint, and "bars" has names for `y`."""

    name: str
    x: Sequence[Any]
    y: Sequence[Any]
    style: Literal["points", "cloud", "line", "steps", "bars"] = "points"
    colour: int = 0
    notes: Sequence[str] = ()

    @property
    def rgb(self) -> str:
        return COLOURS[self.colour % len(COLOURS)]


def _axis(label: str, columns: Sequence[Sequence[Any]]) -> tuple[str, list[list[Any]]]:
    """An axis with printable text, and with floats that leave a plotting library room for its margins."""
    is_huge = any(not isinstance(one, str) and abs(one or 0) > _HUGE for column in columns for one in column)
    unit = _HUGE if is_huge else 1.0
    marks = [[printable(one) if isinstance(one, str) else one and one / unit for one in column] for column in columns]
    return printable(f"{label} / {unit:g}" if is_huge else label), marks


@dataclass(frozen=True)
class Plot:
    """Series on shared axes. With `maximized`, the bad results that a `zoomed` plot leaves out are the low ones."""

    x_label: str
    y_label: str
    series: Sequence[Series]
    title: str = ""
    zoomed: bool = False
    maximized: bool = False

    def drawable(self) -> "Plot":
        """This plot with text and numbers that any library can draw."""
        x_label, xs = _axis(self.x_label, [series.x for series in self.series])
        y_label, ys = _axis(self.y_label, [series.y for series in self.series])
        series = [
            replace(one, name=printable(one.name), x=x, y=y) for one, x, y in zip(self.series, xs, ys, strict=True)
        ]
        return replace(self, x_label=x_label, y_label=y_label, series=series, title=printable(self.title))

    @property
    def y_range(self) -> tuple[float, float] | None:
        """What a `zoomed` plot shows, where a few bad results would flatten the rest. None if all fit.

        It ends at the worst cloud's far fence (Tukey), but holds all "points" and the end of every line.
        """
        if not self.zoomed:
            return None
        sign = -1 if self.maximized else 1
        losses = [[sign * y for y in series.y] for series in self.series]
        ends = []
        for series, found in zip(self.series, losses, strict=True):
            first, third, high = np.quantile(found, [0.25, 0.75, 1]).tolist()
            fence = min(high, third + 3 * (third - first))
            ends.append({"cloud": fence, "points": high}.get(series.style, found[-1]))
        best = min(map(min, losses))
        span = max(ends) - best
        if not 0 < 2 * span < max(map(max, losses)) - best:
            return None
        limits = sign * (best - 0.05 * span), sign * (best + 1.05 * span)
        return min(limits), max(limits)

    @property
    def aside(self) -> str:
        """Words for the results that `y_range` leaves out."""
        if not (shown := self.y_range):
            return ""
        clouds = (series for series in self.series if series.style == "cloud")
        count = sum(not shown[0] <= y <= shown[1] for series in clouds for y in series.y)
        return f"Results {'below the bottom' if self.maximized else 'above the top'}: {count}" if count else ""


@dataclass(frozen=True)
class Drawing:
    arch: Architecture
    caption: str


@dataclass
class Section:
    """`key` names its files. `rows` are its table, and `notes` say what cannot be told yet."""

    key: str
    title: str
    about: str
    notes: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    rows: list[Mapping[str, Any]] = field(default_factory=list)
    drawings: list[Drawing] = field(default_factory=list)
