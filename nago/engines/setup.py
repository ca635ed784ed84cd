"""Check the settings of an engine, and start it."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nago import ranks, values
from nago.engines.base import Engine
from nago.engines.inline import Inline
from nago.engines.local import Local, visible_gpus
from nago.engines.simulated import Simulated
from nago.engines.slurm import Slurm
from nago.errors import ConfigError, need, show
from nago.settings.training import MAX_LOCAL, EngineSettings

TLS_KEYS = ("tls_ca", "tls_cert", "tls_key")
_SBATCH = {"partition": "partition", "account": "account", "mem": "mem", "cpus": "cpus-per-task", "time": "time"}
_OWN = {
    "local": ("per_gpu",),
    "slurm": (*_SBATCH, "gpus", "setup", "sbatch"),
    "dask": ("address", "client", *TLS_KEYS),
}
"""The settings that only one engine uses."""
_DEFAULT_ON_CPU = 8
_DEFAULT_ON_SLURM = 4
_OURS = ("job-name", "output", "error", "array", "wrap", "chdir")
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
        given = self._given
        need("submitit", "The slurm engine", extra="slurm")
        if re.search(r"[%\\\x00-\x1f]", str((output or Path()).resolve())):
            raise ConfigError(f"Slurm cannot write to {show(str(output))}. Choose a path without %, \\ or line breaks.")
        extra = given.get("sbatch", {})
        extra = [extra] if isinstance(extra, str) else extra
        if not isinstance(extra, Mapping):  # An option without a value is a switch.
            extra = [f"{word}=" if isinstance(word, str) and "=" not in word else word for word in values.items(extra)]
        options = {key.lstrip("-").replace("_", "-"): value for key, value in values.pairs("sbatch", extra).items()}
        options |= {option: given[key] for key, option in _SBATCH.items() if key in given}
        if re.fullmatch(r"[\d.]+\s*[a-z]+", str(limit := options.get("time", "")), re.IGNORECASE):
            options["time"] = -int(-values.seconds("time", limit) // 60)
        if str(gpus := given.get("gpus", 0)) != "0":
            options["gres"] = f"gpu:{gpus}"
        for key, value in options.items():
            if key in _OURS or not re.fullmatch(r"[a-z][a-z0-9-]+", key) or re.search(r"[\\\x00-\x1f]", str(value)):
                raise ConfigError(
                    f"The Slurm option {show(key)}={show(value)} cannot be used. Give a long option of sbatch other "
                    f"than {', '.join(_OURS)}, with a value of one line and without a backslash."
                )
        self._options = {key: True if value in ("", "true", None) else value for key, value in options.items()}
        self._setup = list(map(str, self._settings.setup or ()))
        self.parallel = self.parallel or _DEFAULT_ON_SLURM
        if self.device not in (None, "cpu") and not any(key.startswith(("gres", "gpus")) for key in options):
            log.warning("The Slurm jobs ask for no GPU, so they may train on CPUs. Add --gpus 1, or --device cpu.")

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

    def start(self, jobs: Path, clock: float) -> Engine:
        slots = self.parallel or 1
        if self.name == "local":
            return Local(jobs, slots, self._gpus, self.timeout)
        if self.name == "slurm":
            if not shutil.which("sbatch"):
                raise ConfigError("This machine has no sbatch. Run on a login node, or use --engine local.")
            return Slurm(jobs, slots, self._options, self._setup, self.timeout)
        if self.name == "dask":
            from nago.engines.dask import Dask, connect

            client = self._settings.client or connect(str(self._settings.address), self._tls)
            return Dask(jobs, client, self._settings.client is None, self.parallel, self.timeout)
        return Simulated(slots, clock) if self.name == "simulated" else Inline()
