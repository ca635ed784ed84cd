"""A report as one HTML page that needs no other file and no network."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from plotly.offline import get_plotlyjs

import nago
from nago import values
from nago.architecture.drawing import render
from nago.errors import printable
from nago.reporting.parts import Plot, Section, Series

MOST_ROWS = 200
_MODES = {"points": "markers", "cloud": "markers", "line": "lines+markers", "steps": "lines"}
_CODE = {"generator": "code", "config": "code", "last message": "code", "command": "command"}


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _plain(text: str) -> str:
    """Plotly reads some tags in its text, and these three entities."""
    return html.escape(text, quote=False)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _trace(series: Series, listed: bool) -> dict[str, Any]:
    x, y = ([_plain(one) if isinstance(one, str) else one for one in axis] for axis in (series.x, series.y))
    trace = {"x": x, "y": y, "name": _plain(series.name), "legendgroup": series.name, "showlegend": listed}
    if series.style == "bars":
        return trace | {"type": "bar", "orientation": "h", "marker": {"color": series.rgb}}
    size = {"points": 9, "cloud": 6}.get(series.style, 4)
    return trace | {
        "mode": _MODES[series.style],
        "text": list(series.notes),
        "marker": {"color": series.rgb, "size": size, "opacity": 0.4 if series.style == "cloud" else 1},
        "line": {"color": series.rgb, "shape": "hv" if series.style == "steps" else "linear"},
    }


def _figure(plot: Plot) -> dict[str, Any]:
    last = {series.name: series for series in plot.series}
    axes = {}
    for name, label, marks in ("xaxis", plot.x_label, plot.series[0].x), ("yaxis", plot.y_label, plot.series[0].y):
        kind = "category" if isinstance(marks[0], str) else "linear"
        axes[name] = {"title": {"text": _plain(label)}, "type": kind, "automargin": True, "zeroline": False}
    axes["yaxis"] |= {"range": plot.y_range} if plot.y_range else {}
    axes["yaxis"] |= {"autorange": "reversed", "dtick": 1} if plot.series[0].style == "bars" else {}
    layout = axes | {"margin": {"t": 30, "r": 10, "b": 50, "l": 60}, "showlegend": len(last) > 1 or not plot.title}
    layout["legend"] = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    return {"data": [_trace(series, last[series.name] is series) for series in plot.series], "layout": layout}


def _cell(column: str, value: object) -> str:
    kind = "number" if isinstance(value, int | float) else _CODE.get(column, "text")
    return f'<td class="{kind}">{_escape(values.text(value))}</td>'


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Columns without a value are left out. Long text stands last."""
    filled = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    columns = sorted(filled, key=lambda name: (name in _CODE, name == "command"))
    numeric = {name for row in rows for name, value in row.items() if isinstance(value, int | float)}
    head = "".join(f'<th class="{"number" if name in numeric else "text"}">{_escape(name)}</th>' for name in columns)
    body = "".join(f"<tr>{''.join(_cell(name, row.get(name)) for name in columns)}</tr>" for row in rows[:MOST_ROWS])
    more = f"<p>These are {MOST_ROWS} of {len(rows):,} rows. --format csv writes all.</p>" * (len(rows) > MOST_ROWS)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>{more}'


def _section(section: Section) -> str:
    parts = [f"<h2>{_escape(section.title)}</h2><p>{_escape(section.about)}</p>"]
    parts += [f'<p class="note">{_escape(note)}</p>' for note in section.notes]
    plots = (
        f"<figure><figcaption>{_escape(plot.title)}</figcaption>"
        f'<div class="plot" data-figure="{_escape(json.dumps(_figure(plot), allow_nan=False))}"></div>'
        f'<p class="aside">{plot.aside and f"{plot.aside}. Double-click the plot to see them."}</p></figure>'
        for plot in map(Plot.drawable, section.plots)
    )
    parts.append(f'<div class="plots">{"".join(plots)}</div>')
    parts += [_table(section.rows)] if section.rows else []
    parts += [
        f'<figure><figcaption>{_escape(drawing.caption)}</figcaption><div class="drawing"><img alt="Its graphs" '
        f'src="data:image/svg+xml;base64,{_base64(render(drawing.arch, "svg"))}"></div></figure>'
        for drawing in section.drawings
    ]
    return f'<section id="{section.key}">{"".join(parts)}</section>\n'


def page(title: str, sections: Sequence[Section]) -> str:
    """Its policy lets the browser fetch nothing, and run no script but these two."""
    style, own = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    scripts = get_plotlyjs(), own
    hashes = " ".join(f"'sha256-{_base64(hashlib.sha256(script.encode()).digest())}'" for script in scripts)
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:"
    links = "".join(f'<a href="#{section.key}">{_escape(section.title)}</a>' for section in sections)
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{_escape(title)}</title>\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
        f"<style>{style}</style></head>\n<body><h1>{_escape(title)}</h1><nav>{links}</nav>\n"
        f'{"".join(map(_section, sections))}<p class="aside">Written by NAGO {nago.__version__}.</p>\n'
        f"{''.join(f'<script>{script}</script>' for script in scripts)}</body></html>\n"
    )
