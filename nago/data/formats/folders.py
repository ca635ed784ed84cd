"""Tell the splits and the classes of a user's own folder from its names, and refuse top folders that are no classes."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from nago.core.errors import ConfigError, listed, printable, show
from nago.data.dataset import HELD_OUT, WHOLE
from nago.data.formats.base import only_split
from nago.data.formats.layouts import ANNOTATIONS, ROLES, Catalog, Reading, annotated, split_role
from nago.data.listing import Listing, dead_links, holds_images, subfolders
from nago.settings import FileSettings
from nago.targets.cells import check_names, match_classes

LAYOUT = "Lay it out as train/<class>/*.jpg and test/<class>/*.jpg, or as <class>/*.jpg."
_INSIST = "If the top folders are the classes, move them into a folder called train."
_OF_SCORING = re.compile(r"(test|testing|val|validation)[\W\d_]*(set|data|images)?[\W\d_]*", re.IGNORECASE)
_MOST_TABLES = 8
_TRAIN = ROLES["train"]
_TEST = ("test", "testing", "val", "valid", "validation")


def check_classes(images: Listing) -> None:
    """The checks of any format's names, and that no table beside the images gives them other classes."""

    def fault(name: str, rest: str) -> ConfigError:
        return ConfigError(printable(f"{images.folder} has the class folder {show(name)}{rest}"))

    check_names(images.class_names, fault)
    root = images.folder
    tables = [*sorted(root.glob("[!.]*.csv")), *sorted(root.glob("metadata.*")), *sorted(root.glob("*/metadata.*"))]
    are_numbered = len({re.sub(r"\d+", "", name) for name in images.class_names}) == 1
    for table in list(dict.fromkeys(tables))[:_MOST_TABLES]:
        agrees = _agrees(table, images)
        if agrees is False or (agrees is None and are_numbered and table.stem == "metadata"):
            raise ConfigError(
                printable(f"The folders of {root} ({listed(images.class_names)}) are not the classes that {table} ")
                + "gives its images. Give a .csv file that lists them all as --dataset, or move that file away."
            )


def _agrees(path: Path, images: Listing) -> bool | None:
    """Whether the table gives the images of each top folder one label. None if it labels none of them."""
    from nago.data.formats.tables import read_csv

    with contextlib.suppress(ConfigError):
        table = read_csv(path, FileSettings(), has_targets=True)
        here = PurePosixPath(path.parent.relative_to(images.folder).as_posix())
        files, labels = (table.sheet.texts(column) for column in (table.columns.path, table.columns.labels[0]))
        tops = dict(zip(images.names, images.labels.tolist(), strict=True))
        named = (
            (str(here / file.strip().replace("\\", "/")), label) for file, label in zip(files, labels, strict=True)
        )
        if pairs := {(tops[name], label.strip()) for name, label in named if name in tops}:
            return len(pairs) == len({top for top, _ in pairs})
    return None


def check_tops(images: Listing) -> None:
    """For bare class folders, where nothing says that the classes are at the top."""
    root = printable(images.folder)
    tops = f"The top folders of {root} ({listed(images.class_names)}) may not be its classes"
    paths = {tuple(name.split("/")[:-1]) for name in images.names}
    if scored := [name for name in images.class_names if _OF_SCORING.fullmatch(name)]:
        raise ConfigError(f"{tops}: {show(scored[0])} is named like a split. {LAYOUT} {_INSIST}")
    wrappers = {path[0] for path in paths} - {path[0] for path in paths if len(path) == 1}
    for path in sorted(path for path in paths if path[0] in wrappers):
        if any(split_role(name)[0] in ("train", "test") for name in path):
            raise ConfigError(f"{tops}: {show('/'.join(path))} is named like a split. {LAYOUT} {_INSIST}")
    homes = Counter(name for _, name in {(path[0], path[-1]) for path in paths if len(path) > 1})
    if len(homes) > 1 and (shared := sorted(name for name, count in homes.items() if count > 1)):
        raise ConfigError(f"{tops}: they share the subfolders {listed(shared)}. {LAYOUT} {_INSIST}")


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
