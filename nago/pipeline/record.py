"""The clock of `auto`, and its steps, each of which is recorded once it is done."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nago.core import files
from nago.study.contenders import Contender, StoredAuto
from nago.train.run import FINAL

_SAVE_SECONDS = 1
_SLOWEST = 4
_KEPT = (files.AUTO, files.JOBS, files.SET_ASIDE)


def check_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuse other `settings` than those of the steps that are done. The hours may change."""
    if (folder / files.AUTO).exists() and (stored := StoredAuto.read(folder)).steps:
        files.refuse_changes(folder, stored.settings | {"max_hours": settings["max_hours"]}, settings)


class Record:
    """The content of auto.json, for the process that holds the folder. Time counts only while one runs.

    `started` is the `time.monotonic()` at which this call began. `check_wanted` raises once it has been cancelled.
    `on_save` is called about once a second.
    """

    def __init__(
        self, folder: Path, settings: Mapping[str, Any], started: float, check_wanted: Callable[[], None]
    ) -> None:
        self.folder = folder
        self.check_wanted = check_wanted
        check_settings(folder, settings)
        self.stored = StoredAuto.read(folder) if (folder / files.AUTO).exists() else StoredAuto(dict(settings))
        if not self.stored.steps and files.changes(self.stored.settings, settings):
            files.set_aside(folder, *(path for path in folder.glob("[!.]*") if path.name not in _KEPT))
            self.stored = StoredAuto(dict(settings))
        self.stored.settings = dict(settings)
        self._origin = started - self.stored.seconds
        self.on_save: Callable[[], object] = lambda: None
        self._began = time.monotonic(), time.process_time()
        self.save()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @property
    def allowed(self) -> float:
        return float(3600 * self.stored.settings["max_hours"])

    @property
    def left(self) -> float:
        return self.allowed - self.seconds

    @property
    def slowness(self) -> float:
        """By what factor this process has been waiting for a core, as on a busy machine."""
        wall, own = time.monotonic() - self._began[0], time.process_time() - self._began[1]
        return min(_SLOWEST, max(1.0, wall / max(own, 1e-3)))

    def save(self) -> None:
        if not self.stored.is_finished:
            self.stored.seconds = self.seconds
        self.stored.write(self.folder)
        self._saved = time.monotonic()
        self.on_save()

    def finish(self) -> None:
        """From now on its time stands still, until it is given more hours."""
        self.stored.current = FINAL
        self.stored.seconds = self.seconds
        self.save()

    def tick(self, *_: object) -> None:
        """A callback, so that a run which is killed is charged nearly all of its time."""
        self.check_wanted()
        if time.monotonic() > self._saved + _SAVE_SECONDS:
            self.save()

    def note(self, sentence: str) -> None:
        if sentence not in self.stored.notes:
            self.stored.notes.append(sentence)

    def enter(self, name: str) -> Path:
        """The folder of that step, which `nago status` shows from now on."""
        self.check_wanted()
        self.stored.current = name
        self.save()
        return self.folder / name

    def step(self, name: str, work: Callable[[], Any]) -> Any:
        """The JSON result of `work`, which is not called again once it has given one."""
        if name not in self.stored.steps:
            self.check_wanted()
            try:
                self.stored.steps[name] = work()
            finally:
                self.save()
        return self.stored.steps[name]

    def contenders(self, name: str, work: Callable[[], list[Contender]]) -> list[Contender]:
        """`step`, for work that gives contenders."""
        stored = self.step(name, lambda: [one.to_dict() for one in work()])
        with files.intact(self.folder / files.AUTO):
            return list(map(Contender.of, stored))
