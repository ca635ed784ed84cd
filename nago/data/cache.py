"""Look at each file of a folder once, for its checksums and its size, and decode the folder once into the cache.

The folder itself is never written to.
"""

import contextlib
import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from nago.core import files, sizes
from nago.core.errors import NAMED, ConfigError, printable
from nago.core.machine import usable_cores
from nago.core.sizes import Size
from nago.data import images, near_copies, sound
from nago.data.dataset import SMALL_IMAGE
from nago.data.images import (
    File,
    decode,
    decode_deep,
    decode_reduced,
    is_deep_grey,
    open_image,
    upright_size,
    window_for,
)
from nago.data.listing import VERSION, Listing, Photos, Reduced, Streamed, cache_home, store_if_possible
from nago.data.split import Split
from nago.data.splitting import BY_CONTENT, checksum, image_key

_OF_CONTENT = [("file", "u8"), ("pixels", "u8"), ("thumbnail", "i1", (near_copies.LENGTH,))]
FACTS = np.dtype([*_OF_CONTENT, ("deep_levels", "u2"), ("has_frames", "?"), ("is_long", "?")])
"""The checksum of a file's bytes and the key of its whole image, both 0 if it is broken.

For a file of more than 8 bits, `deep_levels` are those that it spans once it has 8, or if it is flat, reaches.
"""
_FEWEST_LEVELS = 65
"""14 bits in a file of 16 span one less."""
_CHUNK = 16
_DRAFT_MARGIN = 3
_TINY_BYTES = 2**13
_BILINEAR = Image.Resampling.BILINEAR
Result = TypeVar("Result")
EIGHT_BIT, DEEP, PHOTOS, SOUND, DRAFTS = "", "-deep", "-photos", "-sound", "-drafts"
log = logging.getLogger(__name__)
PHOTO_SIZE = 224
LONG_PHOTO = 1.8
"""Images that are longer than this keep their proportions. Others are stretched to a square."""
_SQUARES = (8, 16, 24, 32, 48, 64, 96, 128, 160, 192, PHOTO_SIZE)
_SAMPLED = 512
_Found = TypeVar("_Found")


def _are_tiny(listing: Listing) -> bool:
    """Such files take their time in Python, where threads only wait for each other, and double the CPU time."""
    with contextlib.suppress(OSError):
        found = map(listing.file, listing.names[:: 1 + len(listing) // _CHUNK])
        return all((len(one) if isinstance(one, bytes) else one.stat().st_size) < _TINY_BYTES for one in found)
    return False


def decoding(listing: Listing, read: Callable[[images.File], Result]) -> Iterator[Result | str]:
    """What `read` gives for each file, or why it is broken. Threads decode in rounds, and so never run far ahead."""

    def attempt(name: str) -> Result | str:
        try:
            return read(listing.file(name))
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            return images.why_broken(error, listing.file(name))

    if listing.is_sound:
        sound.need_soundfile()
    with ThreadPoolExecutor(cores := 1 if _are_tiny(listing) else usable_cores()) as pool:
        for start in range(0, len(listing), step := 4 * cores * _CHUNK):
            chunks = [listing.names[at : at + _CHUNK] for at in range(start, start + step, _CHUNK)]
            for results in pool.map(lambda names: list(map(attempt, names)), chunks):
                yield from results


def _key_of(image: Image.Image, shown: Image.Image) -> int:
    return image_key(*shown.size, (image if images.is_deep_grey(image) else shown).tobytes())


def content_key(path: images.File, is_sound: bool) -> int:
    """The key of its whole image or recording. Raises whatever the decoder raises on a broken file."""
    if is_sound:
        samples, rate = sound.read(path)
        return image_key(len(samples), rate, samples.tobytes())
    with images.open_image(path) as image:
        return _key_of(image, images.shown(image, strict=False))


def _file_key(path: images.File) -> int:
    with images.open_bytes(path) as file:
        return checksum(hashlib.file_digest(file, "sha256").digest())


def _examine(path: images.File, strict: bool) -> tuple[Any, ...]:
    with images.open_image(path) as image:
        is_deep = images.is_deep(image)
        shown = images.shown(image, strict)
        pixels = _key_of(image, shown)
        has_frames = images.has_frames(image)
    levels = np.asarray(shown) if is_deep else None
    deep_levels = 0 if levels is None else int(np.ptp(levels) or levels.max()) + 1
    return _file_key(path), pixels, near_copies.thumbnail(shown), deep_levels, has_frames, False


def _examine_sound(path: images.File, strict: bool) -> tuple[Any, ...]:
    try:
        return _file_key(path), content_key(path, is_sound=True), 0, 0, False, False
    except sound.TooLong:
        return 0, 0, 0, 0, False, True


def survey(listing: Listing, on_file: Callable[[], object] | None = None) -> tuple[np.ndarray, dict[Path, str]]:
    """Decode every file in full. Gives their FACTS, and why each broken one is."""
    facts = np.zeros(len(listing), FACTS)
    broken = {}
    examine = _examine_sound if listing.is_sound else _examine
    for row, result in enumerate(decoding(listing, lambda path: examine(path, listing.is_strict))):
        if isinstance(result, str):
            broken[listing.folder / listing.names[row]] = result
        else:
            facts[row] = result
        if on_file:
            on_file()
    return facts, broken


def losses(listing: Listing, keeps_depth: bool) -> dict[Path, str]:
    """The files of a surveyed listing that decoding would lose much of, each with the reason and a remedy.

    One dark file says nothing of its depth, so the deep ones are judged together.
    """
    assert listing.facts is not None
    levels = listing.facts["deep_levels"]
    is_faint = (levels > 0) & (levels < _FEWEST_LEVELS)
    is_faint &= not keeps_depth and 2 * is_faint.sum() > np.count_nonzero(levels)
    found = {
        row: f"it has more than 8 bits, of which {levels[row]} levels would remain. Scale it to its type's full range, "
        "make all files grey and deep, or give arrays."
        for row in np.flatnonzero(is_faint).tolist()
    }
    frames = "it has several frames or pages. Save each one that matters as a file."
    found |= dict.fromkeys(np.flatnonzero(listing.facts["has_frames"]).tolist(), frames)
    found |= dict.fromkeys(np.flatnonzero(listing.facts["is_long"]).tolist(), f"{sound.TooLong()}.")
    return {listing.folder / listing.names[row]: found[row] for row in sorted(found)}


class Form(NamedTuple):
    """How images are cached: at that `size` as EIGHT_BIT, DEEP or SOUND, or as PHOTOS with at most that short side.

    DRAFTS are what all small sizes of a camera's photographs are made from. They have sizes of their own.
    """

    size: Size
    kind: str
    is_cropped: bool

    def __str__(self) -> str:
        return f"{sizes.flag(self.size)}{self.kind}{'-cropped' * self.is_cropped}"

    def read(self, file: File, strict: bool) -> np.ndarray:
        if self.kind == SOUND:
            return sound.spectrogram(sound.waveform(file), self.size)
        if self.kind == DRAFTS:
            return images.decode_draft(file, strict)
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
    with files.cache_lock(home := stem.parent):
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
    if not files.matches_checksum(path):
        if not write:
            return listing
        with _filling(stem):
            if not files.matches_checksum(path):
                log.info(printable(f"Reading {len(listing):,} files in {listing.folder}, once."))
                with files.storing_with_checksum(path) as partial, partial.open("wb") as out:
                    np.save(out, survey(listing)[0])
    return replace(listing, facts=np.load(path))


def _in_form(listing: Listing, form: Form) -> Iterator[np.ndarray | str]:
    """As `decoding`. Large photographs are read once for all the sizes that `auto` tries, with the same pixels."""

    def read(part: Listing) -> Iterator[np.ndarray | str]:
        return decoding(part, lambda file: form.read(file, listing.is_strict))

    height, width = sizes.sides(form.size)
    least = max(height, width) + _DRAFT_MARGIN
    sides = _sides(listing.sample(_CHUNK)) if form.kind == EIGHT_BIT and not form.is_cropped else ()
    if 2 * sum(min(one) >= max(images.LARGE_SIDE, 8 * least) for one in sides) < min(len(listing), _CHUNK):
        yield from read(listing)
        return
    pixels, index = _paths(listing, drafts := Form(images.LARGE_SIDE // 4, DRAFTS, is_cropped=False))
    _fill(pixels, index, listing, drafts)
    with np.load(index) as stored:
        reduced, serves = Reduced(pixels, stored["sizes"]), stored["sizes"].min(1) >= least
    others = read(listing.take(np.flatnonzero(~serves), listing.part))
    for row in range(len(listing)):
        yield np.asarray(reduced.image(row).resize((width, height), _BILINEAR)) if serves[row] else next(others)


def _paths(listing: Listing, form: Form) -> tuple[Path, Path]:
    """Those of the pixels and of their index."""
    pixels = Path(f"{stem_of(listing)}-{form}.u8")
    return pixels, pixels.with_suffix(".npz")


def _fill(pixels: Path, index: Path, listing: Listing, form: Form) -> None:
    """Unless both are sound. The index, written last, has each file's height and width, and why each broken one is."""
    if files.matches_checksum(index) and files.matches_checksum(pixels):
        return
    needed = len(listing) * sizes.area(form.size) * (3 if form.kind == EIGHT_BIT else 4)
    if needed > shutil.disk_usage(pixels.parent).free:
        raise ConfigError(
            f"The decoded images need {needed / 2**30:.1f} GiB, more than is free in {pixels.parent}. "
            "Set NAGO_CACHE to a larger disk, or lower --image-size."
        )

    found = np.zeros((len(listing), 2), np.int64)
    broken = []
    log.debug(printable(f"Decoding {len(listing):,} files in {listing.folder}, as {form}."))
    index.unlink(missing_ok=True)
    with files.storing_with_checksum(pixels) as partial, partial.open("wb") as out:
        for row, result in enumerate(_in_form(listing, form)):
            if isinstance(result, str):
                broken.append(printable(f"{listing.names[row]}: {result}"))
            else:
                found[row] = result.shape[:2]
                out.write(result.tobytes())
    with files.storing_with_checksum(index) as partial, partial.open("wb") as out:
        np.savez(out, sizes=found, broken=np.array(broken[: NAMED + 1], str))


def _without_broken(listing: Listing, kept: np.ndarray, broken: Sequence[str]) -> Listing:
    """The `kept` files. `broken` has a line for each of the first few others."""
    if broken:
        names = "".join(f"\n  {printable(listing.folder)}/{line}" for line in broken[:NAMED])
        more = "\n  and more, which nago data check lists" if len(broken) > NAMED else ""
        log.warning("Left out %d broken files. Replace or remove them:%s%s", (~kept).sum(), names, more)
    if not kept.any():
        raise ConfigError(printable(f"No file in {listing.folder} can be read, such as {broken[0]}. Replace them."))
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
        sounds=list(map(listing.file, listing.names)) if listing.is_sound else (),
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
    pixels, index = _paths(listing, form)
    if not (files.matches_checksum(index) and files.matches_checksum(pixels)):
        with _filling(stem_of(listing)):
            _fill(pixels, index, listing, form)
    with np.load(index) as stored:
        found = stored["sizes"]
        kept = found.all(1)
        listing = _without_broken(listing, kept, stored["broken"].tolist())
    shape = len(listing), *sizes.sides(form.size)
    if form.kind == PHOTOS:
        return _split(Reduced(pixels, found[kept]), listing)
    if form.kind == SOUND:
        return _split(np.asarray(np.memmap(pixels, np.float32, "r", shape=(*shape, 1))), listing)
    if form.kind == DEEP:  # As for all files, the network sees three channels.
        return _split(np.broadcast_to(np.memmap(pixels, np.float32, "r", shape=(*shape, 1)), (*shape, 3)), listing)
    return _split(np.asarray(np.memmap(pixels, np.uint8, "r", shape=(*shape, 3))), listing)


def _headers(listing: Listing, read: Callable[[Image.Image], _Found]) -> Iterator[_Found]:
    for name in listing.names:
        with contextlib.suppress(Exception), open_image(listing.file(name)) as image:  # Decoding names these.
            yield read(image)


def _sides(listing: Listing) -> Iterator[tuple[int, int]]:
    def sides(image: Image.Image) -> tuple[int, int]:
        is_plain = listing.is_strict or image.width == image.height
        return (image.size if is_plain else upright_size(image, strict=False))[::-1]

    return _headers(listing, sides)


def are_deep(listing: Listing) -> bool:
    """Whether all files are grey with 16 bits or more, and so keep their values."""
    found = _headers(listing, is_deep_grey)
    return listing.version > 1 and next(found, False) and all(found)


def _in_proportion(height: float, width: float) -> Size:
    scale = min(1, PHOTO_SIZE / math.sqrt(height * width), sizes.MAX_IMAGE_SIZE / max(height, width))
    return sizes.of(max(1, round(scale * height)), max(1, round(scale * width)))


def near_their_own(listing: Listing) -> Size:
    """The images' own size if they have one, and otherwise one just below their median.

    It is at most a photograph's.
    """
    if listing.is_sound:
        lengths = [one for one in decoding(listing.sample(_SAMPLED), sound.seconds) if not isinstance(one, str)]
        return sound.size_for(float(np.median(lengths or [0])))
    found = np.array(list(_sides(listing.sample(_SAMPLED)))).reshape(-1, 2)
    if not len(found):
        return PHOTO_SIZE
    height, width = np.median(found, axis=0).tolist()
    is_own = (found == found[0]).all() and height * width <= PHOTO_SIZE**2
    if is_own or max(height, width) > LONG_PHOTO * min(height, width):
        return _in_proportion(height, width)
    side = math.sqrt(height * width)
    return max((square for square in _SQUARES if square <= side), default=round(side))


def _size_of_all(height: int, width: int, version: int) -> Size:
    if version == 1:
        return min(height, width) if max(height, width) <= SMALL_IMAGE else PHOTO_SIZE
    if height * width <= SMALL_IMAGE**2:
        return sizes.of(height, width)
    return PHOTO_SIZE if max(height, width) <= LONG_PHOTO * min(height, width) else _in_proportion(height, width)


def as_published(listing: Listing, write: bool) -> Size:
    """For published sets and stored work: 224, unless all images are alike, and are small or long."""
    found = _sides(listing)
    if (first := next(found, None)) is None or (size := _size_of_all(*first, listing.version)) == PHOTO_SIZE:
        return PHOTO_SIZE
    if files.matches_checksum(note := Path(f"{stem_of(listing)}-size.json")):
        return sizes.checked("image_size", files.unstamp(files.read_json(note), "cache", VERSION, note)["image_size"])
    size = size if all(other == first for other in found) else PHOTO_SIZE
    if write:
        store_if_possible(note, files.stamp("cache", VERSION) | {"image_size": size})
    return size
