"""The append-only list of a study's events. Each line is a whole trial as it then stood."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from nago import files
from nago.errors import ConfigError
from nago.trial import State, Trial, from_json, to_json

VERSION = 2
JOURNAL = "trials.jsonl"


def _parse(path: Path) -> tuple[list[Trial], int]:
    """The events, and how many bytes they take. A last line that a crash tore is left out."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    events, length = [], 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            place = f"{path}, line {number},"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                if number == len(lines):
                    break
                raise ConfigError(f"{place} is damaged. Restore it from a copy, or delete that line.") from error
            with files.intact(place):
                record = files.unstamp(record, "trial", VERSION, place)
                typed = {"state": State(record["state"]), "id": int(record["id"]), "budget": int(record["budget"])}
                record |= typed | {"config": dict(from_json(record["config"])), "metrics": dict(record["metrics"])}
                events.append(Trial(**record))
        length += len(line)
    return events, length


def read(path: Path) -> list[Trial]:
    """Needs no lock, and changes nothing."""
    return _parse(path)[0]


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
        self.events, self._length = _parse(path)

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
    states = {event.id: event.state for event in read(folder / JOURNAL)}.values()
    return any(state in (State.DONE, State.RUNNING) or (state is State.FAILED and not retry_failed) for state in states)
