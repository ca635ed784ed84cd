"""The cache of decoded images, downloads and compiled kernels. Everything in it can be made again.

A file there is trusted only while it matches the checksum beside it. Reading takes no lock and writes nothing, so a
read-only cache serves.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from nago import files, values
from nago.errors import ConfigError

_CHUNK = 2**22


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nago"
    return values.path("NAGO_CACHE", os.environ.get("NAGO_CACHE") or default)


@contextmanager
def lock(home: Path) -> Iterator[None]:
    """Be the only one who fills a folder of the cache. Raises ConfigError if it cannot be written."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(home / files.LOCK).acquire()
    except OSError as error:
        raise ConfigError(
            f"Cannot write the cache {home}: {error.strerror}. Set NAGO_CACHE to another folder."
        ) from error
    with held:
        yield


def _checksum(path: Path) -> bytes:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()} {crc}".encode()


@contextmanager
def storing(path: Path) -> Iterator[Path]:
    """Give a path to write to. That file then becomes `path`, with its checksum beside it."""
    with files.replacing(path) as partial:
        yield partial
        checksum = _checksum(partial)
    files.write_bytes(Path(f"{path}.crc"), checksum)


def is_sound(path: Path) -> bool:
    """Whether `path` exists, and is still what `storing` wrote."""
    try:
        return Path(f"{path}.crc").read_bytes() == _checksum(path)
    except OSError:
        return False
