"""The images or sounds below a folder, and photographs that stay on the disk. A large folder's index is cached."""

import contextlib
import hashlib
import json
import logging
import math
import os
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from PIL import Image

from nago.core import files
from nago.core.errors import ConfigError, listed, printable, show
from nago.data import images, sound, splitting
from nago.data.images import CONVERT, OTHER_IMAGES, SUFFIXES, File, Window
from nago.data.splitting import BY_CONTENT, DATA_VERSION
from nago.targets.cells import match_classes

VERSION = 4
"""The version of the files in the cache."""
MAX_DEPTH = 32
INDEXED_FROM = 20_000
STAMPED_UP_TO = 100_000
READ = SUFFIXES | sound.SUFFIXES
_LITTER = ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "lost+found")
log = logging.getLogger(__name__)
CROP_DRAWS = 22
_SAMPLED = 256


@dataclass(frozen=True, eq=False)
class Listing:
    """`names` are paths within `folder`, and `labels` index `class_names`. `part` tells listings of one folder apart.

    `skipped` counts the files that were left out, by kind. `other_images` names those that want converting. `facts` has
    a row of `survey.FACTS` for each file, once they have been decoded. `source` is the table in `folder` that lists
    them, if any, and `read_with` the settings for that. `groups` numbers the files that must stay in one split, and
    indexes `group_names`. `packed` has the content of those that lie within the table. The files of a listing that
    `is_streamed` are decoded whenever they are needed.
    """

    folder: Path
    names: Sequence[str]
    labels: np.ndarray
    class_names: Sequence[str]
    part: str = "all"
    skipped: Mapping[str, int] = field(default_factory=dict)
    other_images: Sequence[str] = ()
    version: int = DATA_VERSION
    facts: np.ndarray | None = None
    groups: np.ndarray | None = None
    source: str = ""
    read_with: str = ""
    packed: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    group_names: Sequence[str] = field(default=(), repr=False)
    is_streamed: bool = False

    def __len__(self) -> int:
        return len(self.names)

    def file(self, name: str) -> File:
        return self.packed[name] if name in self.packed else self.folder / name

    @cached_property
    def is_sound(self) -> bool:
        return 2 * sum(map(sound.is_sound, self.names)) > len(self)

    @property
    def is_strict(self) -> bool:
        """Whether a damaged EXIF block breaks a file, as in version 1."""
        return self.version == 1

    @property
    def copies(self) -> np.ndarray:
        """A number for each file, which copies of an image share. It is 0 if the file is broken or not surveyed."""
        return np.zeros(len(self), np.uint64) if self.facts is None else self.facts["pixels"]

    @property
    def group_keys(self) -> np.ndarray | None:
        return None if self.groups is None else splitting.of_groups(self.groups, self.group_names)

    def take(self, rows: np.ndarray, part: str) -> Self:
        names = [self.names[row] for row in rows.tolist()]
        facts = None if self.facts is None else self.facts[rows]
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, names=names, labels=self.labels[rows], part=part, facts=facts, groups=groups)

    def sample(self, count: int) -> Self:
        """Up to `count` files, evenly spread."""
        return self.take(np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int), "sample")

    def with_classes(self, classes: Sequence[str]) -> Self:
        """With the class of each file given by name."""
        names, labels = np.unique(classes, return_inverse=True)
        return replace(self, labels=labels, class_names=names.tolist())

    def classes_not_in(self, other: "Listing") -> list[str]:
        matches = match_classes(self.class_names, other.class_names)
        return [name for name in self.class_names if name not in matches]

    def labelled_as(self, other: "Listing") -> Self:
        """With the labels that `other` gives to the same classes, however their names are spelled."""
        if strange := self.classes_not_in(other):
            raise ConfigError(
                f"{printable(self.folder)} has classes that {printable(other.folder)} lacks: {show(strange)}. "
                "Rename or remove them."
            )
        labels = {name: label for label, name in enumerate(other.class_names)}
        matches = match_classes(self.class_names, other.class_names)
        known = np.array([labels[matches[name]] for name in self.class_names])
        return replace(self, labels=known[self.labels], class_names=other.class_names)

    @cached_property
    def digest(self) -> str:
        """Of names and labels, which a copy of the folder keeps."""
        labels = self.labels.astype(np.int64) if self.labels.ndim == 1 else self.labels
        return hashlib.sha256(os.fsencode("\0".join(self.names)) + labels.tobytes()).hexdigest()[:16]

    @cached_property
    def stamps(self) -> np.ndarray:
        """(files, 3): each one's size, mtime and ctime, or if packed a checksum. Decoding reports a missing file."""
        found = np.zeros((len(self), 3), np.int64)
        prefix = os.path.join(self.folder, "")
        for row, name in enumerate(self.names):
            if name in self.packed:
                found[row, :2] = len(self.packed[name]), zlib.crc32(self.packed[name])
                continue
            try:
                status = os.stat(prefix + name)
            except OSError:
                continue
            found[row] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return found

    @property
    def state(self) -> bytes:
        """What changes when the files do. Of very many streamed ones it notices only that their folders have.

        Asking a million files for their sizes takes minutes on a network disk.
        """
        if not self.is_streamed or len(self) <= STAMPED_UP_TO or self.packed:
            return self.stamps.tobytes()
        folders = dict.fromkeys(name.rpartition("/")[0] for name in self.names)
        return np.array([_times(self.folder / name) for name in folders], np.int64).tobytes()


def cache_home(folder: Path, part: str) -> Path:
    name = hashlib.sha256(os.fsencode(f"{folder.resolve()}\0{part}")).hexdigest()[:16]
    return files.cache_folder() / f"images-v{VERSION}" / name


def store_if_possible(path: Path, record: Mapping[str, Any], body: bytes = b"") -> None:
    """Cache a line of JSON and a `body`. These only save time, so a cache that cannot be written is no fault."""
    with (
        contextlib.suppress(ConfigError, OSError),
        files.cache_lock(path.parent),
        files.storing_with_checksum(path) as partial,
    ):
        partial.write_bytes(json.dumps(record).encode() + b"\n" + body)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {printable(folder)}: {error.strerror}.") from error


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # The latter raises on a link to itself.


def _is_dead(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.path.exists(entry)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if _is_folder(entry) and not _hidden(entry.name)]


def dead_links(folder: Path) -> list[str]:
    """The names in `folder` of links that lead nowhere, or to themselves."""
    return [entry.name for entry in _entries(folder) if _is_dead(entry) and not _hidden(entry.name)]


def _times(folder: Path) -> list[int]:
    """Adding, removing or renaming a file changes these."""
    status = folder.stat()
    return [status.st_mtime_ns, status.st_ctime_ns]


class _Scan:
    """A walk over the image files below `root`. `folders` has each folder's times, from before it was read."""

    def __init__(self, root: Path, flat: bool, version: int) -> None:
        self._root = root
        self._flat = flat
        self._outside = () if version == 1 else tuple(root.resolve().parents)
        self.folders: dict[str, list[int]] = {}
        self.skipped: Counter[str] = Counter()
        self.other_images: list[str] = []
        self.dead_links: list[str] = []

    def names(self) -> Iterator[str]:
        return self._walk(self._root, "", (self._root.resolve(),))

    def _walk(self, folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        if len(above) > MAX_DEPTH:
            raise ConfigError(f"{printable(folder)} lies more than {MAX_DEPTH} folders deep. Move its images up.")
        self.folders[prefix] = _times(folder)
        for entry in _entries(folder):
            name = entry.name
            suffix = name[name.rfind(".") :].lower() if "." in name else "without a suffix"
            if _is_folder(entry):
                real = Path(entry).resolve()
                if not _hidden(name) and real not in above and real not in self._outside:  # A link may lead back up.
                    yield from self._walk(Path(entry), f"{prefix}{name}/", (*above, real))
            elif _hidden(name):
                self.skipped["hidden"] += 1
            elif suffix not in READ and _is_dead(entry):
                self.skipped["dead links"] += 1
                self.dead_links.append(prefix + name)
            elif suffix not in READ:
                self.skipped[suffix] += 1
                if suffix in OTHER_IMAGES:
                    self.other_images.append(prefix + name)
            elif not prefix and not self._flat:
                self.skipped["outside any class folder"] += 1
            else:
                yield prefix + name


def holds_images(folder: Path) -> bool:
    return any(_Scan(folder, True, DATA_VERSION).names())


def _unchanged(root: Path, stored: Mapping[str, Any]) -> bool:
    if any((root / name).exists() for name in stored["dead_links"]):
        return False
    return all((root / name).is_dir() and _times(root / name) == times for name, times in stored["folders"].items())


def _indexed(root: Path, flat: bool, write: bool, version: int) -> tuple[list[str], Mapping[str, Any]]:
    """The names, and the rest of what a scan finds. The index is a line of JSON and then the names."""
    index = cache_home(root, f"index, flat={flat}, version {version}") / "index"
    if files.matches_checksum(index):
        head, _, body = index.read_bytes().partition(b"\n")
        stored = files.unstamp(json.loads(head), "index", VERSION, index)
        if _unchanged(root, stored):
            return os.fsdecode(body).split("\0"), stored
    scan = _Scan(root, flat, version)
    names = list(scan.names())
    found = {key: getattr(scan, key) for key in ("folders", "skipped", "other_images", "dead_links")}
    if write and len(names) >= INDEXED_FROM:
        store_if_possible(index, files.stamp("index", VERSION) | found, os.fsencode("\0".join(names)))
    return names, found


def skipped_kinds(skipped: Mapping[str, int]) -> str:
    return listed([f"{count:,} {kind}" for kind, count in Counter(skipped).most_common(8)])


def list_images(folder: Path, write: bool, flat: bool = False, version: int = DATA_VERSION) -> Listing:
    """The images below `folder`, or its sounds if those are more, in a fixed order. `write` allows an index.

    Their classes are the folders at the top. A `flat` folder has none, and the caller gives the labels.
    """
    names, found = _indexed(folder, flat, write, version)
    are_sounds = 2 * sum(map(sound.is_sound, names)) > len(names) and version >= BY_CONTENT
    strays = Counter(name[name.rfind(".") :].lower() for name in names if sound.is_sound(name) != are_sounds)
    names = [name for name in names if sound.is_sound(name) == are_sounds] if strays else names
    skipped = dict(found["skipped"]) | strays
    others = found["other_images"]
    kinds = skipped_kinds(skipped)
    where = printable(folder)
    remedy = f" These are images in a format that cannot be read: {listed(others)}. {CONVERT}" if others else ""
    if found["dead_links"]:
        remedy = f" These links lead nowhere, and are not used: {listed(found['dead_links'])}.{remedy}"
    if not names:
        layout = "" if flat else " Lay it out as <class>/*.jpg or *.wav, perhaps in train/, or give --label-pattern."
        place = "" if flat else " in class folders"
        raise ConfigError(
            f"{where} has no images or sounds{place}{f' (skipped: {kinds})' if kinds else ''}.{remedy or layout}"
        )
    if skipped:
        log.warning("Skipped %d files in %s: %s.%s", sum(skipped.values()), where, kinds, remedy)
    if flat:
        return Listing(folder, names, np.zeros(len(names), np.int64), (), "all", skipped, others, version)
    counts = Counter(name.partition("/")[0] for name in names)  # In the order of the names, which is the sorted one.
    if empty := sorted({sub.name for sub in subfolders(folder)} - counts.keys()):
        log.warning("These folders in %s hold no images, so they are not classes: %s.", where, listed(empty))
    labels = np.repeat(np.arange(len(counts)), list(counts.values()))
    return Listing(folder, names, labels, list(counts), "all", skipped, others, version)


class Photos(Protocol):
    crops: bool
    """Whether evaluation sees the centre of a photograph, and not all of it."""

    def __len__(self) -> int: ...

    def crop(self, row: int, window: Window, side: int) -> np.ndarray | None:
        """uint8 (side, side, 3), or None for a broken file of stored work. Threads may call this at once."""


class Streamed:
    """Decodes the files themselves, each time."""

    def __init__(self, listing: Listing, crops: bool) -> None:
        self.crops = crops
        self._listing = listing
        self._broken = set[int]()

    def __len__(self) -> int:
        return len(self._listing)

    def fingerprint(self) -> bytes:
        """A hash of the files' names, of their sizes unless they are very many, and of an even sample's bytes."""
        digest = hashlib.sha256(self._listing.digest.encode())
        if len(self) <= STAMPED_UP_TO:
            digest.update(self._listing.stamps[:, 0].tobytes())
        for name in self._listing.sample(_SAMPLED).names:
            # A broken file is named when it is decoded.
            with contextlib.suppress(OSError), images.open_bytes(self._listing.file(name)) as file:
                digest.update(file.read())
        return digest.digest()

    def crop(self, row: int, window: Window, side: int) -> np.ndarray | None:
        name = self._listing.names[row]
        try:
            return images.decode(self._listing.file(name), side, window, self._listing.is_strict)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            fault = f"{self._listing.folder / name}: {images.why_broken(error, self._listing.file(name))}"
            if self._listing.version >= BY_CONTENT:
                raise ConfigError(
                    printable(f"Cannot read {fault}. It was sound when it was listed. Restore it.")
                ) from error
            if row not in self._broken:
                log.warning(printable(f"Left out {fault}. nago data check finds all such files."))
            self._broken.add(row)
            return None


class Reduced:
    """Reads small copies from one file of raw pixels. It is not mapped, and so takes none of our memory."""

    crops = True

    def __init__(self, path: Path, sizes: np.ndarray) -> None:
        """`sizes` is (count, 2): heights and widths."""
        self._sizes, self._starts = sizes, np.concatenate([[0], np.cumsum(3 * sizes.prod(1))]).tolist()
        self._path = path
        self._file = path.open("rb")
        self._turn = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[type, tuple[Path, np.ndarray]]:
        return Reduced, (self._path, self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def image(self, row: int) -> Image.Image:
        (height, width), start = self._sizes[row].tolist(), self._starts[row]
        with self._turn:
            self._file.seek(start)
            content = self._file.read(self._starts[row + 1] - start)
        return Image.frombytes("RGB", (width, height), content)

    def crop(self, row: int, window: Window, side: int) -> np.ndarray:
        return images.cropped(self.image(row), window, side)


def random_window(draws: list[float]) -> Window:
    """8% to 100% of the area, at an aspect from 3:4 to 4:3 (Szegedy et al., 2015), from CROP_DRAWS uniform numbers.

    After ten tries that do not fit, it is the largest such window in the middle.
    """

    def window(width: int, height: int) -> tuple[float, float, float, float]:
        across, down, *tries = draws
        for share, turn in zip(tries[::2], tries[1::2], strict=True):
            area, aspect = width * height * (0.08 + 0.92 * share), (4 / 3) ** (2 * turn - 1)
            if (wide := math.sqrt(area * aspect)) <= width and (high := math.sqrt(area / aspect)) <= height:
                break
        else:
            wide, high, across, down = min(width, height * 4 / 3), min(height, width * 4 / 3), 0.5, 0.5
        left, top = across * (width - wide), down * (height - high)
        return left, top, min(width, left + wide), min(height, top + high)

    return window
