"""Keep the best network so far in `final/` and `model.onnx`, so that `auto` may be stopped at any moment."""

import importlib.util
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nago.core import files
from nago.data.dataset import Dataset
from nago.inference.export import write_export
from nago.settings import Execution
from nago.study.contenders import TRAINING
from nago.train.device import pick_device, prepared
from nago.train.inheritance import descended_from
from nago.train.loop import score, test_metrics
from nago.train.run import ARCHITECTURE, FINAL, METRICS, RUN_FILE, SEEN, VERSION, WEIGHTS, Provenance, Run, refer
from nago.train.spec import DataSpec
from nago.train.storage import load_model

_NEW, _OLD = f".{FINAL}-new", f".{FINAL}-old"


def can_export() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def repair(home: Path) -> None:
    """After a kill within `publish`."""
    if (home / _OLD).exists() and not (home / FINAL).exists():
        (home / _OLD).rename(home / FINAL)
    for name in _NEW, _OLD:
        shutil.rmtree(home / name, ignore_errors=True)


@dataclass(frozen=True)
class Shipping:
    """How model.onnx is written. `limits` are those that hold for the file."""

    int8: bool
    limits: Mapping[str, float]

    def write(self, home: Path, run: Run, data: DataSpec) -> dict[str, Any]:
        """Its figures, with those on any test split of `data`, which have the run's size. Raises OverLimit."""
        model = load_model(run.folder)
        chosen = _unseen_by(run, data)
        found = write_export(model, model.input_shape, home / files.ONNX, chosen, self.int8, self.limits)
        return found | {"scored_on": chosen.test and chosen.test.fingerprint()}


def _unseen_by(run: Run, data: DataSpec) -> Dataset:
    """With their validation split, if they have one."""
    provenance = Provenance.of_run(run)
    chosen = descended_from([provenance], data).chosen if provenance.seen else data.chosen
    return replace(chosen, validation=data.whole.validation)


def publish(home: Path, source: Run, data: DataSpec, is_only_copy: bool) -> None:
    """Copy a finished run to `final/`, as a run on the user's `data`. What is there stays if it `is_only_copy`."""
    repair(home)
    new = home / _NEW
    for name in ARCHITECTURE, METRICS, SEEN, WEIGHTS:
        if (source.folder / name).exists():
            with files.replacing(new / name) as copy:
                shutil.copyfile(source.folder / name, copy)
    manifest = source.manifest()
    manifest = replace(
        manifest,
        settings=replace(manifest.settings, split=data.whole.split),
        dataset=refer(data.source, new),
        data_dir=refer(data.settings.data_dir, new),
    )
    files.write_json(new / RUN_FILE, files.stamp("run", VERSION) | manifest.to_dict())
    if (home / FINAL).exists():
        (home / FINAL).rename(home / (TRAINING if is_only_copy else _OLD))
    new.rename(home / FINAL)
    repair(home)


def score_on_test(run: Run, data: DataSpec, execution: Execution) -> None:
    """Store its figures on the test split of `data`, which have the run's size, unless it has those already."""
    provenance = Provenance.of_run(run)
    chosen = _unseen_by(run, data)
    assert chosen.test
    if run.tested_on() == chosen.test.fingerprint():
        return
    with prepared(pick_device(execution.device), execution.fused):
        scores = score(load_model(run.folder), chosen, chosen.test, provenance.scaling.inputs, execution)
    stored = run.metrics()
    result = (stored.result or {}) | test_metrics(scores, chosen.class_names) | {"split": data.whole.split}
    run.write_metrics(replace(stored, result=result, scored_on=chosen.test.fingerprint()))
