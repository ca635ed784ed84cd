"""Stored records of any release in, current ones out. Nothing else asks which release wrote a record.

What cannot be rewritten is how older work read and split its data. It keeps its `data_version` for that.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nago.core import files
from nago.core.errors import ConfigError

Record = dict[str, Any]
_RECIPE_OF_VERSION_1 = {
    "recipe": "paper",
    "optimizer": "sgd",
    "schedule": "cosine",
    "average": 0.0,
    "mixup": 0.0,
    "cutmix": 0.0,
    "class_weights": "none",
}
_RUN_BEFORE_VERSION_3: Record = {
    "target": "class",
    "units": None,
    "is_eight_bit": True,
    "input_shape": None,
    "input_range": None,
    "reading": {},
    "layout": None,
    "is_files": None,
    "initial_weights": None,
    "pretrained": None,
    "cut": None,
}
_FRAME_OF_VERSION_1 = {"stem": "paper", "stem_halvings": 0, "head": "wide", "activation": "relu"}
_STOP_OF_VERSION_1 = {"trials": 100}


def _training(settings: Mapping[str, Any]) -> Record:
    return {"data_version": 1} | _RECIPE_OF_VERSION_1 | dict(settings)


def run(record: Mapping[str, Any]) -> Record:
    """run.json. Of what older runs chose, only a shift is known: it was never the default for pictures."""
    settings = _training(record["settings"])
    chosen = {"augment": "shift"} if settings["augment"] == "shift" else {}
    return _RUN_BEFORE_VERSION_3 | {"chosen": chosen} | dict(record) | {"settings": settings}


def metrics(record: Mapping[str, Any]) -> Record:
    """metrics.json. A trial of version 1 stored its validation scores as those of a test."""
    result = record["result"] and dict(record["result"])
    if result and result.get("split") == "validation" and "val_error" not in result:
        accuracy = result["test_accuracy"]
        result = {key: value for key, value in result.items() if not key.startswith("test_")} | {
            "val_error": 1 - accuracy,
            "val_accuracy": accuracy,
            "val_loss": result["test_loss"],
        }
    return {"scored_on": None, "steps": 0} | dict(record) | {"result": result}


def study(record: Mapping[str, Any]) -> Record:
    """study.json. `chosen` stays None where the release did not note it."""
    settings = {key: value for key, value in record["settings"].items() if key != "promotes_leaders"}
    settings.setdefault("directions", ["minimize"] * len(settings["objectives"]))
    execution = dict(record.get("execution", {}))
    if not execution.pop("tuned", True):
        execution["backend"] = "plain"
    space = record["space"]
    if "architecture" in space.get("networks", {}):
        space = space | {"networks": space["networks"] | {"architecture": _network(space["networks"]["architecture"])}}
    return (
        {"stop_is_default": record["stop"] == _STOP_OF_VERSION_1}
        | dict(record)
        | {"settings": _training(settings) if settings["task"] == "training" else settings}
        | {"execution": execution, "space": space}
    )


def _network(record: Mapping[str, Any]) -> Record:
    """An architecture within a study, which is compared as it is stored."""
    nodes = [{"residual": False} | node for node in record["nodes"]]
    return _FRAME_OF_VERSION_1 | dict(record) | {"version": 3, "nodes": nodes}


def outcome(record: Mapping[str, Any]) -> Record:
    """A job's outcome.json, in whose value version 1 kept a trial's curve."""
    if not isinstance(value := record.get("value"), dict) or "curve" in record:
        return dict(record)
    value = dict(value)
    return dict(record) | {"curve": value.pop("$curve", ()), "pruned": value.pop("$pruned", False), "value": value}


def _contender(record: Mapping[str, Any]) -> Record:
    kept = "name", "run", "budget", "train_size", "val_size", "params", "flops", "latency", "image_seconds"
    images = record["budget"] * record["train_size"]
    return {key: record[key] for key in (*kept, "keeps_limits")} | {
        "family": {"search": "scratch"}.get(record["kind"], record["kind"]),
        "is_searched": record["kind"] == "search",
        "metrics": {key: value for key, value in record.items() if key.startswith("val_") and key != "val_size"},
        "images": images,
        "seconds": images * record["image_seconds"],
    }


def auto(record: Mapping[str, Any]) -> Record:
    """auto.json of version 1. It raced only from scratch: its timing stands for the heats, and it confirmed finalists.

    Its final training was in final/ itself.
    """
    old = record["steps"]
    found = {"settings": record["settings"], "seconds": old.get("seconds", record["seconds"]), "steps": {}}
    if "timing" not in old:
        return found
    timed = list(map(_contender, old["timing"]))
    steps: Record = {"timing": timed, "goal": {"metric": "val_error", "class_weights": None}}
    steps |= {key: old[key] for key in ("augmenting", "mirroring") if key in old}
    if "plan" in old:
        steps["heats"] = timed if old["plan"] else []
    if old.get("plan"):
        steps |= {
            "teacher": None,
            "probing": {"trunks": [], "large": None, "missing": []},
            "search plan": ["scratch", 0.35],
        }
    if "search" in old:
        steps["search"] = {"family": "scratch", "trials": None}
    if "confirming" in old:
        steps["finalists"] = list(map(_contender, old["confirming"]))
    found |= {"steps": steps, "current": next((key for key in ("confirming", "search") if key in old), "timing")}
    if "choice" in old:
        chosen = _contender(old["choice"])
        entry = {key: chosen[key] for key in ("name", "family", "image_seconds", "is_searched")}
        entry |= {
            "run": "final",
            "model": {"run": chosen["run"]},
            "image_size": None,
            "epochs": old["choice"]["epochs"],
        }
        steps["choice"] = {"entry": entry, "hours": record["settings"]["max_hours"]}
        found["current"] = "final"
        if "final" in old:
            steps["training"] = True
            own = {"run": "final", "budget": entry["epochs"], "seconds": old["final"]["train_seconds"]}
            found["best"] = chosen | own
    return found


def data_version(folder: Path) -> int:
    """The version of the rules by which the run or study in `folder` read and split its data."""
    for path, migrate in (folder / "run.json", run), (folder / "study.json", study):
        if path.is_file():
            with files.intact(path):
                if version := migrate(files.read_json(path))["settings"].get("data_version"):
                    return int(version)
    raise ConfigError(f"splits_of is {folder}, which is no run and no study that trained on data. Give its --output.")
