"""The image files below a folder of class folders. The index of a large folder is kept in the cache."""

import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from nago import caching, files
from nago.data.images import CONVERT, OTHER_IMAGES, SUFFIXES
from nago.errors import ConfigError, show

VERSION = 1
MAX_DEPTH = 32
INDEXED_FROM = 20_000
NAMED = 20
"""How many files a warning names."""
_LITTER = ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "lost+found")
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Listing:
    """`names` are paths within `folder`, and `labels` index `class_names`. `part` tells listings of one folder apart.

    `skipped` counts the files that were left out, by kind. `other_images` names those that want converting.
    """

    folder: Path
    names: Sequence[str]
    labels: np.ndarray
    class_names: Sequence[str]
    part: str = "all"
    skipped: Mapping[str, int] = field(default_factory=dict)
    other_images: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: np.ndarray, part: str) -> Self:
        return replace(self, names=[self.names[row] for row in rows.tolist()], labels=self.labels[rows], part=part)

    def labelled_as(self, other: "Listing") -> Self:
        """With the labels that `other` gives to the same class names."""
        labels = {name: label for label, name in enumerate(other.class_names)}
        if strange := [name for name in self.class_names if name not in labels]:
            raise ConfigError(
                f"{self.folder} has classes that {other.folder} lacks: {show(strange)}. Rename or remove them."
            )
        known = np.array([labels[name] for name in self.class_names])
        return replace(self, labels=known[self.labels], class_names=other.class_names)

    @cached_property
    def digest(self) -> str:
        """Of names and labels, which a copy of the folder keeps."""
        return hashlib.sha256(os.fsencode("\0".join(self.names)) + self.labels.astype(np.int64).tobytes()).hexdigest()[
            :16
        ]

    @cached_property
    def stamps(self) -> np.ndarray:
        """(files, 2): each one's size, and when it was changed. A missing file is reported when it is decoded."""
        found, prefix = np.zeros((len(self), 2), np.int64), os.path.join(self.folder, "")
        for row, name in enumerate(self.names):
            try:
                status = os.stat(prefix + name)
            except OSError:
                continue
            found[row] = status.st_size, status.st_mtime_ns
        return found


def cache_home(folder: Path, part: str) -> Path:
    name = hashlib.sha256(os.fsencode(f"{folder.resolve()}\0{part}")).hexdigest()[:16]
    return caching.folder() / f"images-v{VERSION}" / name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir() and not _hidden(entry.name)]


class _Scan:
    """`folders` has the time of change of each folder, from before it was read."""

    def __init__(self, root: Path, flat: bool) -> None:
        self._flat = flat
        self.folders: dict[str, int] = {}
        self.skipped: Counter[str] = Counter()
        self.other_images: list[str] = []
        self.names = list(self._walk(root, "", (root.resolve(),)))

    def _walk(self, folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        if len(above) > MAX_DEPTH:
            raise ConfigError(f"{folder} lies more than {MAX_DEPTH} folders deep. Move its images up.")
        self.folders[prefix] = folder.stat().st_mtime_ns
        for entry in _entries(folder):
            name = entry.name
            suffix = name[name.rfind(".") :].lower() if "." in name else "without a suffix"
            if entry.is_dir():
                real = Path(entry).resolve()
                if not _hidden(name) and real not in above:  # A link may lead back up.
                    yield from self._walk(Path(entry), f"{prefix}{name}/", (*above, real))
            elif _hidden(name):
                self.skipped["hidden"] += 1
            elif suffix not in SUFFIXES:
                self.skipped[suffix] += 1
                if suffix in OTHER_IMAGES:
                    self.other_images.append(prefix + name)
            elif not prefix and not self._flat:
                self.skipped["outside any class folder"] += 1
            else:
                yield prefix + name


def _unchanged(root: Path, folders: Mapping[str, int]) -> bool:
    """Adding, removing or renaming a file changes the time of its folder."""
    return all((root / name).is_dir() and (root / name).stat().st_mtime_ns == time for name, time in folders.items())


def _indexed(root: Path, flat: bool, write: bool) -> tuple[list[str], Mapping[str, int], list[str]]:
    """The names, the counts of skipped files, and the other images. The index is a line of JSON and then the names."""
    index = cache_home(root, f"index, flat={flat}") / "index"
    if index.exists():
        head, _, body = index.read_bytes().partition(b"\n")
        with files.intact(index):
            stored = files.unstamp(json.loads(head), "index", VERSION, index)
            if _unchanged(root, stored["folders"]):
                return os.fsdecode(body).split("\0"), stored["skipped"], stored["other_images"]
    scan = _Scan(root, flat)
    if write and len(scan.names) >= INDEXED_FROM:
        record = files.stamp("index", VERSION) | {
            key: getattr(scan, key) for key in ("folders", "skipped", "other_images")
        }
        with caching.lock(index.parent):
            files.write_bytes(index, json.dumps(record).encode() + b"\n" + os.fsencode("\0".join(scan.names)))
    return scan.names, dict(scan.skipped), scan.other_images


def list_images(folder: Path, write: bool, flat: bool = False) -> Listing:
    """The images below `folder`, in a fixed order, with a warning of what is left out. `write` allows an index.

    Their classes are the folders at the top. A `flat` folder has none, and the caller gives the labels.
    """
    names, skipped, others = _indexed(folder, flat, write)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(skipped).most_common(8))
    named = ", ".join(others[:NAMED]) + (", and more" if len(others) > NAMED else "")
    remedy = f" These are images in a format that cannot be read: {named}. {CONVERT}" if others else ""
    if not names:
        layout = "" if flat else " Lay it out as train/<class>/*.jpg, or as <class>/*.jpg; other formats work too."
        place = "" if flat else " in class folders"
        raise ConfigError(f"{folder} has no images{place}{f' (skipped: {kinds})' if kinds else ''}.{remedy or layout}")
    if skipped:
        log.warning("Skipped %d files in %s: %s.%s", sum(skipped.values()), folder, kinds, remedy)
    if flat:
        return Listing(folder, names, np.zeros(len(names), np.int64), (), "all", skipped, others)
    counts = Counter(name.partition("/")[0] for name in names)  # In the order of the names, which is the sorted one.
    if empty := sorted({sub.name for sub in subfolders(folder)} - counts.keys()):
        log.warning("These folders in %s hold no images, so they are not classes: %s.", folder, ", ".join(empty))
    labels = np.repeat(np.arange(len(counts)), list(counts.values()))
    return Listing(folder, names, labels, list(counts), "all", skipped, others)
