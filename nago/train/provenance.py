"""What a trained network knows of its data. A run stores it, and a module carries it."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nago import files
from nago.data import Dataset
from nago.data.dataset import Scaling
from nago.data.ranges import InputRange
from nago.train.run import MANIFEST, SEEN, Run
from nago.train.seen import Seen

if TYPE_CHECKING:
    from torch import nn

_NOTE, _MARKS = "nago_provenance", "nago_weights"
_FARTHEST, _FINEST = 30, 1e-3
"""New numbers may lie this many of the old deviations away, and vary by this share of one."""


@dataclass(frozen=True, eq=False)
class Provenance:
    """`seen` is None for an older run, which did not note it. `tested_on` is the fingerprint of its test split."""

    seen: Seen | None
    tested_on: str | None
    data_version: int
    is_cropped: bool
    is_eight_bit: bool
    input_range: InputRange
    scaling: Scaling
    target: str
    class_names: tuple[str, ...]
    folder: Path | None

    @classmethod
    def of_data(cls, data: Dataset, seen: Seen | None, folder: Path | None) -> Self:
        return cls(
            seen,
            data.test.fingerprint() if data.test else None,
            data.version,
            data.centre_crop is not None,
            data.train.is_eight_bit,
            data.input_range,
            Scaling(data.normalisation, data.units),
            data.target,
            tuple(data.class_names),
            folder,
        )

    @classmethod
    def of_run(cls, run: Run) -> Self:
        manifest = run.manifest()
        with files.intact(run.folder / MANIFEST):
            return cls(
                Seen.load(run.folder / SEEN),
                run.tested_on(),
                manifest.settings.data_version,
                manifest.centre_crop is not None,
                manifest.is_eight_bit,
                manifest.input_range or InputRange.estimated(manifest.mean, manifest.std, manifest.is_eight_bit),
                Scaling((manifest.mean, manifest.std), manifest.units),
                manifest.target,
                manifest.class_names,
                run.folder,
            )

    @property
    def run(self) -> Run | None:
        return Run(self.folder) if self.folder and Run(self.folder).exists else None

    def note(self, model: "nn.Module") -> None:
        """In plain values, so that a pickled module needs nothing of NAGO's."""
        record = vars(self) | {
            "seen": self.seen and (self.seen.trained.tobytes(), self.seen.validated.tobytes()),
            "input_range": asdict(self.input_range),
            "scaling": tuple(self.scaling),
            "folder": self.folder and str(self.folder),
        }
        vars(model).update({_NOTE: record, _MARKS: _marks(model)})

    @classmethod
    def _of_note(cls, record: dict[str, Any]) -> Self:
        stored: dict[str, Any] = {
            "seen": record["seen"] and Seen(*(np.frombuffer(keys, np.uint64) for keys in record["seen"])),
            "input_range": InputRange(**record["input_range"]),
            "scaling": Scaling(*record["scaling"]),
            "folder": record["folder"] and Path(record["folder"]),
        }
        return cls(**record | stored)

    @classmethod
    def all_in(cls, model: "nn.Module") -> list[Self]:
        """That of a trained module, or else those of the trained modules within it, such as an ensemble's."""
        if _NOTE in vars(model):
            return [cls._of_note(vars(model)[_NOTE])]
        return [found for child in model.children() for found in cls.all_in(child)]

    @classmethod
    def inherited_by(cls, model: "nn.Module") -> list[Self]:
        """Like `all_in`, less those of modules whose weights have all been replaced since."""
        if _NOTE in vars(model):
            return cls.all_in(model) if set(vars(model)[_MARKS]) & set(_marks(model)) else []
        return [found for child in model.children() for found in cls.inherited_by(child)]

    def shares_outputs(self, data: Dataset) -> bool:
        """Whether the head serves for `data`: it has the same outputs, and any numbers are in the same units."""
        if (self.target, self.class_names) != (data.target, tuple(data.class_names)):
            return False
        if not self.scaling.outputs or not data.deviations:
            return True
        (old_mean, old_std), (mean, std) = np.array(self.scaling.outputs), np.array(data.deviations)
        return bool((np.hypot(mean - old_mean, std) < _FARTHEST * old_std).all() and (std > _FINEST * old_std).all())

    def scaling_for(self, data: Dataset) -> Scaling:
        """What its weights expect. Between 8-bit pixels and values of another range, only standardising translates."""
        is_other_type = self.is_eight_bit != data.train.is_eight_bit and self.input_range.fault(
            data.train.some_values()
        )
        fits = len(self.scaling.inputs[0]) == data.train.channels and not is_other_type
        outputs = self.scaling.outputs if self.shares_outputs(data) else None
        return Scaling(self.scaling.inputs if fits else data.normalisation, outputs)


def _marks(model: "nn.Module") -> list[str]:
    """A hash of the start of each matrix and filter, by which it is known again."""
    starts = (weight.detach().flatten()[:64].float().cpu().numpy() for weight in model.parameters() if weight.ndim > 1)
    return [hashlib.sha256(start.tobytes()).hexdigest()[:16] for start in starts if np.ptp(start)]
