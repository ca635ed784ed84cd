"""What `auto` has done so far, and how much of its time that took."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nago import files
from nago.reporting.auto_runs import RECORD, VERSION, read

_SAVE_SECONDS = 1


class Record:
    """The content of auto.json, for the process that holds the folder. Time counts only while one runs.

    `started` is the `time.monotonic()` at which this call began.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any], started: float) -> None:
        self._path = folder / RECORD
        self._settings = dict(settings)
        self._steps: dict[str, Any] = {}
        self._origin = started
        if self._path.exists():
            with files.intact(self._path):
                stored = read(folder)
                if stored["steps"]:
                    files.refuse_changes(folder, stored["settings"], self._settings)
                    self._steps = dict(stored["steps"])
                    self._origin -= stored["seconds"]
        self._save()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def _save(self) -> None:
        record = {"settings": self._settings, "seconds": self.seconds, "steps": self._steps}
        files.write_json(self._path, files.stamp("auto", VERSION) | record)
        self._saved = time.monotonic()

    def note_time(self, *_: object) -> None:
        """A callback, so that a run which is killed is charged nearly all of its time."""
        if time.monotonic() > self._saved + _SAVE_SECONDS:
            self._save()

    def step(self, name: str, work: Callable[[], Any]) -> Any:
        """The JSON result of `work`, which is not called again once it has given one."""
        return self._steps[name] if name in self._steps else self.again(name, work)

    def again(self, name: str, work: Callable[[], Any]) -> Any:
        """Like `step`, for work that keeps its own result, and knows when that is out of date."""
        try:
            self._steps[name] = work()
        finally:
            self._save()
        return self._steps[name]
