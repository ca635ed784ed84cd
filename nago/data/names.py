"""Read the names of classes and of split folders as people write them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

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


def match_classes(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each of `names`, the one of `known` that it is: exactly, or else the only one but for Unicode form and case.

    A name without such a match is left out.
    """

    def spellings(name: str) -> Iterable[tuple[int, str]]:
        return enumerate([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFC", name.casefold())])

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


def split_role(name: str) -> tuple[str | None, str]:
    """The split that a folder's name speaks of, if just one, and its other words but for digits, "set" and the like.

    `seg_train` gives ("train", "seg"), and `TestImages2` gives ("test", "").
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub(f"{_FILLER}$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    roles = {_ROLE_OF[word] for word in words if word in _ROLE_OF}
    remainder = " ".join(word for word in words if word and word not in _ROLE_OF)
    return (roles.pop() if len(roles) == 1 else None), remainder
