"""Check the settings of an engine, and start it."""

import functools
import json
import logging
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nago import files, ranks, values
from nago.engines import slurm_options
from nago.engines.base import Engine
from nago.engines.board import Board
from nago.engines.detached import Driver
from nago.engines.inline import Inline
from nago.engines.local import Local, visible_gpus
from nago.engines.platforms import check_platform
from nago.engines.simulated import Simulated
from nago.engines.slurm import Slurm
from nago.engines.slurm_commands import offers_gpus
from nago.errors import ConfigError, need, show
from nago.settings.training import MAX_LOCAL, EngineSettings

TLS_KEYS = ("tls_ca", "tls_cert", "tls_key")
_OWN = {
    "local": ("per_gpu",),
    "slurm": (*slurm_options.FROM_SETTINGS, "gpus", "setup", "sbatch", "driver_sbatch", "poll_interval"),
    "dask": ("address", "client", *TLS_KEYS),
}
"""The settings that only one engine uses."""
_DEFAULT_ON_CPU = 8
_DEFAULT_ON_SLURM = 4
_POLL_SECONDS = 60
log = logging.getLogger(__name__)


class EngineSetup:
    """An engine with checked settings, not yet started. `device` is where jobs train, or None for a user's own jobs."""

    def __init__(self, settings: EngineSettings, output: Path | None, device: str | None) -> None:
        if hasattr(settings.engine, "submit"):
            settings = replace(settings, engine="dask", client=settings.engine)
        self.name: str = settings.engine or ("inline" if settings.client is None else "dask")
        self.retries = settings.retries
        self.timeout = settings.trial_timeout
        self.parallel = settings.parallel
        self.device = device
        self._settings = settings
        self._given = {key: value for key, value in vars(settings).items() if value is not None}
        self._idle = [key for name, keys in _OWN.items() for key in keys if key in self._given and name != self.name]
        if self._idle:
            log.warning("The %s engine ignores %s.", self.name, ", ".join(self._idle))
        if self.is_in_process and self.timeout:
            raise ConfigError("trial_timeout can only end a trial in another process. Use --engine local.")
        if self.name == "inline" and (self.parallel or 1) > 1:
            raise ConfigError(f"The inline engine runs one trial at a time, not {self.parallel}. Use --engine local.")
        if self.name == "simulated" and device:
            raise ConfigError("The simulated engine is for a table or a function as task, and not for real training.")
        if not self.is_in_process:
            check_platform(f"The {self.name} engine", output or Path.cwd(), self.is_remote)
        if self.name == "local":
            self._check_local()
        elif self.name == "slurm":
            self._check_slurm(output)
        elif self.name == "dask":
            self._check_dask()

    @property
    def is_in_process(self) -> bool:
        return self.name in ("inline", "simulated")

    @property
    def is_remote(self) -> bool:
        """Whether jobs may have other devices than this machine."""
        return self.name in ("slurm", "dask")

    def to_dict(self, refer: Callable[[Path], object]) -> dict[str, Any]:
        """What starts this engine again, as JSON. `refer` gives the stored form of a path. A client has none."""
        if self._settings.client is not None:
            return {}
        own = {key: refer(x) if key in TLS_KEYS else x for key, x in self._given.items() if key not in self._idle}
        return dict(json.loads(json.dumps(own, default=str)), engine=self.name)

    def _check_local(self) -> None:
        values.integer("parallel", self.parallel or 1, 1, MAX_LOCAL)
        self._gpus = [] if self.device == "cpu" else visible_gpus()
        if index := (self.device or "").partition(":")[2]:  # A job sees only its own GPU.
            if not (chosen := self._gpus[int(index) :][:1]):
                raise ConfigError(
                    f"device is {self.device}, but {len(self._gpus)} GPUs are visible. Use --device auto."
                )
            self._gpus, self.device = chosen, "cuda"
        room = len(self._gpus) * (self._settings.per_gpu or 1)
        if self._settings.per_gpu and 0 < room < (self.parallel or 0):
            raise ConfigError(f"parallel is {self.parallel}, but per_gpu leaves room for {room}. Leave one out.")
        self.parallel = self.parallel or min(room, MAX_LOCAL) or min(ranks.cores(), _DEFAULT_ON_CPU)

    def _check_slurm(self, output: Path | None) -> None:
        if re.search(r"[%\\\x00-\x1f]", str((output or Path()).resolve())):
            raise ConfigError(f"Slurm cannot write to {show(str(output))}. Choose a path without %, \\ or line breaks.")
        self._options = options = slurm_options.for_trials(self._given)
        self._driver_options = slurm_options.for_driver(options, self._settings.driver_sbatch)
        self._setup = list(map(str, self._settings.setup or ()))
        self.parallel = self.parallel or _DEFAULT_ON_SLURM
        if self.device not in (None, "cpu") and not slurm_options.asks_for_gpus(options) and offers_gpus(options):
            raise ConfigError(
                "The partition has GPUs, but the jobs ask for none, so they would train on CPUs. Add --gpus 1, or "
                "--device cpu."
            )

    def _check_dask(self) -> None:
        given = self._given
        need("distributed", "The dask engine", extra="dask")
        if ("address" in given) == ("client" in given):
            raise ConfigError("The dask engine needs one running cluster: its --address, or in Python its client.")
        self._tls = {key: given[key] for key in TLS_KEYS if key in given}
        if missing := [
            key for key in (*TLS_KEYS[:2], *self._tls) if self._tls and not self._tls.get(key, Path()).is_file()
        ]:
            raise ConfigError(f"TLS needs the file {missing[0]}, but that is {show(given.get(missing[0]))}. Give it.")

    def _need_sbatch(self) -> None:
        if not shutil.which("sbatch"):
            raise ConfigError("This machine has no sbatch. Run on a login node, or use --engine local.")

    def driver(self, folder: Path, work: Callable[[], object]) -> Driver:
        """What runs `work` for the study in `folder`, without a terminal."""
        jobs = folder.resolve() / files.JOBS
        if self.name != "slurm":
            return Driver(jobs, work, None, ())
        self._need_sbatch()
        return Driver(jobs, work, self._driver_options, self._setup)

    def start(self, jobs: Path, board: Board, clock: float) -> Engine:
        slots = self.parallel or 1
        if self.name == "local":
            return Local(jobs, board, slots, self._gpus, self.timeout)
        if self.name == "slurm":
            self._need_sbatch()
            poll = self._settings.poll_interval or _POLL_SECONDS
            return Slurm(jobs, board, slots, self._options, self._setup, self.timeout, poll)
        if self.name == "dask":
            from nago.engines.dask import Dask, connect

            if self._settings.client:
                return Dask(jobs, board, self._settings.client, None, self.parallel, self.timeout)
            join = functools.partial(connect, str(self._settings.address), self._tls)
            return Dask(jobs, board, join(), join, self.parallel, self.timeout)
        return Simulated(slots, clock) if self.name == "simulated" else Inline()
