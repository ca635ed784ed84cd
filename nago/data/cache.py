"""Decode a folder once, into a file of raw pixels in the cache. The folder itself is only read."""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from nago import caching, files
from nago.data.dataset import SMALL_IMAGE, usable_cores
from nago.data.images import decode, decode_reduced, open_image, why_broken
from nago.data.listing import NAMED, VERSION, Listing, cache_home
from nago.data.photos import Reduced
from nago.errors import ConfigError

PHOTO_SIZE = 224
_CHUNK = 16
log = logging.getLogger(__name__)


def _stem(listing: Listing) -> Path:
    """The start of the names of the files that belong to the folder as it now is."""
    digest = hashlib.sha256(listing.digest.encode() + listing.stamps.tobytes()).hexdigest()[:16]
    return cache_home(listing.folder, listing.part) / digest


def _sizes(listing: Listing) -> Iterator[tuple[int, int]]:
    for name in listing.names:
        with contextlib.suppress(Exception), open_image(listing.folder / name) as image:  # Decoding names these.
            yield image.size


def own_size(listing: Listing, write: bool) -> int:
    """The images' short side if all are alike and small, and otherwise 224. Reads only their headers."""
    sizes = _sizes(listing)
    if (first := next(sizes, None)) is None or max(first) > SMALL_IMAGE:
        return PHOTO_SIZE
    if (note := Path(f"{_stem(listing)}-size.json")).exists():
        return int(files.unstamp(files.read_json(note), "cache", VERSION, note)["image_size"])
    size = min(first) if all(other == first for other in sizes) else PHOTO_SIZE
    if write:
        with caching.lock(note.parent):
            files.write_json(note, files.stamp("cache", VERSION) | {"image_size": size})
    return size


def decoding(listing: Listing, read: Callable[[Path], np.ndarray]) -> Iterator[np.ndarray | str]:
    """Each file's pixels, or why it is broken. Threads decode in rounds, and so never run far ahead."""

    def attempt(name: str) -> np.ndarray | str:
        try:
            return read(listing.folder / name)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            return why_broken(error)

    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        for start in range(0, len(listing), step := 4 * cores * _CHUNK):
            chunks = [listing.names[at : at + _CHUNK] for at in range(start, start + step, _CHUNK)]
            for results in pool.map(lambda names: list(map(attempt, names)), chunks):
                yield from results


def _fill(pixels: Path, index: Path, listing: Listing, read: Callable[[Path], np.ndarray]) -> None:
    """The index, which is written last, has each file's height and width, and why each broken one is."""
    sizes, broken = np.zeros((len(listing), 2), np.int64), []
    log.info("Decoding %s images in %s, once.", f"{len(listing):,}", listing.folder)
    with files.replacing(pixels) as partial, partial.open("wb") as out:
        for row, result in enumerate(decoding(listing, read)):
            if isinstance(result, str):
                broken.append(f"{listing.names[row]}: {result}")
            else:
                sizes[row] = result.shape[:2]
                out.write(result.tobytes())
    with files.replacing(index) as partial, partial.open("wb") as out:
        np.savez(out, sizes=sizes, broken=np.array(broken[: NAMED + 1], str))


def _stored(pixels: Path, index: Path) -> tuple[np.ndarray, list[str]] | None:
    if not (index.exists() and pixels.exists()):
        return None
    with np.load(index) as stored:
        sizes, broken = stored["sizes"], stored["broken"].tolist()
    return (sizes, broken) if 3 * sizes.prod(1).sum() == pixels.stat().st_size else None


def decoded(listing: Listing, side: int, whole: bool) -> tuple[np.ndarray | Reduced, np.ndarray]:
    """The images and their labels, less the broken ones, which are named. Processes that start together decode once.

    They are centre squares in a mapped array; or if `whole`, photographs with a short side of at most `side`.
    """
    stem = _stem(listing)
    pixels, index = (Path(f"{stem}-{side}{'-whole' * whole}{suffix}") for suffix in (".u8", ".npz"))
    with caching.lock(home := stem.parent):
        if not _stored(pixels, index):
            for stale in home.iterdir():
                if stale.name != files.LOCK and not stale.name.startswith(stem.name):
                    stale.unlink()
            if (needed := len(listing) * side * side * (4 if whole else 3)) > shutil.disk_usage(home).free:
                raise ConfigError(
                    f"The decoded images need {needed / 2**30:.1f} GiB, more than is free in {home}. "
                    "Set NAGO_CACHE to a larger disk, or lower --image-size."
                )
            _fill(pixels, index, listing, lambda path: (decode_reduced if whole else decode)(path, side))
        sizes, broken = _stored(pixels, index) or (np.zeros((0, 2)), [])
        kept = sizes.all(1)
        if broken:
            names = "".join(f"\n  {listing.folder}/{line}" for line in broken[:NAMED])
            more = "\n  and more, which nago data check lists" if len(broken) > NAMED else ""
            log.warning("Left out %d broken image files. Replace or remove them:%s%s", (~kept).sum(), names, more)
        if not kept.any():
            raise ConfigError(f"No image in {listing.folder} can be read. Replace them.")
        shape = int(kept.sum()), side, side, 3
        images = Reduced(pixels, sizes[kept]) if whole else np.memmap(pixels, np.uint8, "r", shape=shape)
        return images, listing.labels[kept]
