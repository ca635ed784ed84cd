"""Find the splits, classes and image files of a folder."""

import contextlib
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nago.data.dataset import SMALL_IMAGE
from nago.data.images import SUFFIXES, open_image
from nago.errors import ConfigError

PHOTO_SIZE = 224
MAX_DEPTH = 32
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_LITTER = ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "lost+found")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFile:
    name: str
    """The path within the split, which starts with the class."""
    size: int
    modified: int

    @property
    def label(self) -> str:
        return self.name.partition("/")[0]


@dataclass(frozen=True)
class Listing:
    folder: Path
    files: Sequence[ImageFile]

    @property
    def class_names(self) -> list[str]:
        return sorted({file.label for file in self.files})

    def digest(self, times: bool) -> str:
        """A hash of names and sizes, which a copy keeps, and with `times` of when each file was changed."""
        lines = (f"{file.name}\0{file.size}\0{file.modified if times else ''}" for file in self.files)
        return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()[:16]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _hidden(entry: os.DirEntry[str]) -> bool:
    return entry.name.startswith(".") or entry.name in _LITTER


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir() and not _hidden(entry)]


def find_splits(root: Path) -> tuple[Path, Path | None]:
    """The folders of class folders for training and for testing. Bare class folders have no test split."""
    # A class may be called "train" too, but then it holds images and not folders.
    splits = {folder.name.lower(): folder for folder in _subfolders(root) if folder.name.lower() in _TRAIN + _TEST}
    train, test = (
        next((splits[name] for name in names if name in splits and _subfolders(splits[name])), None)
        for names in (_TRAIN, _TEST)
    )
    if train is None and (test or (len(splits) > 1 and len(splits) == len(_subfolders(root)))):
        raise ConfigError(f"{root} has split folders, but no train/ with a folder for each class in it. Make one.")
    if train and test is None and (flat := [splits[name] for name in _TEST if name in splits]):
        log.warning("%s has no class folders, so a fifth of the training images is held out in its place.", flat[0])
    return (train, test) if train else (root, None)


def _walk(folder: Path, prefix: str, above: tuple[Path, ...], skipped: Counter[str]) -> Iterator[ImageFile]:
    if len(above) > MAX_DEPTH:
        raise ConfigError(f"{folder} lies more than {MAX_DEPTH} folders deep. Move its images up.")
    for entry in _entries(folder):
        suffix = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            real = Path(entry).resolve()
            if not _hidden(entry) and real not in above:  # A link may lead back up.
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*above, real), skipped)
        elif _hidden(entry):
            skipped["hidden"] += 1
        elif suffix not in SUFFIXES:
            skipped[suffix or "no suffix"] += 1
        elif not prefix:
            skipped["outside any class folder"] += 1
        else:
            status = entry.stat(follow_symlinks=entry.is_file())  # A dangling link is reported when it is decoded.
            yield ImageFile(prefix + entry.name, status.st_size, status.st_mtime_ns)


def list_images(folder: Path) -> Listing:
    """The image files below `folder`, in a fixed order. Warns of what it leaves out."""
    skipped: Counter[str] = Counter()
    listing = Listing(folder, list(_walk(folder, "", (folder.resolve(),), skipped)))
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in skipped.most_common(8))
    if not listing.files:
        raise ConfigError(
            f"{folder} has no images in class folders{f' (skipped: {kinds})' if kinds else ''}. "
            "Lay it out as train/<class>/*.jpg, or as <class>/*.jpg; PNG and other common formats work too."
        )
    if skipped:
        log.warning("Skipped %d files in %s: %s. Convert any images to JPEG or PNG.", skipped.total(), folder, kinds)
    if empty := sorted({sub.name for sub in _subfolders(folder)} - set(listing.class_names)):
        log.warning("These folders in %s hold no images, so they are not classes: %s.", folder, ", ".join(empty))
    return listing


def own_size(listing: Listing) -> int:
    """The images' short side if all are alike and small, and otherwise 224. Reads only their headers."""
    sizes: set[tuple[int, int]] = set()
    for file in listing.files:
        with contextlib.suppress(Exception), open_image(listing.folder / file.name) as image:  # Decoding names these.
            sizes.add(image.size)
        if len(sizes) > 1 or any(max(size) > SMALL_IMAGE for size in sizes):
            return PHOTO_SIZE
    return min(sizes.pop()) if sizes else PHOTO_SIZE
