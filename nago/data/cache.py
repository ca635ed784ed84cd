"""Decode a folder once, into a file of raw pixels in the cache. The folder itself is only read."""

import contextlib
import functools
import hashlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nago import caching, files
from nago.data.dataset import SMALL_IMAGE, Split
from nago.data.images import decode, decode_reduced, open_image
from nago.data.listing import VERSION, Listing, cache_home, store_if_possible
from nago.data.names import NAMED
from nago.data.photos import Reduced
from nago.data.survey import decoding, survey
from nago.errors import ConfigError, printable

PHOTO_SIZE = 224
log = logging.getLogger(__name__)


def _stem(listing: Listing) -> Path:
    """The start of the names of the files that belong to the folder as it now is."""
    digest = hashlib.sha256(listing.digest.encode() + listing.stamps.tobytes()).hexdigest()[:16]
    return cache_home(listing.folder / listing.source, f"{listing.part}, version {listing.version}") / digest


@contextlib.contextmanager
def _filling(stem: Path) -> Iterator[None]:
    """Be the only writer of a listing's files, and drop those of the folder as it was."""
    with caching.lock(home := stem.parent):
        try:
            for stale in home.iterdir():
                if stale.name != files.LOCK and not stale.name.startswith(stem.name):
                    stale.unlink()
            yield
        except PermissionError as error:
            raise ConfigError(
                f"Cannot write the cache {home}: {error.strerror}. Set NAGO_CACHE to another folder."
            ) from error


def _sizes(listing: Listing) -> Iterator[tuple[int, int]]:
    for name in listing.names:
        with contextlib.suppress(Exception), open_image(listing.folder / name) as image:  # Decoding names these.
            yield image.size


def own_size(listing: Listing, write: bool) -> int:
    """The images' short side if all are alike and small, and otherwise 224. Reads only their headers."""
    sizes = _sizes(listing)
    if (first := next(sizes, None)) is None or max(first) > SMALL_IMAGE:
        return PHOTO_SIZE
    if caching.is_sound(note := Path(f"{_stem(listing)}-size.json")):
        return int(files.unstamp(files.read_json(note), "cache", VERSION, note)["image_size"])
    size = min(first) if all(other == first for other in sizes) else PHOTO_SIZE
    if write:
        store_if_possible(note, files.stamp("cache", VERSION) | {"image_size": size})
    return size


def surveyed(listing: Listing, write: bool) -> Listing:
    """The listing with its `facts`. Without `write` nothing is decoded, so it has them only if they are cached."""
    if listing.facts is not None:
        return listing
    stem = _stem(listing)
    path = Path(f"{stem}-facts.npy")
    if not caching.is_sound(path):
        if not write:
            return listing
        with _filling(stem):
            if not caching.is_sound(path):
                log.info(printable(f"Looking for copies among {len(listing):,} images in {listing.folder}, once."))
                with caching.storing(path) as partial, partial.open("wb") as out:
                    np.save(out, survey(listing)[0])
    return replace(listing, facts=np.load(path))


def _fill(pixels: Path, index: Path, listing: Listing, side: int, whole: bool) -> None:
    """The index, which is written last, has each file's height and width, and why each broken one is."""
    if (needed := len(listing) * side * side * (4 if whole else 3)) > shutil.disk_usage(pixels.parent).free:
        raise ConfigError(
            f"The decoded images need {needed / 2**30:.1f} GiB, more than is free in {pixels.parent}. "
            "Set NAGO_CACHE to a larger disk, or lower --image-size."
        )
    read = functools.partial(decode_reduced if whole else decode, side=side)
    if listing.is_strict:
        read = functools.partial(read, strict=True)
    sizes = np.zeros((len(listing), 2), np.int64)
    broken = []
    log.info(printable(f"Decoding {len(listing):,} images in {listing.folder}, once."))
    index.unlink(missing_ok=True)
    with caching.storing(pixels) as partial, partial.open("wb") as out:
        for row, result in enumerate(decoding(listing, read)):
            if isinstance(result, str):
                broken.append(printable(f"{listing.names[row]}: {result}"))
            else:
                sizes[row] = result.shape[:2]
                out.write(result.tobytes())
    with caching.storing(index) as partial, partial.open("wb") as out:
        np.savez(out, sizes=sizes, broken=np.array(broken[: NAMED + 1], str))


def decoded(listing: Listing, side: int, whole: bool) -> Split:
    """The images of a surveyed listing, less the broken ones, which are named.

    They are centre squares in a mapped array; or if `whole`, photographs with a short side of at most `side`.
    Processes that start together decode once.
    """
    stem = _stem(listing)
    pixels = Path(f"{stem}-{side}{'-whole' * whole}.u8")
    index = pixels.with_suffix(".npz")
    if not (caching.is_sound(index) and caching.is_sound(pixels)):
        with _filling(stem):
            if not (caching.is_sound(index) and caching.is_sound(pixels)):
                _fill(pixels, index, listing, side, whole)
    with np.load(index) as stored:
        sizes = stored["sizes"]
        broken = stored["broken"].tolist()
    kept = sizes.all(1)
    if broken:
        names = "".join(f"\n  {printable(listing.folder)}/{line}" for line in broken[:NAMED])
        more = "\n  and more, which nago data check lists" if len(broken) > NAMED else ""
        log.warning("Left out %d broken image files. Replace or remove them:%s%s", (~kept).sum(), names, more)
    if not kept.any():
        raise ConfigError(f"No image in {printable(listing.folder)} can be read. Replace them.")
    shape = int(kept.sum()), side, side, 3
    images = Reduced(pixels, sizes[kept]) if whole else np.asarray(np.memmap(pixels, np.uint8, "r", shape=shape))
    facts = None if listing.facts is None else listing.facts[kept]
    groups = None if listing.groups is None else listing.groups[kept]
    return Split(images, listing.labels[kept], facts=facts, facts_of=images, groups=groups)
