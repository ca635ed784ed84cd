"""An exported file: its metadata, its outputs in ONNX Runtime, and the way back to the runs that it came from."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nago import targets
from nago.core import files, values
from nago.core.errors import ConfigError, message_of, need, printable
from nago.data import sound
from nago.data.batches import Batches
from nago.data.dataset import Dataset, Scaling
from nago.data.split import InputRange, Split
from nago.data.splitting import DATA_VERSION
from nago.models.exporter import session_of
from nago.targets.base import Scores
from nago.train.loop import scores_of
from nago.train.run import FINAL, WEIGHTS, InputForm, Provenance, Run

SUFFIX, MAX_BYTES = ".onnx", 2**31
VERSION = 1
_OWN = "nago"
"""The key of the metadata that only NAGO reads."""
_BATCH_VALUES, _MOST_IN_BATCH = 2**19, 128


def is_onnx(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and str(given).lower().endswith(SUFFIX) and not os.path.isdir(given)


def _digest(run: Run) -> str:
    with (run.folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _note_path(digest: str) -> Path:
    return files.cache_folder() / "exports" / f"{int(digest, 16):016x}.json"


def _runs_of(provenances: Sequence[Provenance]) -> list[Run]:
    runs = [run for one in provenances if (run := one.run) and run.is_finished]
    return runs if len(runs) == len(provenances) else []


def note_runs(provenances: Sequence[Provenance]) -> None:
    """Tell the cache where they lie. A file that is shipped must hold neither paths nor traces of its data."""
    for run in _runs_of(provenances):
        with contextlib.suppress(OSError):
            files.write_json(_note_path(_digest(run)), {"folder": str(run.folder)})


def _found_run(digest: str, beside: Path) -> Run | None:
    folders = [beside, beside / FINAL]
    with contextlib.suppress(ConfigError, KeyError):
        folders.append(Path(files.read_json(_note_path(digest))["folder"]))
    return next((run for run in map(Run, folders) if run.is_finished and _digest(run) == digest), None)


def metadata(
    class_names: Sequence[str], shape: Sequence[int], target: str | None, provenances: Sequence[Provenance]
) -> dict[str, str]:
    """Each value is JSON."""
    notes: dict[str, Any] = {"mean": [0] * shape[0], "std": [1] * shape[0], "class_names": list(class_names)}
    notes["target"] = targets.named(target).stored_name
    for first in provenances[:1]:
        form = first.form
        notes |= {"eight_bit": first.is_eight_bit, "centre_crop": form.centre_crop, "layout": form.layout}
        notes |= {"sample_rate": sound.RATE if form.is_sound else None, "stretched": form.is_stretched or None}
        notes[_OWN] = files.stamp("export", VERSION) | {
            "runs": list(map(_digest, _runs_of(provenances))),
            "tested_on": first.tested_on,
            "data_version": first.data_version,
            "input_range": asdict(first.input_range),
            "is_files": form.is_files,
            "shape": list(shape),
        }
    kept = {key: value for key, value in notes.items() if value is not None}
    return {key: json.dumps(value, separators=(",", ":")) for key, value in kept.items()}


class OnnxFile:
    """It has the attributes of a trained module. A file of an earlier release has a `mean` and `std` to apply."""

    def __init__(self, content: bytes, path: Path) -> None:
        need("onnxruntime", "An ONNX file", extra="onnx")
        self.content = content
        self.path = path
        try:
            self._session = session_of(content)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            reason = " ".join(message_of(error).split())[:200]
            raise ConfigError(printable(f"ONNX Runtime cannot load {path} ({reason}). Export it again.")) from error
        stored = self._session.get_modelmeta().custom_metadata_map
        if not {"class_names", "mean", "std"} <= stored.keys():
            raise ConfigError(printable(f"{path} lacks NAGO's metadata. Give a file that nago export wrote."))
        with files.intact(path):
            self._notes = {key: json.loads(text) for key, text in stored.items() if "." not in key}
            [declared] = self._session.get_inputs()
            self._input = declared.name
            self._type = np.float64 if "double" in declared.type else np.float32
            self.is_sound = "sample_rate" in self._notes
            self.input_shape = tuple(map(int, self._notes[_OWN]["shape"] if self.is_sound else declared.shape[1:]))
            self.class_names = tuple(self._notes["class_names"])
            self.mean = tuple(self._notes["mean"]) or (0,) * self.input_shape[0]
            self.std = tuple(self._notes["std"]) or (1,) * self.input_shape[0]
            self.nago_target: str = self._notes.get("target", targets.CLASSES.name)

    @classmethod
    def load(cls, given: object) -> Self:
        path = values.path("model", given)
        found = cls(files.read_bytes(path, MAX_BYTES), path)
        if not found.class_names:
            raise ConfigError(printable(f"{path} names no outputs. Export a run, or a module that nago.fit trained."))
        return found

    @property
    def provenances(self) -> list[Provenance]:
        """Those of its runs, if they are on this machine. Otherwise nothing is known of what it has seen."""
        notes = self._notes
        is_eight_bit = notes.get("eight_bit", len(self.input_shape) == 3)
        with files.intact(self.path):
            own: Mapping[str, Any] = files.unstamp(notes[_OWN], "export", VERSION, self.path) if _OWN in notes else {}
            runs = [_found_run(digest, self.path.parent) for digest in own.get("runs", ())]
            if runs and all(runs):
                return [Provenance.of_run(run) for run in runs if run]
            estimated = InputRange.estimated(self.mean, self.std, is_eight_bit)
            return [
                Provenance(
                    None,
                    own.get("tested_on"),
                    own.get("data_version", DATA_VERSION),
                    InputForm(
                        notes.get("centre_crop"),
                        own.get("is_files"),
                        notes.get("layout"),
                        self.is_sound,
                        "stretched" in notes,
                    ),
                    is_eight_bit,
                    InputRange(**own["input_range"]) if own else estimated,
                    Scaling((self.mean, self.std), None),
                    self.nago_target,
                    self.class_names,
                    None,
                )
            ]

    @property
    def batch_size(self) -> int:
        return max(1, min(_MOST_IN_BATCH, _BATCH_VALUES // math.prod(self.input_shape)))

    @property
    def raw_shape(self) -> tuple[int, ...]:
        """That of one input as it takes it. For sound, which may have any length, that of one second."""
        return (1, sound.RATE) if self.is_sound else self.input_shape

    def feed(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        return {self._input: np.ascontiguousarray(inputs, self._type)}

    def __call__(self, inputs: np.ndarray) -> Tensor:
        return torch.from_numpy(self._session.run(None, self.feed(inputs))[0])

    def batches(self, data: Dataset, split: Split) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The inputs as it takes them, and the rows that they are."""
        if self.is_sound:
            yield from ((sound.waveform(split.sounds[row])[None, None], torch.tensor([row])) for row in split.rows)
            return
        numbered = split.numbered()
        # Batches are float32, so values that need float64 go through them standardised.
        mean, std = data.normalisation if self._type is np.float64 else (self.mean, self.std)
        shift, scale = (np.reshape(one, (-1, *[1] * len(self.input_shape[1:]))) for one in (mean, std))
        for inputs, rows in Batches(numbered, data.image_size, mean, std, torch.device("cpu")).in_order(
            self.batch_size
        ):
            yield inputs.numpy() * scale + shift if self._type is np.float64 else inputs.numpy(), rows

    def outputs(self, data: Dataset, split: Split) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self(inputs), rows) for inputs, rows in self.batches(data, split))

    def score(self, data: Dataset, split: Split) -> Scores:
        return scores_of(self.outputs(data, split), data, split, torch.device("cpu"))
