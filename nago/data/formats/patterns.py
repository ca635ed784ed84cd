"""Labels and groups from the names of files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from nago import targets
from nago.core.errors import ConfigError, listed, printable, show
from nago.data.arrays import read_groups
from nago.data.dataset import HELD_OUT, WHOLE
from nago.data.formats.base import only_split
from nago.data.formats.layouts import Catalog, Reading, split_role
from nago.data.listing import Listing, holds_images, subfolders
from nago.settings import FileSettings
from nago.targets.base import TRAIN
from nago.targets.cells import Cells


def _matches(listing: Listing, setting: str, pattern: str) -> Cells:
    """The first group of a match in each file's name, or for a pattern with a slash outside brackets, in its path."""
    compiled, is_of_paths = re.compile(pattern), "/" in re.sub(r"\[.*?\]", "", pattern)

    def place(row: int) -> str:
        return str(listing.folder / listing.names[row])

    texts = []
    for row, path in enumerate(listing.names):
        found = compiled.search(path if is_of_paths else path.rpartition("/")[2])
        if not found or not (text := found[min(1, compiled.groups)]):
            raise ConfigError(printable(f"{setting} {show(pattern)} finds nothing in {place(row)}. Change either."))
        texts.append(text)
    return Cells(np.array(texts, object), str(listing.folder), place, [f"what {setting} finds"])


def _catalog(parts: Mapping[str, Listing], earlier: Catalog) -> Catalog:
    test = (lambda: parts["test"]) if "test" in parts else None
    return replace(earlier, train=parts[TRAIN], validation=parts.get("val"), test=test)


def with_groups(catalog: Catalog, reading: Reading, settings: FileSettings) -> Catalog:
    parts = catalog.parts(with_test=True)
    assert settings.group_pattern
    if parts[TRAIN].groups is not None:
        raise ConfigError("Both a column and group_pattern give groups. Leave it out, or give --group-column none.")
    cells = {role: _matches(part, "group_pattern", settings.group_pattern) for role, part in parts.items()}
    found = read_groups(cells, reading.rules.is_stored)
    for role, part in parts.items():
        parts[role] = replace(
            part, groups=found.indices[role], group_names=found.names, read_with=str(settings.given())
        )
    return _catalog(parts, catalog)


def _split_folders(root: Path) -> dict[str, Path]:
    """As with class folders, a lone validation folder is the test split. Without any, all files are one split."""
    found: dict[str, Path] = {}
    for folder in filter(holds_images, subfolders(root)):
        if (role := split_role(folder.name)[0]) and found.setdefault(role, folder) != folder:
            raise ConfigError(printable(f"{found[role]} and {folder} are named like the same split. Keep one."))
    if "test" not in found and "val" in found:
        found["test"] = found.pop("val")
    return {role: found[role] for role in (TRAIN, "val", "test") if role in found} or {TRAIN: root}


def named_files(root: Path, reading: Reading, settings: FileSettings) -> Catalog:
    """All files below `root`, or below its split folders, with the targets that `label_pattern` finds."""
    assert settings.label_pattern
    folders = _split_folders(root)
    unused = [
        f"{one.name}/" for one in subfolders(root) if root not in folders.values() and one not in folders.values()
    ]
    split = f"{folders['test'].name} folder" if "test" in folders else WHOLE if reading.for_scoring else HELD_OUT
    if reading.for_scoring:
        folders = {TRAIN: folders.get("test") or folders[TRAIN]}
    elif TRAIN not in folders:
        raise ConfigError(printable(f"{root} has {listed([one.name for one in folders.values()])}, but no train/."))
    elif split == HELD_OUT:
        only_split(reading.split, HELD_OUT, root)
    parts = {role: reading.list(folder, flat=True) for role, folder in folders.items()}
    cells = {role: _matches(part, "label_pattern", settings.label_pattern) for role, part in parts.items()}
    labels, names = targets.named(settings.target).read(cells, replace(reading.rules, is_named=bool(settings.target)))
    read_with = str(settings.given())
    parts = {
        role: replace(one, labels=labels[role], class_names=names, read_with=read_with) for role, one in parts.items()
    }
    return _catalog(parts, Catalog(parts[TRAIN], split=split, unused=unused))
