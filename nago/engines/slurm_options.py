"""From the settings of the Slurm engine to sbatch's options, without their dashes."""

import os
import re
from collections.abc import Mapping
from typing import Any

from nago import values
from nago.errors import ConfigError, show

FROM_SETTINGS = {"partition": "partition", "account": "account", "mem": "mem", "cpus": "cpus-per-task", "time": "time"}
_OURS = ("job-name", "output", "error", "open-mode", "array", "wrap", "chdir")
_NO_PLAIN_ANSWER = ("parsable", "quiet", "wait", "test-only", "help", "usage", "version")
_OF_TRIALS = re.compile("gres|gpu|.*-per-gpu|cpus-|ntasks|nodes|exclusive|constraint|signal|no-requeue")
"""The options that a driver's job does not take over."""
_WARNING = "B:USR2@90"
Options = dict[str, Any]


def _read(name: str, given: Any) -> Options:
    extra = [given] if isinstance(given, str) else given or {}
    if not isinstance(extra, Mapping):  # An option without a value is a switch.
        extra = [f"{word}=" if isinstance(word, str) and "=" not in word else word for word in values.items(extra)]
    options = {key.lstrip("-").replace("_", "-"): value for key, value in values.pairs(name, extra).items()}
    return {"clusters" if key == "cluster" else key: value for key, value in options.items()}


def _checked(options: Options) -> Options:
    if re.fullmatch(r"[\d.]+\s*[a-z]+", str(limit := options.get("time", "")), re.IGNORECASE):
        options["time"] = -int(-values.seconds("time", limit) // 60)
    refused = _OURS + _NO_PLAIN_ANSWER
    for key, value in options.items():
        is_refused = any(name.startswith(key) for name in refused)  # sbatch takes abbreviations.
        if is_refused or not re.fullmatch(r"[a-z][a-z0-9-]+", key) or re.search(r"[\\\x00-\x1f]", str(value)):
            raise ConfigError(
                f"The Slurm option {show(key)}={show(value)} cannot be used. Give a long option of sbatch other "
                f"than {', '.join(refused)}, with a value of one line and without a backslash."
            )
    if options.get("clusters") == "all":
        raise ConfigError("The Slurm option clusters=all would hide where jobs are. Name the clusters.")
    return {key: True if value in ("", "true", None) else value for key, value in options.items()}


def for_trials(given: Mapping[str, Any]) -> Options:
    """`given` has the engine's settings."""
    options = {"signal": _WARNING} | _read("sbatch", given.get("sbatch"))
    options |= {option: given[key] for key, option in FROM_SETTINGS.items() if key in given}
    if clusters := os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS"):
        options.setdefault("clusters", clusters)
    if str(gpus := given.get("gpus", 0)) != "0":
        others = values.items(str(options.get("gres", "")))
        if any(resource.partition(":")[0] == "gpu" for resource in others):
            raise ConfigError("gpus and the Slurm option gres both ask for GPUs. Keep one.")
        options["gres"] = ",".join([*others, f"gpu:{gpus}"])
    return _checked(options)


def for_driver(trials: Options, driver_sbatch: Any) -> Options:
    """One core and no GPU, with the trials' partition, account, memory and time."""
    options = {key: value for key, value in trials.items() if not _OF_TRIALS.match(key)}
    if "SBATCH_GRES" in os.environ:
        options["gres"] = "none"
    own = _checked(_read("driver_sbatch", driver_sbatch))
    return options | ({} if "no-requeue" in own else {"requeue": True}) | own


def asks_for_gpus(options: Mapping[str, Any]) -> bool:
    """By an option, or by one of the variables that sbatch reads."""
    variables = {key.removeprefix("SBATCH_").lower(): x for key, x in os.environ.items() if key.startswith("SBATCH_")}
    given = (variables | dict(options)).items()
    return any(key.startswith("gpus") or (key.startswith(("gres", "tres")) and "gpu" in str(x)) for key, x in given)
