"""The settings of a training run, other than its recipe."""

import hashlib
import inspect
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nago.core import sizes, values
from nago.core.errors import ConfigError, show
from nago.settings.schema import (
    MAX_EPOCHS,
    PYTHON_ONLY,
    SWITCH,
    Group,
    entry_list,
    name_list,
    non_negative,
    one_of,
    setting,
    unchecked,
    whole,
)
from nago.targets import TARGETS

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
PLAIN, GRAPH, TRITON = "plain", "graph", "triton"
BACKENDS = ("auto", PLAIN, GRAPH, TRITON)
ENGINES = ("inline", "local", "slurm", "dask", "simulated")
LAYOUTS = ("nhwc", "nchw", "nhw", "ncl", "nlc", "nl")
MAX_PARALLEL = 10_000
MAX_LOCAL = 256
MAX_FOLDS = 1_000
changeable = partial(setting, may_change=True)


@dataclass(frozen=True)
class CommonSettings(Group):
    title = "General"

    output: Path | None = setting(values.path, "DIR", "The folder that holds the work, and from which it resumes.")
    seed: int = setting(whole(0, values.MAX_SEED), "N", "Fixes all randomness.", 0)
    plugins: tuple[str, ...] = changeable(
        entry_list, "FILE|MODULE", "Load a plug-in.", (), singular="plugin", repeats=True
    )


def _column(name: str, value: object) -> str:
    return str(value).strip()


def _target(name: str, value: object) -> str:
    """A plug-in's target is not known yet, so an unknown one is refused only when the data are found."""
    return values.find(value, TARGETS.names()) or str(value)


def _pattern(name: str, value: object) -> str:
    try:
        return re.compile(str(value)).pattern
    except (re.error, RecursionError, OverflowError) as error:
        raise ConfigError(f"{name} is {show(value)}, which is no regular expression: {error}.") from error


def _columns(name: str, value: object) -> tuple[str, ...]:
    return tuple(map(str, name_list(name, value)))


@dataclass(frozen=True)
class FileSettings(Group):
    """How a data file is understood. A run or a study stores them."""

    title = "Data"

    layout: str | None = setting(
        one_of(LAYOUTS), "NAME", f"The axes of arrays, where their shape leaves doubt: {', '.join(LAYOUTS)}."
    )
    target: str | None = setting(
        _target,
        "NAME",
        "What to predict: one class (the default), several labels, a number or several, or a plug-in's.",
    )
    path_column: str | None = setting(_column, "NAME", "A table's column of images. Default: path, file or image.")
    label_column: tuple[str, ...] | None = setting(
        _columns, "NAME,...", "Its column of targets, or one for each label or number. Default: label or class."
    )
    split_column: str | None = setting(_column, "NAME", "Its column of train, val and test. Default: split.")
    group_column: str | None = setting(
        _column, "NAME", "Its column of groups, such as patients, or an array of them; or none. Default: group."
    )
    label_pattern: str | None = setting(
        _pattern, "REGEX", r"Take each file's target from its name, and not its folder: the first group of '^(\d+)_'."
    )
    group_pattern: str | None = setting(
        _pattern, "REGEX", "Take each file's group, such as its speaker, from its name."
    )


@dataclass(frozen=True)
class DataSettings(Group):
    title = "Data"

    dataset: Any = changeable(
        unchecked,
        "NAME|PATH",
        "A folder of images or sounds, a .csv, .tsv, .ts, .parquet, .npz or .npy file, or one of nago list datasets. "
        "Default: that of the run or study that is given, or else digits.",
    )
    data_dir: Path | None = changeable(values.path, "DIR", "Where a named data set lies. Default: the cache.")
    split: str | None = setting(unchecked, "NAME", "official (the default, where there is one) or 80/20.")
    image_size: int | tuple[int, int] | None = setting(
        sizes.checked,
        "N|HxW",
        "Resize the whole images to this side in pixels, or this height and width. Default: near their own.",
    )
    train_size: int | None = setting(whole(2), "N", "Train on a stratified subset of N images.")
    val_size: int | None = setting(
        whole(1),
        "N",
        "Validate on N images of val/, or else of the training split. Default in a search: a fifth, at most 5,000.",
    )
    avoid_seed: int | None = setting(
        whole(0, values.MAX_SEED), "N", "Validate on none of the images that the seed N would validate on."
    )
    splits_of: Path | None = setting(
        values.path, "RUN|STUDY", "Read and split the data as this work of an earlier release did, to compare with it."
    )


@dataclass(frozen=True)
class RunSettings(Group):
    title = "Run"

    tensorboard: bool = changeable(values.boolean, SWITCH, "Write logs for TensorBoard into the run's folder.", False)
    keep_best: bool = setting(values.boolean, SWITCH, "Keep the epoch that validates best, and not the last.", False)
    tune_epochs: int | None = setting(
        whole(0, MAX_EPOCHS),
        "N",
        "On a trunk: then tune the whole network for N epochs, and keep that if it validates better. Default: 4 to 30.",
    )
    init_from: Path | None = setting(
        values.path, "RUN", "Fine-tune the weights of this run, with a new head if the classes differ."
    )


@dataclass(frozen=True)
class FoldSettings(Group):
    title = "Data"

    folds: int | None = setting(
        whole(2, MAX_FOLDS), "K", "Cross-validate: test on each of K folds in turn. They keep groups whole."
    )


def _function(name: str, value: Any) -> Any:
    if not callable(value) or isinstance(value, type):
        raise ConfigError(f"{name} must be a function or a module's instance, but is {show(value)}.")
    return value


def _identity(function: Any) -> str:
    """Text that changes with a function's code and the numbers that it holds, but not from process to process."""
    if isinstance(function, partial):
        return f"{_identity(function.func)} {function.args} {function.keywords}"
    if not inspect.isfunction(function):
        held = {key: x for key, x in getattr(function, "__dict__", {}).items() if isinstance(x, int | float | str)}
        return f"{function!r} {held} {getattr(function, 'state_dict', dict)()}"
    closure = inspect.getclosurevars(function).nonlocals
    held = {key: x for key, x in closure.items() if isinstance(x, int | float | str) or hasattr(x, "tolist")}
    code = function.__code__
    return f"{code.co_names} {code.co_consts} {function.__defaults__} {held}"


@dataclass(frozen=True)
class CustomCode(Group):
    """A user's functions within the training loop."""

    title = "Code of your own"

    loss: Any = setting(_function, PYTHON_ONLY, "loss(logits, targets) gives the mean loss, in place of cross-entropy.")
    transform: Any = setting(
        _function, PYTHON_ONLY, "transform(images, labels) changes each training batch, and returns both."
    )

    def record(self) -> dict[str, str]:
        """Each function's name with a hash, by which stored work tells whether it is still the same."""
        found = {}
        for key, function in self.checked(vars(self)).items():
            text = re.sub(r" at 0x[^>]*", "", _identity(function))
            name = getattr(function, "__name__", type(function).__name__)
            found[key] = f"{name} {hashlib.sha256(text.encode()).hexdigest()[:8]}"
        return found


def _device(name: str, value: object) -> str:
    device = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", device):
        raise ConfigError(f"{name} must be auto, cpu, cuda or cuda:N, but is {show(value)}.")
    return device


def _boolean_or_auto(name: str, value: object) -> bool | None:
    return None if str(value) in ("None", "auto") else values.boolean(name, value)


@dataclass(frozen=True)
class Execution(Group):
    """How a run uses its device. These settings may change when it resumes."""

    title = "Execution"

    device: str = changeable(_device, "NAME", "auto, cpu, cuda or cuda:N.", "auto")
    precision: str = changeable(one_of(PRECISIONS), "NAME", f"One of {', '.join(PRECISIONS)}.", "auto")
    compile: bool | None = changeable(
        _boolean_or_auto, SWITCH, "Compile the fused steps. Default: where the run repays it."
    )
    low_memory: bool = changeable(values.boolean, SWITCH, "Compute activations again in place of keeping them.", False)
    workers: int | None = changeable(whole(1, 1024), "N", "The threads that decode photographs. Default: one a core.")
    map_cache: float = changeable(non_negative, "GIB", "The most that trunks' maps may take in the cache.", 8.0)
    backend: str = changeable(
        one_of(BACKENDS),
        "NAME",
        "auto is the fastest that passes its self-test. Or plain, the float32 reference; or on a GPU, graph or triton.",
        "auto",
    )

    @property
    def fused(self) -> bool:
        """Whether steps take the optimised path. The back end `plain` is the float32 reference."""
        return self.backend != PLAIN


def _engine(name: str, value: Any) -> Any:
    """A Dask client stands for its engine."""
    return value if hasattr(value, "submit") else values.choice(name, value, ENGINES)


@dataclass(frozen=True)
class EngineSettings(Group):
    """Where jobs run. An engine ignores the settings of the others, so one file can serve them all."""

    title = "Engine"

    engine: Any = changeable(_engine, "NAME", "Where training runs: inline (the default), local, slurm or dask.")
    parallel: int | None = changeable(
        whole(1, MAX_PARALLEL), "N", "Jobs at once. Default: one a GPU or core, 4 on Slurm, one a Dask worker."
    )
    trial_timeout: float | None = changeable(
        values.seconds, "TIME", "End a job that runs longer, such as 90s or 2h, and retry it."
    )
    retries: int = changeable(whole(0, 1000), "N", "How often a lost job starts again.", 3)
    per_gpu: int | None = changeable(whole(1, MAX_LOCAL), "N", "local: jobs that share a GPU. Default: 1.")
    partition: str | None = changeable(unchecked, "NAME", "slurm: the partition.")
    account: str | None = changeable(unchecked, "NAME", "slurm: the account.")
    gpus: int | str | None = changeable(unchecked, "[TYPE:]N", "slurm: GPUs for each job, usually 1. Default: none.")
    cpus: int | None = changeable(unchecked, "N", "slurm: cores for each job.")
    mem: int | str | None = changeable(unchecked, "SIZE", "slurm: memory for each job, such as 32G.")
    time: int | str | None = changeable(
        unchecked, "TIME", "slurm: a job's time limit, in minutes, as 4h, or as Slurm writes it."
    )
    setup: tuple[str, ...] | None = changeable(
        entry_list, "LINE", "slurm: a line of shell to run first, such as 'module load cuda'.", repeats=True
    )
    sbatch: Any = changeable(unchecked, "OPTION=VALUE", "slurm: any other option, such as qos=long.", repeats=True)
    driver_sbatch: Any = changeable(
        unchecked, "OPTION=VALUE", "slurm: an option for a detached driver's job, such as partition=cpu.", repeats=True
    )
    poll_interval: float | None = changeable(
        values.seconds, "TIME", "slurm: the time between two calls of squeue while all is well. Default: 60s."
    )
    address: str | None = changeable(unchecked, "ADDRESS", "dask: the scheduler, such as tls://10.0.0.5:8786.")
    client: Any = changeable(unchecked, PYTHON_ONLY, "dask: a distributed.Client, in place of an address.")
    tls_ca: Path | None = changeable(values.path, "FILE", "dask: the certificate of the cluster's authority.")
    tls_cert: Path | None = changeable(values.path, "FILE", "dask: this client's certificate.")
    tls_key: Path | None = changeable(values.path, "FILE", "dask: this client's key, if not in the certificate's file.")
