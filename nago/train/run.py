"""The folder of one training run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nago import files, sizes, targets, values
from nago.architecture import Architecture
from nago.data import Dataset
from nago.data.places import Place, Source
from nago.data.sources import same_split
from nago.errors import ConfigError
from nago.settings import Recipe
from nago.targets.names import distinct

VERSION = 3
SUMMARY = "summary.json"
BASELINE = "baseline "
"""What comes before the name in the setting `model` of a baseline's run."""
MANIFEST, ARCHITECTURE, METRICS = "run.json", "architecture.json", "metrics.json"
CHECKPOINT, WEIGHTS, SEEN = "checkpoint.pt", "weights.safetensors", "seen.npz"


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


def is_same_path(own: str | Path | None, dataset: object) -> bool:
    are_paths = isinstance(own, Path) and isinstance(dataset, str | os.PathLike)
    return are_paths and values.path("dataset", dataset).resolve() == Path(str(own)).resolve()


@dataclass(frozen=True)
class StoredSource:
    """The data that a run or a study was given. `reading` has the settings of FileSettings."""

    dataset: str | Path | None
    data_dir: str | Path | None
    name: str | None
    split: str | None
    reading: Mapping[str, Any]

    def settings(self, dataset: Any = None, data_dir: Source | None = None, split: str | None = None) -> dict[str, Any]:
        """These three, by default the stored ones. Its own data are split and read as they were."""
        dataset = dataset or self.dataset
        data_dir = data_dir or self.data_dir
        if dataset and not split:
            split = same_split(dataset, data_dir, self.name, self.split)
        reading = dict(self.reading) if is_same_path(self.dataset, dataset) else {}
        return {"dataset": dataset, "data_dir": data_dir, "split": split} | reading


def lasting(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those stored settings of a run or a study that further work on it keeps, unless the user gives others."""
    return {key: settings[key] for key in ("data_version", "recipe", "augment") if key in settings}


@dataclass(frozen=True)
class Run:
    """The files of one training run."""

    folder: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "Run":
        folder = values.path("run", path)
        if not (folder / MANIFEST).is_file():
            raise ConfigError(f"{folder} is not a run: it has no {MANIFEST}. Give the --output of nago train.")
        return cls(folder)

    @property
    def exists(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def manifest(self) -> dict[str, Any]:
        """What the run was started with. Settings that its release lacked have the values that it used."""
        path = self.folder / MANIFEST
        manifest = files.unstamp(files.read_json(path), "run", VERSION, path)
        with files.intact(path):
            settings = {"data_version": 1} | Recipe.completed(manifest["settings"])
            # Of what older runs chose, only a shift is known: it was never the default for pictures.
            chosen = {"augment": "shift"} if settings["augment"] == "shift" else {}
            lacking: dict[str, Any] = {
                "target": targets.CLASSES.name,
                "units": None,
                "is_eight_bit": True,
                "input_range": None,
            }
            lacking |= {"reading": {}, "layout": None, "is_files": None, "chosen": chosen}
            return lacking | manifest | {"settings": settings, "class_names": distinct(manifest["class_names"])}

    def data_source(
        self, dataset: Any = None, data_dir: Source | None = None, split: str | None = None
    ) -> dict[str, Any]:
        """The arguments of `load_dataset`, by default for the run's own data. Arrays and trials name none."""
        manifest = self.manifest()
        with files.intact(self.folder / MANIFEST):
            own, home = (follow(manifest[key], self.folder) for key in ("dataset", "data_dir"))
            stored = StoredSource(
                own, home, manifest["dataset_name"], manifest["settings"]["split"], manifest["reading"]
            )
        return stored.settings(dataset, data_dir, split)

    def is_own(self, dataset: Any, data_dir: Source | None) -> bool:
        """Whether that is the path that it trained on, or the published set."""
        manifest = self.manifest()
        if isinstance(dataset, Dataset):
            return False
        if is_same_path(follow(manifest["dataset"], self.folder), dataset):
            return True
        place = Place.of(dataset, data_dir)
        return place.is_named and place.name == manifest["dataset_name"]

    def image_size(self) -> sizes.Size:
        shape = self.manifest().get("input_shape")
        return sizes.of_shape(tuple(shape)) if shape else self.architecture().image_size

    def tested_on(self) -> str | None:
        """The fingerprint of the test split that its result is of. A trial has none, and NAGO 0.1 stored none."""
        stored = self.metrics()
        is_tested = "test_images" in (stored["result"] or {})
        return next(iter((stored["scored_on"] or "").split()), None) if is_tested else None

    @classmethod
    def all_in(cls, given: object) -> list["Run"]:
        """The runs that a path or several name. The folder of several runs stands for those that have finished."""
        runs = []
        for entry in [given] if isinstance(given, str | os.PathLike) else values.items(given):
            folder = values.path("run", entry)
            inner = [cls(path.parent) for path in sorted(folder.glob(f"*/{WEIGHTS}"))]
            runs += inner if inner and (folder / SUMMARY).is_file() else [cls.existing(folder)]
        if not runs:
            raise ConfigError("Give at least one run.")
        return runs

    def lasting_settings(self) -> dict[str, Any]:
        """Those of its settings that stay the defaults in its folder, whatever later releases choose."""
        return lasting(self.manifest()["settings"]) if self.exists else {}

    def architecture(self) -> Architecture:
        return Architecture.load(self.folder / ARCHITECTURE)

    def baseline(self) -> str:
        """The name of the network that a run without an architecture has trained."""
        model = str(self.manifest()["settings"].get("model"))
        if not model.startswith(BASELINE):
            raise ConfigError(
                f"{self.folder} trained a module of your own, {model.split()[0]}. In Python, build one like it and "
                "call nago.load_model(run, model=it)."
            )
        return model.removeprefix(BASELINE)

    def holds_other(self, arch: Architecture, settings: Mapping[str, Any]) -> bool:
        """Whether the folder has a run of another network, or with other values of these `settings`."""
        if not self.exists:
            return self.folder.exists() and any(self.folder.glob("[!.]*"))
        stored = self.manifest()["settings"]
        if files.changes({key: stored.get(key) for key in settings}, settings):
            return True
        return not (self.folder / ARCHITECTURE).exists() or self.architecture() != arch

    def begin(self, arch: Architecture | None, manifest: Mapping[str, Any]) -> None:
        """Set a new run up, or check that the stored one has the same settings, classes and network."""
        if self.exists:
            old, new = (
                one["settings"] | {"class_names": one.get("class_names")} for one in (self.manifest(), manifest)
            )
            files.refuse_changes(self.folder, old, new)
        else:
            files.write_json(self.folder / MANIFEST, files.stamp("run", VERSION) | dict(manifest))
        if arch is None:
            return
        if not (self.folder / ARCHITECTURE).exists() and not (self.folder / METRICS).exists():
            arch.save(self.folder / ARCHITECTURE)
        elif self.architecture() != arch:
            raise ConfigError(f"{self.folder} was started with another architecture. Choose another --output.")

    def metrics(self) -> dict[str, Any]:
        """`history`, with an entry an epoch, and `result`, which is None until the run is done.

        `scored_on` is a hash of the images that the result was measured on. `steps` of the next epoch are stored too.
        """
        path = self.folder / METRICS
        if not path.exists():
            return {"history": [], "result": None, "scored_on": None, "steps": 0}
        with files.intact(path):
            stored = files.unstamp(files.read_json(path), "metrics", VERSION, path)
            result = stored["result"] and dict(stored["result"])
            found = {"history": list(stored["history"]), "result": result, "scored_on": stored.get("scored_on")}
            return found | {"steps": int(stored.get("steps", 0))}

    def write_metrics(
        self,
        history: list[dict[str, Any]],
        result: Mapping[str, Any] | None = None,
        scored_on: str | None = None,
        steps: int = 0,
    ) -> None:
        record = {"result": result, "scored_on": scored_on, "history": history} | ({"steps": steps} if steps else {})
        files.write_json(self.folder / METRICS, files.stamp("metrics", VERSION) | record)

    def drop_weights(self) -> None:
        for name in CHECKPOINT, WEIGHTS, SEEN:
            (self.folder / name).unlink(missing_ok=True)
