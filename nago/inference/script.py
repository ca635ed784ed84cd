"""Predict with an ONNX file of NAGO's, and print a line for each image, sound or row of an .npy file."""

import contextlib
import io
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import ExifTags, Image, ImageCms, ImageOps

session = onnxruntime.InferenceSession(__file__.removesuffix(".py"))
notes = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items() if "." not in key}
[wanted] = session.get_inputs()
channels, *sides = wanted.shape[1:]
is_eight_bit = notes.get("eight_bit", True)


def margins(width: int, height: int) -> tuple[float, float]:
    """The shares to leave out at each edge. Only a network for a published set has any."""
    side = notes.get("centre_crop", 0) * min(width, height) * (sides[0] == sides[-1])
    return ((1 - side / width) / 2, (1 - side / height) / 2) if side else (0, 0)


def resized(image: Image.Image, across: float, down: float) -> Image.Image:
    box = across * image.width, down * image.height, (1 - across) * image.width, (1 - down) * image.height
    return image.resize((sides[-1], math.prod(sides[:-1])), Image.Resampling.BILINEAR, box)


def read_image(path: str) -> Any:
    """As a viewer shows it: upright, in sRGB, and over white. Deep grey stays deep if the network trained on that."""
    image: Any = Image.open(io.BytesIO(Path(path).read_bytes()))
    profile, is_16_bit = image.info.get("icc_profile"), image.mode.startswith("I;") or image.format == "PPM"
    is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    width, height = image.size[::-1] if is_turned else image.size
    across, down = margins(width, height)
    if (spare := min((1 - 2 * across) * width / sides[-1], (1 - 2 * down) * height / math.prod(sides[:-1]))) >= 2:
        image.draft(None, [math.ceil(length / spare) for length in image.size])  # A JPEG decodes coarsely.
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        levels = np.asarray(image, np.float32)
        if not is_eight_bit:
            return np.stack([np.asarray(resized(Image.fromarray(levels), across, down))] * channels)
        whites = [65535] if is_16_bit else [1, 255, 65535][image.mode != "F" :]
        grey = (levels / next((white for white in whites if levels.max() <= white), levels.max())).clip(0, 1)
        grey[levels == image.info.get("transparency", math.nan)] = 1
        image = Image.fromarray((255 * grey).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A")
    image = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
    with contextlib.suppress(ImageCms.PyCMSError):  # There is no profile, or a damaged one.
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    image = resized(Image.composite(image.convert("RGB"), Image.new("RGB", image.size, "white"), alpha), across, down)
    pixels = np.atleast_3d(image.convert("L") if channels == 1 else image).transpose(2, 0, 1)
    return pixels / 255 if is_eight_bit else pixels


def read_array(path: str) -> Any:
    """One input or several, with the axes of the training arrays."""
    rows, layout = np.load(path), notes.get("layout", "nhwc")
    layout = "nl" if layout == "ncl" and channels == 1 and rows.ndim < 3 else layout
    rows = rows[None] if rows.ndim < len(layout) else rows
    rows = np.moveaxis(rows, layout.index("c"), 1) if "c" in layout else rows[:, None]
    if "stretched" in notes:
        places = np.linspace(0, rows.shape[2] - 1, sides[0])
        return [[np.interp(places, range(len(levels)), levels) for levels in row] for row in rows]
    are_levels = is_eight_bit and (rows.dtype == np.uint8 or (rows > 1.5).any())
    if list(rows.shape[2:]) != sides and len(sides) == 2:
        planes = rows if rows.dtype == np.uint8 else rows.astype(np.float32)
        rows = np.array([[resized(Image.fromarray(one), *margins(*one.T.shape)) for one in row] for row in planes])
    return rows / 255 if are_levels else rows


def read_sound(path: str) -> Any:
    """The mean of its channels, at the network's rate."""
    import soundfile

    samples, rate = soundfile.read(path, always_2d=True)
    length = max(1, round(len(samples) * notes["sample_rate"] / rate))
    return np.fft.irfft(np.fft.rfft(samples.mean(1)), length) * length / len(samples)


def in_words(outputs: Any) -> str:
    named = dict(zip(notes["class_names"] or map(str, range(len(outputs))), outputs.tolist(), strict=True))
    if notes.get("target") == "labels":
        return ";".join(name for name, logit in named.items() if logit > 0)
    if "target" in notes:
        return " ".join(f"{number:.12g}" for number in named.values())
    return f"{list(named)[outputs.argmax()]} {1 / np.exp(outputs - outputs.max()).sum():.1%}"


read_file, shape = (read_sound, [-1]) if "sample_rate" in notes else (read_image, sides)
for path in sys.argv[1:]:
    for row in read_array(path) if path.lower().endswith(".npy") else [read_file(path)]:
        batch = np.reshape(row, (1, channels, *shape)).astype(np.float64 if "double" in wanted.type else np.float32)
        print(in_words(session.run(None, {wanted.name: batch})[0][0]))
