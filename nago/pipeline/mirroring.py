"""Test whether a mirror image keeps its target, with a network that was trained on none.

If it does, that network is as good on mirrored inputs as on the inputs themselves. The test is paired and needs no
training, so it finds harm that the noise between two trainings would hide.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from nago.core import seeds
from nago.data.dataset import DataInfo, Dataset
from nago.settings import Execution
from nago.targets.base import Members, Scores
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


class _Unseen:
    """A run, and up to `most` inputs of `data` that it has not trained on. None is of the test split."""

    def __init__(self, folder: Path, data: Dataset, most: int, execution: Execution) -> None:
        self._model, self._known = load_model(folder), Provenance.of_run(Run(folder))
        self._data, self._execution = data, execution
        assert self._known.seen
        trained = self._known.seen.trained
        unseen = [part.pick(~np.isin(part.keys, trained)) for part in (data.validation, data.train) if part]
        self.split = max(unseen, key=len).divide(most, seed=0)[0]

    def scored(self, change: Callable[[Tensor], Tensor], is_shuffled: bool) -> Scores:
        split = self.split
        if is_shuffled:
            labels = split.labels.copy()
            labels[split.rows] = labels[seeds.stream(0, "mirroring").permutation(split.rows)]
            split = replace(split, labels=labels)
        with (
            self._model.register_forward_pre_hook(lambda _, inputs: change(inputs[0])),
            prepared(pick_device(self._execution.device), fused=True),
        ):
            return score(self._model, self._data, split, self._known.scaling.inputs, self._execution)


def mirror_test(folders: Sequence[Path], data: Dataset, most: int, execution: Execution) -> MirrorTest:
    """With the runs in `folders`, such as one network's folds, each on up to `most` inputs that are new to it."""
    runs = [_Unseen(folder, data, most, execution) for folder in folders]
    counts = [len(run.split) for run in runs]

    def scored(change: Callable[[Tensor], Tensor] = lambda x: x, is_shuffled: bool = False) -> tuple[np.ndarray, float]:
        found = [run.scored(change, is_shuffled) for run in runs]
        error = np.average([one.validation()["error"] for one in found], weights=counts)
        return np.concatenate([one.losses for one in found]), float(error)

    losses, error = scored()
    shuffled, _ = scored(is_shuffled=True)
    members = data.kind.members(np.concatenate([run.split.labels[run.split.rows] for run in runs]))
    mirrored, mirrored_error = scored(lambda x: x.flip(-1))
    outcome, worst = judge(losses, mirrored, shuffled, members)
    turning = None
    if outcome == SAFE and isinstance(data.image_size, int):
        turning = judge(losses, scored(lambda x: x.mT.contiguous())[0], shuffled, members)[0]
    named = None if worst is None else data.class_names[worst]
    return MirrorTest(outcome, sum(counts), error, mirrored_error, named, turning)


def augment_after(test: Mapping[str, Any] | None, chosen: str | None, info: DataInfo, epochs: int) -> str | None:
    """That of the final training: the `chosen` one, or its mirroring form if the `test` found that safe."""
    if not test or test["outcome"] != SAFE:
        return chosen
    if (chosen or info.augment) == "none":
        return "flip"
    if test.get("turning") == SAFE:
        return "turn"
    return resolve_recipe(RecipeChoices({"epochs": epochs}), replace(info, augment="crop")).augment
