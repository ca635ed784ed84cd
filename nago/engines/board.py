"""What a driver knows of its cluster and `status` shows: why jobs wait, and which places keep losing them."""

import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nago import files
from nago.engines.liveness import is_in_use
from nago.errors import ConfigError

VERSION = 1
STRIKES = 3
"""A place is left out once it has lost this many different jobs in a row."""
LEFT_OUT_SECONDS = 3600
DRIVER = "driver"
"""The folder of a detached driver, within that of the jobs."""
_BOARD, _DRIVER_NOTE, _IDLE = "board.json", "driver.txt", "idle"
_SLURM_WITHOUT_REASON = {"Slurm says None.": "Slurm has given no reason yet."}
"""squeue prints None for a job that the scheduler has yet to look at."""
log = logging.getLogger(__name__)


def _stored(jobs: Path) -> dict[str, Any]:
    """The board only informs and advises, so a damaged one counts as empty."""
    with contextlib.suppress(ConfigError), files.intact(_BOARD):
        record = files.unstamp(files.read_json(jobs / _BOARD), "board", VERSION, _BOARD)
        left_out = {place: until for place, until in record["left_out"].items() if until > time.time()}
        return {"waiting": dict(record["waiting"]), "left_out": left_out, "held": dict(record["held"])}
    return {"waiting": {}, "left_out": {}, "held": {}}


def read(folder: Path) -> dict[str, Any]:
    """For a study: how many jobs are `waiting`, or were `held`, by reason; the places `left_out`; the `driver`."""
    jobs = folder / files.JOBS
    stored = _stored(jobs)
    note = None
    with contextlib.suppress(OSError):
        note = (jobs / _DRIVER_NOTE).read_text()
    waiting = {_SLURM_WITHOUT_REASON.get(reason, reason): count for reason, count in stored["waiting"].items()}
    return {
        "waiting": waiting if is_in_use(jobs) else {},
        "held": stored["held"],
        "left_out": sorted(stored["left_out"]),
        "driver": note,
    }


def note_driver(jobs: Path, text: str | None) -> None:
    """Say where a detached driver is, or why it has stopped."""
    with contextlib.suppress(OSError):
        if text is None:
            (jobs / _DRIVER_NOTE).unlink()
        else:
            files.write_bytes(jobs / _DRIVER_NOTE, text.encode(errors="replace"))


def count_idle_driver(jobs: Path) -> int:
    """Called as a detached driver starts. Gives how many before it, in a row, have seen no job run."""
    with (jobs / DRIVER / _IDLE).open("ab") as marks:
        marks.write(b".")
        return marks.tell() - 1


def forget_idle_drivers(jobs: Path) -> None:
    (jobs / DRIVER / _IDLE).unlink(missing_ok=True)


class Board:
    """A place is a node, a GPU or a worker. One that is left out comes back after an hour, until its next loss."""

    def __init__(self, jobs: Path) -> None:
        self._jobs = jobs
        self._written = _stored(jobs)
        self._left_out: dict[str, float] = dict(self._written["left_out"])
        self._held = Counter(self._written["held"])
        self._waiting: dict[str, int] = {}
        self._strikes: dict[str, set[int]] = defaultdict(set)
        self._last_lost_at: dict[int, str] = {}
        self._write()

    @property
    def left_out(self) -> set[str]:
        return {place for place, until in self._left_out.items() if until > time.time()}

    def avoided(self, id: int) -> set[str]:
        """Where a job should not start, if there is any other place: also where it has just been lost."""
        return self.left_out | ({self._last_lost_at[id]} if id in self._last_lost_at else set())

    def lost(self, id: int, place: str) -> None:
        self._last_lost_at[id] = place
        self._strikes[place].add(id)
        if len(self._strikes[place]) >= STRIKES and place not in self.left_out:
            log.warning("%s keeps losing jobs, and is left out for an hour, as long as there is another.", place)
            self._left_out[place] = time.time() + LEFT_OUT_SECONDS
            self._write()

    def worked(self, id: int, place: str) -> None:
        self._last_lost_at.pop(id, None)
        self._strikes.pop(place, None)
        self._left_out.pop(place, None)
        self._write()

    def set_waiting(self, reasons: Mapping[str, int]) -> None:
        self._waiting = dict(reasons)
        self._write()

    def saw_work(self) -> None:
        forget_idle_drivers(self._jobs)

    def note_held(self, reason: str) -> None:
        self._held[reason] += 1
        self._write()

    def _write(self) -> None:
        record = {"waiting": self._waiting, "left_out": dict(self._left_out), "held": dict(self._held)}
        if record != self._written:
            with contextlib.suppress(OSError):  # A full disk is reported by what cannot do without it.
                files.write_json(self._jobs / _BOARD, files.stamp("board", VERSION) | record)
                self._written = record
