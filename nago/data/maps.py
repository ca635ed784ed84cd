"""The cache of feature maps: arrays by key, shared by all processes, and bounded on disk.

An entry is a folder, whose lock its writer holds. A file counts only with its checksum, so a kill leaves nothing that
is read. Room is made by dropping the entries that were used longest ago.
"""

import contextlib
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import numpy as np

from nago.core import files
from nago.core.errors import ConfigError

DTYPE = np.dtype(np.float16)
_FILE = "maps.f16"
log = logging.getLogger(__name__)


def bytes_of(shape: tuple[int, ...]) -> int:
    return math.prod(shape) * DTYPE.itemsize


def _size(entry: Path) -> int:
    """Its writer may rename a file just now."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            return sum(file.stat().st_size for file in entry.glob("*") if file.suffix in (".f16", ".partial"))


def _make_room(root: Path, own: Path, needed: int, bound: float) -> None:
    """Raises OSError if there is none. A reader keeps a file that it has mapped, and a writer its whole entry."""
    entries = sorted((path for path in root.iterdir() if path.is_dir()), key=lambda path: path.stat().st_mtime)
    used = {entry: _size(entry) for entry in entries if entry != own}

    def has_room() -> bool:
        return sum(used.values()) + needed <= bound and needed < shutil.disk_usage(root).free

    for entry in list(used):
        if has_room():
            return
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(entry / files.LOCK, timeout=0):
            shutil.rmtree(entry, ignore_errors=True)
            del used[entry]
    if not has_room():
        raise OSError("it has no room")


def _fill(entry: Path, needed: int, bound: float, parts: Iterable[np.ndarray]) -> None:
    for leftover in entry.iterdir():
        if leftover.name != files.LOCK:
            leftover.unlink()
    with files.storing_with_checksum(entry / _FILE) as partial, partial.open("wb") as out:
        with files.cache_lock(entry.parent):
            _make_room(entry.parent, entry, needed, bound)
            out.truncate(needed)  # From now on, other writers count it.
        for part in parts:
            out.write(part.astype(DTYPE, order="C", copy=False).data)
        if out.tell() != needed:
            raise OSError("some inputs cannot be read")


def cached(
    key: str, shape: tuple[int, ...], bound: float, compute: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray | None:
    """The array of that key, mapped. `compute` gives its rows in parts, if no process has stored them yet.

    None if the cache cannot hold it within `bound` bytes, or cannot be written.
    """
    if (needed := bytes_of(shape)) > bound:
        return None
    entry = files.cache_folder() / "maps" / key
    try:
        if not files.matches_checksum(entry / _FILE):
            with files.cache_lock(entry):
                if not files.matches_checksum(entry / _FILE):
                    _fill(entry, needed, bound, compute())
        with contextlib.suppress(OSError):  # A read-only cache serves.
            os.utime(entry)
        return np.asarray(np.memmap(entry / _FILE, DTYPE, "r", shape=shape))
    except (OSError, ConfigError) as error:
        log.warning("The cache takes no more maps, so they are computed as they are needed: %s", error)
        return None
