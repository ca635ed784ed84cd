"""Decimal commas and thousands separators, read only where the file shows which is which."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from nago.csv_files import Sheet
from nago.errors import show

_FORMATS = {
    ".": re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?"),
}
_PLAIN = {".": str.maketrans("", "", ","), ",": str.maketrans(",", ".", ".")}
_TYPESET = re.compile(r"[-\u2212]?(\d{1,3}([\u00a0\u202f]\d{3})+|\d+)([.,]\d+)?")
_UNSET = str.maketrans("\u2212", "-", "\u00a0\u202f")


def _marked(texts: Iterable[str]) -> dict[str, set[str]]:
    """Each number that holds a point or a comma, with the decimal marks under which it can be read."""
    found = (text for text in dict.fromkeys(texts) if "," in text or "." in text)
    marks = {text: {mark for mark, form in _FORMATS.items() if form.fullmatch(text.strip())} for text in found}
    return {text: fitting for text, fitting in marks.items() if fitting}


def _decimal_mark(sheet: Sheet, column: str, numbers: dict[str, set[str]], proven: set[str]) -> str | None:
    """The decimal mark of a column, given those that the file's columns prove. None leaves the column as it is."""
    fitting = set.intersection(*numbers.values())
    has_points = any("." in text for text in numbers)
    with_comma = [text for text in numbers if "," in text]
    if sheet.separator == "," and (not with_comma or ("." in proven and "." not in fitting and not has_points)):
        return None  # Beside decimal points, 3,3 is a list.
    if len(fitting) > 1 and proven:
        fitting &= proven
    if len(fitting) == 1:
        return fitting.pop()
    if not with_comma and not proven and sheet.separator != ";":
        return None
    text = (with_comma or list(numbers))[0]
    raise sheet.error(
        sheet.texts(column).tolist().index(text),
        f"{column} is {show(text)}, and the file does not show whether its decimal mark is a point or a comma. "
        "Write the column without thousands separators and with one decimal mark, as in 1300 or 1.3.",
    )


def _without_typography(sheet: Sheet) -> Sheet:
    """`sheet` without the true minus sign in its numbers, and without no-break spaces between thousands."""
    columns = [column for column in sheet.columns if not "".join(sheet.texts(column)).isascii()]
    cells = sheet.cells.copy() if columns else sheet.cells
    for column in columns:
        texts = sheet.texts(column)
        cells[:, sheet.columns[column]] = [x.translate(_UNSET) if _TYPESET.fullmatch(x) else x for x in texts]
    return replace(sheet, cells=cells)


def with_plain_numbers(sheet: Sheet, choices: Collection[str]) -> Sheet:
    """`sheet` with its numbers as Python writes them.

    In the columns `choices`, `64,128` may be a list. They change only among decimal commas, and if they hold a `0,5`.
    """
    sheet = _without_typography(sheet)
    if sheet.separator == "," and not any("," in "".join(sheet.texts(column)) for column in sheet.columns):
        return sheet
    marked = {column: numbers for column in sheet.columns if (numbers := _marked(sheet.texts(column)))}
    fitting = (set.intersection(*numbers.values()) for column, numbers in marked.items() if column not in choices)
    proven = {mark for marks in fitting if len(marks) == 1 for mark in marks}
    cells = sheet.cells.copy()
    for column, numbers in marked.items():
        if column in choices and not (proven == {","} and any(text.startswith("0,") for text in numbers)):
            continue
        if mark := _decimal_mark(sheet, column, numbers, proven):
            plain = {text: text.translate(_PLAIN[mark]) for text in numbers}
            cells[:, sheet.columns[column]] = [plain.get(text, text) for text in sheet.texts(column)]
    return replace(sheet, cells=cells)
