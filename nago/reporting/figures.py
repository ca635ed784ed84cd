"""A report's plots as figures for a paper."""

import io

import matplotlib
from matplotlib.figure import Figure

from nago.reporting.parts import Plot

# Dollar signs stay text, and fonts are TrueType, since publishers refuse Type 3.
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}
_STYLES: dict[str, dict[str, object]] = {
    "points": {"linestyle": "", "marker": "o", "markersize": 5},
    "cloud": {"linestyle": "", "marker": "o", "markersize": 3.5, "alpha": 0.4, "markeredgewidth": 0},
    "line": {"marker": "o", "markersize": 2.5},
    "steps": {"drawstyle": "steps-post"},
}


def figure(plot: Plot, format: str) -> bytes:
    plot = plot.drawable()
    picture = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        sheet, listed = Figure(figsize=(5, 3.5), layout="constrained"), {}
        axes = sheet.add_subplot(xlabel=plot.x_label, ylabel=plot.y_label, title=plot.title)
        axes.spines[["top", "right"]].set_visible(False)
        for series in plot.series:
            if series.style == "bars":
                axes.barh(series.y[::-1], series.x[::-1], color=series.rgb)
            else:
                style = _STYLES[series.style]
                [listed[series.name]] = axes.plot(series.x, series.y, color=series.rgb, **style)  # type: ignore[arg-type]
        if plot.y_range:
            axes.set_ylim(plot.y_range)
            edge = "bottom" if plot.maximized else "top"
            height = 0.01 if plot.maximized else 1
            axes.text(1, height, plot.aside, transform=axes.transAxes, ha="right", va=edge, fontsize=7)
        if len(listed) > 1:
            sheet.legend(listed.values(), listed, loc="outside upper center", ncols=3, frameon=False)
        sheet.savefig(picture, format=format, dpi=300)
    return picture.getvalue()
