"""A table of built-in and plugged-in things by name. Each kind of plug-in has one."""

import functools
import importlib.metadata
import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from nago.core import values
from nago.core.errors import PluginError, message_of, show

_Entry = TypeVar("_Entry")
_Class = TypeVar("_Class", bound=type)
REMEDY = "One of your own needs --plugin FILE, or nago.load_plugin."
REGISTRIES: list["Registry[Any]"] = []


@functools.cache
def _entry_points(group: str) -> dict[str, importlib.metadata.EntryPoint]:
    return {entry.name: entry for entry in importlib.metadata.entry_points(group=group)}


def subclass_fault(new: type, base: type) -> str | None:
    """The check of a registry whose classes implement the abstract class `base`."""
    if not issubclass(new, base):
        return f"must subclass nago.{base.__name__}."
    lacking = sorted(getattr(new, "__abstractmethods__", ()))
    return f"must define {', '.join(lacking)}." if lacking else None


def is_built_in(entry: object) -> bool:
    """Whether a class, or the class of a value, is NAGO's own."""
    return entry.__module__.startswith("nago.")


class Registry(Generic[_Entry]):
    """`entries` holds the `built_in` values and the registered classes. Packages offer more by entry points in `group`.

    `kind` names an entry in messages. `check` is given each class with its name, and returns what is wrong with it,
    as the rest of a sentence, or None. `reserved` is a pattern of the names that no class may take.
    """

    def __init__(
        self,
        kind: str,
        group: str,
        check: Callable[[type, str], str | None],
        built_in: Mapping[str, _Entry] | None = None,
        reserved: str = "none",
    ) -> None:
        self.kind = kind
        self.entries: dict[str, _Entry | type] = dict(built_in or {})
        self._group = group
        self._check = check
        self._reserved = reserved
        REGISTRIES.append(self)

    def register(self, name: str) -> Callable[[_Class], _Class]:
        """A class decorator. The same class may come again, from a notebook cell or a file that runs twice."""
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
            raise PluginError(f'Each {self.kind} needs a name such as "my_idea" in lower case, but got {show(name)}.')
        if re.fullmatch(self._reserved, name):
            raise PluginError(f"No {self.kind} may be called {name!r}, which has another meaning. Pick another name.")

        def register(new: _Class) -> _Class:
            label = f"{self.kind.capitalize()} {name!r} ({getattr(new, '__qualname__', show(new))})"
            taken = self.entries.get(name, new)
            if not isinstance(new, type):
                raise PluginError(f"{label} must be a class.")
            if taken is not new and is_built_in(taken):
                raise PluginError(f"{label}: that name is taken by a built-in {self.kind}. Pick another.")
            if isinstance(taken, type) and taken.__qualname__ != new.__qualname__:
                raise PluginError(f"{label}: that name is taken by {taken.__qualname__}. Pick another.")
            if fault := self._check(new, name):
                raise PluginError(f"{label} {fault}")
            self.entries[name] = new
            return new

        return register

    def names(self) -> list[str]:
        """The names of the entries, and those that installed packages offer."""
        return list({**self.entries, **_entry_points(self._group)})

    def plugged_in(self) -> list[str]:
        """The names of the users' own classes that have been loaded."""
        return list(self.custom())

    def custom(self) -> dict[str, Any]:
        """Those classes by name. Cloudpickle can take them to a worker, which adds them to its own `entries`."""
        return {name: entry for name, entry in self.entries.items() if not is_built_in(entry)}

    def resolve(self, name: object, kind: str | None = None) -> str:
        """The registered spelling of `name`. An installed plug-in is imported only when it is asked for."""
        if type(name) is str and name in self.entries:
            return name
        found = str(values.choice(kind or self.kind, name, self.names(), REMEDY))
        if found not in self.entries:
            self._load(_entry_points(self._group)[found])
        return found

    def get(self, name: object) -> _Entry | type:
        return self.entries[self.resolve(name)]

    def _load(self, entry: importlib.metadata.EntryPoint) -> None:
        try:
            loaded = entry.load()
        except Exception as error:
            reason = f"{type(error).__name__}: {message_of(error)}"
            raise PluginError(f"The plug-in {entry.name!r} ({entry.value}) failed to load: {reason}") from error
        if entry.name not in self.entries and isinstance(loaded, type):
            self.register(entry.name)(loaded)
        if entry.name not in self.entries:
            raise PluginError(f"The plug-in {entry.value} registers no {self.kind} called {entry.name!r}.")
