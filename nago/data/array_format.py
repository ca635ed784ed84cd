"""Formats whose files hold arrays by name, such as x_train and y_train."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nago import values
from nago.data import array_inputs, groups
from nago.data.arrays import PARTS, Arrays
from nago.data.dataset import Dataset
from nago.data.formats import Format, Loader
from nago.data.layouts import Reading, only_split
from nago.data.listing import BY_CONTENT
from nago.data.names import listed
from nago.errors import ConfigError, NagoError, message_of, printable
from nago.settings import FileSettings
from nago.targets.base import TRAIN, Rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredArrays:
    """The arrays called `keys` at `path`.

    `load` reads some of them, and `shape` tells that of one without reading it.
    """

    path: Path
    keys: list[str]
    load: Callable[[list[str]], list[np.ndarray]]
    shape: Callable[[str], tuple[int, ...]]


def roles_of(keys: list[str], group_column: str | None = None) -> dict[str, str]:
    """What each array is, as one of `arrays.NAMES`. One without a split in its name is of the training split."""
    kinds = {"x": "x", "y": "y"}
    if group_column is None:
        kinds |= {"group": "groups", "groups": "groups"}
    elif not groups.is_none(group_column):
        kinds[group_column] = "groups"
    names = {name: f"{kind}_{TRAIN}" for name, kind in kinds.items()}
    names |= {f"{name}_{part}": f"{kind}_{part}" for name, kind in kinds.items() for part in PARTS}
    names |= {f"{part}_{name}": f"{kind}_{part}" for name, kind in kinds.items() for part in PARTS}
    return {key: names[name] for key in keys if (name := values.find(key, names))}


def _read(stored: StoredArrays, settings: FileSettings, rules: Rules) -> Arrays:
    path = stored.path
    keys = stored.keys
    roles = roles_of(keys, settings.group_column)
    if not any(role.startswith("x_") for role in roles.values()) or len(set(roles.values())) < len(roles):
        raise ConfigError(f"{printable(path)} holds {listed(keys)}. It needs one each of x_train and y_train.")
    has_groups = f"groups_{TRAIN}" in roles.values()
    if settings.group_column and not groups.is_none(settings.group_column) and not has_groups and not rules.for_scoring:
        raise ConfigError(printable(f"{path} holds {listed(keys)}, and no groups called {settings.group_column}."))
    given = dict(zip(roles.values(), stored.load(list(roles)), strict=True))
    try:
        found = Arrays.read(given, path.name, settings.layout, settings.target, rules=rules)
    except ConfigError as error:
        raise ConfigError(f"{printable(path)}: {error}") from error
    if unused := [key for key in keys if key not in roles]:
        if not (has_groups or settings.group_column or rules.is_stored or rules.for_scoring):
            labels = found.splits[TRAIN].labels
            columns = [key for key in unused if stored.shape(key) in ((len(labels),), (len(labels), 1))]
            entries = map(np.ravel, stored.load(columns))
            groups.refuse_unnamed(str(path), dict(zip(columns, entries, strict=True)), labels)
        log.warning(f"These arrays in {printable(path)} are unused: {listed(unused)}.")
    return found


class NamedArrays(Format):
    settings = ("layout", "target", "group_column")

    @abstractmethod
    def open(self, path: Path) -> StoredArrays: ...

    def load(self, loader: Loader, version: int, for_scoring: bool) -> Dataset:
        place = loader.place
        rules = Reading(loader.split, True, version, for_scoring).rules
        data = _read(self.open(place.root), place.settings, rules)(version, for_scoring)
        only_split(loader.split, data.split, place.root)
        return loader.resized(replace(data, test=data.test if loader.with_test else None, cropped=version < BY_CONTENT))

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> np.ndarray:
        """x_test, or else the only array of inputs, or the only array."""
        stored = self.open(path)
        tests = [key for key in stored.keys if values.find(key, ["x_test"])]
        found = tests or [key for key in stored.keys if key.lower().startswith("x")] or stored.keys
        if len(found) != 1:
            raise ConfigError(f"{printable(path)} holds {listed(stored.keys)}. Name the array to predict for x_test.")
        log.info(printable(f"Predicting for {found[0]} of {path.name}."))
        return stored.load(found)[0]


class ArrayFormat(NamedArrays):
    """A file format of your own. Give it `suffixes`, or for folders `holds`, and define `read`."""

    @abstractmethod
    def read(self, path: Path) -> Mapping[str, Any]:
        """The arrays at `path`, named as in an .npz file: x and y, or x_train, y_test and so on, and perhaps groups."""

    def open(self, path: Path) -> StoredArrays:
        try:
            arrays = {key: array_inputs.as_array(key, value) for key, value in self.read(path).items()}
        except NagoError:
            raise
        except Exception as error:  # A user's code raises what it likes.
            reason = f"{type(error).__name__}: {message_of(error)}"
            raise ConfigError(printable(f"{type(self).__name__} cannot read {path}: {reason}")) from error
        return StoredArrays(
            path, list(arrays), lambda keys: [arrays[key] for key in keys], lambda key: arrays[key].shape
        )
