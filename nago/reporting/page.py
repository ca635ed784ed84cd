"""A report as one HTML page that needs no other file and no network. page.html.j2 is its template.

Plots are the JSON that Plotly draws. In a table, long text has a line of its own, and on a phone each row is a card.
"""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

import nago
from nago.architecture.drawing import render
from nago.core import values
from nago.core.errors import printable
from nago.reporting.parts import COLOURS, Cell, Plot, Section, Series
from nago.reporting.units import Unit

_MARKERS: dict[str, dict[str, Any]] = {
    "points": {"size": 10, "line": {"color": "#fff", "width": 1}},
    "cloud": {"size": 7, "opacity": 0.5},
    "star": {"size": 18, "symbol": "star"},
    "diamonds": {"size": 12, "symbol": "diamond"},
}
_MODES = {"line": "lines+markers", "steps": "lines"}
_TICKS = {"share": {"tickformat": "~%"}, "count": {"tickformat": "~s"}}
_PLAIN_TICKS = {"exponentformat": "e", "minexponent": 6, "separatethousands": True}
_FONT = {"family": "system-ui, sans-serif", "size": 13, "color": "#333"}
_MOST_WHOLE_TICKS = 8
MOST_ROWS = 200
_CODE = ("generator", "config", "in common", "last message", "configs", "recipe")
_COMMANDS = ("trained command", "command")
_SAID_ONCE = ("study", "run", "budget", "samples", "configs", "fit")
"""Columns that stand above a table of several rows, if all have one value."""
_MOST_NARROW_COLUMNS = 5
Row = Mapping[str, Any]


def _plain(text: str) -> str:
    """Plotly reads some tags in its text, and these three entities."""
    return html.escape(text, quote=False)


def _trace(series: Series, readings: list[list[str]], listed: bool) -> dict[str, Any]:
    x, y = ([_plain(one) if isinstance(one, str) else one for one in axis] for axis in (series.x, series.y))
    trace: dict[str, Any] = {"x": x, "y": y, "name": _plain(series.name)}
    trace |= {"legendgroup": series.name, "showlegend": listed}
    if series.style == "steps" and series.notes:  # Its corners are the points of another series.
        trace["hoverinfo"] = "skip"
    else:
        trace |= {"text": ["<br>".join(map(_plain, lines)) for lines in readings], "hoverinfo": "text"}
    if series.style == "bars":
        return trace | {"type": "bar", "orientation": "h", "textposition": "none", "marker": {"color": series.rgb}}
    if series.intervals:
        below, above = series.error_bars
        trace["error_y"] = {"array": above, "arrayminus": below, "color": series.rgb, "thickness": 1.5}
    if series.rows:
        trace["customdata"] = list(series.rows)
    return trace | {
        "mode": _MODES.get(series.style, "markers"),
        "marker": {"color": series.rgb, "size": 4} | _MARKERS.get(series.style, {}),
        "line": {"color": series.rgb, "shape": "hv" if series.style == "steps" else "linear"},
    }


def _axis(unit: Unit, marks: list[Any]) -> dict[str, Any]:
    axis = {"title": {"text": _plain(unit.name), "standoff": 10}, "automargin": True, "zeroline": False}
    if isinstance(marks[0], str):
        return axis | {"type": "category"}
    axis |= {"type": "linear", "gridcolor": "#ececec"} | _TICKS.get(unit.kind, _PLAIN_TICKS)
    is_few_whole = unit.kind == "plain" and all(mark in range(1, _MOST_WHOLE_TICKS + 1) for mark in marks)
    return axis | {"dtick": 1} if is_few_whole else axis


def plotly_figure(given: Plot, is_of_several: bool) -> dict[str, Any]:
    """On a page of several studies or runs, a plot without a title always names its series."""
    plot = given.drawable()
    last = {series.name: series for series in plot.series}
    x_axis = _axis(plot.units[0], [x for series in plot.series for x in series.x])
    y_axis = _axis(plot.units[1], [y for series in plot.series for y in series.y])
    y_axis |= {"range": plot.y_range} if plot.y_range else {}
    y_axis |= {"autorange": "reversed", "dtick": 1} if plot.series[0].style == "bars" else {}
    if plot.is_logarithmic:
        x_axis |= {"type": "log", "dtick": "D2"}
    layout = {
        "xaxis": x_axis,
        "yaxis": y_axis,
        "font": _FONT,
        "margin": {"t": 12, "r": 12, "b": 45, "l": 55},
        "showlegend": len(last) > 1 or (is_of_several and not plot.title),
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hovermode": "closest",
        "hoverlabel": {"font": _FONT, "bgcolor": "#fff", "bordercolor": "#999", "align": "left"},
    }
    traces = [
        _trace(series, given.readings(original), last[series.name] is series)
        for series, original in zip(plot.series, given.series, strict=True)
    ]
    if plot.limit:
        line = {"color": "#b00020", "dash": "dash", "width": 1.5}
        label = {"text": f" limit {plot.units[0].text(plot.limit)}", "textposition": "end", "textangle": 0}
        ends = {"x0": plot.limit, "x1": plot.limit, "y0": 0, "y1": 1, "yref": "paper"}
        label |= {"font": {"color": line["color"]}, "xanchor": "left", "yanchor": "top"}
        layout["shapes"] = [{"type": "line", "line": line, "layer": "below", "label": label, **ends}]
    return {"data": traces, "layout": layout}


class Column(NamedTuple):
    heading: str
    kind: str


@dataclass(frozen=True)
class Table:
    """`rows` has the text of each cell, for some of `all_rows`. `shared` is what is said once, above them."""

    columns: list[Column]
    rows: list[list[str]]
    anchors: list[str]
    all_rows: int
    shared: str
    classes: list[str]
    short_columns: int


def _text(entry: object) -> str:
    return entry.text if isinstance(entry, Cell) else values.text(entry)


def _kind(column: str, rows: Sequence[Row]) -> str:
    found = [row[column].value if isinstance(row[column], Cell) else row[column] for row in rows if column in row]
    if any(isinstance(value, int | float) for value in found):
        return "number"
    if column in _COMMANDS:
        return "long command"
    return "long code" if column in _CODE else "text"


def _heading(column: str, rows: Sequence[Row]) -> str:
    """That of the column's cells, if they agree."""
    found = {row[column].heading for row in rows if isinstance(row.get(column), Cell)}
    return (found.pop() if len(found) == 1 else "") or column


def table_of(section: Section, names_its_subject: bool) -> Table:
    """Columns without a value are left out. Every row that a point links to is there, however many they are."""
    rows = section.rows if section.anchors else section.rows[:MOST_ROWS]
    filled = dict.fromkeys(name for row in rows for name, entry in row.items() if entry not in (None, ""))
    if not names_its_subject:
        filled = {name: None for name in filled if name not in ("study", "run")}
    kinds = {name: _kind(name, rows) for name in filled}
    alike = [name for name in filled if len({_text(row.get(name)) for row in rows}) == 1]
    shared = [name for name in alike if name in _SAID_ONCE and len(rows) > 2 and not kinds[name].startswith("long")]
    short = [name for name in filled if name not in shared and not kinds[name].startswith("long")]
    long = [name for name in (*_CODE, *_COMMANDS) if kinds.get(name, "").startswith("long")]
    headings = {name: _heading(name, rows) for name in filled}
    classes = ["lined"] * bool(long) + ["cards"] * (bool(long) or len(short) > _MOST_NARROW_COLUMNS)
    classes += ["facts"] * (len(rows) == 1 or section.key in ("studies", "runs"))
    return Table(
        [Column(headings[name], kinds[name]) for name in short + long],
        [[_text(row.get(name)) for name in short + long] for row in rows],
        section.anchors,
        len(section.rows),
        ", ".join(f"{headings[name]} {_text(rows[0][name])}" for name in shared),
        classes,
        len(short),
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _figure(plot: Plot, is_of_several: bool) -> str:
    return json.dumps(plotly_figure(plot, is_of_several), allow_nan=False)


def _points(channel: Sequence[float]) -> str:
    """Those of a line that fills a picture of 200 by 100."""
    low = min(channel)
    span = max(channel) - low or 1
    return " ".join(
        f"{200 * step / max(1, len(channel) - 1):.1f},{96 - 92 * (value - low) / span:.1f}"
        for step, value in enumerate(channel)
    )


def _printable(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def page(names: Sequence[str], sections: Sequence[Section], is_of_several: bool) -> str:
    """A page on the folders `names`. Its policy lets the browser fetch nothing, and run no script but these two."""
    style, script, template = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js", "html.j2")
    )
    scripts = get_plotlyjs(), script
    hashes = " ".join(f"'sha256-{_base64(hashlib.sha256(one.encode()).digest())}'" for one in scripts)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_printable, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "base64": _base64,
        "figure": _figure,
        "points": _points,
        "render": render,
        "table": table_of,
    }
    return environment.from_string(template).render(
        names=names,
        sections=sections,
        is_of_several=is_of_several,
        colours=COLOURS,
        version=nago.__version__,
        style=Markup(style),
        scripts=map(Markup, scripts),
        script_hashes=Markup(hashes),
    )
