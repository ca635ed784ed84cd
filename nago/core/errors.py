"""The errors that NAGO raises on purpose, and how its messages show users' text."""

import difflib
import importlib.util
import logging
import os
import re
import reprlib
import sys
from collections.abc import Iterable, Sequence

_LONGEST_LIST, _NEAREST = 320, 5
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
NAMED = 20
"""How many files or classes a message names."""


class NagoError(Exception):
    """A fault whose message is meant for the user."""


class ConfigError(NagoError, ValueError):
    """A setting or a file cannot be used. The command line exits with status 2."""


class PluginError(ConfigError):
    """A plug-in cannot be loaded, or its graph model gave something unusable."""


class TrainingError(NagoError, RuntimeError):
    """A training run diverged or did not fit into memory."""


class SearchError(NagoError, RuntimeError):
    """A search cannot go on, or has no result to give."""


def printable(text: object) -> str:
    """`text` with its control characters and undecodable bytes as escapes. Line breaks stay."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def show(value: object) -> str:
    """Quote a user's value in a message, cut short however large or deep it is."""
    quoter = reprlib.Repr()
    quoter.maxlevel = 2
    quoter.maxstring = quoter.maxother = 120
    try:
        return printable(quoter.repr(value))
    except ValueError:  # Python refuses to write a whole number of over 4,300 digits.
        return "a huge number"


def message_of(error: object) -> str:
    """The text of a user's exception, even if its `__str__` raises."""
    try:
        return printable(error)
    except Exception:
        return "(its message cannot be shown)"


def says_out_of_memory(message: str) -> bool:
    """Whether PyTorch's error says so. cuDNN finds no engine or algorithm when none has room for its workspace."""
    signs = ("out of memory", "DefaultCPUAllocator", "std::bad_alloc", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return any(sign in message for sign in (*signs, "unable to find an engine", "Unable to find a valid cuDNN"))


def _near_miss(name: str, known: list[str]) -> str | None:
    """The known name that differs by a slip of the fingers: case, swapped letters, or about one letter in five."""
    folded = {other.lower(): other for other in known}
    name = name[:100].lower()
    for near in difflib.get_close_matches(name, folded, n=3, cutoff=0.65):
        if difflib.SequenceMatcher(None, name, near).ratio() >= 0.8 or sorted(near) == sorted(name):
            return folded[near]
    return None


def unknown(kind: str, name: object, known: Iterable[str], remedy: str = "") -> ConfigError:
    """The error for a name that is not among `known`. It points out a near miss, and lists them or the nearest few."""
    names = list(known)
    near = _near_miss(name, names) if isinstance(name, str) else None
    hint = f"Did you mean {near!r}? " if near else ""
    choices = f"Choose from: {', '.join(names) or 'nothing'}"
    if len(choices) > _LONGEST_LIST:
        typed = name[:100] if isinstance(name, str) else ""
        nearest = (one[:100] for one in difflib.get_close_matches(typed, names, _NEAREST, cutoff=0))
        choices = f"The nearest of {len(names):,} are: {', '.join(nearest)}"
    return ConfigError(f"Unknown {kind} {show(name)}. {hint}{printable(choices)}. {remedy}".strip())


def announce(lines: Iterable[str]) -> None:
    """Tell the user what a run has understood: in the log, or on standard error if no logging is set up."""
    log = logging.getLogger("nago")
    for line in map(printable, lines):
        if log.hasHandlers():
            log.info("%s", line)
        elif os.environ.get("RANK", "0") == "0":
            print(line, file=sys.stderr)


def need(module: str, purpose: str, extra: str) -> None:
    """Refuse to go on without an optional package."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"{purpose} needs NAGO's extra {extra!r}. Install that, or run: pip install {module}")


def listed(names: Sequence[object]) -> str:
    """The first names, safe to print, and how many more there are."""
    more = f", and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return printable(", ".join(map(str, names[:NAMED]))).replace("\n", "\\n") + more
