"""What a training writes into its run's folder, and reads from it to go on."""

import contextlib
import hashlib
import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nago import files
from nago.train import weights
from nago.train.board import Board
from nago.train.loop import Checkpoint
from nago.train.process_group import ProcessGroup
from nago.train.run import SEEN, WEIGHTS, FrozenSettings, Run, RunManifest, RunMetrics, refer
from nago.train.spec import TrainingSpec

History = list[dict[str, Any]]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """How far a training has come. It has a `result` once all epochs are done, which may still need its scores."""

    checkpoint: Checkpoint = field(default_factory=dict)
    result: dict[str, Any] | None = None
    is_scored: bool = False


class Storage:
    """The run of a TrainingSpec. Without a folder it keeps nothing, and under torchrun only the first rank writes."""

    def __init__(self, spec: TrainingSpec, device: torch.device) -> None:
        self._spec = spec
        self._run = Run(spec.folder) if spec.folder else None
        self._board = Board(self._run) if self._run and spec.tensorboard else None
        self._group = ProcessGroup.join(device)
        self._held = contextlib.ExitStack()

    def _scored_on(self) -> str:
        data = self._spec.data.chosen
        return " ".join(split.fingerprint() for split in (data.test, data.validation) if split)

    def _manifest(self, run: Run) -> RunManifest:
        spec, data = self._spec, self._spec.data.chosen
        settings = FrozenSettings(
            recipe=spec.recipe,
            model=spec.model.record,
            seed=spec.seed,
            split=data.split,
            dataset=data.identity(),
            data_version=data.version,
            train_size=len(data.train),
            val_size=len(data.validation) if data.validation and not spec.data.for_search else None,
            keep_best=spec.keep_best or None,
            init_from=spec.warm_start.digest if spec.warm_start else None,
            code=spec.own.record(),
        )
        return RunManifest(
            settings=settings,
            dataset_name=data.name,
            dataset=refer(None if spec.data.for_search else spec.data.source, run.folder),
            data_dir=refer(spec.data.settings.data_dir, run.folder),
            reading=spec.data.reading.given(),
            target=data.target,
            units=data.units,
            is_eight_bit=data.train.is_eight_bit,
            class_names=tuple(data.class_names),
            mean=data.normalisation[0],
            std=data.normalisation[1],
            input_shape=data.shape,
            centre_crop=data.centre_crop,
            input_range=data.input_range,
            layout=data.layout,
            is_files=data.is_files,
            chosen=dict(spec.chosen),
            initial_weights=None if spec.model.module is None else _digest(spec.model.module),
        )

    def open(self) -> Progress:
        """Take the folder, check that it holds this very training, and say how far that has come."""
        return self._group.by_leader(lambda: self._open(self._run) if self._run else Progress())

    def _open(self, run: Run) -> Progress:
        self._held.enter_context(files.writing_to(run.folder))
        manifest = self._manifest(run)
        run.begin(self._spec.model.architecture, manifest)
        stored = run.metrics()
        if stored.history and run.manifest().initial_weights != manifest.initial_weights:
            log.warning("%s began with other weights. Its stored ones replace those of the module.", run.folder)
        if not stored.result or not (run.folder / WEIGHTS).exists():
            return Progress(weights.load_checkpoint(run) or {})
        if self._board:
            self._board.write(stored.history, stored.result)
        checkpoint = {"model": weights.load_weights(run), "history": stored.history}
        return Progress(checkpoint, stored.result, is_scored=stored.scored_on == self._scored_on())

    def save(self, checkpoint: Checkpoint) -> None:
        def write() -> None:
            if self._run:
                weights.save_checkpoint(self._run, checkpoint)
                steps = checkpoint.get("within", {}).get("steps", 0)
                self._run.write_metrics(RunMetrics(checkpoint["history"], steps=steps))
            if self._board:
                self._board.write(checkpoint["history"], None)

        self._group.by_leader(write)

    def finish(self, model: nn.Module, result: dict[str, Any], history: History) -> tuple[dict[str, Any], History]:
        """Store the weights and the result. Returns the first rank's figures, since each rank has its own clock."""

        def write() -> tuple[dict[str, Any], History]:
            if self._run:
                if (seen := self._spec.data.seen_after) and not (self._run.folder / WEIGHTS).exists():
                    seen.save(self._run.folder / SEEN)
                weights.save_weights(self._run, model)
                self._run.write_metrics(RunMetrics(history, result, self._scored_on()))
            if self._board:
                self._board.write(history, result)
            return result, history

        return self._group.by_leader(write)

    def close(self) -> None:
        with self._held:
            if self._board:
                self._board.close()


def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in module.parameters():
        digest.update(weight.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
