"""Tell the splits and the classes of a user's own folder from its names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nago.data.class_folders import LAYOUT, check_classes, check_tops
from nago.data.dataset import HELD_OUT, WHOLE
from nago.data.layouts import ANNOTATIONS, Catalog, Reading, annotated, only_split
from nago.data.listing import Listing, dead_links, holds_images, subfolders
from nago.data.names import ROLES, listed, split_role
from nago.errors import ConfigError, printable
from nago.targets.names import match_classes

_TRAIN = ROLES["train"]
_TEST = ("test", "testing", "val", "valid", "validation")


def class_folders(root: Path, reading: Reading) -> Catalog:
    """The catalog of `train/<class>/` with other splits beside it, or of bare class folders."""
    if reading.for_scoring:
        return _scored(root, reading)
    catalog = _version_1(root, reading) if reading.version == 1 else _catalog(root, reading)
    if catalog.test is None:
        only_split(reading.split, HELD_OUT, root)
    return catalog


def _classes(folder: Path, reading: Reading) -> Listing:
    train = reading.list(folder)
    if len(names := train.class_names) < 2:
        raise ConfigError(
            f"{printable(folder)} has only the class {names[0]!r}. Give a folder with at least two class folders, "
            f"perhaps {printable(folder / names[0])}."
        )
    if not reading.rules.is_stored:
        check_classes(train)
    return train


def _version_1(root: Path, reading: Reading) -> Catalog:
    """Version 1 knows a split only by its plain name, and has no validation folder."""
    splits = {folder.name.lower(): folder for folder in subfolders(root) if folder.name.lower() in _TRAIN + _TEST}
    filled = {name: folder for name, folder in splits.items() if subfolders(folder)}
    folder = next((filled[name] for name in _TRAIN if name in filled), None)
    test = next((filled[name] for name in _TEST if name in filled), None)
    if folder is None and (test or 1 < len(splits) == len(subfolders(root))):
        raise ConfigError(f"{root} has split folders, but no train/ with a folder for each class in it. Make one.")
    train = _classes(folder or root, reading)
    unused = [f"{other.name}/" for other in subfolders(root) if folder and other not in (folder, test)]
    if test is None:
        return Catalog(train, unused=unused)
    return Catalog(train, lambda: reading.list(test).labelled_as(train), f"{test.name} folder", unused=unused)


def _inner(folder: Path, classes: Sequence[str] = ()) -> Path:
    """`folder`, or the one folder in it that only wraps its content, as in seg_train/seg_train/ or train/images/."""
    inside = subfolders(folder)
    if len(inside) != 1 or match_classes([inside[0].name], classes):
        return folder
    role, remainder = split_role(inside[0].name)
    is_wrapper = role == split_role(folder.name)[0] or (not remainder and not role and inside[0].name.isalpha())
    return inside[0] if is_wrapper else folder


def _splits(root: Path, is_stored: bool) -> dict[str, list[Path]]:
    """The top folders of each split, the likeliest first. Nothing, if the top folders are classes.

    Names make a split together only if their other words agree, so `train` and `test_tube` are classes.
    """
    tops = subfolders(root)
    families: dict[str, dict[str, list[Path]]] = defaultdict(dict)
    plain_names = [name for names in ROLES.values() for name in names]
    ranks = {name: rank for rank, name in enumerate(plain_names)}
    for folder in sorted(tops, key=lambda top: ranks.get(top.name.lower(), len(ranks))):
        role, remainder = split_role(folder.name)
        if role:
            families[remainder].setdefault(role, []).append(folder)
    for remainder, family in sorted(families.items()):
        # A class may be called "train" too, but then it holds images and not folders.
        trains = [folder for folder in family.get("train", []) if subfolders(_inner(folder))]
        if trains and (not remainder or len(family) > 1 or len(tops) == 1):
            return family | {"train": trains}
    for family in families.values():
        members = [folder for folders in family.values() for folder in folders]
        names = listed([f"{folder.name}/" for folder in members])
        is_most = (len(family) > 1 and 2 * len(members) >= len(tops)) or len(members) == len(tops)
        if is_most or any(folder.name.lower() in _TEST and subfolders(folder) for folder in members):
            tables = [path.name for path in sorted(root.glob("*.csv"))]
            unread = f" If {listed(tables)} lists them, give that file as --dataset." if tables else ""
            raise ConfigError(
                f"{printable(root)} has split folders ({names}), but no train/ with a folder for each class in it, "
                f"so the images have no labels.{unread} {LAYOUT}"
            )
        if len(family) > 1 and not is_stored:
            raise ConfigError(f"{names} in {printable(root)} are named like splits, but lie among classes. {LAYOUT}")
    return {}


def _labelled(folders: Sequence[Path], train: Listing, reading: Reading) -> tuple[Path, Listing] | None:
    """The first of the folders whose images have labels, and its images. Only names are read."""
    for folder in folders:
        inner = _inner(folder, train.class_names)
        names = [sub.name for sub in subfolders(inner) if holds_images(sub)]
        if len(names) > 1 or match_classes(names, train.class_names):
            return folder, reading.list(inner)
        if (folder / ANNOTATIONS).is_file():
            return folder, annotated(folder, reading)
    return None


def _scored(root: Path, reading: Reading) -> Catalog:
    """The test or validation folder that has labels, or else all images. One class will do."""
    tops = {folder: split_role(folder.name)[0] for folder in subfolders(root)}
    trained = [sub.name for folder, role in tops.items() if role == "train" for sub in subfolders(_inner(folder))]
    for role in "test", "val", "train":
        for folder in (folder for folder, found in tops.items() if found == role):
            if (folder / ANNOTATIONS).is_file():
                return Catalog(annotated(folder, reading), split=f"{folder.name} folder")
            names = {sub.name for sub in subfolders(_inner(folder))}
            if len(names) > 1 or (names and (not trained or match_classes(names, trained))):
                return Catalog(
                    reading.list(_inner(folder)), split=WHOLE if role == "train" else f"{folder.name} folder"
                )
    return Catalog(reading.list(root), split=WHOLE)


def _catalog(root: Path, reading: Reading) -> Catalog:
    if not (splits := _splits(root, reading.rules.is_stored)):
        everything = _classes(root, reading)
        if not reading.rules.is_stored:
            check_tops(everything)
        return Catalog(everything)
    train = _classes(_inner(splits["train"][0]), reading)
    found = [part for role in ("test", "val") if (part := _labelled(splits.get(role, []), train, reading))]
    used = [splits["train"][0]]
    catalog = Catalog(train)
    if found:
        used.append(found[0][0])
        test = found[0][1].labelled_as(train)
        catalog = Catalog(train, lambda: test, f"{used[1].name} folder")
    reasons = dict.fromkeys(splits.get("test", []) + splits.get("val", []), " (it has no class folders)")
    reasons = {folder: reason for folder, reason in reasons.items() if len(subfolders(_inner(folder))) < 2}
    for folder, validation in found[1:]:
        if reading.rules.is_stored and (strange := validation.classes_not_in(train)):
            reasons[folder] = f" (the training images lack its classes {listed(strange)})"
        else:
            used.append(folder)
            catalog = replace(catalog, validation=validation.labelled_as(train))
    unused = [f"{folder.name}/{reasons.get(folder, '')}" for folder in subfolders(root) if folder not in used]
    return replace(catalog, unused=unused + [f"{name} (a dead link)" for name in dead_links(root)])
