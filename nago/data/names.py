"""Read the names of split folders as people write them, and list names in messages."""

import re
from collections.abc import Sequence

from nago.errors import printable

NAMED = 20
"""How many files or classes a message names."""
ROLES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "val": ("val", "valid", "validation", "eval", "evaluation", "dev"),
}
_ROLE_OF = {word: role for role, words in ROLES.items() for word in words}
_FILLER = "(?:(?:set|data|dataset|image|img|photo|picture|pic|file|folder|dir|split|sample)s?)"


def listed(names: Sequence[object]) -> str:
    """The first names, safe to print, and how many more there are."""
    more = f", and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return printable(", ".join(map(str, names[:NAMED]))).replace("\n", "\\n") + more


def split_role(name: str) -> tuple[str | None, str]:
    """The split that a folder's name speaks of, if just one, and its other words but for digits, "set" and the like.

    `seg_train` gives ("train", "seg"), and `TestImages2` gives ("test", "").
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub(f"{_FILLER}$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    roles = {_ROLE_OF[word] for word in words if word in _ROLE_OF}
    remainder = " ".join(word for word in words if word and word not in _ROLE_OF)
    return (roles.pop() if len(roles) == 1 else None), remainder
