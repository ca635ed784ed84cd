"""Decode a folder once, into a file of raw pixels in the cache. The folder itself is only read."""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nago import caching, files, sizes
from nago.data.images import File, decode, decode_deep, decode_reduced, window_for
from nago.data.listing import BY_CONTENT, Listing, cache_home
from nago.data.names import NAMED
from nago.data.photos import Photos, Reduced, Streamed
from nago.data.split import Split
from nago.data.survey import decoding, survey
from nago.errors import ConfigError, printable
from nago.sizes import Size

EIGHT_BIT, DEEP, PHOTOS = "", "-deep", "-photos"
log = logging.getLogger(__name__)


class Form(NamedTuple):
    """How images are cached: at that `size` as EIGHT_BIT or DEEP, or as PHOTOS with a short side of at most `size`."""

    size: Size
    kind: str
    is_cropped: bool

    def __str__(self) -> str:
        return f"{sizes.flag(self.size)}{self.kind}{'-cropped' * self.is_cropped}"

    def read(self, file: File, strict: bool) -> np.ndarray:
        if self.kind == PHOTOS:
            return decode_reduced(file, sizes.side(self.size), strict)
        window = window_for(self.size, 1.0 if self.is_cropped else None)
        return decode_deep(file, self.size, window) if self.kind == DEEP else decode(file, self.size, window, strict)


def stem_of(listing: Listing) -> Path:
    """The start of the names of the files that belong to the folder as it now is."""
    digest = hashlib.sha256(listing.digest.encode() + listing.state).hexdigest()[:16]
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


def surveyed(listing: Listing, write: bool) -> Listing:
    """The listing with its `facts`. Without `write` nothing is decoded, so it has them only if they are cached."""
    if listing.facts is not None:
        return listing
    stem = stem_of(listing)
    path = Path(f"{stem}-facts.npy")
    if not caching.is_sound(path):
        if not write:
            return listing
        with _filling(stem):
            if not caching.is_sound(path):
                log.info(printable(f"Reading {len(listing):,} images in {listing.folder}, once."))
                with caching.storing(path) as partial, partial.open("wb") as out:
                    np.save(out, survey(listing)[0])
    return replace(listing, facts=np.load(path))


def _fill(pixels: Path, index: Path, listing: Listing, form: Form) -> None:
    """The index, which is written last, has each file's height and width, and why each broken one is."""
    needed = len(listing) * sizes.area(form.size) * (3 if form.kind == EIGHT_BIT else 4)
    if needed > shutil.disk_usage(pixels.parent).free:
        raise ConfigError(
            f"The decoded images need {needed / 2**30:.1f} GiB, more than is free in {pixels.parent}. "
            "Set NAGO_CACHE to a larger disk, or lower --image-size."
        )

    found = np.zeros((len(listing), 2), np.int64)
    broken = []
    log.info(printable(f"Decoding {len(listing):,} images in {listing.folder}, once."))
    index.unlink(missing_ok=True)
    with caching.storing(pixels) as partial, partial.open("wb") as out:
        for row, result in enumerate(decoding(listing, lambda file: form.read(file, listing.is_strict))):
            if isinstance(result, str):
                broken.append(printable(f"{listing.names[row]}: {result}"))
            else:
                found[row] = result.shape[:2]
                out.write(result.tobytes())
    with caching.storing(index) as partial, partial.open("wb") as out:
        np.savez(out, sizes=found, broken=np.array(broken[: NAMED + 1], str))


def _without_broken(listing: Listing, kept: np.ndarray, broken: Sequence[str]) -> Listing:
    """The `kept` files. `broken` has a line for each of the first few others."""
    if broken:
        names = "".join(f"\n  {printable(listing.folder)}/{line}" for line in broken[:NAMED])
        more = "\n  and more, which nago data check lists" if len(broken) > NAMED else ""
        log.warning("Left out %d broken image files. Replace or remove them:%s%s", (~kept).sum(), names, more)
    if not kept.any():
        raise ConfigError(f"No image in {printable(listing.folder)} can be read. Replace them.")
    return listing if kept.all() else listing.take(np.flatnonzero(kept), listing.part)


def _split(images: np.ndarray | Photos, listing: Listing) -> Split:
    return Split(
        images,
        listing.labels,
        facts=listing.facts,
        facts_of=images,
        groups=listing.groups,
        group_names=listing.group_names,
        names=listing.names,
    )


def streamed(listing: Listing, is_cropped: bool) -> Split:
    """The files themselves, less the broken ones, which are named. Stored work meets those as it goes."""
    if listing.version >= BY_CONTENT:
        kept = listing.copies != 0
        reasons = survey(listing.take(np.flatnonzero(~kept)[: NAMED + 1], "broken"))[1]
        lines = [printable(f"{path.relative_to(listing.folder)}: {reason}") for path, reason in reasons.items()]
        listing = _without_broken(listing, kept, lines)
    return _split(Streamed(listing, is_cropped), listing)


def decoded(listing: Listing, form: Form) -> Split:
    """The images of a surveyed listing, less the broken ones, which are named.

    Processes that start together decode once.
    """
    stem = stem_of(listing)
    pixels = Path(f"{stem}-{form}.u8")
    index = pixels.with_suffix(".npz")
    if not (caching.is_sound(index) and caching.is_sound(pixels)):
        with _filling(stem):
            if not (caching.is_sound(index) and caching.is_sound(pixels)):
                _fill(pixels, index, listing, form)
    with np.load(index) as stored:
        found = stored["sizes"]
        kept = found.all(1)
        listing = _without_broken(listing, kept, stored["broken"].tolist())
    shape = len(listing), *sizes.sides(form.size)
    if form.kind == PHOTOS:
        return _split(Reduced(pixels, found[kept]), listing)
    if form.kind == DEEP:  # As for all files, the network sees three channels.
        return _split(np.broadcast_to(np.memmap(pixels, np.float32, "r", shape=(*shape, 1)), (*shape, 3)), listing)
    return _split(np.asarray(np.memmap(pixels, np.uint8, "r", shape=(*shape, 3))), listing)
