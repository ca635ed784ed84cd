"""What the experiments share."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

HERE = Path(__file__).parent
NAGO = [sys.executable, "-m", "nago"]


def nago_json(*words: object) -> Any:
    """Run a `nago` command, and return what it prints with --json."""
    return json.loads(subprocess.run([*NAGO, *map(str, words), "--json"], check=True, stdout=subprocess.PIPE).stdout)


def published(dataset: object) -> dict[str, Any]:
    """The settings that give a folder with a copy of CIFAR-10 that set's own recipe, with flips. A name stays one."""
    return {"dataset": "cifar10", "data_dir": dataset} if Path(str(dataset)).is_dir() else {"dataset": dataset}


@contextlib.contextmanager
def first_images(data: Path, per_class: int | None) -> Iterator[Path]:
    """A folder of links to the first training images of each class, and to its first 200 test images."""
    with tempfile.TemporaryDirectory() as scratch:
        for split, count in ("train", per_class), ("test", 200):
            for source in (data / split).glob("[!.]*/"):
                (folder := Path(scratch, split, source.name)).mkdir(parents=True)
                for file in sorted(source.glob("[!.]*"))[:count]:
                    (folder / file.name).symlink_to(file.resolve())
        yield Path(scratch)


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
