"""The names of classes, labels and groups, as people write them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from nago.errors import ConfigError, show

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


def clean(text: str) -> str:
    """One spelling for all that look alike: in Unicode form, in their spaces, and in what cannot be seen."""
    return unicodedata.normalize("NFC", _SPACES.sub(" ", text.translate(_INVISIBLE)).strip())


def _spelling(name: str) -> str:
    """What two names share if they probably mean one thing. Single letters, as of an alphabet, differ by case."""
    name = clean(name)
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


def distinct(names: Iterable[object]) -> list[str]:
    """The names with each repeat numbered, as `crane (2)`, since outputs are told apart by name."""
    found = list(map(str, names))
    taken = set(found)
    counts = Counter[str]()
    for index, name in enumerate(found):
        counts[name] += 1
        if counts[name] > 1:
            while f"{name} ({counts[name]})" in taken:
                counts[name] += 1
            found[index] = f"{name} ({counts[name]})"
    return found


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
