"""Read NumPy's files. Large arrays are mapped, and nothing is unpickled."""

import contextlib
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from nago import memory
from nago.data.array_format import NamedArrays, StoredArrays, roles_of
from nago.data.listing import holds_images
from nago.errors import ConfigError, printable
from nago.settings import FileSettings

MAPPED_FROM = 2**26
"""Smaller arrays in an .npz are read, which checks them against the archive's checksums."""
MAX_UNPACKED = 2**35
_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a member of a zip file: it ends with the lengths of the name and the extra field that follow."""


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Save plain arrays of numbers or text with numpy.savez or numpy.save."
        raise ConfigError(printable(f"{path} cannot be read: {error}. {remedy}")) from error


def read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        return np.asarray(npy.open_memmap(path, "r"))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> np.ndarray:
    with archive.open(member) as file:
        shape, is_fortran, dtype = _header(file)
        start = file.tell()
        if not dtype.hasobject and start + math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} is shorter than its shape {shape}")
        if _is_unpacked(member) or dtype.hasobject:
            file.seek(0)
            return np.asarray(npy.read_array(file, allow_pickle=False))
    with path.open("rb") as raw:
        raw.seek(member.header_offset)
        start += member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size)))
    return np.asarray(np.memmap(path, dtype, "r", start, shape, "F" if is_fortran else "C"))


def _is_unpacked(member: zipfile.ZipInfo) -> bool:
    return member.compress_type != zipfile.ZIP_STORED or member.file_size < MAPPED_FROM


def npz_names(path: Path) -> list[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: Path, keys: list[str]) -> list[np.ndarray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = [archive.getinfo(f"{key}.npy") for key in keys]
        room = min(MAX_UNPACKED, memory.free_bytes())
        if sum(member.file_size for member in members if _is_unpacked(member)) > room:
            raise ValueError(f"it unpacks to more than {room / 2**30:.1f} GiB, and compressed arrays cannot be mapped")
        return [_member(archive, member, path) for member in members]


class NumpyFiles(NamedArrays):
    """An .npz, a folder of .npy files, or one of those for its folder."""

    suffixes = (".npz", ".npy")

    def holds(self, path: Path) -> bool:
        """Class folders come first, whatever files lie beside them."""
        names = [file.stem for file in path.glob("*.npy")] if path.is_dir() else []
        has_inputs = any(role.startswith("x_") for role in roles_of(names).values())
        return super().holds(path) or (has_inputs and not holds_images(path))

    def open(self, path: Path) -> StoredArrays:
        if path.is_file() and path.suffix.lower() == ".npz":
            return StoredArrays(path, npz_names(path), partial(read_npz, path), partial(_shape, path))
        if path.is_file() and not roles_of([path.stem]):
            raise ConfigError(f"{printable(path)} is one array. Name it x_train.npy, with y_train.npy beside it.")
        folder = path.parent if path.is_file() else path

        def load(names: list[str]) -> list[np.ndarray]:
            return [read_npy(folder / f"{name}.npy") for name in names]

        keys = sorted(file.stem for file in folder.glob("[!.]*.npy"))
        return StoredArrays(folder, keys, load, partial(_shape, folder))

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> np.ndarray:
        return read_npy(path) if path.suffix.lower() == ".npy" else super().inputs(path, typed, settings)


def _shape(path: Path, key: str) -> tuple[int, ...]:
    """That of an array in an .npz or a folder, from its header."""
    with _reading(path), contextlib.ExitStack() as stack:
        source = path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
        return _header(stack.enter_context((source / f"{key}.npy").open("rb")))[0]
