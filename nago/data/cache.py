"""Decode a folder once, into a file of raw pixels in the cache. The folder itself is only read."""

import hashlib
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np

from nago import files
from nago.data.folder import ImageFile, Listing, own_size
from nago.data.images import decode
from nago.errors import ConfigError

VERSION = 1
_CHUNK = 32
_NAMED = 20
log = logging.getLogger(__name__)


def _home(listing: Listing) -> Path:
    name = hashlib.sha256(os.fsencode(listing.folder.resolve())).hexdigest()[:16]
    return files.cache_folder() / f"images-v{VERSION}" / name


def cached_own_size(listing: Listing, write: bool) -> int:
    note = _home(listing) / f"{listing.digest(times=True)}-size.json"
    if note.exists():
        return int(files.unstamp(files.read_json(note), "cache", VERSION, note)["image_size"])
    size = own_size(listing)
    if write:
        with _locked(note.parent):
            files.write_json(note, files.stamp("cache", VERSION) | {"image_size": size})
    return size


def _locked(home: Path) -> filelock.FileLock:
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot write the cache {home}: {error.strerror}. Set NAGO_CACHE to another folder."
        ) from error
    return filelock.FileLock(home / files.LOCK)


def _decode_into(path: Path, listing: Listing, side: int) -> dict[str, str]:
    """Write the pixels of every readable file. Returns why each other one is not."""
    broken: dict[str, str] = {}

    def pixels(chunk: list[ImageFile]) -> bytes:
        decoded = []
        for file in chunk:
            try:
                decoded.append(decode(listing.folder / file.name, side).tobytes())
            except MemoryError:
                raise
            except Exception as error:  # Pillow's decoders raise many kinds.
                broken[file.name] = str(error).partition(" '")[0] or type(error).__name__
        return b"".join(decoded)

    chunks = [list(listing.files[start : start + _CHUNK]) for start in range(0, len(listing.files), _CHUNK)]
    with files.replacing(path) as partial, partial.open("wb") as out, ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(chunks), _CHUNK):  # In rounds, so that decoding never runs far ahead of the disk.
            out.writelines(pool.map(pixels, chunks[start : start + _CHUNK]))
    return broken


def decoded(listing: Listing, side: int) -> tuple[np.ndarray, list[ImageFile]]:
    """The mapped pixels, (count, side, side, 3), and the files that they show. Broken files are named and left out."""
    home, digest = _home(listing), listing.digest(times=True)
    pixels, note = home / f"{digest}-{side}.u8", home / f"{digest}-{side}.json"
    with _locked(home):
        broken = files.unstamp(files.read_json(note), "cache", VERSION, note)["broken"] if note.exists() else {}
        needed = (len(listing.files) - len(broken)) * side * side * 3
        if not (note.exists() and pixels.exists() and pixels.stat().st_size == needed):
            for stale in home.iterdir():
                if stale.name != files.LOCK and not stale.name.startswith(digest):
                    stale.unlink()
            if needed > shutil.disk_usage(home).free:
                raise ConfigError(
                    f"The decoded images need {needed / 2**30:.1f} GiB, more than is free in {home}. "
                    "Set NAGO_CACHE to a larger disk, or lower --image-size."
                )
            log.info("Decoding %s images in %s, once.", f"{len(listing.files):,}", listing.folder)
            broken = _decode_into(pixels, listing, side)
            files.write_json(note, files.stamp("cache", VERSION) | {"broken": dict(sorted(broken.items()))})
        kept = [file for file in listing.files if file.name not in broken]
        if broken:
            names = "".join(f"\n  {listing.folder / name}: {broken[name]}" for name in sorted(broken)[:_NAMED])
            more = f"\n  and more, all listed in {note}" if len(broken) > _NAMED else ""
            log.warning("Left out %d broken image files. Replace or remove them:%s%s", len(broken), names, more)
        if not kept:
            raise ConfigError(f"No image in {listing.folder} can be read. Replace them.")
        return np.memmap(pixels, np.uint8, "r", shape=(len(kept), side, side, 3)), kept
