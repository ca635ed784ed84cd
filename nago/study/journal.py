"""The append-only list of a study's events. Each line is a whole trial as it then stood."""

import contextlib
import gc
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

from nago import files
from nago.errors import ConfigError
from nago.trial import State, Trial, from_json, to_json

VERSION = 2
JOURNAL = "trials.jsonl"
_ID = re.compile(rb'\{"format": "nago-trial", "version": [12], "id": (\d+), ')
"""How a line begins that this release or an earlier one has written."""
_KEYS = {"format", "version", *(spec.name for spec in fields(Trial))}
_STAMP = tuple(files.stamp("trial", VERSION).values())


def _lines(path: Path) -> list[bytes]:
    """A last line that a crash tore is left out."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        lines = file.readlines()
    try:
        json.loads(lines[-1])
    except (IndexError, ValueError, RecursionError):
        return lines[:-1]
    return lines


def _event(line: bytes, path: Path, index: int) -> Trial:
    try:
        record = json.loads(line.decode("utf-8-sig") if index == 0 else line.decode())
        if record.keys() == _KEYS and (record.pop("format"), record.pop("version")) == _STAMP:
            trial = object.__new__(Trial)  # A frozen dataclass sets its fields one by one, which takes far longer.
        else:
            record = files.unstamp(json.loads(line), "trial", VERSION, f"{path}, line {index + 1},")
            trial = Trial(**record)
        record["state"] = State(record["state"])
        record["id"] = int(record["id"])
        record["budget"] = int(record["budget"])
        if b'"$' in line:
            record["config"] = from_json(record["config"])
        if type(record["config"]) is not dict or type(record["metrics"]) is not dict:
            raise TypeError("config and metrics must be objects")
        vars(trial).update(record)
        return trial
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"{path}, line {index + 1}, is damaged ({type(error).__name__}: {error}). Restore it from a copy, or "
            "delete that line."
        ) from error


def _events(lines: list[bytes], path: Path) -> list[Trial]:
    with without_collecting():
        return [_event(line, path, index) for index, line in enumerate(lines) if not line.isspace()]


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Events hold no cycles, and looking for some as they pile up takes as long as reading them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read(path: Path) -> list[Trial]:
    """Every event. This needs no lock, and changes nothing."""
    return _events(_lines(path), path)


def latest(path: Path) -> list[Trial]:
    """The rejections, and then each trial as it last stood. Lines that a later one replaces are not parsed."""
    trials: dict[int, Trial] = {}
    rejections = []
    lines = _lines(path)
    for index in reversed(range(len(lines))):
        line = lines[index]
        start = _ID.match(line)
        is_replaced = start and int(start[1]) in trials and line.endswith(b"}\n") and b'"rejected"' not in line
        if not is_replaced and not line.isspace():
            event = _event(line, path, index)
            if event.state is State.REJECTED:
                rejections.append(event)
            else:
                trials.setdefault(event.id, event)
    return rejections[::-1] + [trials[id] for id in sorted(trials)]


def _line(trial: Trial) -> bytes:
    record = files.stamp("trial", VERSION) | {"id": trial.id} | vars(trial) | {"config": to_json(trial.config)}
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def write(path: Path, events: Iterable[Trial]) -> None:
    """A whole journal at once."""
    files.write_bytes(path, b"".join(map(_line, events)))


class Writer:
    """For the one process that holds the study's lock. `events` are those that were there before."""

    def __init__(self, path: Path) -> None:
        self._path = path
        lines = _lines(path)
        self.events = _events(lines, path)
        self._length = sum(map(len, lines))

    def append(self, trial: Trial) -> None:
        """When this returns, the event is on the disk. It takes the place of a torn line."""
        line = _line(trial)
        with self._path.open("ab+") as file:
            file.truncate(self._length)
            file.seek(max(0, self._length - 1))
            content = (b"" if file.read(1) in (b"", b"\n") else b"\n") + line
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._length += len(content)


def holds_work(folder: Path, retry_failed: bool = True) -> bool:
    """Whether a study has trials that bind it to its settings. With `retry_failed`, those that failed do not."""
    states = {event.state for event in latest(folder / JOURNAL)}
    return any(state in (State.DONE, State.RUNNING) or (state is State.FAILED and not retry_failed) for state in states)
