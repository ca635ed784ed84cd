"""Write files so that a crash leaves the old or the new one, read them within limits, and find the cache.

The cache holds decoded images, downloads and compiled kernels. Everything in it can be made again.
"""

import functools
import itertools
import json
import os
import socket
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from nago.core import values
from nago.core.errors import ConfigError, show

MAX_JSON_BYTES = 16 * 2**20
JOBS = "jobs"
AUTO = "auto.json"
SET_ASIDE = "set-aside"
_MOST_CHANGES = 12
LOCK, _HOLDER, _PARTIAL = ".lock", ".holder", ".partial"
ONNX, REPORT = "model.onnx", "report.html"
"""What `auto` writes into its folder."""
_LARGE_FILE = 2**22
_CHUNK = 2**22


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path beside `path` to write to, then flush that file to disk and rename it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        raise OSError(error.errno, error.strerror, str(shown)) from error  # A full disk names no file by itself.
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_bytes(path, json.dumps(record, indent=2, allow_nan=False).encode() + b"\n")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(content) > limit:
        raise ConfigError(f"{path} is larger than the limit of {limit:,} bytes. Check that it is the right file.")
    return content


def _unique(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(entries)
    if len(record) < len(entries):
        seen: set[str] = set()
        for key, _ in entries:
            if key in seen:
                raise ValueError(f"the key {show(key)} stands twice in {show(record)}")
            seen.add(key)
    return record


def read_json(path: Path) -> Any:
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        return json.loads(content, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Repair or restore the file.") from error


def stamp(kind: str, version: int) -> dict[str, Any]:
    """The two keys that open every stored record."""
    return {"format": f"nago-{kind}", "version": version}


def unstamp(record: object, kind: str, version: int, place: object) -> dict[str, Any]:
    """The rest of a stored record, once its stamp shows that this release can read it."""
    if not isinstance(record, dict) or record.get("format") != f"nago-{kind}":
        raise ConfigError(f'{place} is not a NAGO {kind}: it lacks "format": "nago-{kind}". Check the path.')
    found = record.get("version")
    if type(found) is not int or found < 1:
        raise ConfigError(f"{place} has the format version {show(found)}, which must be a whole number from 1.")
    if found > version:
        raise ConfigError(f"{place} has format version {found}, and this NAGO reads up to {version}. Upgrade NAGO.")
    return {key: value for key, value in record.items() if key not in ("format", "version")}


@contextmanager
def intact(place: object) -> Iterator[None]:
    """Report missing keys and wrong types in a stored record as damage to `place`."""
    try:
        yield
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"{place} is damaged ({type(error).__name__}: {error}). Restore it from a copy.") from error


def _differences(place: str, old: Any, new: Any) -> list[str]:
    """Words for each innermost part in which two JSON values differ. Lists of named records match by name."""
    if all(isinstance(side, list) and side and all(_is_named(entry) for entry in side) for side in (old, new)):
        old, new = ({entry["name"]: entry for entry in side} for side in (old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            line for key in old | new for line in _differences(f"{place}.{key}".lstrip("."), old.get(key), new.get(key))
        ]
    if json.dumps(old) == json.dumps(new) or old == new:
        return []
    if show(old) != show(new):
        return [f"{place} was {show(old)} and is now {show(new)}"]
    if isinstance(old, list) and isinstance(new, list):
        return _differences(place, dict(enumerate(old)), dict(enumerate(new)))
    return [f"{place} has changed"]


def _is_named(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str)


def changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Words for each setting that differs. The setting `dataset` is a hash of the images."""
    found = _differences("", *json.loads(json.dumps([stored, wanted])))
    other_data = "the dataset differs: its images, their labels or their split have changed"
    return [other_data if line.startswith("dataset was") else line for line in found]


def refuse_changes(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to resume in `folder` with settings other than the stored ones, and name those that differ."""
    if found := changes(stored, wanted):
        raise ConfigError(
            f"{folder} was started with other settings: {'; '.join(found[:_MOST_CHANGES])}. "
            "Restore them to resume, or choose another --output."
        )


def set_aside(folder: Path, *paths: Path) -> Path | None:
    """Move those of `paths` that exist into a new folder below `folder`, and return that. Nothing is deleted."""
    if not (present := [path for path in paths if path.exists()]):
        return None
    aside = next(place for n in itertools.count(1) if not (place := folder / SET_ASIDE / str(n)).exists())
    aside.mkdir(parents=True)
    for path in present:
        path.rename(aside / path.name)
    return aside


def refuse_foreign(folder: Path, marker: str) -> None:
    """Refuse an output folder that is neither new, nor empty, nor ours as shown by the file `marker`."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"The output {folder} is a file. Name a folder.")
    names = [entry.name for entry in folder.glob("[!.]*") if entry.name != JOBS]
    if names and marker not in names:
        raise ConfigError(f"{folder} holds other files, such as {min(names)}. Choose a new or empty --output.")


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The lock is the operating system's, so it ends with a killed process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / LOCK, thread_local=False)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        holder = (folder / _HOLDER).read_text() if (folder / _HOLDER).exists() else "another process"
        if holder == _this_process():
            raise ConfigError(
                f"{folder} is still open in this very process, perhaps from an earlier create_study. Go on with that "
                "study, or call its close() first; a `with` block does so."
            ) from None
        raise ConfigError(
            f"{folder} is in use by {holder}. Wait for it, stop it, or choose another --output."
        ) from None
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from error
    try:
        for leftover in folder.glob(f".*{_PARTIAL}"):
            leftover.unlink()
        write_bytes(folder / _HOLDER, _this_process().encode())
        yield
    finally:
        (folder / _HOLDER).unlink(missing_ok=True)
        lock.release()


def is_held(folder: Path, by: int | None = None) -> bool:
    """Whether a writer, or the process with the id `by`, has `folder` or had it when it was killed. Takes no lock."""
    try:
        return (folder / _HOLDER).read_text().startswith("" if by is None else f"process {by} ")
    except OSError:
        return False


def forget_dead_holders(*folders: Path) -> None:
    """So that `is_held` no longer speaks of a writer that was killed."""
    for folder in filter(is_held, folders):
        with suppress(filelock.Timeout), filelock.FileLock(folder / LOCK, timeout=0):
            (folder / _HOLDER).unlink(missing_ok=True)


def relative(path: Path, folder: Path) -> str:
    """How a file in `folder` refers to `path`, so that the two can move together."""
    return os.path.relpath(path.resolve(), folder.resolve())


# A file in the cache is trusted only while it matches the checksum beside it. Reading takes no lock and writes nothing,
# so a read-only cache serves.


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nago"
    return values.path("NAGO_CACHE", os.environ.get("NAGO_CACHE") or default)


@contextmanager
def cache_lock(home: Path) -> Iterator[None]:
    """Be the only one who fills a folder of the cache. Raises ConfigError if it cannot be written."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(home / LOCK).acquire()
    except OSError as error:
        raise ConfigError(
            f"Cannot write the cache {home}: {error.strerror}. Set NAGO_CACHE to another folder."
        ) from error
    with held:
        yield


def _checksum(path: Path) -> bytes:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()} {crc}".encode()


@functools.lru_cache(256)
def _remembered_checksum(path: Path, state: object) -> bytes:
    """A large file is read again only once its `state` has changed."""
    return _checksum(path)


@contextmanager
def storing_with_checksum(path: Path) -> Iterator[Path]:
    """Give a path to write to. That file then becomes `path`, with its checksum beside it."""
    with replacing(path) as partial:
        yield partial
        checksum = _checksum(partial)
    write_bytes(Path(f"{path}.crc"), checksum)


def matches_checksum(path: Path) -> bool:
    """Whether `path` exists, and is still what `storing` wrote."""
    try:
        found = path.stat()
        state = found.st_ino, found.st_size, found.st_ctime_ns
        checksum = _checksum(path) if found.st_size < _LARGE_FILE else _remembered_checksum(path, state)
        return Path(f"{path}.crc").read_bytes() == checksum
    except OSError:
        return False
