"""A report's plots as figures for a paper."""

import io

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from nago.core.errors import printable
from nago.reporting import units
from nago.reporting.parts import Matrix, Plot

# Dollar signs stay text, and fonts are TrueType, since publishers refuse Type 3.
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}
_STYLES: dict[str, dict[str, object]] = {
    "points": {"linestyle": "", "marker": "o", "markersize": 5},
    "cloud": {"linestyle": "", "marker": "o", "markersize": 3.5, "alpha": 0.4, "markeredgewidth": 0},
    "star": {"linestyle": "", "marker": "*", "markersize": 12},
    "diamonds": {"linestyle": "", "marker": "D", "markersize": 6},
    "line": {"marker": "o", "markersize": 2.5},
    "steps": {"drawstyle": "steps-post"},
}


def _label(axis: Axis, unit: units.Unit) -> None:
    """With ticks as the page spells them."""
    axis.set_label_text(unit.name)
    if unit.kind == "share":
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.6g}%"))
    elif unit.kind == "count":
        axis.set_major_formatter(FuncFormatter(lambda value, _: units.count(value)))


def figure(plot: Plot, format: str) -> bytes:
    plot = plot.drawable()
    picture = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        sheet, listed = Figure(figsize=(5, 3.5), layout="constrained"), {}
        axes = sheet.add_subplot(title=plot.title)
        axes.spines[["top", "right"]].set_visible(False)
        for series in plot.series:
            if series.style == "bars":
                axes.barh(series.y[::-1], series.x[::-1], color=series.rgb)
            else:
                style = _STYLES[series.style]
                [listed[series.name]] = axes.plot(series.x, series.y, color=series.rgb, **style)  # type: ignore[arg-type]
            if series.intervals:
                axes.errorbar(series.x, series.y, series.error_bars, fmt="none", ecolor=series.rgb, capsize=3)
        if plot.is_logarithmic:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        if plot.limit:
            listed["limit"] = axes.axvline(plot.limit, color="#b00020", linestyle="--", linewidth=1)
        _label(axes.xaxis, plot.units[0])
        _label(axes.yaxis, plot.units[1])
        if plot.y_range:
            axes.set_ylim(plot.y_range)
            edge = "bottom" if plot.maximized else "top"
            height = 0.01 if plot.maximized else 1
            axes.text(1, height, plot.aside, transform=axes.transAxes, ha="right", va=edge, fontsize=7)
        if len(listed) > 1:
            sheet.legend(listed.values(), listed, loc="outside upper center", ncols=3, frameon=False)
        sheet.savefig(picture, format=format, dpi=300)
    return picture.getvalue()


def matrix_figure(matrix: Matrix, format: str) -> bytes:
    """Each cell is shaded by its share of the true class."""
    names = list(map(printable, matrix.names))
    shares = [[count / max(1, total) for count in row] for row, total in zip(matrix.counts, matrix.totals, strict=True)]
    picture = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        side = 2.5 + 0.3 * len(names)
        sheet = Figure(figsize=(side, side), layout="constrained")
        axes = sheet.add_subplot(xlabel="predicted", ylabel="true", title=printable(matrix.title))
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(names)), names)
        for true, row in enumerate(matrix.counts):
            for predicted, count in enumerate(row):
                colour = "white" if shares[true][predicted] > 0.5 else "black"
                axes.text(predicted, true, f"{count:,}", ha="center", va="center", color=colour, fontsize=7)
        sheet.savefig(picture, format=format, dpi=300)
    return picture.getvalue()
