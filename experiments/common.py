"""What the experiments share."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

HERE = Path(__file__).parent
NAGO = [sys.executable, "-m", "nago"]


def nago_json(*words: object, on_cpu_time: bool = False) -> Any:
    """Run a `nago` command, and return what it prints with --json.

    `on_cpu_time`, its clock counts the CPU time of its process and their children, so other jobs may share the core.
    The result then says how that time was `spent`.
    """
    program = [sys.executable, str(HERE / "on_cpu_time.py")] if on_cpu_time else NAGO
    return json.loads(subprocess.run([*program, *map(str, words), "--json"], check=True, stdout=subprocess.PIPE).stdout)


def children_seconds() -> float:
    """The CPU time of the commands that have ended."""
    return sum(os.times()[2:4])


def published(dataset: object) -> dict[str, Any]:
    """The settings that give a folder with a copy of CIFAR-10 that set's own recipe, with flips. A name stays one."""
    return {"dataset": "cifar10", "data_dir": dataset} if Path(str(dataset)).is_dir() else {"dataset": dataset}


@contextlib.contextmanager
def linked(files: Mapping[str, Iterable[Path]]) -> Iterator[Path]:
    """A folder with one for each key, in which links to those files lie in folders for their classes."""
    with tempfile.TemporaryDirectory() as scratch:
        for part, found in files.items():
            for file in found:
                (folder := Path(scratch, part, file.parent.name)).mkdir(parents=True, exist_ok=True)
                (folder / file.name).symlink_to(file.resolve())
        yield Path(scratch)


def files_by_class(folder: Path) -> list[list[Path]]:
    return [sorted(source.glob("[!.]*")) for source in folder.glob("[!.]*/")]


def first_images(data: Path, per_class: int | None) -> contextlib.AbstractContextManager[Path]:
    """A folder of links to the first training images of each class, and to its first 200 test images."""
    counts = {"train": per_class, "test": 200}
    return linked({part: [x for own in files_by_class(data / part) for x in own[: counts[part]]] for part in counts})


def held_out_images(data: Path, per_class: int | None) -> contextlib.AbstractContextManager[Path]:
    """Like `first_images`, but the last 30% of each class's training images, and at most 200, stand for the test."""
    parts: dict[str, list[Path]] = {"train": [], "test": []}
    for own in files_by_class(data / "train"):
        held = min(200, round(0.3 * len(own)))
        parts["train"] += own[:-held][:per_class]
        parts["test"] += own[-held:]
    return linked(parts)


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values), "count": len(values)}


def summarise(values: Sequence[float]) -> dict[str, float]:
    """`spread`, and the standard error of the mean."""
    return spread(values) | {"sem": statistics.stdev(values) / len(values) ** 0.5}


def recorded(name: str) -> dict[str, Any]:
    """The result that results/ holds, without its machine; empty if there is none."""
    path = HERE / "results" / f"{name}.json"
    return {key: x for key, x in json.loads(path.read_text()).items() if key != "machine"} if path.exists() else {}


def record(name: str, result: Mapping[str, Any]) -> None:
    """Print a result, and keep it in results/ with what it was measured on."""
    machine = {
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "bfloat16_units": torch.cpu._is_avx512_bf16_supported(),
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps({"machine": machine} | rounded, indent=2)
    (HERE / "results" / f"{name}.json").write_text(text + "\n")
    print(text)
