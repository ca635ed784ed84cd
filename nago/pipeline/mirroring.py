"""Test whether a mirror image keeps its target, with a network that was trained on none.

If it does, that network is as good on mirrored inputs as on the inputs themselves. The test is paired and needs no
training, so it finds harm that the noise between two trainings would hide.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from nago.core import seeds
from nago.data.dataset import DataInfo, Dataset
from nago.data.split import Split
from nago.settings import Execution
from nago.targets.base import Members
from nago.train.device import pick_device, prepared
from nago.train.loop import score
from nago.train.run import Provenance, Run
from nago.train.spec import RecipeChoices, resolve_recipe
from nago.train.storage import load_model

SAFE, HARMFUL, UNCLEAR = "safe", "harmful", "unclear"
_MOST_LOST, _MOST_LOST_IN_A_CLASS = 0.05, 0.15
"""Of what the network has learnt: the loss on shuffled targets, less that on the true ones."""
_LEVEL = 0.025


@dataclass(frozen=True)
class MirrorTest:
    """`error` and `mirrored_error` are the network's on so many `images`. `worst` is a class that mirroring harms.

    If mirroring is safe, `turning` is the outcome for square images that are mirrored along their diagonal. The two
    mirrors together give every right angle.
    """

    outcome: str
    images: int
    error: float
    mirrored_error: float
    worst: str | None = None
    turning: str | None = None


def _bounds(differences: np.ndarray, level: float = _LEVEL) -> tuple[float, float]:
    """Of their mean, each one-sided at that level."""
    if len(differences) < 2:
        return -np.inf, np.inf
    margin = stats.t.ppf(1 - level, len(differences) - 1) * differences.std(ddof=1) / len(differences) ** 0.5
    return float(differences.mean() - margin), float(differences.mean() + margin)


def judge(losses: np.ndarray, mirrored: np.ndarray, shuffled: np.ndarray, members: Members) -> tuple[str, int | None]:
    """The outcome, and the class that is harmed most if any is, from the losses of the same inputs."""
    rise = mirrored - losses
    learnt = float(np.mean(shuffled - losses))
    if _bounds(shuffled - losses)[0] <= 0:
        return UNCLEAR, None
    order = np.argsort(members.classes, kind="stable")
    classes, starts = np.unique(members.classes[order], return_index=True)
    harmed = {
        int(label): rise[rows].mean()
        for label, rows in zip(classes, np.split(members.rows[order], starts[1:]), strict=False)
        if rise[rows].mean() > _MOST_LOST_IN_A_CLASS * learnt and _bounds(rise[rows], _LEVEL / len(classes))[0] > 0
    }
    low, high = _bounds(rise)
    if harmed or low > _MOST_LOST * learnt:
        return HARMFUL, max(harmed, key=harmed.__getitem__) if harmed and len(classes) > 1 else None
    return (SAFE if high < _MOST_LOST * learnt else UNCLEAR), None


def mirror_test(folder: Path, data: Dataset, most: int, execution: Execution) -> MirrorTest:
    """With the run in `folder`, on up to `most` inputs of `data` that it has not trained on.

    None is of the test split.
    """
    model = load_model(folder)
    known = Provenance.of_run(Run(folder))
    assert known.seen
    unseen = [part.pick(~np.isin(part.keys, known.seen.trained)) for part in (data.validation, data.train) if part]
    split = max(unseen, key=len).divide(most, seed=0)[0]
    labels = split.labels.copy()
    labels[split.rows] = labels[seeds.stream(0, "mirroring").permutation(split.rows)]

    def scored(inputs: Split) -> tuple[np.ndarray, float]:
        with prepared(pick_device(execution.device), fused=True):
            scores = score(model, data, inputs, known.scaling.inputs, execution)
        return scores.losses, scores.validation()["error"]

    losses, error = scored(split)
    shuffled, _ = scored(replace(split, labels=labels))
    members = data.kind.members(split.labels[split.rows])
    with model.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1)):
        mirrored, mirrored_error = scored(split)
    outcome, worst = judge(losses, mirrored, shuffled, members)
    turning = None
    if outcome == SAFE and isinstance(data.image_size, int):
        with model.register_forward_pre_hook(lambda _, inputs: inputs[0].mT.contiguous()):
            turning = judge(losses, scored(split)[0], shuffled, members)[0]
    named = None if worst is None else data.class_names[worst]
    return MirrorTest(outcome, len(split), error, mirrored_error, named, turning)


def augment_after(test: Mapping[str, Any] | None, chosen: str | None, info: DataInfo, epochs: int) -> str | None:
    """That of the final training: the `chosen` one, or its mirroring form if the `test` found that safe."""
    if not test or test["outcome"] != SAFE:
        return chosen
    if (chosen or info.augment) == "none":
        return "flip"
    if test.get("turning") == SAFE:
        return "turn"
    return resolve_recipe(RecipeChoices({"epochs": epochs}), replace(info, augment="crop")).augment
