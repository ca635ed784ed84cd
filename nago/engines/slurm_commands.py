"""Call sbatch, squeue, sinfo, scancel and scontrol, whatever the user's environment, with options from our settings."""

import contextlib
import getpass
import hashlib
import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nago.core import files, values
from nago.core.errors import ConfigError, SearchError, show

SCRIPT = "job.sh"
_CLUSTERS = "clusters"
_ANSWER_SECONDS = 120
_FILTERS = re.compile(r"SINFO_|SQUEUE_|SCANCEL_|SBATCH_(ARRAY_INX|WAIT|TEST_ONLY|CLUSTERS)$|SLURM_CLUSTERS$")
_OF_A_JOB = re.compile(r"SLURMD?_(?!CONF|JWT)|SRUN_|(CUDA|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$|TMPDIR$")
"""What an enclosing job has set. It would describe the wrong job, node and GPUs to ours."""
_PASSING = re.compile(
    "timed out|unable to contact|temporarily|try again|zero bytes|connection|transport endpoint|standby mode"
    "|protocol authentication|unexpected message|inactive or drain|submissions? (is |are )?disabled",
    re.IGNORECASE,
)
_POLICY_REASON = re.compile(r"\b(?:QOS|Assoc|Max)[A-Z]\w+")
FROM_SETTINGS = {"partition": "partition", "account": "account", "mem": "mem", "cpus": "cpus-per-task", "time": "time"}
_OURS = ("job-name", "output", "error", "open-mode", "array", "wrap", "chdir")
_NO_PLAIN_ANSWER = ("parsable", "quiet", "wait", "test-only", "help", "usage", "version")
_OF_TRIALS = re.compile("gres|tres-|gpu|.*-per-gpu|cpus-|ntasks|nodes|exclusive|constraint|signal|no-requeue")
"""The options that a driver's job does not take over."""
_WARNING = "B:USR2@90"
Options = dict[str, Any]


# Many clusters lack sacct, so it is never called. Jobs are found by name, so none is missed if a driver dies while it
# submits, or if sbatch times out on a job that Slurm has taken.


class Unavailable(SearchError):
    """Slurm cannot answer, or take a job, for now."""


class Full(Unavailable):
    """A limit on submitted jobs is reached."""


class Entry(NamedTuple):
    """A line of squeue. `name` is what follows the folder's prefix."""

    job: str
    name: str
    state: str
    time_left: str
    reason: str
    cluster: str = ""

    @property
    def seconds_left(self) -> float:
        if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", self.time_left)):
            return math.inf
        return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86_400, 3600, 60, 1), strict=True))


def _environment() -> dict[str, str]:
    is_in_job = "SLURM_JOB_ID" in os.environ
    dropped = {key for key in os.environ if _FILTERS.match(key) or (is_in_job and _OF_A_JOB.match(key))}
    return {key: value for key, value in os.environ.items() if key not in dropped}


def trial_variables() -> dict[str, str]:
    """Those of sbatch's variables that stand for options which a driver's job does not take over."""
    variables = {key: value for key, value in os.environ.items() if key.startswith("SBATCH_")}
    return {key: x for key, x in variables.items() if _OF_TRIALS.match(key[7:].lower().replace("_", "-"))}


def call(*words: str, hidden: Collection[str] = ()) -> str:
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            env={key: value for key, value in _environment().items() if key not in hidden},
        )
    except subprocess.TimeoutExpired as error:
        raise Unavailable(f"{words[0]} timed out after {_ANSWER_SECONDS} s.") from error
    if done.returncode:
        raise Unavailable(f"{words[0]} failed: {' '.join(done.stderr.split()).rstrip('.')}.")
    return done.stdout


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def offers_gpus(options: Mapping[str, Any]) -> bool:
    """Whether a partition that jobs with these options go to has GPUs. Without an answer from Slurm, it has none."""
    wanted = str(options.get("partition") or os.environ.get("SBATCH_PARTITION", "")).split(",")
    with contextlib.suppress(OSError, Unavailable):
        lines = call("sinfo", "--all", "--noheader", "--format=%P %G", *_on(str(options.get("clusters", ""))))
        found = re.findall(r"^(\S+?)(\*?) (?:\S*,)?gpu\b", lines, re.M)
        return any(name in wanted or (is_default and wanted == [""]) for name, is_default in found)
    return False


class Queue:
    """The Slurm jobs of one folder, on all clusters that they were ever sent to."""

    def __init__(self, jobs: Path) -> None:
        self._jobs = jobs
        self._prefix = f"nago-{hashlib.sha256(os.fsencode(jobs.resolve())).hexdigest()[:10]}-"

    def _clusters(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return (self._jobs / _CLUSTERS).read_text().split(",")
        return [""]

    def entries(self) -> list[Entry]:
        found = []
        for cluster in self._clusters():
            words = "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %j %T %L %r", *_on(cluster)
            lines = re.findall(rf"^(\S+) {self._prefix}(\S+) (\S+) (\S+) (.*)$", call("squeue", *words), re.M)
            found += [Entry._make([*line, cluster]) for line in lines]
        return list({(entry.job, entry.name): entry for entry in found}.values())

    def end(self, entries: Iterable[Entry]) -> int:
        live = [entry for entry in entries if entry.state != "COMPLETING"]
        for cluster in {entry.cluster for entry in live}:
            call("scancel", "--quiet", *_on(cluster), *(entry.job for entry in live if entry.cluster == cluster))
        return len(live)

    def submit(
        self,
        name: str,
        folder: Path,
        options: Mapping[str, Any],
        setup: Sequence[str],
        *run: str,
        is_driver: bool = False,
    ) -> Entry:
        """A job that runs `setup` and then the module `run[0]`, with its script and log in `folder`.

        Options go on the command line, since SBATCH_ variables beat those of a script. Raises ConfigError if Slurm will
        never take the job. A driver's job takes none of the trials' variables, and only hands them on.
        """
        hidden = trial_variables() if is_driver else {}
        if clusters := options.get("clusters"):
            known = self._clusters() if (self._jobs / _CLUSTERS).exists() else []
            if (every := list(dict.fromkeys([*known, *str(clusters).split(",")]))) != known:
                files.write_bytes(self._jobs / _CLUSTERS, ",".join(every).encode())
        package = shlex.quote(str(Path(__file__).parents[2]))
        lines = [
            "#!/bin/bash",
            "trap '' USR1 USR2",  # Slurm's warning may come before Python is ready for it.
            *(f"export {shlex.quote(f'{key}={value}')}" for key, value in hidden.items()),
            *setup,
            f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{package}',
            f"exec {shlex.join([sys.executable, '-P', '-u', '-m', *run])}",
        ]
        files.write_bytes(folder / SCRIPT, os.fsencode("\n".join(lines) + "\n"))
        own = {"job-name": self._prefix + name, "output": folder / "%j_log.out", "error": folder / "%j_log.out"}
        given = {**options, **own, "open-mode": "append", "parsable": True}
        flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in given.items()]
        try:
            answer = call("sbatch", *flags, str(folder / SCRIPT), hidden=hidden)
        except Unavailable as error:
            raise _refusal(error) from None
        if not (match := re.search(r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?\s*$", answer, re.M)):
            raise Unavailable(f"sbatch named no job: {answer.strip()!r}.")
        return Entry(match[1], name, "PENDING", "", "None", (match[2] or "") if clusters else "")


def _refusal(error: Unavailable) -> Exception:
    """Slurm words all breaches of its policy alike, and names the limit in a line above."""
    text = str(error)
    reasons = _POLICY_REASON.findall(text)
    if any("Submit" in reason for reason in reasons) or (not reasons and "job submit limit" in text):
        return Full(text)
    if not reasons and _PASSING.search(text):
        return error
    return ConfigError(f"Slurm refused the job. {text} Change the engine's settings.")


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


def trial_options(given: Mapping[str, Any]) -> Options:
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


def driver_options(trials: Options, driver_sbatch: Any) -> Options:
    """One core and no GPU, with the trials' partition, account, memory and time."""
    options = {key: value for key, value in trials.items() if not _OF_TRIALS.match(key)}
    own = _checked(_read("driver_sbatch", driver_sbatch))
    return options | ({} if "no-requeue" in own else {"requeue": True}) | own


def asks_for_gpus(options: Mapping[str, Any]) -> bool:
    """By an option, or by one of the variables that sbatch reads."""
    variables = {key.removeprefix("SBATCH_").lower(): x for key, x in os.environ.items() if key.startswith("SBATCH_")}
    given = (variables | dict(options)).items()
    return any(key.startswith("gpus") or (key.startswith(("gres", "tres")) and "gpu" in str(x)) for key, x in given)
