"""How a setting is declared and checked, and what follows from its declaration.

A setting is a field of a frozen dataclass, its group. Flags, YAML keys, help texts, signatures and the reference page
all come from those fields.
"""

import inspect
import math
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from nago.core import values
from nago.core.errors import ConfigError

Check = Callable[[str, Any], Any]
"""From a setting's name and a user's value, which may be text, to the checked value. It accepts its own results."""
SWITCH = "switch"
PYTHON_ONLY = "python only"
_OF_OTHER_TUNERS = {"mode": "directions", "metric": "objectives", "num_samples": "trials", "lr": "learning_rate"}
_Function = TypeVar("_Function", bound=Callable[..., Any])
MAX_EPOCHS = 1_000_000


@dataclass(frozen=True)
class Setting:
    """One setting. `metavar` names what follows its flag, or is SWITCH or PYTHON_ONLY."""

    check: Check
    metavar: str
    help: str
    singular: str | None = None
    """The name of its flag, where that is the singular of its own."""
    repeats: bool = False
    may_change: bool = False
    """Whether a study or a run resumes with another value."""
    name: str = ""
    type: Any = None
    default: Any = None
    group: str = ""

    @property
    def flag(self) -> str:
        return "--" + (self.singular or self.name).replace("_", "-")

    @property
    def description(self) -> str:
        """The help text with the default, unless that depends on other settings."""
        if self.default in (None, ()):
            return self.help
        default = ("no", "yes")[self.default] if isinstance(self.default, bool) else values.text(self.default)
        return f"{self.help} Default: {default}."


def setting(check: Check, metavar: str, help: str, default: Any = None, **options: Any) -> Any:
    """Declare a field of a `Group`. `options` are further fields of `Setting`."""
    return field(default=default, metadata={"setting": Setting(check, metavar, help, **options)})


def unchecked(name: str, value: Any) -> Any:
    """The check of a setting that only the code which uses it can judge."""
    return value


@dataclass(frozen=True)
class Group:
    """Settings that belong together. An instance holds checked values."""

    title: ClassVar[str]

    def __post_init__(self) -> None:
        values.settle(self, **self.checked(vars(self)))

    @classmethod
    def settings(cls, *names: str) -> list[Setting]:
        """The declarations of `names`, by default of all."""
        return [
            replace(
                spec.metadata["setting"],
                name=spec.name,
                type=spec.type,
                default=None if spec.default is MISSING else spec.default,
                group=cls.title,
            )
            for spec in fields(cls)
            if spec.name in names or not names
        ]

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """This group's settings among `given`, each checked. None counts as not given."""
        return {
            spec.name: spec.metadata["setting"].check(spec.name, given[spec.name])
            for spec in fields(cls)
            if given.get(spec.name) is not None
        }

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """The group with the values in `given`, and its defaults for the others."""
        return cls(**cls.checked(given))

    def given(self) -> dict[str, Any]:
        """Its settings that are not at their defaults."""
        found = ((spec.name, getattr(self, spec.name), spec.default) for spec in fields(self))
        return {
            name: value for name, value, default in found if value is not None and (default is None or value != default)
        }


@dataclass(frozen=True)
class Options:
    """Checked groups as one value. A field with `settings` in its metadata maps those that are set to their values."""

    typed_output: Any = field(default=None, kw_only=True)
    """The setting `output` as the user wrote it."""

    def changed(self, named: Mapping[str, Any]) -> Self:
        """With these settings on top, which have their own names. Each is checked."""
        changes = {"typed_output": named.get("output", self.typed_output)}
        for spec in fields(self):
            if isinstance(own := getattr(self, spec.name), Group):
                changes[spec.name] = replace(own, **own.checked(named))
            elif declared := spec.metadata.get("settings"):
                checked = {name: declared[name].check(name, x) for name, x in named.items() if name in declared}
                changes[spec.name] = {**own, **checked}
        return replace(self, **changes)


class Schema:
    """All the settings of one function and its command. `kind` is what messages call one of them."""

    def __init__(self, kind: str, *parts: Iterable[Setting], without: Iterable[str] = ()) -> None:
        self.kind = kind
        self.settings = {one.name: one for part in parts for one in part if one.name not in without}

    def named(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` under the settings' own names, less its Nones. A flag's singular name stands for the plural."""
        plurals = {one.singular: name for name, one in self.settings.items() if one.singular}
        for word in given.keys() & _OF_OTHER_TUNERS.keys() - self.settings.keys():
            if _OF_OTHER_TUNERS[word] in self.settings:
                raise ConfigError(f"Unknown {self.kind} {word!r}. Did you mean {_OF_OTHER_TUNERS[word]!r}?")
        named = values.keywords(self.kind, given, [*self.settings, *plurals])
        for singular, plural in plurals.items():
            if singular in named and plural in named:
                raise ConfigError(f"{singular} and {plural} are one setting. Keep one.")
        return {plurals.get(key, key): value for key, value in named.items() if value is not None}

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Like `named`, with each value checked."""
        return {name: self.settings[name].check(name, value) for name, value in self.named(given).items()}

    def document(self, function: _Function) -> _Function:
        """Spell out the `**settings` of `function` in its signature and its docstring, for `help()` and notebooks."""
        signature = inspect.signature(function)
        own = {name: spec for name, spec in signature.parameters.items() if spec.kind is not spec.VAR_KEYWORD}
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=one.default, annotation=one.type)
            for name, one in self.settings.items()
            if name not in own
        ]
        function.__signature__ = signature.replace(parameters=[*own.values(), *keywords])  # type: ignore[attr-defined]
        lines = [inspect.getdoc(function) or ""]
        for group in dict.fromkeys(one.group for one in self.settings.values()):
            lines.append(f"\n{group}:")
            for one in self.settings.values():
                if one.group == group:
                    lines.append(textwrap.indent(textwrap.fill(f"{one.name}: {one.description}", 110), "    "))
        function.__doc__ = "\n".join(lines)
        return function


def whole(low: int, high: float = math.inf) -> Check:
    return partial(values.integer, low=low, high=high)


def one_of(names: Iterable[str]) -> Check:
    return partial(values.choice, names=names)


def or_none(check: Check) -> Check:
    """For a limit, which "none" lifts. It is then infinite."""
    return lambda name, value: math.inf if value == math.inf or values.find(value, ["none"]) else check(name, value)


def entry_list(name: str, value: object) -> tuple[Any, ...]:
    """One entry or several. Text is not split at commas, since a path or a line of shell may hold them."""
    return (value,) if isinstance(value, str | os.PathLike) else tuple(values.items(value))


def name_list(name: str, value: object) -> tuple[Any, ...]:
    """One entry or several, each of which may be text with commas."""
    return tuple(part for entry in values.items(value) for part in values.items(entry))


def key_values(name: str, value: object) -> dict[str, Any]:
    return values.pairs(name, value or {})


epoch_count = whole(1, MAX_EPOCHS)


non_negative = partial(values.number, low=0)
