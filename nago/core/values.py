"""Read settings as users type them, and write values and commands back as text.

Flags, YAML and keyword arguments all pass through the same checks here.
"""

import errno
import math
import numbers
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from nago.core.errors import ConfigError, printable, show, unknown

MAX_SEED = 2**64 - 1
_NUMBER = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*([kmgb]?)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3}){2,}")  # With one comma, 1,500 could also mean 1.5.
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}


def _exact(name: str, value: object) -> Decimal:
    if isinstance(value, str):
        text = value.strip()
        if match := _NUMBER.fullmatch(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text):
            return Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2].lower()]
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return Decimal(int(value))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return Decimal(float(value))
    raise ConfigError(f"{name} must be a number such as 12, 0.5, 4e6 or 4M, but is {show(value)}.")


def _within(name: str, value: object, low: float, high: float) -> Decimal:
    exact = _exact(name, value)
    if not low <= float(exact) <= high or not math.isfinite(exact):
        rule = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        raise ConfigError(f"{name} must be {rule}, but is {show(value)}.")
    return exact


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number from `low` to `high`. Text may read `0.5`, `4e6`, `4_000_000` or `4M`."""
    return float(_within(name, value, low, high))


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    """Like `number`, and whole."""
    exact = _within(name, value, low, high)
    if exact != int(exact):
        raise ConfigError(f"{name} must be a whole number, but is {show(value)}.")
    return int(exact)


def positive(name: str, value: object, high: float = math.inf) -> float:
    """Like `number`, and above zero."""
    result = number(name, value, 0, high)
    if result == 0:
        raise ConfigError(f"{name} must be above 0, but is {show(value)}.")
    return result


def rate(name: str, value: object) -> float:
    """A number from 0 up to, but not including, 1."""
    result = number(name, value, 0, 1)
    if result == 1:
        raise ConfigError(f"{name} must be below 1, but is {show(value)}.")
    return result


def seconds(name: str, value: object) -> float:
    """A length of time above zero: seconds, or text such as `90s`, `30min`, `1.5h`, `2d` or `1:30:00`."""
    text = str(value).strip().lower()
    if match := re.fullmatch(r"(\d{1,6}):(\d\d):(\d\d)", text):
        return positive(name, 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3]))
    if match := re.fullmatch(r"([\d.]+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)", text):
        return positive(name, match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[match[2][0]]
    return positive(name, value)


def seed(value: object) -> int:
    return integer("seed", value, 0, MAX_SEED)


def boolean(name: str, value: object) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int) else ""
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigError(f"{name} must be true or false, but is {show(value)}.")
    return word in ("true", "yes", "on", "1")


def path(name: str, value: object) -> Path:
    """An absolute path, so that it means the same place after the working folder has changed."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ConfigError(f"{name} must be a path, but is {show(value)}.")
    found = Path(os.path.expanduser(value)).absolute()
    try:
        found.stat()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise ConfigError(f"{name} is {show(str(value))}, which cannot be opened: {error.strerror}.") from error
    return found


def as_typed(found: Path, given: str | os.PathLike[str]) -> Path:
    """For showing `found` back to a user: relative to the working folder, if the path that it came from was."""
    is_relative = not os.path.isabs(os.path.expanduser(given))
    return found.relative_to(Path.cwd()) if is_relative and found.is_relative_to(Path.cwd()) else found


def find(value: object, names: Iterable[str]) -> str | None:
    """The name that `value` spells, whatever its case, spaces, hyphens and underscores."""

    def fold(text: str) -> str:
        return re.sub(r"[-_\s]", "", text).lower()

    known = list(names)
    if not isinstance(value, str):
        return None
    return value if value in known else next((name for name in known if fold(name) == fold(value)), None)


def choice(kind: str, value: object, names: Iterable[str], remedy: str = "") -> str:
    """Like `find`, but an unknown name is an error."""
    known = list(names)
    if (name := find(value, known)) is None:
        raise unknown(kind, value, known, remedy)
    return name


def items(value: object, separators: str = ",") -> list[Any]:
    """A list from a sequence, from text such as `a, b`, or from a single value."""
    if isinstance(value, str):
        return [part.strip() for part in re.split(f"[{separators}]", value) if part.strip()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]


_NEXT_PAIR = re.compile(r",(?=[^,=]*=)")
"""A comma separates two entries only where a `key=` follows it, so that a value may be a list."""


def pairs(name: str, value: object) -> dict[str, Any]:
    """A dict from a mapping, from text such as `a=1,b=2`, or from a list of such texts or of pairs."""
    if isinstance(value, Mapping):
        return {str(key): entry for key, entry in value.items()}
    result: dict[str, Any] = {}
    for entry in _NEXT_PAIR.split(value) if isinstance(value, str) else items(value):
        if isinstance(entry, str) and "=" in entry and not _NEXT_PAIR.search(entry):
            key, _, text = entry.partition("=")
            found: dict[str, Any] = {key.strip(): text.strip()}
        elif isinstance(entry, tuple) and len(entry) == 2:
            found = {str(entry[0]): entry[1]}
        elif isinstance(entry, Mapping) or (isinstance(entry, str) and "=" in entry and entry != value):
            found = pairs(name, entry)
        else:
            raise ConfigError(f"{name} takes entries of the form key=value, but got {show(entry)}.")
        if twice := found.keys() & result.keys():
            raise ConfigError(f"{name} gives {min(twice)} twice. Keep one.")
        result |= found
    return result


def keywords(kind: str, given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """`given` with each key spelled as in `names`. An unknown or repeated key is an error."""
    known = list(names)
    result: dict[str, Any] = {}
    for key, value in given.items():
        name = choice(kind, key, known)
        if name in result:
            raise ConfigError(f"The {kind} {name} is given twice. Keep one.")
        result[name] = value
    return result


def text(value: object) -> str:
    """A value for people to read, with four digits."""
    if isinstance(value, Mapping):
        return " ".join(f"{printable(key)}={text(entry)}" for key, entry in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(text, value))
    if type(value) is int:
        return f"{value:,}" if abs(value) < 10**15 else f"{Decimal(value):.4g}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return "" if value is None else printable(value)


def settle(frozen: object, **fields: object) -> None:
    """Store checked values on a frozen dataclass, from its `__post_init__`."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def _quoted(word: str) -> str:
    """A word that a terminal must not get raw is spelled in bytes, as bash and zsh read them."""
    if printable(word) == word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def _flag_value(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def command_line(*words: object, **options: object) -> str:
    """A `nago` command. Options that are None are left out, and lists repeated."""
    listed = {key: value if isinstance(value, list) else [value] for key, value in options.items() if value is not None}
    flags = [(f"--{key.replace('_', '-')}", _flag_value(value)) for key, given in listed.items() for value in given]
    return shell_line("nago", *words, *(word for flag in flags for word in flag))


def shell_line(*words: object) -> str:
    return " ".join(_quoted(str(word)) for word in words)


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
