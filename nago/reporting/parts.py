"""A report as plain values, which the page and the printed figures both draw. All text is plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from nago.architecture.network import Architecture
from nago.core.errors import printable
from nago.reporting.units import Unit

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#8c6d31")
"""After Okabe and Ito, for readers who are colour-blind."""
GREY, BLACK = -1, -2
WHAT_WAS_FOUND, AGAINST_BASELINES, AGAINST_RANDOM = "What was found", "Against baselines", "Against random samples"
COST, CERTAINTY = "What it cost", "How sure it is"
"""The questions that a report opens with."""
_HUGE = 1e200


@dataclass(frozen=True)
class Series:
    """`colour` is an index or GREY, and `notes` say what each point is. "cloud" is faint, and "bars" has names for `y`.

    `intervals` has the ends of each point's error bar in `y`, and `rows` the anchor of its row in the table.
    """

    name: str
    x: Sequence[Any]
    y: Sequence[Any]
    style: Literal["points", "cloud", "star", "diamonds", "line", "steps", "bars"] = "points"
    colour: int = 0
    notes: Sequence[str] = ()
    intervals: Sequence[tuple[float, float]] = ()
    rows: Sequence[str] = ()

    @property
    def rgb(self) -> str:
        return {GREY: "#6b6b6b", BLACK: "#000000"}.get(self.colour) or COLOURS[self.colour % len(COLOURS)]

    @property
    def error_bars(self) -> tuple[list[float], list[float]]:
        """Their lengths below and above each point."""
        below = [max(0.0, y - low) for y, (low, _) in zip(self.y, self.intervals, strict=True)]
        above = [max(0.0, high - y) for y, (_, high) in zip(self.y, self.intervals, strict=True)]
        return below, above


def _axis(unit: Unit, columns: Sequence[Sequence[Any]]) -> tuple[Unit, list[list[Any]]]:
    """An axis with printable text, and with floats that leave a plotting library room for its margins."""
    largest = max((abs(one or 0) for column in columns for one in column if not isinstance(one, str)), default=0)
    label, size = unit.axis(largest)
    if largest > _HUGE:
        label = f"{label} / {_HUGE:g}"
        size *= _HUGE
    marks = [[printable(one) if isinstance(one, str) else one and one / size for one in column] for column in columns]
    return Unit(printable(label), "plain" if unit.kind == "time" else unit.kind), marks


def _reading(unit: Unit, value: Any) -> str:
    figure = value if isinstance(value, str) else unit.text(value)
    return printable(f"{unit.name}: {figure}" if unit.name else figure)


@dataclass(frozen=True)
class Plot:
    """Series on shared axes. With `maximized`, the bad results that a `zoomed` plot leaves out are the low ones.

    A `limit` on `x` is drawn as a line. With `is_logarithmic`, that axis is.
    """

    x: Unit | str
    y: Unit | str
    series: Sequence[Series]
    title: str = ""
    zoomed: bool = False
    maximized: bool = False
    limit: float | None = None
    is_logarithmic: bool = False

    @property
    def units(self) -> tuple[Unit, Unit]:
        x, y = (Unit(axis) if isinstance(axis, str) else axis for axis in (self.x, self.y))
        return x, y

    def readings(self, series: Series) -> list[list[str]]:
        """For each point, the lines that say what it is."""
        x_unit, y_unit = self.units
        notes = series.notes or [""] * len(series.x)
        return [
            [printable(note or series.name), _reading(y_unit, y), _reading(x_unit, x)]
            for note, x, y in zip(notes, series.x, series.y, strict=True)
        ]

    def drawable(self) -> "Plot":
        """This plot with text and numbers that any library can draw."""
        x_unit, xs = _axis(self.units[0], [series.x for series in self.series])
        y_unit, ys = _axis(self.units[1], [series.y for series in self.series])
        series = [
            replace(one, name=printable(one.name), x=x, y=y) for one, x, y in zip(self.series, xs, ys, strict=True)
        ]
        return replace(self, x=x_unit, y=y_unit, series=series, title=printable(self.title))

    @property
    def y_range(self) -> tuple[float, float] | None:
        """What a `zoomed` plot shows, where a few bad results would flatten the rest. None if all fit.

        It ends at the worst cloud's far fence (Tukey), but holds all other marks and the end of every line.
        """
        if not self.zoomed:
            return None
        sign = -1 if self.maximized else 1
        losses = [[sign * y for y in series.y] for series in self.series]
        bars = [sign * end for series in self.series for interval in series.intervals for end in interval]
        ends = list(bars)
        for series, found in zip(self.series, losses, strict=True):
            first, third, high = np.quantile(found, [0.25, 0.75, 1]).tolist()
            fence = min(high, third + 3 * (third - first))
            ends.append({"cloud": fence, "line": found[-1], "steps": found[-1]}.get(series.style, high))
        best = min([*map(min, losses), *bars])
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
class Cell:
    """An entry of a table: its `value` for programs, and for people its `text` and its column's `heading`."""

    value: Any
    text: str
    heading: str = ""

    @classmethod
    def of(cls, value: float | None, unit: Unit) -> "Cell | None":
        return None if value is None else cls(value, unit.text(value), unit.name)


@dataclass(frozen=True)
class Finding:
    """The answer to one question. `command` gets the evidence that is lacking, or does the next step."""

    question: str
    text: str
    command: str | None = None


@dataclass(frozen=True)
class Answer:
    """What a report opens with, on the study or run `name`. `figures` has a few of them by their headings.

    `uses` say how to get or run the result, and come first.
    """

    name: str
    headline: str
    figures: Mapping[str, str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    plot: Plot | None = None
    uses: Sequence[Finding] = ()


@dataclass(frozen=True)
class Drawing:
    arch: Architecture
    caption: str


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix. `counts` has a row for each true class, and `totals` has all the images of each."""

    title: str
    names: Sequence[str]
    counts: Sequence[Sequence[int]]
    totals: Sequence[int]


@dataclass(frozen=True)
class Example:
    """An input with some `lines` below it: a picture as a `png` file's content, or a `signal` by its channels."""

    lines: Sequence[str]
    png: bytes = b""
    signal: Sequence[Sequence[float]] = ()


@dataclass
class Section:
    """`key` names its files. `rows` are its table, and `notes` say what cannot be told yet.

    `anchors` has one for each row, if points link to them. Without `shows_rows`, other parts show what the rows hold.
    """

    key: str
    title: str
    about: str
    notes: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    rows: list[Mapping[str, Any]] = field(default_factory=list)
    drawings: list[Drawing] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    matrices: list[Matrix] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    anchors: list[str] = field(default_factory=list)
    shows_rows: bool = True

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.notes or self.plots or self.answers or self.drawings)

    @property
    def all_plots(self) -> list[Plot]:
        return [answer.plot for answer in self.answers if answer.plot] + self.plots

    def records(self) -> list[dict[str, Any]]:
        """The rows with plain values."""
        return [{key: one.value if isinstance(one, Cell) else one for key, one in row.items()} for row in self.rows]


def opening(answers: Sequence[Answer], about: str, kind: str) -> Section:
    """The first section. Its table has a row for each finding, and `kind` heads the column of names."""
    rows: list[Mapping[str, Any]] = [
        {kind: answer.name, "question": finding.question, "answer": finding.text, "command": finding.command}
        for answer in answers
        for finding in [Finding("In short", answer.headline), *answer.uses, *answer.findings]
    ]
    return Section("answer", "The answer", about, rows=rows, answers=list(answers), shows_rows=False)
