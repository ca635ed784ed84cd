"""Commands that can be pasted into a shell."""

import os
import shlex

from nago.errors import printable


def _quoted(word: str) -> str:
    """A word that a terminal must not get raw is spelled in bytes, as bash and zsh read them."""
    if printable(word) == word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def _flag_value(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def call(*words: object, **options: object) -> str:
    """A `nago` command. Options that are None are left out, and lists repeated."""
    listed = {key: value if isinstance(value, list) else [value] for key, value in options.items() if value is not None}
    flags = [(f"--{key.replace('_', '-')}", _flag_value(value)) for key, given in listed.items() for value in given]
    return " ".join(map(_quoted, ["nago", *map(str, words), *(word for flag in flags for word in flag)]))
