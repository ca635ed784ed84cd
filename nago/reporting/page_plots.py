"""A plot as the JSON that Plotly draws."""

import html
from typing import Any

from nago.reporting.parts import Plot, Series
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


def figure(given: Plot, is_of_several: bool) -> dict[str, Any]:
    """On a page of several studies or runs, a plot without a title always names its series."""
    plot = given.drawable()
    last = {series.name: series for series in plot.series}
    x_axis = _axis(plot.units[0], [x for series in plot.series for x in series.x])
    y_axis = _axis(plot.units[1], [y for series in plot.series for y in series.y])
    y_axis |= {"range": plot.y_range} if plot.y_range else {}
    y_axis |= {"autorange": "reversed", "dtick": 1} if plot.series[0].style == "bars" else {}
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
    return {"data": traces, "layout": layout}
