"""Formats whose files hold arrays by name, such as x_train. NumPy's large arrays are mapped, and none unpickled."""

import contextlib
import logging
import math
import struct
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
from numpy.lib import format as npy

from nago.core import machine, values
from nago.core.errors import ConfigError, NagoError, listed, message_of, printable
from nago.data.arrays import PARTS, as_array, means_no_groups, refuse_unnamed_groups
from nago.data.dataset import Arrays, Dataset
from nago.data.formats.base import Format, Loader, only_split
from nago.data.formats.layouts import Reading
from nago.data.listing import holds_images
from nago.data.splitting import BY_CONTENT
from nago.settings import FileSettings
from nago.targets.base import TRAIN, Rules

log = logging.getLogger(__name__)
MAPPED_FROM = 2**26
"""Smaller arrays in an .npz are read, which checks them against the archive's checksums."""
MAX_UNPACKED = 2**35
_OF_MEDMNIST = {"images": "x", "labels": "y"}
_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a member of a zip file: it ends with the lengths of the name and the extra field that follow."""


@dataclass(frozen=True)
class StoredArrays:
    """The arrays called `keys` at `path`.

    `load` reads some of them, and `shape` tells that of one without reading it.
    """

    path: Path
    keys: list[str]
    load: Callable[[list[str]], list[np.ndarray]]
    shape: Callable[[str], tuple[int, ...]]


def roles_of(keys: list[str], group_column: str | None = None) -> dict[str, str]:
    """What each array is, as one of `arrays.NAMES`. One without a split in its name is of the training split."""
    kinds = {"x": "x", "y": "y"}
    if group_column is None:
        kinds |= {"group": "groups", "groups": "groups"}
    elif not means_no_groups(group_column):
        kinds[group_column] = "groups"
    names = {name: f"{kind}_{TRAIN}" for name, kind in kinds.items()}
    names |= {f"{name}_{part}": f"{kind}_{part}" for name, kind in kinds.items() for part in PARTS}
    names |= {f"{part}_{name}": f"{kind}_{part}" for name, kind in kinds.items() for part in PARTS}
    return {key: names[name] for key in keys if (name := values.find(key, names))}


def _read(stored: StoredArrays, settings: FileSettings, rules: Rules) -> Arrays:
    path = stored.path
    keys = stored.keys
    roles = roles_of(keys, settings.group_column)
    if not any(role.startswith("x_") for role in roles.values()) or len(set(roles.values())) < len(roles):
        raise ConfigError(f"{printable(path)} holds {listed(keys)}. It needs one each of x_train and y_train.")
    has_groups = f"groups_{TRAIN}" in roles.values()
    if (
        settings.group_column
        and not means_no_groups(settings.group_column)
        and not has_groups
        and not rules.for_scoring
    ):
        raise ConfigError(printable(f"{path} holds {listed(keys)}, and no groups called {settings.group_column}."))
    given = dict(zip(roles.values(), stored.load(list(roles)), strict=True))
    try:
        found = Arrays.read(given, path.name, settings.layout, settings.target, rules=rules)
    except ConfigError as error:
        raise ConfigError(f"{printable(path)}: {error}") from error
    if unused := [key for key in keys if key not in roles]:
        if not (has_groups or settings.group_column or rules.is_stored or rules.for_scoring):
            labels = found.splits[TRAIN].labels
            columns = [key for key in unused if stored.shape(key) in ((len(labels),), (len(labels), 1))]
            entries = map(np.ravel, stored.load(columns))
            refuse_unnamed_groups(str(path), dict(zip(columns, entries, strict=True)), labels)
        log.warning(f"These arrays in {printable(path)} are unused: {listed(unused)}.")
    return found


class NamedArrays(Format):
    settings = ("layout", "target", "group_column")

    @abstractmethod
    def open(self, path: Path) -> StoredArrays: ...

    def load(self, loader: Loader, version: int, for_scoring: bool) -> Dataset:
        place = loader.place
        rules = Reading(loader.split, True, version, for_scoring).rules
        data = _read(self.open(place.root), place.settings, rules)(version, for_scoring)
        only_split(loader.split, data.split, place.root)
        return loader.resized(replace(data, test=data.test if loader.with_test else None, cropped=version < BY_CONTENT))

    def inputs(self, path: Path, typed: Path, settings: FileSettings) -> np.ndarray:
        """x_test, or else the only array of inputs, or the only array."""
        stored = self.open(path)
        tests = [key for key in stored.keys if values.find(key, ["x_test"])]
        found = tests or [key for key in stored.keys if key.lower().startswith("x")] or stored.keys
        if len(found) != 1:
            raise ConfigError(f"{printable(path)} holds {listed(stored.keys)}. Name the array to predict for x_test.")
        log.info(printable(f"Predicting for {found[0]} of {path.name}."))
        return stored.load(found)[0]


class ArrayFormat(NamedArrays):
    """A file format of your own. Give it `suffixes`, or for folders `holds`, and define `read`."""

    @abstractmethod
    def read(self, path: Path) -> Mapping[str, Any]:
        """The arrays at `path`, named as in an .npz file: x and y, or x_train, y_test and so on, and perhaps groups."""

    def open(self, path: Path) -> StoredArrays:
        try:
            arrays = {key: as_array(key, value) for key, value in self.read(path).items()}
        except NagoError:
            raise
        except Exception as error:  # A user's code raises what it likes.
            reason = f"{type(error).__name__}: {message_of(error)}"
            raise ConfigError(printable(f"{type(self).__name__} cannot read {path}: {reason}")) from error
        return StoredArrays(
            path, list(arrays), lambda keys: [arrays[key] for key in keys], lambda key: arrays[key].shape
        )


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
        room = min(MAX_UNPACKED, machine.free_bytes())
        if sum(member.file_size for member in members if _is_unpacked(member)) > room:
            raise ValueError(f"it unpacks to more than {room / 2**30:.1f} GiB, and compressed arrays cannot be mapped")
        return [_member(archive, member, path) for member in members]


class NumpyFiles(NamedArrays):
    """An .npz, a folder of .npy files, or one of those for its folder."""

    suffixes: ClassVar[tuple[str, ...]] = (".npz", ".npy")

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


class MedMnist(NumpyFiles):
    """An .npz with train_images, train_labels, val_images and so on."""

    suffixes = (".npz",)

    def holds(self, path: Path) -> bool:
        with contextlib.suppress(ConfigError):
            names = npz_names(path) if Format.holds(self, path) else []
            return any(name.endswith("_images") for name in names) and not roles_of(names)
        return False

    def open(self, path: Path) -> StoredArrays:
        stored = super().open(path)
        usual = {f"{part}_{word}": f"{kind}_{part}" for part in PARTS for word, kind in _OF_MEDMNIST.items()}
        own = {usual.get(key, key): key for key in stored.keys}
        return StoredArrays(
            path, list(own), lambda keys: stored.load([own[key] for key in keys]), lambda key: stored.shape(own[key])
        )


def _shape(path: Path, key: str) -> tuple[int, ...]:
    """That of an array in an .npz or a folder, from its header."""
    with _reading(path), contextlib.ExitStack() as stack:
        source = path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
        return _header(stack.enter_context((source / f"{key}.npy").open("rb")))[0]
