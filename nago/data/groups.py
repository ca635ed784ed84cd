"""Groups of inputs, such as a patient's: read them, and ask about a column that looks like them."""

import re
from collections.abc import Mapping

import numpy as np

from nago import values
from nago.errors import ConfigError, printable, show
from nago.targets.cells import Cells, Named, Numbered, numbered, text_of
from nago.targets.names import FRACTION, WHOLE

NONE = "none"
"""The group_column of data that have no groups."""
_OF_GROUPS = re.compile(
    r"\b(id|group|patient|subject|subj|speaker|participant|person|user|writer|author|donor|animal|site|hospital|"
    r"session|video|clip|track|scene|study|case|lesion|slide|recording|pid)s?(id)?\b"
)
_MANY_NAMES = 10


def is_none(group_column: str | None) -> bool:
    return values.find(group_column, [NONE]) is not None


def read_groups(parts: Mapping[str, Cells], is_stored: bool) -> Numbered:
    """The group of each row of each split. One that lies in two splits is refused."""
    for cells in parts.values():
        if cells.grid.shape[1] > 1:
            raise ConfigError(f"{cells.source} has the shape {cells.values.shape}, and needs one entry for each input.")
    found = numbered({part: Named.one_a_row(cells) for part, cells in parts.items()}, is_stored)
    homes = np.full(len(found.names), "", object)
    for part, groups in found.indices.items():
        if (is_twice := homes[groups] != "").any():
            row = int(is_twice.argmax())
            fault = f"the group {show(found.names[groups[row]])} is in {part}, and also in {homes[groups[row]]}"
            raise ConfigError(printable(f"{parts[part].row(row)}: {fault}. Move it into one split."))
        homes[groups] = part
    return found


def refuse_unnamed(source: str, unused: Mapping[str, np.ndarray], labels: np.ndarray) -> None:
    """Refuse while one of the `unused` columns may hold groups, which a split by rows would tear apart.

    Its values repeat, and do not just restate the `labels`. Either its name says so, or they are many names.
    """
    for name, column in unused.items():
        texts = np.array([str(text_of(cell)) for cell in column.tolist()], object)
        filled = texts != ""
        names, places = np.unique(texts[filled], return_inverse=True)
        if not 1 < len(names) < filled.sum():
            continue
        classes = np.unique(labels[filled], axis=0, return_inverse=True)[1].ravel()
        restates = len(np.unique(places * (classes.max() + 1) + classes)) == len(names) <= classes.max() + 1
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
        are_names = not any(WHOLE.fullmatch(text) or FRACTION.fullmatch(text) for text in names)
        is_by_name = bool(_OF_GROUPS.search(words))
        if (is_by_name and (not restates or labels.dtype.kind == "f")) or (
            are_names and not restates and _MANY_NAMES <= len(names) <= filled.sum() / 2
        ):
            raise ConfigError(
                printable(f"In {source}, {show(name)} has {len(names):,} values that repeat, so it may name groups, ")
                + f"such as patients. To keep each group in one split, give --group-column {show(name)}. If the rows "
                f"are independent, give --group-column {NONE}."
            )
