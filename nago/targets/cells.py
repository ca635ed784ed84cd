"""The targets of one split as a format found them: the names, lists and numbers that people write in cells."""

import ast
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nago.core.errors import ConfigError, printable, show

WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?")
FRACTION = re.compile(r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?")
MISSING = re.compile(r"|NA|(?i:nan|#?n/a|<na>|null|#[a-z/0]+[!?])")
"""Empty cells as programs write them, and a spreadsheet's errors, such as #REF!."""
_MISSING_NUMBER = re.compile(r"na|none|[-.?]+", re.IGNORECASE)
"""Among words these may be names."""
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_SPACES = re.compile(r"[^\S\x00-\x1f]+")
Fault = Callable[[str, str], ConfigError]
"""From a name, and the rest of a sentence about it, to an error that says where the name stands."""
SEPARATORS = re.compile(r"[;|,]")
_CONTROL = re.compile(r"[\x00-\x1f]")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)
MARKS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
"""How a cell says whether a label is present."""


def clean(text: str) -> str:
    """One spelling for all that look alike: in Unicode form, in their spaces, and in what cannot be seen."""
    return unicodedata.normalize("NFC", _SPACES.sub(" ", text.translate(_INVISIBLE)).strip())


def _spelling(name: str) -> str:
    """What two names share if they probably mean one thing. Single letters, as of an alphabet, differ by case."""
    name = unicodedata.normalize("NFKC", clean(name))
    if whole := WHOLE.fullmatch(name):
        return str(int(whole[1]))
    return name.casefold() if len(name) > 1 else name


def check_names(names: Sequence[str], fault: Fault) -> None:
    """Refuse a name that marks a missing value, and one that is another's but for its spelling."""
    words = [name for name in names if not WHOLE.fullmatch(name)]
    seen: dict[str, str] = {}
    for name in names:
        if MISSING.fullmatch(name) or (words == [name] and _MISSING_NUMBER.fullmatch(name)):
            raise fault(name, ", which marks a missing value. Fill it in or remove it; if it is a name, pick another.")
        if (other := seen.setdefault(_spelling(name), name)) != name:
            raise fault(name, f", and elsewhere {show(other)}. Spell them alike, or clearly apart.")


def match_classes(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each of `names`, the one of `known` that it is: exactly, or else the only one but for Unicode form and case.

    A name without such a match is left out.
    """

    def spellings(name: str) -> Iterable[tuple[int, str]]:
        return enumerate([name, clean(name), clean(name.casefold())])

    index = defaultdict(list)
    for name in dict.fromkeys(known):
        for spelling in spellings(name):
            index[spelling].append(name)
    matches: dict[str, str] = {}
    for name in names:
        for spelling in spellings(name):
            if len(index[spelling]) == 1:
                matches.setdefault(name, index[spelling][0])
    return matches


@dataclass(frozen=True)
class Cells:
    """`values` is (rows,) or (rows, columns). It holds numbers, text, or tuples of text where a cell is a list.

    `source` is the array's name or the file's, and `row` says where a row of it is. A table's `columns` have names.
    Whole numbers index the `vocabulary`, if there is one. Text may spell numbers of a lower `precision` than float64.
    """

    values: np.ndarray
    source: str
    row: Callable[[int], str]
    columns: Sequence[str] = ()
    vocabulary: Sequence[str] = ()
    precision: type = np.float64

    @classmethod
    def of_array(cls, name: str, values: np.ndarray, count: int, vocabulary: Sequence[str] = ()) -> Self:
        if values.ndim not in (1, 2) or len(values) != count or not values.size:
            raise ConfigError(f"{name} has the shape {values.shape}, and needs one row for each of {count} inputs.")
        if values.dtype.kind not in "biufUSO":
            raise ConfigError(f"{name} must hold text or numbers, and not {values.dtype}.")
        return cls(values, name, lambda row: f"{name}[{row}]", vocabulary=vocabulary)

    @property
    def grid(self) -> np.ndarray:
        """(rows, columns)."""
        return self.values.reshape(len(self.values), -1)

    @property
    def are_numbers(self) -> bool:
        return self.values.dtype.kind in "biuf"

    def error(self, row: int, value: object, fault: str, column: int = 0) -> ConfigError:
        """`fault` is the rest of a sentence that has named the place and the value."""
        place = (
            f"{self.row(row)}: {self.columns[min(column, len(self.columns) - 1)]}" if self.columns else self.row(row)
        )
        return ConfigError(printable(f"{place} is {show(value)}{fault}"))

    def distinct(self, column: int = 0) -> tuple[np.ndarray, list[Any]]:
        """For each row the index of its cell among those that occur, and those as text or as tuples of text."""
        cells = self.grid[:, column]
        if cells.dtype.kind != "O":
            found, indices = np.unique(cells, return_inverse=True)
            return indices, list(map(text_of, (found.astype(int) if found.dtype == bool else found).tolist()))
        places: dict[Any, int] = {}
        indices = np.fromiter((places.setdefault(text_of(cell), len(places)) for cell in cells), np.int64, len(cells))
        return indices, list(places)

    def as_vectors(self) -> Self | None:
        """With a column for each entry, if all cells are lists of as many numbers, such as [0, 1, 1]."""
        if self.are_numbers or self.grid.shape[1] > 1 or not _vector(text_of(self.grid[0, 0])):
            return None
        indices, cells = self.distinct()
        vectors = list(map(_vector, cells))
        if any(len(vector) != len(vectors[0]) for vector in vectors):
            return None
        return replace(self, values=np.array(vectors)[indices])


def text_of(cell: Any) -> Any:
    """Text, or for a list a tuple of text."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, tuple | list | np.ndarray):
        return tuple(str(text_of(entry)) for entry in cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    if isinstance(cell, float | np.floating) and float(cell).is_integer() and abs(float(cell)) < 1e18:
        return str(int(cell))
    return "" if cell is None else str(cell)


def listed_in(cell: str | tuple[str, ...]) -> list[str] | None:
    """The entries of a list, also as Python, NumPy or JSON prints one. None if the cell is plain text."""
    if isinstance(cell, tuple):
        return list(cell)
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return None
    inner = cell[1:-1].strip()
    if inner.startswith(("'", '"')) and not _QUOTED.sub("", inner).strip(", \n"):
        return [_unquoted(entry).strip() for entry in _QUOTED.findall(inner)]
    words = inner.split()
    parts = words if all(map(_NUMBER.fullmatch, words)) else SEPARATORS.split(inner)
    return [part.strip() for part in parts if part.strip()]


def _unquoted(entry: str) -> str:
    try:
        return str(ast.literal_eval(entry)) if "\\" in entry else entry[1:-1]
    except (SyntaxError, ValueError):
        return entry[1:-1]


def _vector(cell: str | tuple[str, ...]) -> list[float]:
    """Nothing, unless it lists two or more numbers. Without brackets, only 0 and 1 make a list."""
    if (entries := listed_in(cell)) is None:
        entries = re.split(r"\s*[;|,\s]\s*", str(cell))
        entries = entries if set(entries) <= {"0", "1"} else []
    if len(entries) < 2 or not all(map(_NUMBER.fullmatch, entries)):
        return []
    return [float(MARKS.get(entry.lower(), entry)) for entry in entries]


@dataclass(frozen=True)
class Named:
    """The names in one split: `names[indices[i]]` stands in row `rows[i]` of `cells`."""

    cells: Cells
    rows: np.ndarray
    indices: np.ndarray
    names: Sequence[str]

    @classmethod
    def one_a_row(cls, cells: Cells) -> Self:
        indices, names = cells.distinct()
        named = cls(cells, np.arange(len(indices)), indices, names)
        if lists := [name for name in names if isinstance(name, tuple)]:
            raise named.error(lists[0], ", a list. For several labels, give --target labels.")
        return named

    def error(self, name: Any, fault: str) -> ConfigError:
        row = self.rows[np.argmax(self.indices == self.names.index(name))]
        return self.cells.error(int(row), list(name) if isinstance(name, tuple) else name, fault)


@dataclass(frozen=True)
class Numbered:
    """The `names` of all splits in their order, and for each entry of each split's `Named` its index among those."""

    parts: Mapping[str, Named]
    indices: dict[str, np.ndarray]
    names: list[str]

    def error(self, name: str, fault: str) -> ConfigError:
        """It names the first row that holds `name`."""
        for part, indices in self.indices.items():
            if (holds := indices == self.names.index(name)).any():
                named = self.parts[part]
                return named.cells.error(int(named.rows[holds.argmax()]), name, fault)
        raise LookupError(name)

    def fractions(self) -> Iterator[str]:
        """Those of the names that have one, if all are numbers."""
        if all(FRACTION.fullmatch(name) or WHOLE.fullmatch(name) or _NUMBER.fullmatch(name) for name in self.names):
            yield from (name for name in self.names if not WHOLE.fullmatch(name) and name.lower() not in MARKS)


def numbered(parts: Mapping[str, Named], is_stored: bool) -> Numbered:
    """Give the names of all splits one spelling and one order, and check them. Stored work keeps them as they are.

    Whole numbers in a table, or in an array of numbers, are ordered by their value.
    """
    spelled = {name: name if is_stored else clean(name) for named in parts.values() for name in named.names}
    first = next(iter(parts.values())).cells
    are_whole = all(map(WHOLE.fullmatch, spelled.values()))
    if are_whole:
        spelled = {name: WHOLE.sub(r"\1", spelling) for name, spelling in spelled.items()}
    names = sorted(set(spelled.values()))
    if are_whole and (first.columns or first.vocabulary or not isinstance(first.grid[0, 0], str | bytes)):
        names.sort(key=int)
    places = {name: index for index, name in enumerate(names)}
    indices = {
        part: np.array([places[spelled[name]] for name in named.names], np.int64)[named.indices]
        for part, named in parts.items()
    }
    found = Numbered(parts, indices, names)
    if not is_stored:
        check_names(names, found.error)
        for name in filter(_CONTROL.search, names):
            raise found.error(name, ". Remove its line breaks and control characters.")
    return _in_vocabulary(found, first) if first.vocabulary else found


def _in_vocabulary(found: Numbered, cells: Cells) -> Numbered:
    """With the names that whole numbers stand for. A table has only those that occur in it."""
    vocabulary = cells.vocabulary
    for name in found.names:
        if not WHOLE.fullmatch(name) or not 0 <= int(name) < len(vocabulary):
            raise found.error(name, f", which names no class: there are {len(vocabulary):,}. Fill it in, or remove it.")
    numbers = np.array(list(map(int, found.names)), np.int64)
    if cells.columns:
        return replace(found, names=[vocabulary[number] for number in numbers])
    return Numbered(found.parts, {part: numbers[indices] for part, indices in found.indices.items()}, list(vocabulary))
