"""The results of a study's baselines. They lie apart from the journal, so no search method hears of them."""

from pathlib import Path
from typing import Any

from nago import files

VERSION = 1
BASELINES = "baselines"
_RESULTS = "results.json"


def run_folder(study: Path, name: str) -> Path:
    return study / BASELINES / name.replace("/", "-")


def read(study: Path) -> dict[str, dict[str, Any]]:
    """For each baseline that has ended: its `metrics`, or the `error` that it failed with."""
    path = study / BASELINES / _RESULTS
    if not path.exists():
        return {}
    with files.intact(path):
        stored = files.unstamp(files.read_json(path), "baselines", VERSION, path)["results"]
        return {name: {"metrics": dict(one["metrics"]), "error": one["error"]} for name, one in stored.items()}


def write(study: Path, name: str, metrics: dict[str, Any], error: str | None) -> None:
    results = read(study) | {name: {"metrics": metrics, "error": error}}
    files.write_json(study / BASELINES / _RESULTS, files.stamp("baselines", VERSION) | {"results": results})
