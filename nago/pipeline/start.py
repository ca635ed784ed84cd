"""`auto` on data that have grown: the old winner with its choices, and how it compares with the new one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from nago.architecture.limits import Limits, breach, with_file_costs
from nago.architecture.network import counted_costs
from nago.core import files
from nago.core.errors import ConfigError, printable
from nago.data.dataset import GIVEN, Dataset, held_out
from nago.data.loader import find_place
from nago.inference.evaluation import evaluate
from nago.models.modules import measure_costs
from nago.pipeline.rounds import Rounds, history_of
from nago.settings import FileSettings
from nago.settings.recipe import MIRRORING_AUGMENTS
from nago.settings.search import merged_limits
from nago.study.contenders import CHOSEN, SCRATCH, Contender, StoredAuto
from nago.targets.cells import match_classes
from nago.train.inheritance import WarmStart, descended_from
from nago.train.run import FINAL, WEIGHTS, Provenance, Run
from nago.train.spec import DataSpec

CARRIED = ("limits", "latency", "augment", "objective", "class_weights", "pretrained", "int8", "seed", "image_size")
"""The settings that hold for a later `auto`, if the user gave them."""


@dataclass(frozen=True)
class Start:
    """The old `run`. If it is the result of `auto`, `stored` is the record of that."""

    run: Run
    stored: StoredAuto | None

    @classmethod
    def at(cls, folder: Path, output: Path) -> Self:
        is_auto = (folder / files.AUTO).is_file()
        run = Run(folder / FINAL if is_auto else folder)
        if not run.is_finished:
            raise ConfigError(printable(f"start_from is {folder}, which has no {WEIGHTS}. Give the output of auto."))
        if run.folder.resolve().is_relative_to(output.resolve()):
            raise ConfigError(printable(f"{folder} stays as it is, to compare with. Choose another --output."))
        return cls(run, StoredAuto.read(folder) if is_auto else None)

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are `given`, on top of the old ones. Other data are read as the old ones were, if they can be."""
        stored = self.stored
        old = stored.steps.get(CHOSEN, {"limits": stored.settings["limits"]}) if stored else {}
        source = self.run.data_source(*map(given.get, ("dataset", "data_dir", "split")))
        if source["dataset"] is None:
            raise ConfigError(printable(f"{self.run.folder} was trained on arrays, and names no data. Give --dataset."))
        if not isinstance(source["dataset"], Dataset):
            heeded = {"target", *find_place(source["dataset"], source["data_dir"]).format.settings}
            source |= {key: x for key, x in FileSettings.checked(self.run.manifest().reading).items() if key in heeded}
        found = old | {key: value for key, value in source.items() if value is not None} | dict(given)
        return found | {"limits": merged_limits(old.get("limits", {}), given.get("limits"))}

    def check(self, data: DataSpec) -> str:
        """Refuse data that it cannot go on with. Gives the hash of its weights."""
        manifest, whole = self.run.manifest(), data.whole
        shape = manifest.input_shape or self.run.architecture().input_shape
        is_alike = (manifest.target, manifest.is_sound, len(shape)) == (whole.target, whole.is_sound, len(whole.shape))
        if not is_alike or shape[0] != whole.shape[0]:
            raise ConfigError(
                printable(
                    f"{self.run.folder} takes other inputs than {whole.name} has, or has another kind of target. "
                )
                + "Leave start_from out."
            )
        held_out(descended_from([Provenance.of_run(self.run)], data).chosen)
        return WarmStart.of(self.run.folder, whole).digest

    def contender(self, home: Path, data: Dataset, limits: Limits) -> Contender:
        """The old winner, with an output for each of the new classes. It has not been validated."""
        outputs = len(data.class_names)
        model, size = self.run.model().with_outputs(outputs), self.run.image_size()
        if model.architecture:
            costs = counted_costs(model.architecture)
        else:
            shape = self.run.manifest().input_shape or ()
            costs = with_file_costs(vars(measure_costs(model.untrained(shape, outputs), shape)), outputs)
        best = (self.stored and self.stored.best) or {}
        return Contender(
            name=best.get("name", str(model)),
            family=best.get("family", SCRATCH),
            run=files.relative(self.run.folder, home),
            val_size=0,
            metrics={},
            params=costs["params"],
            flops=costs["flops"],
            latency=best.get("latency", 0),
            keeps_limits=not breach(costs, limits),
            image_size=size,
            pretrained=model.pretrained.name if model.pretrained else None,
            **history_of(self.run),
        )

    def augment(self, data: Dataset) -> str:
        """Its own. A new class may be the mirror image of another."""
        manifest = self.run.manifest()
        own = manifest.settings.recipe.augment
        return data.augment if own in MIRRORING_AUGMENTS and manifest.class_names != data.class_names else own

    def compare(self, new: Run, rounds: Rounds) -> dict[str, Any] | None:
        """The test figures of both, on the inputs that neither has seen, of the classes that both know."""
        old = self.run.manifest()
        whole = rounds.data(new.image_size(), None).whole
        known = match_classes(whole.class_names, old.class_names)
        if not known or (not whole.kind.has_classes and tuple(whole.class_names) != old.class_names):
            return None
        provenances = [Provenance.of_run(run) for run in (self.run, new)]
        found: dict[str, Any] = {"new_classes": [name for name in whole.class_names if name not in known]}
        for name, run in ("old", self.run), ("new", new):
            data = descended_from(provenances, rounds.data(run.image_size(), None)).chosen
            if not (shared := _of_classes(data, list(known))):
                return None
            metrics = evaluate(run.folder, shared)
            found[name] = {key: x for key, x in metrics.items() if isinstance(x, int | float)}
        return found


def _of_classes(data: Dataset, names: list[str]) -> Dataset | None:
    """With only the inputs of those classes."""
    if not data.kind.has_classes:
        return replace(data, split=GIVEN)
    places = np.array([names.index(name) if name in names else -1 for name in data.class_names])
    train, test = (
        replace(part.pick(places[part.labels[part.rows]] >= 0), labels=places.clip(0)[part.labels])
        for part in (data.train, held_out(data))
    )
    return replace(data, train=train, test=test, validation=None, class_names=names, split=GIVEN) if test else None
