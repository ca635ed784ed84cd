"""The further trainings that a report asks for. They lie within the study, where the next report finds them."""

import contextlib
from pathlib import Path
from typing import Any

from nago.errors import ConfigError
from nago.study.results import Results
from nago.train.run import MANIFEST, Run

_CHECKS = "checks"
_ALIKE = (
    "dataset",
    "split",
    "seed",
    "shape",
    "train_size",
    "val_size",
    "avoid_seed",
    "objectives",
    "directions",
    "recipe",
)


def random_folder(study: Results) -> Path:
    return study.folder.resolve() / _CHECKS / "random"


def fresh_folder(study: Results, trial: int) -> Path:
    return study.folder.resolve() / _CHECKS / f"trial-{trial}"


def random_study(study: Results) -> Results | None:
    """The study of random samples, unless the study has begun afresh with other settings since."""
    with contextlib.suppress(ConfigError):
        found = Results(random_folder(study))
        theirs, ours = (one.manifest.settings.to_dict() for one in (found, study))
        if all(theirs.get(key) == ours.get(key) for key in _ALIKE):
            return found
    return None


def fresh_results(study: Results, trial: int) -> list[dict[str, Any]]:
    """The results of those fresh trainings of a trial that have finished."""
    with contextlib.suppress(ConfigError):
        runs = (Run(path.parent) for path in sorted(fresh_folder(study, trial).glob(f"*/{MANIFEST}")))
        return [result for run in runs if (result := run.metrics().result)]
    return []
