"""Read NumPy's files. Large arrays are mapped, and nothing is unpickled."""

import contextlib
import logging
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.lib import format as npy

from nago import values
from nago.data import arrays
from nago.data.dataset import Dataset
from nago.data.names import listed
from nago.errors import ConfigError, printable
from nago.settings import FileSettings

SUFFIXES = (".npz", ".npy")
MAPPED_FROM = 2**26
"""Smaller arrays in an .npz are read, which checks them against the archive's checksums."""
MAX_UNPACKED = 2**35
_GROUPS = "groups"
_OTHER_NAMES = {"x": "x_train", "y": "y_train", "group": _GROUPS, "group_train": _GROUPS, "groups_train": _GROUPS}
_NAMES = {name: name for name in (*arrays.NAMES, _GROUPS)} | _OTHER_NAMES
_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a member of a zip file: it ends with the lengths of the name and the extra field that follow."""
log = logging.getLogger(__name__)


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


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> np.ndarray:
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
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
        room = min(MAX_UNPACKED, psutil.virtual_memory().available)
        if sum(member.file_size for member in members if _is_unpacked(member)) > room:
            raise ValueError(f"it unpacks to more than {room / 2**30:.1f} GiB, and compressed arrays cannot be mapped")
        return [_member(archive, member, path) for member in members]


def _role(key: str) -> str | None:
    return _NAMES.get(values.find(key, _NAMES) or "")


def holds_arrays(folder: Path) -> bool:
    return any(_role(path.stem) == "x_train" for path in folder.glob("*.npy"))


def read(path: Path, settings: FileSettings) -> Dataset:
    """The data set in an .npz, in a folder of .npy files, or in the folder of one of those."""
    is_npz = path.suffix.lower() == ".npz" and path.is_file()
    if path.is_file() and not is_npz:
        if not _role(path.stem):
            raise ConfigError(f"{printable(path)} is one array. Name it x_train.npy, with y_train.npy beside it.")
        path = path.parent
    keys = npz_names(path) if is_npz else sorted(file.stem for file in path.glob("[!.]*.npy"))
    roles = {key: role for key in keys if (role := _role(key))}
    if "x_train" not in roles.values() or len(set(roles.values())) < len(roles):
        raise ConfigError(f"{printable(path)} holds {listed(keys)}. It needs one each of x_train and y_train.")
    if unused := [key for key in keys if key not in roles]:
        log.warning(f"These arrays in {printable(path)} are unused: {listed(unused)}.")
    found = read_npz(path, list(roles)) if is_npz else [read_npy(path / f"{key}.npy") for key in roles]
    given = dict(zip(roles.values(), found, strict=True))
    try:
        return arrays.from_arrays(given, path.name, settings.layout, settings.target, given.pop(_GROUPS, None))
    except ConfigError as error:
        raise ConfigError(f"{printable(path)}: {error}") from error
