"""Decode a folder once, into a file of raw pixels in the cache. The folder itself is only read."""

import contextlib
import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from nago import caching, files, sizes
from nago.data.dataset import SMALL_IMAGE
from nago.data.images import File, decode, decode_deep, decode_reduced, is_deep_grey, open_image, upright_size
from nago.data.listing import VERSION, Listing, cache_home, store_if_possible
from nago.data.names import NAMED
from nago.data.photos import Reduced
from nago.data.split import Split
from nago.data.survey import LONG_PHOTO, decoding, survey
from nago.errors import ConfigError, printable
from nago.sizes import Size

PHOTO_SIZE = 224
EIGHT_BIT, DEEP, PHOTOS = "", "-deep", "-whole"
"""The forms in which images are cached, as they end a file's name."""
_Found = TypeVar("_Found")
log = logging.getLogger(__name__)


def _stem(listing: Listing) -> Path:
    """The start of the names of the files that belong to the folder as it now is."""
    digest = hashlib.sha256(listing.digest.encode() + listing.stamps.tobytes()).hexdigest()[:16]
    part = f"{listing.part}{listing.read_with}, version {listing.version}"
    return cache_home(listing.folder / listing.source, part) / digest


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


def _headers(listing: Listing, read: Callable[[Image.Image], _Found]) -> Iterator[_Found]:
    for name in listing.names:
        with contextlib.suppress(Exception), open_image(listing.file(name)) as image:  # Decoding names these.
            yield read(image)


def are_deep(listing: Listing) -> bool:
    """Whether all files are grey with 16 bits or more, and so keep their values."""
    found = _headers(listing, is_deep_grey)
    return listing.version > 1 and next(found, False) and all(found)


def _size_of_all(height: int, width: int, version: int) -> Size:
    """What images train at if they all have these sides."""
    if version == 1:
        return min(height, width) if max(height, width) <= SMALL_IMAGE else PHOTO_SIZE
    if height * width <= SMALL_IMAGE**2:
        return sizes.of(height, width)
    if max(height, width) <= LONG_PHOTO * min(height, width):
        return PHOTO_SIZE
    scale = min(1, PHOTO_SIZE / math.sqrt(height * width), sizes.MAX_IMAGE_SIZE / max(height, width))
    return max(1, round(scale * height)), max(1, round(scale * width))


def own_size(listing: Listing, write: bool) -> Size:
    """The images' own if all are alike and small, their proportions if all are alike and long, and otherwise 224."""

    def sides(image: Image.Image) -> tuple[int, int]:
        is_plain = listing.is_strict or image.width == image.height
        return (image.size if is_plain else upright_size(image, strict=False))[::-1]

    found = _headers(listing, sides)
    if (first := next(found, None)) is None or (size := _size_of_all(*first, listing.version)) == PHOTO_SIZE:
        return PHOTO_SIZE
    if caching.is_sound(note := Path(f"{_stem(listing)}-size.json")):
        return sizes.checked("image_size", files.unstamp(files.read_json(note), "cache", VERSION, note)["image_size"])
    size = size if all(other == first for other in found) else PHOTO_SIZE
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


def _fill(pixels: Path, index: Path, listing: Listing, size: Size, form: str) -> None:
    """The index, which is written last, has each file's height and width, and why each broken one is."""
    if (needed := len(listing) * sizes.area(size) * (3 if form == EIGHT_BIT else 4)) > shutil.disk_usage(
        pixels.parent
    ).free:
        raise ConfigError(
            f"The decoded images need {needed / 2**30:.1f} GiB, more than is free in {pixels.parent}. "
            "Set NAGO_CACHE to a larger disk, or lower --image-size."
        )

    def read(file: File) -> np.ndarray:
        if form == PHOTOS:
            return decode_reduced(file, sizes.side(size), listing.is_strict)
        return decode_deep(file, size) if form == DEEP else decode(file, size, strict=listing.is_strict)

    found = np.zeros((len(listing), 2), np.int64)
    broken = []
    log.info(printable(f"Decoding {len(listing):,} images in {listing.folder}, once."))
    index.unlink(missing_ok=True)
    with caching.storing(pixels) as partial, partial.open("wb") as out:
        for row, result in enumerate(decoding(listing, read)):
            if isinstance(result, str):
                broken.append(printable(f"{listing.names[row]}: {result}"))
            else:
                found[row] = result.shape[:2]
                out.write(result.tobytes())
    with caching.storing(index) as partial, partial.open("wb") as out:
        np.savez(out, sizes=found, broken=np.array(broken[: NAMED + 1], str))


def decoded(listing: Listing, size: Size, form: str) -> Split:
    """The images of a surveyed listing, less the broken ones, which are named.

    They are a mapped array of that size, or PHOTOS with a short side of at most `size`.
    Processes that start together decode once.
    """
    stem = _stem(listing)
    pixels = Path(f"{stem}-{sizes.flag(size)}{form}.u8")
    index = pixels.with_suffix(".npz")
    if not (caching.is_sound(index) and caching.is_sound(pixels)):
        with _filling(stem):
            if not (caching.is_sound(index) and caching.is_sound(pixels)):
                _fill(pixels, index, listing, size, form)
    with np.load(index) as stored:
        found = stored["sizes"]
        broken = stored["broken"].tolist()
    kept = found.all(1)
    if broken:
        names = "".join(f"\n  {printable(listing.folder)}/{line}" for line in broken[:NAMED])
        more = "\n  and more, which nago data check lists" if len(broken) > NAMED else ""
        log.warning("Left out %d broken image files. Replace or remove them:%s%s", (~kept).sum(), names, more)
    if not kept.any():
        raise ConfigError(f"No image in {printable(listing.folder)} can be read. Replace them.")
    shape = int(kept.sum()), *sizes.sides(size)
    images: Reduced | np.ndarray
    if form == PHOTOS:
        images = Reduced(pixels, found[kept])
    elif form == DEEP:  # As for all files, the network sees three channels.
        images = np.broadcast_to(np.memmap(pixels, np.float32, "r", shape=(*shape, 1)), (*shape, 3))
    else:
        images = np.asarray(np.memmap(pixels, np.uint8, "r", shape=(*shape, 3)))
    facts = None if listing.facts is None else listing.facts[kept]
    groups = None if listing.groups is None else listing.groups[kept]
    return Split(images, listing.labels[kept], facts=facts, facts_of=images, groups=groups)
