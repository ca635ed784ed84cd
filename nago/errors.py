"""The errors that NAGO raises on purpose."""

import difflib
import importlib.util
import reprlib
from collections.abc import Iterable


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


def show(value: object) -> str:
    """Quote a user's value in a message, cut short however large or deep it is."""
    quoter = reprlib.Repr()
    quoter.maxlevel, quoter.maxstring, quoter.maxother = 2, 120, 120
    return quoter.repr(value)


def unknown(kind: str, name: object, known: Iterable[str], remedy: str = "") -> ConfigError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    nearest = difflib.get_close_matches(name[:100].lower(), names, n=1) if isinstance(name, str) else []
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names) or 'nothing'}."
    return ConfigError(f"Unknown {kind} {show(name)}. {hint} {remedy}".strip())


def need(module: str, purpose: str, extra: str) -> None:
    """Refuse to go on without an optional package."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"{purpose} needs NAGO's extra {extra!r}. Install that, or run: pip install {module}")
