"""Print for people. Users' text is never read as markup, and is quoted in commands."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column, Table

from nago import ranks, values
from nago.errors import printable
from nago.reporting.commands import call as call

_LOG_WIDTH = 200
_errors = Console(stderr=True, markup=False, emoji=False, highlight=False, quiet=ranks.rank() > 0)


def say(text: str) -> None:
    """A line of progress, on standard error and above any bars."""
    _errors.print(printable(text), soft_wrap=True)


def _print(console: Console, part: RenderableType) -> None:
    if isinstance(part, str):
        console.print(printable(part), soft_wrap=True)
    else:
        console.print(part)


def show(parts: Iterable[RenderableType]) -> None:
    out = Console(markup=False, emoji=False, highlight=False)
    if not out.is_terminal:
        out.width = _LOG_WIDTH
    for part in parts:
        _print(out, part)


def redraw(parts: Iterable[RenderableType]) -> None:
    """On standard error: in place of the screen's content, or in a log below it."""
    _errors.clear()
    for part in parts:
        _print(_errors, part)


def bars() -> Progress:
    """Progress bars, each with a `note` beside it. A log file gets none."""
    return Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(20), TaskProgressColumn()),
        TextColumn("{task.fields[note]}", markup=False),
        console=_errors,
        transient=True,
        refresh_per_second=2,
        disable=not _errors.is_terminal,
    )


def duration(seconds: float | None) -> str:
    return "unknown" if seconds is None else str(datetime.timedelta(seconds=round(min(seconds, 1e12))))


def table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """A column for each key of the first row."""
    columns = [
        Column(printable(name), justify="right" if isinstance(value, int | float) else "left", overflow="fold")
        for name, value in rows[0].items()
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        result.add_row(*(values.text(row.get(name)) for name in rows[0]))
    return result
