"""Distillation (Hinton, Vinyals and Dean, 2015): a teacher's stored outputs, and batches that have them as targets."""

import hashlib
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from nago.core import files, seeds
from nago.data.batches import Batch
from nago.data.dataset import Dataset
from nago.data.split import Split
from nago.data.unlabelled import Unlabelled

VERSION = 1
MOST_TARGETS = 2**27
"""Of the labelled inputs, and of the others: their number times that of the outputs."""
LABEL_SHARE = 0.5
"""Of the target of an input that has a label. The rest is the teacher's."""


@dataclass(frozen=True)
class Lesson:
    """The file at `path` has the targets that the `teacher` gives the training inputs and any `unlabelled` ones."""

    teacher: str
    path: Path
    unlabelled: Unlabelled | None = None

    def write(self, keys: np.ndarray, targets: np.ndarray) -> None:
        """`targets` has a row for each key of an input's content."""
        content = io.BytesIO()
        order = np.argsort(keys)
        np.savez(content, **files.stamp("lesson", VERSION), keys=keys[order], targets=targets[order])
        files.write_bytes(self.path, content.getvalue())

    @cached_property
    def record(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def targets(self, keys: np.ndarray) -> np.ndarray:
        with files.intact(self.path), np.load(self.path) as stored:
            files.unstamp({key: stored[key].item() for key in ("format", "version")}, "lesson", VERSION, self.path)
            known = stored["keys"]
            places = np.searchsorted(known, keys).clip(max=len(known) - 1)
            if (known[places] != keys).any():
                raise ValueError("it lacks some of the inputs")
            return np.asarray(stored["targets"][places])


class TaughtBatches:
    """The interface of `Batches`. Each batch has labelled and unlabelled inputs in their shares, as BatchNorm needs.

    `batches_of` gives the batches of a split.
    """

    def __init__(self, lesson: Lesson, data: Dataset, batches_of: Callable[[Split], Any], device: torch.device) -> None:
        train = data.train
        labels = torch.from_numpy(train.labels[train.rows])
        taught = torch.from_numpy(lesson.targets(train.keys))
        given = F.one_hot(labels, taught.shape[1]) if labels.ndim == 1 else labels
        places = np.zeros(len(train.labels), np.int64)
        places[train.rows] = np.arange(len(train))
        splits = [replace(train, labels=places, target=None)]
        targets = [taught.lerp(given.to(taught.dtype), LABEL_SHARE)]
        if lesson.unlabelled:
            splits.append(lesson.unlabelled.split(data))
            targets.append(torch.from_numpy(lesson.targets(lesson.unlabelled.keys)))
        self._counts = np.array(list(map(len, splits)))
        self._targets = [found.to(device) for found in targets]
        self._parts = list(map(batches_of, splits))

    def steps(self, batch_size: int) -> int:
        return int(self._counts.sum() // batch_size)

    def generator(self, seed: int) -> torch.Generator:
        generator: torch.Generator = self._parts[0].generator(seed)
        return generator

    def shuffled(
        self, batch_size: int, kind: str, cutout: int, seed: int, start: int, generator: torch.Generator
    ) -> Iterator[Batch]:
        others = np.clip(np.round(batch_size * self._counts[1:] / self._counts.sum()), 1, batch_size - 1).astype(int)

        def endless(part: int, size: int) -> Iterator[Batch]:
            first, done = divmod(start, int(self._counts[part]) // size)
            for turn in itertools.count(first):
                own = seeds.derive(seed, part, turn)
                for inputs, places in self._parts[part].shuffled(
                    size, kind, cutout, own, done * (turn == first), generator
                ):
                    yield inputs, self._targets[part][places]

        parts = itertools.starmap(endless, enumerate([batch_size - int(others.sum()), *others.tolist()]))
        for found in itertools.islice(zip(*parts, strict=True), self.steps(batch_size) - start):
            yield torch.cat([inputs for inputs, _ in found]), torch.cat([targets for _, targets in found])
