"""A section's rows as HTML. Long text has a line of its own within its row, and on a phone each row is a card."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from nago import values
from nago.errors import printable
from nago.reporting.parts import Cell, Matrix, Section

MOST_ROWS = 200
_CODE = ("generator", "config", "in common", "last message", "configs", "recipe")
_COMMANDS = ("trained command", "command")
_SAID_ONCE = ("study", "run", "budget", "samples", "configs", "fit")
"""Columns that stand above a table of several rows, if all have one value."""
_MOST_NARROW_COLUMNS = 5
Row = Mapping[str, Any]


def escape(text: str) -> str:
    return html.escape(printable(text))


def command(text: str) -> str:
    return f'<code class="command">{escape(text)}</code>'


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


def _cell(entry: object, kind: str, heading: str) -> str:
    text = _text(entry)
    content = command(text) if kind == "long command" and text else escape(text)
    return f'<td class="{kind}" data-label="{escape(heading)}">{content}</td>'


def table(section: Section, names_its_subject: bool) -> str:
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

    head = "".join(f'<th class="{kinds[name]}">{escape(headings[name])}</th>' for name in short + long)
    body = []
    for index, row in enumerate(rows):
        anchor = f' id="{section.anchors[index]}"' if section.anchors else ""
        cells = "".join(_cell(row.get(name), kinds[name], headings[name]) for name in short + long)
        body.append(f"<tr{anchor}>{cells}</tr>\n")
    classes = ["lined"] * bool(long) + ["cards"] * (bool(long) or len(short) > _MOST_NARROW_COLUMNS)
    classes += ["facts"] * (len(rows) == 1 or section.key in ("studies", "runs"))
    said_once = ", ".join(f"{headings[name]} {_text(rows[0][name])}" for name in shared)
    parts = [f'<p class="aside">In every row: {escape(said_once)}.</p>'] if shared else []
    parts.append(
        f'<div class="table"><table class="{" ".join(classes)}" style="--columns: {len(short)}">'
        f"<thead><tr>{head}</tr></thead><tbody>{''.join(body)}</tbody></table></div>"
    )
    if len(rows) < len(section.rows):
        parts.append(f"<p>These are {len(rows)} of {len(section.rows):,} rows. --format csv writes all.</p>")
    return "".join(parts)


def matrix(found: Matrix) -> str:
    """Each cell is shaded by its share of the true class: blue where that is right, and orange elsewhere."""
    head = "".join(f'<th scope="col"><span>{escape(name)}</span></th>' for name in found.names)
    body = []
    for true, (name, counts, total) in enumerate(zip(found.names, found.counts, found.totals, strict=True)):
        cells = []
        for predicted, count in enumerate(counts):
            colour = "0, 114, 178" if predicted == true else "213, 94, 0"
            shade = 0.6 * (count / max(1, total)) ** 0.5
            zero = "" if count else ' class="zero"'
            cells.append(f'<td{zero} style="background: rgba({colour}, {shade:.3f})">{count:,}</td>')
        body.append(f'<tr><th scope="row">{escape(name)}</th>{"".join(cells)}</tr>\n')
    return (
        f'<figure><figcaption>{escape(found.title)}</figcaption><div class="table"><table class="matrix">'
        f'<thead><tr><td class="corner">predicted →<br>true ↓</td>{head}</tr></thead>'
        f"<tbody>{''.join(body)}</tbody></table></div></figure>"
    )
