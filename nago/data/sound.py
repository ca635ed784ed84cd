"""Read a recording, and make it the image that a network sees: all of it, as a log-mel spectrogram."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nago.core import sizes
from nago.core.errors import need
from nago.core.sizes import Size
from nago.data import images
from nago.data.images import File

SUFFIXES = frozenset([".wav", ".wave", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"])
RATE = 16_000
MAX_SECONDS = 300
_WINDOW, _POINTS, _HOP, _BANDS = 400, 512, 160, 64
_LOWEST = 50
_FLOOR, _SILENCE = 1e-7, 1e-20
"""Power under this share of the loudest counts as none: 70 dB."""
_BLOCK = 2**16
_SIDES = {1: 32, 8: 64, np.inf: 128}
"""The default size, by the most seconds."""


class TooLong(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is longer than {MAX_SECONDS} s. Cut it into clips")


def is_sound(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def need_soundfile() -> None:
    need("soundfile", "Reading sound", extra="audio")


def seconds(file: File) -> float:
    import soundfile

    with images.open_bytes(file) as stream:
        return float(soundfile.info(stream).duration)


def read(file: File) -> tuple[np.ndarray, int]:
    """The mean of its channels, and its own rate. The error of a file that cannot be used says why."""
    import soundfile

    blocks = []
    try:
        with images.open_bytes(file) as stream, soundfile.SoundFile(stream) as sound:
            while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(1))
                if (len(blocks) - 1) * _BLOCK + len(block) > MAX_SECONDS * sound.samplerate:
                    raise TooLong
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it is no sound that can be read: {error.error_string.rstrip('. ').lower()}") from error
    if not blocks:
        raise ValueError("it holds no samples")
    if not np.isfinite(samples := np.concatenate(blocks)).all():
        raise ValueError("it holds a NaN or an infinity")
    return samples, sound.samplerate


def waveform(file: File) -> np.ndarray:
    """float32 (samples,) at RATE, by Fourier resampling."""
    samples, rate = read(file)
    length = max(1, round(len(samples) * RATE / rate))
    return (
        samples
        if rate == RATE
        else np.fft.irfft(np.fft.rfft(samples), length).astype(np.float32) * (length / len(samples))
    )


def size_for(duration: float) -> Size:
    return next(side for most, side in _SIDES.items() if duration < most)


def _window() -> np.ndarray:
    return np.pad(np.hanning(_WINDOW + 1)[:-1], (_POINTS - _WINDOW) // 2).astype(np.float32)


def _edges() -> list[np.ndarray]:
    """The low end, peak and high end of each band, (bands, 1) each, in steps of the Fourier transform."""
    mels = np.linspace(np.log1p(_LOWEST / 700), np.log1p(RATE / 2 / 700), _BANDS + 2)
    edges = (700 * np.expm1(mels) * _POINTS / RATE).astype(np.float32)[:, None]
    return [edges[:-2], edges[1:-1], edges[2:]]


def spectrogram(samples: np.ndarray, size: Size) -> np.ndarray:
    """float32 (bands, frames, 1), stretched to that size. It is 0 at the loudest point, so the volume has no say."""
    from scipy import fft

    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, _POINTS // 2), _POINTS)[::_HOP]
    low, peak, high = _edges()
    steps = np.arange(_POINTS // 2 + 1, dtype=np.float32)
    filters = np.minimum((steps - low) / (peak - low), (high - steps) / (high - peak)).clip(0)
    power = filters @ np.square(np.abs(fft.rfft(frames * _window()))).T
    return images.resampled(np.log(power / (power.max() + _SILENCE) + _FLOOR)[..., None], size, images.whole)


def add_spectrogram(add: Callable[..., str], samples: str, size: Size) -> str:
    """The same as ONNX nodes, from (batch, 1, samples) to (batch, 1, bands, frames). The filters take no bytes."""

    def whole(*numbers: int) -> Any:
        return np.array(numbers, np.int64)

    low, peak, high = _edges()
    steps = add("Range", *np.array([0, _POINTS // 2 + 1, 1], np.float32))
    rising, falling = add("Div", add("Sub", steps, low), peak - low), add("Div", add("Sub", high, steps), high - peak)
    padded = add("Pad", add("Transpose", samples, perm=[0, 2, 1]), whole(0, _POINTS // 2, 0, 0, _POINTS // 2, 0))
    spectra = add("STFT", padded, np.int64(_HOP), _window())
    squares = add("Transpose", add("ReduceSumSquare", spectra, whole(3)), perm=[0, 3, 2, 1])
    power = add("MatMul", add("Relu", add("Min", rising, falling)), squares)
    loudest = add("Add", add("ReduceMax", power, whole(2, 3)), np.float32(_SILENCE))
    levels = add("Log", add("Add", add("Div", power, loudest), np.float32(_FLOOR)))
    wanted = add("Concat", add("Shape", levels, end=2), whole(*sizes.sides(size)), axis=0)
    return add("Resize", levels, "", "", wanted, mode="linear", antialias=1, exclude_outside=1)
