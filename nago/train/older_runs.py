"""What a run has seen that did not note it: that follows from its data, as long as those are unchanged."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nago import files
from nago.data import Dataset
from nago.data.dataset import HELD_OUT, OFFICIAL, WHOLE
from nago.data.sources import find_place, load_as
from nago.errors import ConfigError, printable
from nago.train.provenance import Provenance
from nago.train.run import FrozenSettings, Run
from nago.train.seen import Seen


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


def recall(provenance: Provenance, source: Mapping[str, Any]) -> Recalled:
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
            printable(f"{provenance.folder or 'The network'} did not note which inputs it saw, and its own data are ")
            + printable(f"gone or have changed. So {data.name} may hold some of them. Restore those data, or give ")
            + "inputs that it never saw as a test split of their own: a folder test/, or x_test."
        )
