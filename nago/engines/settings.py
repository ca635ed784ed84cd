"""Check the settings of an engine, and start it."""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nago import ranks, values
from nago.engines.base import Engine
from nago.engines.inline import Inline
from nago.engines.local import Local, visible_gpus
from nago.engines.simulated import Simulated
from nago.engines.slurm import Slurm
from nago.errors import ConfigError, need, show

TLS_KEYS = ("tls_ca", "tls_cert", "tls_key")
_SBATCH = {"partition": "partition", "account": "account", "mem": "mem", "cpus": "cpus-per-task", "time": "time"}
ENGINES = {
    "inline": (),
    "local": ("per_gpu",),
    "slurm": (*_SBATCH, "gpus", "setup", "sbatch"),
    "dask": ("address", "client", *TLS_KEYS),
    "simulated": (),
}
"""Each with the settings that are its own. Another engine ignores them, so one file can serve them all."""
_COMMON = ("engine", "parallel", "retries", "trial_timeout")
ENGINE_KEYS = (*_COMMON, *(key for keys in ENGINES.values() for key in keys))
MAX_PARALLEL, MAX_LOCAL = 10_000, 256
_DEFAULT_ON_CPU, _DEFAULT_ON_SLURM = 8, 4
_OURS = ("job-name", "output", "error", "array", "wrap", "chdir")
log = logging.getLogger(__name__)


class EngineSettings:
    """`device` is where jobs are to train, or None if they are a user's own. Nothing is started or written."""

    def __init__(self, given: Mapping[str, Any], output: Path | None, device: str | None) -> None:
        given = {key: given[key] for key in ENGINE_KEYS if given.get(key) is not None}
        if hasattr(given.get("engine"), "submit"):
            given |= {"engine": "dask", "client": given["engine"]}
        self.name = values.choice("engine", given.get("engine", "dask" if "client" in given else "inline"), ENGINES)
        self.retries = values.integer("retries", given.get("retries", 3), 0, 1000)
        self.timeout = values.seconds("trial_timeout", given["trial_timeout"]) if "trial_timeout" in given else None
        most = MAX_LOCAL if self.name == "local" else MAX_PARALLEL
        self.parallel = values.integer("parallel", given["parallel"], 1, most) if "parallel" in given else None
        self.device, self._given = device, given
        if idle := [key for keys in ENGINES.values() for key in keys if key in given and key not in ENGINES[self.name]]:
            log.warning("The %s engine ignores %s.", self.name, ", ".join(idle))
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

    def to_dict(self) -> dict[str, Any]:
        """What starts this engine again, as JSON apart from the paths under TLS_KEYS. A client cannot be stored."""
        if "client" in self._given:
            return {}
        own = {key: value for key, value in self._given.items() if key in (*_COMMON, *ENGINES[self.name])}
        plain: dict[str, Any] = json.loads(json.dumps(own, default=str))
        return plain | {"engine": self.name} | (self._tls if self.name == "dask" else {})

    def _check_local(self) -> None:
        self._gpus = [] if self.device == "cpu" else visible_gpus()
        if index := (self.device or "").partition(":")[2]:  # A job sees only its own GPU.
            if not (chosen := self._gpus[int(index) :][:1]):
                raise ConfigError(
                    f"device is {self.device}, but {len(self._gpus)} GPUs are visible. Use --device auto."
                )
            self._gpus, self.device = chosen, "cuda"
        room = len(self._gpus) * values.integer("per_gpu", self._given.get("per_gpu", 1), 1, MAX_LOCAL)
        if "per_gpu" in self._given and 0 < room < (self.parallel or 0):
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
        setup = given.get("setup", [])
        self._setup = [setup] if isinstance(setup, str) else list(map(str, values.items(setup)))
        self.parallel = self.parallel or _DEFAULT_ON_SLURM
        if self.device not in (None, "cpu") and not any(key.startswith(("gres", "gpus")) for key in options):
            log.warning("The Slurm jobs ask for no GPU, so they may train on CPUs. Add --gpus 1, or --device cpu.")

    def _check_dask(self) -> None:
        given = self._given
        need("distributed", "The dask engine", extra="dask")
        if ("address" in given) == ("client" in given):
            raise ConfigError("The dask engine needs one running cluster: its --address, or in Python its client.")
        self._tls = {key: values.path(key, given[key]) for key in TLS_KEYS if key in given}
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

            client = self._given.get("client") or connect(str(self._given["address"]), self._tls)
            return Dask(jobs, client, "client" not in self._given, self.parallel, self.timeout)
        return Simulated(slots, clock) if self.name == "simulated" else Inline()
