"""Refuse top folders that do not seem to be the classes: wrappers, shards and splits, or one class spelled twice."""

import contextlib
import re
from collections import Counter
from pathlib import Path, PurePosixPath

from nago.data.listing import Listing
from nago.data.names import listed, split_role
from nago.errors import ConfigError, printable, show
from nago.settings import FileSettings
from nago.targets.names import check_names

LAYOUT = "Lay it out as train/<class>/*.jpg and test/<class>/*.jpg, or as <class>/*.jpg."
_INSIST = "If the top folders are the classes, move them into a folder called train."
_OF_SCORING = re.compile(r"(test|testing|val|validation)[\W\d_]*(set|data|images)?[\W\d_]*", re.IGNORECASE)
_MOST_TABLES = 8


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
    from nago.data.label_files import read_csv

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
