"""Look for a better single network, from a study's winner or from an architecture."""

import os
from typing import Any

from nago import values
from nago.architecture import Architecture
from nago.data import describe_dataset
from nago.errors import ConfigError
from nago.generators import Generator
from nago.refinement.edits import parameter_limit
from nago.refinement.own import OwnNetworks
from nago.study.launch import OnStep, OnTrial, search
from nago.study.manifest import MANIFEST
from nago.study.request import search_keywords
from nago.study.results import Results
from nago.study.study import Study
from nago.train.run import ARCHITECTURE
from nago.train.settings import MAX_EPOCHS

DEFAULT_POOL, MAX_POOL = 256, 20_000
Start = Architecture | Results | str | os.PathLike[str]
_OWN_KEYS = ("epochs", "pool", "trial")
_FOREIGN_KEYS = ("space", "min_epochs", "max_epochs", "eta", "budgets", "start_from")


def refine(start: Start, *, on_trial: OnTrial | None = None, on_step: OnStep | None = None, **settings: Any) -> Study:
    """Run a study whose trials are single networks, or resume the one in `output`. See `best_architecture`.

    From a study, the networks are a `pool` of samples of its best generator, or of that of `trial`. From an
    architecture, they are its edits. Each trial trains for `epochs`. The other `settings` are those of `search`.
    """
    return search(on_trial=on_trial, on_step=on_step, **refine_settings(start, **settings))


def refine_settings(start: Start, **given: Any) -> dict[str, Any]:
    """The settings of `search` that `refine` stands for."""
    own = {name: given.pop(key) for key in list(given) if (name := values.find(key, _OWN_KEYS))}
    own, settings = {key: value for key, value in own.items() if value is not None}, search_keywords(given)
    if foreign := [key for key in _FOREIGN_KEYS if key in settings]:
        raise ConfigError(f"{foreign[0]} is no setting of a refinement. Remove it; epochs sets the budget.")
    source, trial = _open(start), values.integer("trial", own["trial"], 0) if "trial" in own else None
    record: dict[str, Any] = {"pool": values.integer("pool", own.get("pool", DEFAULT_POOL), 2, MAX_POOL)}
    record["seed"], max_params = values.seed(settings.get("seed", 0)), settings.pop("max_params", None)
    if isinstance(source, Results):
        settings = _inherited(source, settings) | settings
        source = source.architecture(trial) if source.manifest.refines else source
    elif trial is not None:
        raise ConfigError("trial can only choose a generator of a study. Leave it out, or give a study.")
    if "epochs" in own:
        settings["max_epochs"] = values.integer("epochs", own["epochs"], 1, MAX_EPOCHS)
    if isinstance(source, Architecture):
        settings.setdefault("image_size", source.image_size)
        record |= {"architecture": source.to_dict(), "max_params": parameter_limit(source, max_params)}
    else:
        generator = source.generator(source.best().id if trial is None else trial).to_dict()
        generator = Generator.from_dict(generator | ({"max_params": max_params} if max_params else {})).to_dict()
        where = {key: settings.get(key) for key in ("data_dir", "split")}
        shape = describe_dataset(settings.get("dataset", "digits"), settings.get("image_size"), **where).shape
        record |= {"generator": generator, "shape": shape, "max_params": generator["max_params"]}
    return settings | {"space": OwnNetworks(record)}


def _open(start: Start) -> Architecture | Results:
    if isinstance(start, Architecture | Results):
        return start
    path = values.path("The architecture or study", start)
    if (path / MANIFEST).is_file():
        return Results(path)
    if path.is_dir() and not (path / ARCHITECTURE).is_file():
        raise ConfigError(f"{path} is neither a study nor a run. Give one of those, or an architecture's .json file.")
    return Architecture.load(path / ARCHITECTURE if path.is_dir() else path)


def _inherited(study: Results, settings: dict[str, Any]) -> dict[str, Any]:
    """A refinement on the study's own data trains as the study did, and keeps its limits."""
    if "output" in settings and values.path("output", settings["output"]).resolve() == study.folder.resolve():
        raise ConfigError(f"{study.folder} cannot hold its own refinement. Choose another --output.")
    manifest, source = study.manifest, study.data_source(*map(settings.get, ("dataset", "data_dir", "split")))
    if source["dataset"] is None:
        raise ConfigError(f"{study.folder} does not name a data set. Give --dataset.")
    found = source | {"max_epochs": study.budgets[-1]}
    found["plugins"] = [study.folder / name if name.endswith(".py") else name for name in manifest.plugins]
    if study.is_own_data(source):
        found |= {"image_size": manifest.settings["shape"]["image_size"], "limits": manifest.limits}
        found |= {key: manifest.settings[key] for key in ("train_size", "val_size", "batch_size")}
    return found
