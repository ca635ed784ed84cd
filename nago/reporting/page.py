"""A report as one HTML page that needs no other file and no network. page.html.j2 is its template."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

import nago
from nago.architecture.drawing import render
from nago.errors import printable
from nago.reporting import page_plots
from nago.reporting.page_tables import table_of
from nago.reporting.parts import COLOURS, Plot, Section


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _figure(plot: Plot, is_of_several: bool) -> str:
    return json.dumps(page_plots.figure(plot, is_of_several), allow_nan=False)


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
