"""The folder of one training run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nago import files, values
from nago.architecture import Architecture
from nago.errors import ConfigError

VERSION = 1
MANIFEST, ARCHITECTURE, METRICS = "run.json", "architecture.json", "metrics.json"
CHECKPOINT, WEIGHTS = "checkpoint.pt", "weights.safetensors"


def refer(source: str | Path | None, folder: Path) -> dict[str, str] | None:
    """How a stored folder names its data set. Arrays have no name to store."""
    if source is None:
        return None
    return {"name": source} if isinstance(source, str) else {"folder": files.relative(source, folder)}


def follow(reference: Mapping[str, str] | None, folder: Path) -> str | Path | None:
    """The data set or folder that `refer` named."""
    if reference is None:
        return None
    return reference.get("name") or Path(os.path.normpath(folder.resolve() / reference["folder"]))


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "Run":
        folder = values.path("run", path)
        if not (folder / MANIFEST).is_file():
            raise ConfigError(f"{folder} is not a run: it has no {MANIFEST}. Give the --output of nago train.")
        return cls(folder)

    def manifest(self) -> dict[str, Any]:
        path = self.folder / MANIFEST
        return files.unstamp(files.read_json(path), "run", VERSION, path)

    def architecture(self) -> Architecture:
        return Architecture.load(self.folder / ARCHITECTURE)

    def begin(self, arch: Architecture, manifest: Mapping[str, Any]) -> None:
        """Set a new run up, or check that the stored one has the same `manifest["settings"]` and network."""
        if (self.folder / MANIFEST).exists():
            with files.intact(self.folder / MANIFEST):
                files.refuse_changes(self.folder, self.manifest()["settings"], manifest["settings"])
        if not (self.folder / ARCHITECTURE).exists():
            files.write_json(self.folder / MANIFEST, files.stamp("run", VERSION) | dict(manifest))
            arch.save(self.folder / ARCHITECTURE)
        elif self.architecture() != arch:
            raise ConfigError(f"{self.folder} was started with another architecture. Choose another --output.")

    def metrics(self) -> dict[str, Any]:
        """`history`, with an entry an epoch, and `result`, which is None until the run is done."""
        path = self.folder / METRICS
        if not path.exists():
            return {"history": [], "result": None}
        with files.intact(path):
            stored = files.unstamp(files.read_json(path), "metrics", VERSION, path)
            return {"history": list(stored["history"]), "result": stored["result"] and dict(stored["result"])}

    def write_metrics(self, history: list[dict[str, Any]], result: Mapping[str, Any] | None = None) -> None:
        files.write_json(
            self.folder / METRICS, files.stamp("metrics", VERSION) | {"result": result, "history": history}
        )

    def drop_weights(self) -> None:
        for name in CHECKPOINT, WEIGHTS:
            (self.folder / name).unlink(missing_ok=True)
