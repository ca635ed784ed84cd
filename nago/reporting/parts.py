"""A report as plain values, which the page and the printed figures both draw. All text is plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nago.architecture import Architecture

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
"""After Okabe and Ito, for readers who are colour-blind."""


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


@dataclass(frozen=True)
class Plot:
    x_label: str
    y_label: str
    series: Sequence[Series]
    title: str = ""
    zoomed: bool = False

    @property
    def y_range(self) -> tuple[float, float] | None:
        """What a `zoomed` plot shows, where a few bad results would flatten the rest. None if all fit.

        It ends at the highest cloud's far fence (Tukey), but holds all "points" and the end of every line.
        """
        if not self.zoomed:
            return None
        tops = []
        for series in self.series:
            first, third, high = np.quantile(series.y, [0.25, 0.75, 1]).tolist()
            fence = min(high, third + 3 * (third - first))
            tops.append({"cloud": fence, "points": high}.get(series.style, series.y[-1]))
        low, top, high = min(min(one.y) for one in self.series), max(tops), max(max(one.y) for one in self.series)
        return (low - 0.05 * (top - low), top + 0.05 * (top - low)) if 0 < 2 * (top - low) < high - low else None

    @property
    def aside(self) -> str:
        """Words for the results that `y_range` leaves out."""
        top = (self.y_range or (0, np.inf))[1]
        count = sum(y > top for series in self.series if self.zoomed and series.style == "cloud" for y in series.y)
        return f"Results above the top: {count}" if count else ""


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
