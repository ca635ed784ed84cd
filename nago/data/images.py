"""Decode one image file into the pixels that a viewer shows."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = frozenset(
    ".avif .bmp .dib .gif .j2k .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
# The content decides among these. Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")


def open_image(path: Path) -> Image.Image:
    return Image.open(path, formats=_FORMATS)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip these to 0..255, and not scale them.
        levels = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        image = Image.fromarray((np.clip(np.nan_to_num(levels) / white, 0, 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def square(image: Image.Image, side: int) -> np.ndarray:
    """The centre square of `image`, as uint8 (side, side, channels)."""
    fitted = image if image.size == (side, side) else ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
    return np.asarray(fitted).reshape(side, side, -1)


def decode(path: Path, side: int) -> np.ndarray:
    """Upright RGB, with transparency over white. Raises whatever Pillow raises on a broken file."""
    with open_image(path) as image:
        image.draft(None, (2 * side, 2 * side))
        ImageOps.exif_transpose(image, in_place=True)
        return square(_rgb(image), side)
