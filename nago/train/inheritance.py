"""What a training takes over from an earlier one: its weights, data, choices and scaling, and what it has seen."""

import contextlib
import functools
import hashlib
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from nago.core import files, values
from nago.core.errors import ConfigError, printable, show
from nago.data.dataset import HELD_OUT, OFFICIAL, WHOLE, Dataset
from nago.data.loader import find_place, load_as
from nago.settings import FileSettings, Recipe
from nago.settings.recipe import FINETUNE, MIRRORING_AUGMENTS, OF_THE_OPTIMIZER, optimizer_of
from nago.train.run import ARCHITECTURE, WEIGHTS, FrozenSettings, Provenance, Run, Seen
from nago.train.spec import DataSpec

if TYPE_CHECKING:
    from torch import nn

_OF_THE_LENGTH = ("epochs", "warmup_epochs")
_OF_THE_DATA = ("cutout", "class_weights")


class Recalled(NamedTuple):
    """`seen` is None if it cannot be told. `own` are the data that were asked about, if they are the run's."""

    seen: Seen | None
    own: Dataset | None


def _identities(data: Dataset, settings: FrozenSettings) -> Iterator[str]:
    """Those that a run with these settings may have stored for `data`."""
    with contextlib.suppress(ConfigError):
        yield data.subset(settings.train_size, settings.seed).identity()
    with contextlib.suppress(ConfigError):
        yield data.for_search(settings.train_size, settings.val_size, settings.seed).identity()


def _is_own(run: Run, data: Dataset) -> bool:
    manifest = run.manifest()
    settings = manifest.settings
    if (data.name, data.split) == (manifest.dataset_name, OFFICIAL) == (data.name, settings.split):
        return True
    if data.test and run.tested_on() == data.test.fingerprint():
        return True
    if (study := run.folder.parent.parent / "study.json").is_file():  # A trial's images are its study's.
        with files.intact(study):
            if files.read_json(study)["settings"].get("dataset") == data.identity(validation=True):
                return True
    return bool(settings.dataset in _identities(data, settings))


def _own_data(run: Run, source: Mapping[str, Any]) -> Dataset | None:
    """The data at `source` as the run split them, if they are the very ones that it trained on."""
    with contextlib.suppress(ConfigError):
        version = run.manifest().settings.data_version
        data = load_as(version, **source, image_size=run.image_size())
        return data if _is_own(run, data) else None
    return None


def recall_seen(provenance: Provenance, source: Mapping[str, Any]) -> Recalled:
    """`source` has the arguments of `load_dataset` for the data to score or train on. Changed own data are refused."""
    if provenance.seen is not None or not (run := provenance.run):
        return Recalled(provenance.seen, None)
    if own := _own_data(run, source):
        return Recalled(Seen.of(replace(own, validation=None)), own)
    if run.is_own(source["dataset"], source["data_dir"]):
        load_as(provenance.data_version, **source, image_size=run.image_size())  # Shows any fault.
        raise ConfigError(
            printable(f"The data of {run.folder} have changed since it trained, and its release did not note which ")
            + "inputs it saw, so a score might count them. Restore the data, or train a new run."
        )
    stored = run.data_source()
    with contextlib.suppress(ConfigError):
        if stored["dataset"] and (
            find_place(stored["dataset"], stored["data_dir"]).folder or stored["dataset"] == "digits"
        ):
            own = _own_data(run, stored)
    return Recalled(Seen.of(replace(own, validation=None)) if own else None, None)


def refuse_if_risky(provenance: Provenance, data: Dataset) -> None:
    """For a network whose inputs cannot be told. Inputs that NAGO picks for testing may be among them."""
    is_picked = data.split in (HELD_OUT, WHOLE) and not data.is_published
    if is_picked and set(provenance.class_names) & set(data.class_names):
        raise ConfigError(
            printable(
                f"{provenance.folder or 'The network'} did not note which inputs it saw, and its own run or data "
            )
            + printable(f"are gone or have changed. So {data.name} may hold some of them. Restore those, or give ")
            + "inputs that it never saw as a test split of their own: a folder test/, or x_test."
        )


def parent_run(models: Iterable[object], given: Mapping[str, Any]) -> Run | None:
    """The run that a training starts from, or else the first whose network it trains again."""
    if "init_from" in given:
        return Run.existing(given["init_from"])
    paths = (values.path("architecture", model) for model in models if isinstance(model, str | os.PathLike))
    runs = (Run(path.parent if path.name == ARCHITECTURE else path) for path in paths)
    return next((run for run in runs if run.exists), None)


def with_data_of(parent: Run | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the parent's data unless it names others. Its own are read, sized and split as they were."""
    if parent is None:
        return dict(given)
    source = parent.data_source(*map(given.get, ("dataset", "data_dir", "split")))
    if source["dataset"] is None:
        raise ConfigError(f"{parent.folder} was trained on arrays, or in a search, and names no data. Give --dataset.")
    if parent.is_own(source["dataset"], source["data_dir"]):
        source |= {"image_size": parent.image_size(), **parent.splits()}
    return {key: value for key, value in source.items() if value is not None} | dict(given)


def chosen_before(parent: Run | None, data: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the recipe that the parent's user chose, as far as they hold for this training.

    Rates hold for their optimizer. Flips, a cutout and class weights hold for data with the same classes.
    """
    if parent is None:
        return {}
    manifest = parent.manifest()
    chosen = Recipe.checked(manifest.chosen)
    dropped = [*_OF_THE_LENGTH]
    if manifest.class_names != data.class_names:
        dropped += [
            *_OF_THE_DATA,
            *data.kind.idle_settings,
            *(["augment"] * (chosen.get("augment") in MIRRORING_AUGMENTS)),
        ]
    usual = {"recipe": FINETUNE} if manifest.pretrained and manifest.settings.model else {}
    if optimizer_of(usual | chosen | Recipe.checked(given)) != manifest.settings.recipe.optimizer:
        dropped += OF_THE_OPTIMIZER
    return {key: value for key, value in chosen.items() if key not in dropped}


def descended_from(ancestors: Sequence[Provenance], data: DataSpec) -> DataSpec:
    """`data` for the weights of these trainings: scaled as the first did, and scored on nothing that they saw."""
    if not ancestors:
        return data
    settings = data.settings
    source = {"dataset": settings.dataset or "digits", "data_dir": settings.data_dir, "split": settings.split}
    recalled = [recall_seen(one, source | FileSettings.given(data.reading)) for one in ancestors]
    if (own := recalled[0].own) and data.version is None:
        data = replace(data, version=own.version)
    for ancestor, one in zip(ancestors, recalled, strict=True):
        if not one.seen and not one.own:
            refuse_if_risky(ancestor, data.whole)
    seen = functools.reduce(operator.or_, (one.seen for one in recalled if one.seen), Seen())
    return data.changed(seen=seen, scaling=ancestors[0].scaling_for(data.whole))


@dataclass(frozen=True)
class WarmStart:
    """The run in `folder`, whose weights have the hash `digest`. Its head is kept if its outputs are the same.

    Otherwise the head keeps the `rows` of some: pairs of an output's new place and its old one.
    """

    folder: Path
    digest: str
    keeps_head: bool
    rows: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, folder: Path, data: Dataset, keeps_rows: bool = False) -> Self:
        run = Run.existing(folder)
        if not run.is_finished:
            raise ConfigError(f"{folder} has no {WEIGHTS} to start from. Run its training command again to finish it.")
        with (folder / WEIGHTS).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        known = Provenance.of_run(run)
        places = {name: place for place, name in enumerate(known.class_names) if keeps_rows and not data.deviations}
        rows = tuple((place, places[name]) for place, name in enumerate(data.class_names) if name in places)
        return cls(folder, digest, known.shares_outputs(data), rows)

    def __str__(self) -> str:
        head = "the head too, as the outputs are the same" if self.keeps_head else "but a new head for the new outputs"
        return f"all of {self.folder}, {head}"

    def load_into(self, model: "nn.Module") -> None:
        """The head is the last layer with parameters. All other layers must match, but for an auxiliary head."""
        from nago.train.storage import load_weights

        stored = load_weights(Run(self.folder))
        own = {name: x for name, x in model.state_dict().items() if hasattr(x, "shape") and not name.startswith("aux.")}
        last = [name for name, _ in model.named_parameters() if name in own][-1]
        head = () if self.keeps_head else [name for name in own if name.rpartition(".")[0] == last.rpartition(".")[0]]
        wanted = [name for name in own if name not in head]
        if unlike := [name for name in wanted if name not in stored or stored[name].shape != own[name].shape]:
            raise ConfigError(
                f"{self.folder} is another network: {len(unlike)} of {len(wanted)} tensors differ, such as "
                f"{show(unlike[0])}. Train that run's own network, or leave init_from out."
            )
        model.load_state_dict({name: stored[name] for name in wanted}, strict=False)
        for name in head if self.rows else ():
            new, old = map(list, zip(*self.rows, strict=True))
            own[name][new] = stored[name][old]


@dataclass(frozen=True)
class Inheritance(WarmStart):
    """The weights of a run of which the network to train is an edited form."""

    def load_into(self, model: "nn.Module") -> None:
        from nago.models.inheriting import inherit_weights
        from nago.models.network import Network
        from nago.train.storage import load_model

        assert isinstance(model, Network)
        inherit_weights(model, load_model(self.folder, tuned=False))
