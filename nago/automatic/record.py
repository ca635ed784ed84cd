"""What `auto` has done so far, and how much of its time that took."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nago import files
from nago.study.contenders import RECORD, Contender, StoredAuto

_SAVE_SECONDS = 1


class Record:
    """The content of auto.json, for the process that holds the folder. Time counts only while one runs.

    `started` is the `time.monotonic()` at which this call began.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any], started: float) -> None:
        self._folder = folder
        self._settings = dict(settings)
        self._steps: dict[str, Any] = {}
        self._origin = started
        if (folder / RECORD).exists() and (stored := StoredAuto.read(folder)).steps:
            files.refuse_changes(folder, stored.settings, self._settings)
            self._steps = dict(stored.steps)
            with files.intact(folder / RECORD):
                self._origin -= stored.seconds
        self._save()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def _save(self) -> None:
        StoredAuto(self._settings, self.seconds, self._steps).write(self._folder)
        self._saved = time.monotonic()

    def note_time(self, *_: object) -> None:
        """A callback, so that a run which is killed is charged nearly all of its time."""
        if time.monotonic() > self._saved + _SAVE_SECONDS:
            self._save()

    def step(self, name: str, work: Callable[[], Any]) -> Any:
        """The JSON result of `work`, which is not called again once it has given one."""
        return self._steps[name] if name in self._steps else self.again(name, work)

    def contenders(self, name: str, work: Callable[[], list[Contender]]) -> list[Contender]:
        """`step`, for work that gives contenders."""
        stored = self.step(name, lambda: [one.to_dict() for one in work()])
        with files.intact(self._folder / RECORD):
            return [Contender(**one) for one in stored]

    def again(self, name: str, work: Callable[[], Any]) -> Any:
        """Like `step`, for work that keeps its own result, and knows when that is out of date."""
        try:
            self._steps[name] = work()
        finally:
            self._save()
        return self._steps[name]
