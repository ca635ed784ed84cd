"""CIFAR-10 and CIFAR-100, in their Python and their binary form."""

import codecs
import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from nago.core import files
from nago.core.errors import ConfigError
from nago.data.dataset import OFFICIAL, Dataset
from nago.data.split import Split

_MAX_BYTES = 2**28
_PIXELS = 3 * 32 * 32


@dataclass(frozen=True)
class _Files:
    """The names in the Python form. The binary form adds .bin, and has `label_bytes` with the fine label last."""

    train: tuple[str, ...]
    test: str
    meta: str
    prefix: str
    names_file: str
    label_bytes: int


FILES = {
    "cifar10": _Files(
        tuple(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta", "", "batches.meta.txt", 1
    ),
    "cifar100": _Files(("train",), "test", "meta", "fine_", "fine_label_names.txt", 2),
}


class _Inert:
    """Stands in for a pickled NumPy array or type, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """Builds plain values and `_Inert`s, and can call nothing else. torchvision's reader would unpickle freely."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
            "scalar",
        ):
            return _Inert
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _text(value: bytes | str) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _array(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_array, value))
    if not isinstance(value, _Inert):
        return value
    parts = getattr(value, "state", value.arguments)
    [kind] = (part for part in parts if isinstance(part, _Inert))
    [content] = (part for part in parts if isinstance(part, bytes | bytearray))
    found = np.frombuffer(content, _text(kind.arguments[0]))
    if hasattr(value, "state"):
        return found.reshape(parts[1], order="F" if parts[3] else "C")
    return found.reshape(parts[2], order=parts[3]) if len(parts) > 2 else found[0]


def _unpickled(path: Path, *keys: str) -> list[Any]:
    content = files.read_bytes(path, _MAX_BYTES)
    try:
        record = {_text(key): value for key, value in _Unpickler(io.BytesIO(content), encoding="bytes").load().items()}
        return [_array(record[key]) for key in keys]
    except Exception as error:  # A damaged pickle raises many kinds.
        raise ConfigError(f"{path} is not a file of CIFAR ({error!r}). Unpack the archive again.") from error


def holds(folder: Path, name: str) -> bool:
    return any((folder / f"{FILES[name].train[0]}{suffix}").is_file() for suffix in ("", ".bin"))


def check_test_file(folder: Path, name: str) -> None:
    """Refuse a copy without its test split before a search, which would not miss it."""
    test = FILES[name].test
    if not any((folder / f"{test}{suffix}").is_file() for suffix in ("", ".bin")):
        raise ConfigError(f"{folder} lacks the file {test}. Unpack the archive again.")


def read(folder: Path, name: str, with_test: bool) -> Dataset:
    own = FILES[name]
    binary = not (folder / own.train[0]).is_file()

    def batch(file: str) -> tuple[np.ndarray, np.ndarray]:
        if binary:
            content = np.frombuffer(files.read_bytes(folder / f"{file}.bin", _MAX_BYTES), np.uint8)
            with files.intact(folder / f"{file}.bin"):
                records = content.reshape(-1, own.label_bytes + _PIXELS)
            return records[:, own.label_bytes :], records[:, own.label_bytes - 1]
        pixels, labels = _unpickled(folder / file, "data", f"{own.prefix}labels")
        return pixels, np.array(labels)

    def split(*names: str) -> Split:
        pixels, labels = zip(*map(batch, names), strict=True)
        with files.intact(folder):
            planes = np.concatenate(pixels).reshape(-1, 3, 32, 32)
        images = np.ascontiguousarray(planes.transpose(0, 2, 3, 1))
        return Split(images, np.concatenate(labels), origin=f"the {OFFICIAL} split of {folder}")

    with files.intact(folder):
        if binary:
            classes = files.read_bytes(folder / own.names_file, _MAX_BYTES).decode("utf-8-sig").split()
        else:
            classes = list(map(_text, *_unpickled(folder / own.meta, f"{own.prefix}label_names")))
    test = split(own.test) if with_test else None
    return Dataset(split(*own.train), test, classes, name, OFFICIAL, augment="crop")


def download(name: str, root: Path) -> None:
    """torchvision checks the archive's checksum."""
    from torchvision import datasets

    source = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / files.LOCK):
        if not (root / source.base_folder).is_dir():
            datasets.utils.download_and_extract_archive(source.url, root, filename=source.filename, md5=source.tgz_md5)
