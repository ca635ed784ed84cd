"""The append-only list of a study's events, with metrics in plain JSON. Each line is a whole trial as it stood."""

import contextlib
import gc
import io
import json
import math
import os
import re
import statistics
import sys
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nago.core import files
from nago.core.errors import ConfigError, message_of, show
from nago.core.trial import Score, State, Trial, from_json, to_json

VERSION = 2
JOURNAL = "trials.jsonl"
_ID = re.compile(rb'\{"format": "nago-trial", "version": [12], "id": (\d+), ')
"""How a line begins that this release or an earlier one has written."""
_KEYS = {"format", "version", *(spec.name for spec in fields(Trial))}
_STAMP = tuple(files.stamp("trial", VERSION).values())
MAX_METRIC_BYTES = 2**20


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


class UnusableResult(ValueError):
    """A task's result that fails its trial."""


def _key(key: Any) -> str:
    return str(key.tolist() if hasattr(key, "tolist") else key)


def _plain(value: Any) -> Any:
    """Tensors and NumPy's types become Python's. A number that no float holds becomes None, and any object text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str | bool) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if hasattr(value, "__float__"):
        is_finite = abs(value) <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)
        return float(value) if is_finite else None
    if isinstance(value, Mapping):
        return {_key(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if isinstance(value, io.IOBase):
        raise ValueError("it is an open file; return its path")
    return os.fsdecode(value) if isinstance(value, os.PathLike) else message_of(value)


def _metric(key: object, value: object, is_number: bool) -> Any:
    try:
        plain = _plain(value)
    except Exception as error:  # A user's objects raise what they like.
        raise UnusableResult(f"The metric {show(key)} cannot be stored: {message_of(error)}.") from None
    if len(json.dumps(plain)) > MAX_METRIC_BYTES:
        raise UnusableResult(f"The metric {show(key)} takes more than {MAX_METRIC_BYTES:,} bytes. Store it elsewhere.")
    return _unwrapped(plain) if is_number or hasattr(value, "tolist") else plain


def _unwrapped(plain: Any) -> Any:
    """The only entry of nested lists, such as those of an array of shape (1, 1). Others stay as they are."""
    inner = plain
    while isinstance(inner, list) and len(inner) == 1:
        inner = inner[0]
    return plain if isinstance(inner, list) else inner


def _named(result: object, objectives: Collection[str], known: Container[str]) -> dict[str, Any]:
    """A result without names: a value for each objective, or for each that is not `known`, or for the first."""
    plain = _metric("result", result, is_number=True)
    listed = plain if isinstance(plain, list) else [plain]
    for names in objectives, [name for name in objectives if name not in known]:
        if len(names) == len(listed):
            return dict(zip(names, listed, strict=True))
    if len(listed) == 1:
        return dict(zip(objectives, listed, strict=False))
    raise UnusableResult(f"The result has {len(listed)} values for the objectives {show(objectives)}. Return a dict.")


def plain_metrics(result: object, objectives: Collection[str], known: Container[str] = ()) -> dict[str, Any]:
    """A task's result as JSON, in which NaN and infinity are None. `known` names the metrics that a trial has."""
    named = result if isinstance(result, Mapping) else _named(result, objectives, known)
    return {_key(key): _metric(key, value, key in objectives) for key, value in named.items()}


def require_finite(metrics: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in names:
        if name not in metrics:
            raise UnusableResult(
                f"The result lacks {name!r}; it has {show(list(metrics))}. Return it, or set objectives."
            )
        if not isinstance(metrics[name], int | float) or not math.isfinite(metrics[name]):
            detail = "" if metrics[name] is None else f": {show(metrics[name])}"
            raise UnusableResult(f"{name!r} is not a finite number{detail}.")


def merged(trials: Sequence[Trial]) -> Trial:
    """The first finished trial, with the mean metrics of all that finished. It fails only if all did."""
    if len(trials) == 1:
        return trials[0]
    done = [trial for trial in trials if trial.state is State.DONE]
    if len(done) < 2:
        return (done or sorted(trials, key=lambda trial: trial.lost))[0]
    samples = tuple(trial.metrics for trial in done)
    means = {
        name: statistics.mean(sample[name] for sample in samples)
        for name in samples[0]
        if all(isinstance(sample.get(name), int | float) for sample in samples)
    }
    return Score(**vars(replace(done[0], metrics=samples[0] | means)), samples=samples)


class Repeats:
    """Turns a study's events into those that its optimizer hears: one start and one end for each proposal."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._open: dict[int, dict[int, Trial]] = {}
        self._filled: set[int] = set()

    def tell(self, event: Trial) -> Trial | None:
        rejected = event.state is State.REJECTED
        if self._count == 1 or (rejected and event.repeat_of is None):
            return event
        first = event.id if event.repeat_of is None else event.repeat_of
        group = self._open.setdefault(first, {})
        if not rejected:
            group[event.id] = event
        if rejected or len(group) == self._count:  # If no further sample keeps the limits, those there are must do.
            self._filled.add(first)
        if event.state is State.RUNNING:
            return event if event.id == first else None
        if first not in self._filled or any(trial.state is State.RUNNING for trial in group.values()):
            return None
        return replace(merged(list(self._open.pop(first).values())), id=first)

    def unfilled(self) -> int | None:
        """The first trial of the proposal that still lacks samples, if one does."""
        return next((first for first in self._open if first not in self._filled), None)
