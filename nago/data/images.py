"""Decode one image file into the pixels that a viewer shows."""

import contextlib
import functools
import io
import math
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from nago.core import sizes
from nago.core.sizes import Size

SUFFIXES = frozenset(
    ".apng .avif .bmp .dib .gif .ico .j2k .jfif .jp2 .jpe .jpeg .jpg .jpx .mpo .pbm .pcx .pgm .png .pnm .ppm .psd "  # noqa: SIM905
    ".qoi .tga .tif .tiff .webp".split()
)
OTHER_IMAGES = frozenset(
    ".arw .cr2 .cr3 .dcm .dng .eps .exr .hdr .heic .heif .hif .jxl .nef .orf .raf .raw .rw2 .svg".split()  # noqa: SIM905
)
CONVERT = "Convert them to JPEG or PNG, for example with ImageMagick: magick mogrify -format jpg FILES"
# The content decides among these. Pillow's other formats include some that start outside programs.
_FORMATS = (
    *("JPEG", "PNG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "PPM"),
    *("JPEG2000", "AVIF", "PSD", "QOI", "ICO", "PCX", "TGA"),
)
LARGE_SIDE = 1024
MAX_ASPECT = 4
"""A reduced copy keeps the middle of a longer panorama."""
File = Path | bytes
"""An image file, or its content."""
Window = Callable[[int, int], tuple[float, float, float, float]]
"""From an image's width and height to the left, top, right and bottom of a part of it."""


def open_bytes(file: File) -> io.BufferedReader | io.BytesIO:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if not stat.S_ISREG(file.stat().st_mode):  # Opening a pipe would wait for ever.
        raise OSError("it is a pipe or a device, and not a file")
    return file.open("rb")


@contextlib.contextmanager
def open_image(path: File) -> Iterator[Image.Image]:
    """Given a path, Pillow would map a raw TIFF, and scramble one that is stored on its side."""
    with open_bytes(path) as file, Image.open(file, formats=_FORMATS) as image:
        yield image


def why_broken(error: Exception, file: File) -> str:
    with contextlib.suppress(OSError), open_bytes(file) as stream:
        if not (start := stream.read(12)):
            return "it is empty"
        if isinstance(error, UnidentifiedImageError):
            if start[8:] in (b"WAVE", b"AIFF") or start.startswith((b"fLaC", b"OggS", b"ID3")):
                return "it is a sound, and no image"
            return "it is damaged, or in a format such as HEIC that must be converted"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@functools.lru_cache(64)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or does not fit the pixels, which viewers ignore."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(own).startswith("sRGB IEC"):
            flags = ImageCms.Flags.NOCACHE  # Threads share it.
            return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    return None


def is_deep_grey(image: Image.Image) -> bool:
    """Whether Pillow holds its pixels in 16 bits or more, which it does only for grey."""
    return image.mode[0] in "IF"


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey to 0..255, and not scale it."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    whites: tuple[int, ...] = (65535,) if image.mode.startswith("I;") or image.format == "PPM" else (255, 65535)
    whites = (1, *whites) if image.mode == "F" else whites
    white = next((white for white in whites if levels.max() <= white), levels.max())
    grey = (np.clip(levels / white, 0, 1) * 255).round().astype(np.uint8)
    grey[levels == image.info.get("transparency", math.nan)] = 255
    return Image.fromarray(grey)


def _rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    image = _eight_bits(image) if is_deep_grey(image) else image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha:
        image = image.convert("L") if image.mode == "LA" else image.convert("RGBA").convert("RGB")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    transform = _to_srgb(profile, image.mode) if isinstance(profile, bytes) and profile else None
    image = transform.apply(image) if transform else image if image.mode == "RGB" else image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def centre(share: float = 1.0) -> Window:
    """The square in the middle, with that share of the short side."""

    def window(width: int, height: int) -> tuple[float, float, float, float]:
        side = share * min(width, height)
        return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2

    return window


def whole(width: int, height: int) -> tuple[float, float, float, float]:
    return 0, 0, width, height


def window_for(size: Size, centre_crop: float | None) -> Window:
    """All of an image. Only a square size with a `centre_crop` shows that share of its middle."""
    return centre(centre_crop) if centre_crop and isinstance(size, int) else whole


def resampled(pixels: np.ndarray, size: Size, window: Window) -> np.ndarray:
    """(height, width, channels) at another size. uint8 keeps its type, and all others become float32."""
    box = window(pixels.shape[1], pixels.shape[0])
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    resized = (
        Image.fromarray(plane).resize(sizes.sides(size)[::-1], Image.Resampling.BILINEAR, box) for plane in planes
    )
    return np.stack(list(map(np.asarray, resized)), 2)


def cropped(image: Image.Image, window: Window, side: int) -> np.ndarray:
    """uint8 (side, side, channels)."""
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, window(*image.size))).reshape(
        side, side, -1
    )


def is_deep(image: Image.Image) -> bool:
    """Whether a file has more than 8 bits a channel. Ask before it loads: Pillow shows deep colour as plain RGB."""
    if is_deep_grey(image):
        return True
    if image.format == "TIFF":
        return bool(np.max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, 1)) > 8)
    layouts = [tile.args for tile in getattr(image, "tile", [])]
    if image.format == "PPM":
        return any(isinstance(layout, tuple) and layout[-1] > 255 for layout in layouts)
    return image.format == "PNG" and any(";16" in str(layout) for layout in layouts)


def has_frames(image: Image.Image) -> bool:
    """Whether a file has further frames or pages. A camera's previews (MPO) and a drawing's layers (PSD) are none."""
    try:
        return image.format not in ("MPO", "PSD") and bool(getattr(image, "is_animated", False))
    except Exception:  # A second frame is there, but damaged. The first still decodes.
        return True


def _reading_exif(strict: bool) -> contextlib.AbstractContextManager[None]:
    """Viewers ignore a damaged EXIF block. For the `strict` reading of data version 1, it breaks the file."""
    return contextlib.nullcontext() if strict else contextlib.suppress(Exception)


def upright_size(image: Image.Image, strict: bool) -> tuple[int, int]:
    if image.format == "PNG":  # Its tag may follow its pixels, whose faults must not pass for the tag's.
        image.load()
    with _reading_exif(strict):
        # Pillow turns a TIFF by itself.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            return image.height, image.width
    return image.size


def shown(image: Image.Image, strict: bool) -> Image.Image:
    """The whole image, upright and in sRGB, with transparency over white."""
    image.load()
    with _reading_exif(strict):
        ImageOps.exif_transpose(image, in_place=True)
    return _rgb(image)


def _part(image: Image.Image, window: Window, size: tuple[int, int], strict: bool) -> np.ndarray:
    """A window of the image as it is shown. A JPEG decodes no finer than is needed."""
    width, height = upright_size(image, strict)
    left, top, right, bottom = window(width, height)
    if (spare := min((right - left) / size[0], (bottom - top) / size[1])) >= 2:
        image.draft(None, (math.ceil(image.width / spare), math.ceil(image.height / spare)))
    image = shown(image, strict)
    across = image.width / width
    down = image.height / height
    box = left * across, top * down, min(right * across, image.width), min(bottom * down, image.height)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, box))


def decode(path: File, size: Size, window: Window, strict: bool = False) -> np.ndarray:
    """uint8 (height, width, 3). Raises whatever Pillow raises on a broken file."""
    height, width = sizes.sides(size)
    with open_image(path) as image:
        return _part(image, window, (width, height), strict)


def decode_draft(path: File, strict: bool = False) -> np.ndarray:
    """A large JPEG at an eighth of its size, which is what `decode` reads of it for any smaller size. Else nothing."""
    with open_image(path) as image:
        if image.format not in ("JPEG", "MPO") or min(image.size) < LARGE_SIDE:
            return np.zeros((0, 0, 3), np.uint8)
        image.draft(None, (1, 1))
        return np.asarray(shown(image, strict))


def decode_deep(path: File, size: Size, window: Window) -> np.ndarray:
    """float32 (height, width, 1): the very values of a grey file with 16 bits or more."""
    with open_image(path) as image:
        if not is_deep_grey(image):
            raise ValueError("it is no grey image of 16 bits or more, as the training images are")
        image.load()
        with _reading_exif(strict=False):
            ImageOps.exif_transpose(image, in_place=True)
        levels = np.asarray(image, np.float32)
    if not np.isfinite(levels).all():
        raise ValueError("it holds a NaN or an infinity")
    return resampled(levels[..., None], size, window)


def decode_reduced(path: File, side: int, strict: bool = False) -> np.ndarray:
    """The whole image as uint8 (height, width, 3), shrunk until its short side is at most `side`."""
    with open_image(path) as image:
        whole = upright_size(image, strict)
        width, height = (min(length, MAX_ASPECT * min(whole)) for length in whole)
        left, top, factor = (whole[0] - width) / 2, (whole[1] - height) / 2, min(1, side / min(whole))
        size = round(width * factor), round(height * factor)
        return _part(image, lambda *_: (left, top, left + width, top + height), size, strict)
