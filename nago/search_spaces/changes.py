"""A user's pins and ranges, applied to the keys of a named space."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nago import values
from nago.errors import ConfigError, show
from nago.generators import registry as models
from nago.generators.registry import Range
from nago.settings import SEARCHABLE


def pin(value: object) -> Range:
    return Range(choices=(value,))


def _changed(key: str, span: Range, value: object, is_pin: bool) -> Range:
    if key.endswith("_model"):
        names = [models.name_of(models.graph_model(name)) for name in values.items(value)]
        if not names or (is_pin and len(names) > 1):
            raise ConfigError(f"{key} is {show(value)}. Pin one graph model, or give several as a range.")
        return Range(choices=tuple(dict.fromkeys(names)))
    if is_pin:
        return pin(span.read(key, value))
    ends = re.split(r"\.\.|[,:]|(?<=\d)\s*-(?=\s*[\d.])", value) if isinstance(value, str) else values.items(value)
    if isinstance(value, Mapping) and value.keys() == {"low", "high"}:
        ends = [value["low"], value["high"]]
    read = [span.read(key, end) for end in ends]
    if span.choices and read:
        return Range(choices=tuple(dict.fromkeys(read)))
    if len(read) != 2 or read[0] > read[1] or (span.log and read[0] <= 0):
        rule = "LOW..HIGH, both above 0" if span.log else "LOW..HIGH"
        raise ConfigError(f"The range of {key} must be {rule}, such as {span}, but is {show(value)}.")
    return pin(read[0]) if read[0] == read[1] else replace(span, low=read[0], high=read[1])


def _recipe_range(name: str, value: object, is_pin: bool) -> Range:
    """A range of numbers that spans a factor of ten or more is searched on a logarithmic scale."""
    setting = SEARCHABLE[name]
    if is_pin or setting.type not in (int, float):
        return Range(choices=tuple(dict.fromkeys(setting.check(name, entry) for entry in values.items(value))))
    span = _changed(name, Range(0, 1, integer=setting.type is int), value, is_pin)
    return replace(span, log=0 < 10 * span.low <= span.high)


class Changes:
    """A user's pins and ranges. Each must find a key to apply to."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        pins, spans = (values.pairs(key, given.get(key) or {}) for key in ("pins", "ranges"))
        if both := pins.keys() & spans.keys():
            raise ConfigError(f"{min(both)} has both a pin and a range. Keep one.")
        self._changes = {key: (value, key in pins) for key, value in (pins | spans).items()}
        self._used: set[str] = set()
        self._keys: list[str] = []

    def apply(self, span: Range, *names: str) -> Range:
        """`span` as changed under the first of `names` that the user gave."""
        self._keys += names
        found = [key for name in names for key in self._changes if values.find(key, [name])]
        self._used.update(found)
        return _changed(names[0], span, *self._changes[found[0]]) if found else span

    def has(self, *names: str) -> bool:
        """Whether the user gave a pin or a range for one of `names`."""
        return any(values.find(key, names) for key in self._changes)

    def recipe_ranges(self) -> dict[str, Range]:
        """The settings of the recipe that the user has given a range or a pin."""
        spans = {}
        for key, (value, is_pin) in self._changes.items():
            if name := values.find(key, SEARCHABLE):
                self._used.add(key)
                spans[name] = _recipe_range(name, value, is_pin)
        self._keys += SEARCHABLE
        return spans

    def check_all_used(self, space: str) -> None:
        for key in self._changes.keys() - self._used:
            values.choice(f"key of {space}", key, dict.fromkeys(self._keys), "--dry-run lists the keys of a space.")
