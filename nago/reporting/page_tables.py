"""Lay out a section's rows. Long text has a line of its own within its row, and on a phone each row is a card."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nago import values
from nago.reporting.parts import Cell, Section

MOST_ROWS = 200
_CODE = ("generator", "config", "in common", "last message", "configs", "recipe")
_COMMANDS = ("trained command", "command")
_SAID_ONCE = ("study", "run", "budget", "samples", "configs", "fit")
"""Columns that stand above a table of several rows, if all have one value."""
_MOST_NARROW_COLUMNS = 5
Row = Mapping[str, Any]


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
