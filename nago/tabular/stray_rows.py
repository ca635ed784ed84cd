"""Refuse the rows that people add for other people: totals, means and notes."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from nago.csv_files import Sheet
from nago.errors import show
from nago.tabular.rows import Row

_SUMMARY = re.compile(
    r"(?P<total>(.* |sub-?)?totals?( .*)?|summe|gesamt\w*)|sum|mean|average|avg|median|overall|min|max", re.IGNORECASE
)
_FEWEST_FOR_PROOF = 4


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _adds_up(rows: Mapping[int, Row], index: int, keys: Sequence[str]) -> bool:
    """Whether each figure of a row is the sum or the mean of the other rows', as far as it is written out."""
    figures = {name: value for name, value in rows[index].items() if name not in keys and _is_number(value)}
    for name, figure in figures.items():
        others = [float(row[name]) for place, row in rows.items() if place != index and _is_number(row[name])]
        if len(others) < 2:
            return False
        if not any(math.isclose(figure, sum(others) / count, rel_tol=1e-3) for count in (1, len(others))):
            return False
    return bool(figures)


def _summary_label(rows: Mapping[int, Row], column: str, keys: Sequence[str]) -> int | None:
    """The row that `column` labels as a summary. The word alone is no proof, since `sum` may be a choice."""
    cells = {index: row[column] for index, row in rows.items()}
    counts = Counter(cells.values())
    labels = {
        text: found for text in counts if isinstance(text, str) and (found := _SUMMARY.fullmatch(text.strip(":")))
    }
    has_capitals = any(str(text)[0].isupper() for text in counts if text is not None and text not in labels)
    capitalised = [text for text in labels if text[0].isupper()]
    for index, text in cells.items():
        if text not in labels or (counts[text] > 1 and not text.lower().startswith("sub")):
            continue
        is_total = bool(labels[text]["total"])
        stands_out = text in capitalised and not has_capitals and len(labels) < len(counts)
        lacks_key = any(rows[index][key] is None for key in keys)
        signs = is_total + stands_out + lacks_key
        if signs > 1 or ((signs or len(rows) > _FEWEST_FOR_PROOF) and _adds_up(rows, index, keys)):
            return index
    return None


def _is_remark(rows: Mapping[int, Row], index: int, keys: Sequence[str]) -> bool:
    """Whether a row is a note, a row of units, or a total without a label."""
    filled = [value for value in rows[index].values() if value is not None]
    if all(rows[index][key] is None for key in keys):
        return not any(map(_is_number, filled)) or _adds_up(rows, index, keys)
    return len(filled) == 1 and bool(re.match(r"#|\S+: |\S+ \S+ \S", str(filled[0])))


def refuse_stray_rows(sheet: Sheet, rows: Mapping[int, Row], keys: Sequence[str]) -> None:
    """Raise for a row that would pass for a config, but looks like none. `rows` are keyed by their place in `sheet`."""
    labelled = (_summary_label(rows, column, keys) for column in dict.fromkeys([next(iter(sheet.columns)), *keys]))
    remarks = (index for index in (min(rows), max(rows)) if _is_remark(rows, index, keys))
    if strays := [index for index in (*labelled, *remarks) if index is not None]:
        text = next(text for text in sheet.cells[strays[0]] if text.strip())
        raise sheet.error(
            strays[0],
            f"the row that starts with {show(text)} looks like a total or a note. "
            "Delete it, or leave it out with where=. If it is a config, give it another name.",
        )
