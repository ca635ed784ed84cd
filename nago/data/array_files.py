"""Read NumPy's files. Large arrays are mapped, and nothing is unpickled."""

import contextlib
import logging
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from nago import memory, values
from nago.data import groups
from nago.data.arrays import PARTS, Arrays
from nago.data.names import listed
from nago.errors import ConfigError, printable
from nago.settings import FileSettings
from nago.targets.base import TRAIN, Rules

SUFFIXES = (".npz", ".npy")
MAPPED_FROM = 2**26
"""Smaller arrays in an .npz are read, which checks them against the archive's checksums."""
MAX_UNPACKED = 2**35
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


def _roles(keys: list[str], group_column: str | None = None) -> dict[str, str]:
    """What each array is, as one of `arrays.NAMES`. One without a split in its name is of the training split."""
    kinds = {"x": "x", "y": "y"}
    if group_column is None:
        kinds |= {"group": "groups", "groups": "groups"}
    elif not groups.is_none(group_column):
        kinds[group_column] = "groups"
    names = {name: f"{kind}_{TRAIN}" for name, kind in kinds.items()}
    names |= {f"{name}_{part}": f"{kind}_{part}" for name, kind in kinds.items() for part in PARTS}
    names |= {f"{part}_{name}": f"{kind}_{part}" for name, kind in kinds.items() for part in PARTS}
    return {key: names[name] for key in keys if (name := values.find(key, names))}


def holds_arrays(folder: Path) -> bool:
    return any(role.startswith("x_") for role in _roles([path.stem for path in folder.glob("*.npy")]).values())


def read(path: Path, settings: FileSettings, rules: Rules) -> Arrays:
    """The arrays in an .npz, in a folder of .npy files, or in the folder of one of those."""
    is_npz = path.suffix.lower() == ".npz" and path.is_file()
    if path.is_file() and not is_npz:
        if not _roles([path.stem]):
            raise ConfigError(f"{printable(path)} is one array. Name it x_train.npy, with y_train.npy beside it.")
        path = path.parent

    def load(names: list[str]) -> list[np.ndarray]:
        return read_npz(path, names) if is_npz else [read_npy(path / f"{name}.npy") for name in names]

    keys = npz_names(path) if is_npz else sorted(file.stem for file in path.glob("[!.]*.npy"))
    roles = _roles(keys, settings.group_column)
    if not any(role.startswith("x_") for role in roles.values()) or len(set(roles.values())) < len(roles):
        raise ConfigError(f"{printable(path)} holds {listed(keys)}. It needs one each of x_train and y_train.")
    has_groups = f"groups_{TRAIN}" in roles.values()
    if settings.group_column and not groups.is_none(settings.group_column) and not has_groups and not rules.for_scoring:
        raise ConfigError(printable(f"{path} holds {listed(keys)}, and no groups called {settings.group_column}."))
    given = dict(zip(roles.values(), load(list(roles)), strict=True))
    try:
        found = Arrays.read(given, path.name, settings.layout, settings.target, rules=rules)
    except ConfigError as error:
        raise ConfigError(f"{printable(path)}: {error}") from error
    if unused := [key for key in keys if key not in roles]:
        if not (has_groups or settings.group_column or rules.is_stored or rules.for_scoring):
            labels = found.splits[TRAIN].labels
            shapes = {key: _shape(path, key, is_npz) for key in unused}
            columns = [key for key, shape in shapes.items() if shape in ((len(labels),), (len(labels), 1))]
            groups.refuse_unnamed(str(path), dict(zip(columns, map(np.ravel, load(columns)), strict=True)), labels)
        log.warning(f"These arrays in {printable(path)} are unused: {listed(unused)}.")
    return found


def _shape(path: Path, key: str, is_npz: bool) -> tuple[int, ...]:
    """That of an array of the data set at `path`, from its header."""
    with _reading(path), contextlib.ExitStack() as stack:
        source = zipfile.Path(stack.enter_context(zipfile.ZipFile(path))) if is_npz else path
        return _header(stack.enter_context((source / f"{key}.npy").open("rb")))[0]
