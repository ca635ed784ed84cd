"""A report as one HTML page that needs no other file and no network."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources

from plotly.offline import get_plotlyjs

import nago
from nago.architecture.drawing import render
from nago.reporting import page_plots, page_tables
from nago.reporting.page_tables import command, escape
from nago.reporting.parts import COLOURS, Answer, Drawing, Example, Plot, Section


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _plot(plot: Plot, is_of_several: bool = False) -> str:
    figure = json.dumps(page_plots.figure(plot, is_of_several), allow_nan=False)
    aside = plot.drawable().aside
    return (
        f'<figure><figcaption>{escape(plot.title)}</figcaption><div class="plot" data-figure="{escape(figure)}"></div>'
        f'<p class="aside">{aside and f"{aside}. <button>Show all</button>"}</p></figure>'
    )


def _drawing(drawing: Drawing) -> str:
    return (
        f'<figure><figcaption>{escape(drawing.caption)}</figcaption><div class="drawing"><img alt="Its graphs" '
        f'src="data:image/svg+xml;base64,{_base64(render(drawing.arch, "svg"))}"></div></figure>'
    )


def _signal(channels: Sequence[Sequence[float]]) -> str:
    """Each channel is a line that fills the picture's height."""
    lines = []
    for colour, channel in zip(COLOURS, channels, strict=False):
        low = min(channel)
        span = max(channel) - low or 1
        points = " ".join(
            f"{200 * step / max(1, len(channel) - 1):.1f},{96 - 92 * (value - low) / span:.1f}"
            for step, value in enumerate(channel)
        )
        lines.append(f'<polyline points="{points}" fill="none" stroke="{colour}"/>')
    return f'<svg viewBox="0 0 200 100" role="img" aria-label="The signal">{"".join(lines)}</svg>'


def _example(example: Example) -> str:
    picture = _signal(example.signal) if example.signal else ""
    if example.png:
        picture = f'<img alt="The image" src="data:image/png;base64,{_base64(example.png)}">'
    lines = "".join(f"<span>{escape(line)}</span>" for line in example.lines)
    return f"<figure>{picture}<figcaption>{lines}</figcaption></figure>"


def _answer(answer: Answer, is_named: bool) -> str:
    name = f"<h3>{escape(answer.name)}</h3>" if is_named else ""
    figures = "".join(
        f"<div><dt>{escape(heading)}</dt><dd>{escape(text)}</dd></div>" for heading, text in answer.figures.items()
    )
    findings = "".join(
        f"<dt>{escape(one.question)}</dt><dd>{escape(one.text)}{command(one.command) if one.command else ''}</dd>\n"
        for one in answer.findings
    )
    return (
        f'<article>{name}<p class="headline">{escape(answer.headline)}</p><dl class="figures">{figures}</dl>'
        f'<div class="beside"><dl class="findings">{findings}</dl>{_plot(answer.plot) if answer.plot else ""}</div>'
        "</article>"
    )


def _section(section: Section, is_of_several: bool) -> str:
    notes = [f'<p class="note">{escape(note)}</p>' for note in section.notes]
    if section.answers:
        parts = [*notes, *(_answer(answer, len(section.answers) > 1) for answer in section.answers)]
        parts.append(f'<p class="aside">{escape(section.about)}</p>')
    else:
        parts = [f'<h2>{escape(section.title)}</h2><p class="about">{escape(section.about)}</p>', *notes]
    if section.plots:
        parts.append(f'<div class="plots">{"".join(_plot(plot, is_of_several) for plot in section.plots)}</div>')
    parts += map(page_tables.matrix, section.matrices)
    if section.examples:
        parts.append(f'<div class="examples">{"".join(map(_example, section.examples))}</div>')
    if section.rows and section.shows_rows:
        parts.append(page_tables.table(section, is_of_several))
    parts += map(_drawing, section.drawings)
    return f'<section id="{section.key}">{"".join(parts)}</section>\n'


def page(names: Sequence[str], sections: Sequence[Section], is_of_several: bool) -> str:
    """A page on the folders `names`. Its policy lets the browser fetch nothing, and run no script but these two."""
    style, own = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    scripts = get_plotlyjs(), own
    hashes = " ".join(f"'sha256-{_base64(hashlib.sha256(script.encode()).digest())}'" for script in scripts)
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:"
    title = escape(f"NAGO report: {', '.join(names)}")
    first, *others = (_section(section, is_of_several) for section in sections)
    links = "".join(f'<a href="#{section.key}">{escape(section.title)}</a>' for section in sections[1:])
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
        f"<style>{style}</style></head>\n<body><h1>{title}</h1>\n{first}<nav>{links}</nav>\n"
        f'{"".join(others)}<footer class="aside">Written by NAGO {nago.__version__}.</footer>\n'
        f"{''.join(f'<script>{script}</script>' for script in scripts)}</body></html>\n"
    )
