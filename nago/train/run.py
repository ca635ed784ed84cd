"""The folder of one training run: its records, the inputs that it has seen, and what it knows of its data."""

import hashlib
import io
import os
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from nago.architecture.network import Architecture
from nago.architecture.trunk import Trunk, Weights
from nago.core import files, migrations, sizes, values
from nago.core.errors import ConfigError, printable
from nago.core.values import distinct
from nago.data.dataset import Dataset, Scaling
from nago.data.folds import Fold
from nago.data.formats.base import Source
from nago.data.loader import find_place, same_split
from nago.data.split import InputRange, Split
from nago.data.splitting import DATA_VERSION, UNKNOWN
from nago.models.baselines import find_model
from nago.models.cut import PROBE, CutModel
from nago.models.pretrained import PretrainedModel, TimmModule
from nago.models.spec import BASELINE, ModelSpec, SampledModel
from nago.settings import CustomCode, Recipe
from nago.targets.base import Moments

if TYPE_CHECKING:
    from torch import nn

SEEN_VERSION = 1
VERSION = 3
SUMMARY = "summary.json"
FINAL = "final"
"""In a folder of `auto`, the run of the best network so far."""
RUN_FILE, ARCHITECTURE, METRICS = "run.json", "architecture.json", "metrics.json"
CHECKPOINT, WEIGHTS, SEEN = "checkpoint.pt", "weights.safetensors", "seen.npz"
_NOTE, _MARKS = "nago_provenance", "nago_weights"
_FARTHEST, _FINEST = 30, 1e-3
"""New numbers may lie this many of the old deviations away, and vary by this share of one."""


def _keys(split: Split | None) -> np.ndarray:
    return split.keys if split else np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Seen:
    """The keys of the inputs that it `trained` on, and of those that it was `validated` on, and so was chosen by."""

    trained: np.ndarray = field(default_factory=lambda: _keys(None))
    validated: np.ndarray = field(default_factory=lambda: _keys(None))

    @classmethod
    def of(cls, data: Dataset) -> Self | None:
        """For a training on `data`. None if their content is unknown, as that of stored work's streamed files is.

        Published sets and stored work keep their test splits whole, even where those repeat a training image.
        """
        if UNKNOWN in data.train.keys:
            return None
        trained, validated = (np.setdiff1d(_keys(part), _keys(data.test)) for part in (data.train, data.validation))
        return cls(trained, validated)

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(np.union1d(self.trained, other.trained), np.union1d(self.validated, other.validated))

    def unseen(self, split: Split, source: str) -> Split:
        """The rest of a test split of the data set `source`. Raises ConfigError if nothing is left."""
        is_seen = np.isin(split.keys, self.trained) | np.isin(split.keys, self.validated)
        if is_seen.all():
            raise ConfigError(
                f"The network has trained or validated on all {len(split):,} inputs that {printable(source)} has to "
                "score it on, so a score would say nothing. Give data with inputs that it has never seen."
            )
        return split.pick(~is_seen) if is_seen.any() else split

    def save(self, path: Path) -> None:
        content = io.BytesIO()
        np.savez(content, **files.stamp("seen", SEEN_VERSION), trained=self.trained, validated=self.validated)
        files.write_bytes(path, content.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        try:
            with np.load(path) as stored:
                files.unstamp({key: stored[key].item() for key in ("format", "version")}, "seen", SEEN_VERSION, path)
                return cls(stored["trained"], stored["validated"])
        except ConfigError:
            raise
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ConfigError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def refer(source: str | Path | None, folder: Path) -> dict[str, str] | None:
    """How a stored folder names its data set. Arrays have no name to store."""
    if source is None:
        return None
    return {"name": source} if isinstance(source, str) else {"folder": files.relative(source, folder)}


def follow(reference: Mapping[str, str] | None, folder: Path) -> str | Path | None:
    """The data set or folder that `refer` named."""
    if reference is None:
        return None
    return reference.get("name") or Path(os.path.normpath(folder.resolve() / reference["folder"]))


def is_same_path(own: str | Path | None, dataset: object) -> bool:
    are_paths = isinstance(own, Path) and isinstance(dataset, str | os.PathLike)
    return are_paths and values.path("dataset", dataset).resolve() == Path(str(own)).resolve()


@dataclass(frozen=True)
class StoredSource:
    """The data that a run or a study was given. `reading` has the settings of FileSettings."""

    dataset: str | Path | None
    data_dir: str | Path | None
    name: str | None
    split: str | None
    reading: Mapping[str, Any]

    def settings(self, dataset: Any = None, data_dir: Source | None = None, split: str | None = None) -> dict[str, Any]:
        """These three, by default the stored ones. Its own data are split and read as they were."""
        dataset = dataset or self.dataset
        data_dir = data_dir or self.data_dir
        if dataset and not split:
            split = same_split(dataset, data_dir, self.name, self.split)
        reading = dict(self.reading) if is_same_path(self.dataset, dataset) else {}
        return {"dataset": dataset, "data_dir": data_dir, "split": split} | reading


def older_splits(folder: Path, data_version: int | None) -> dict[str, Path]:
    """The setting that gives further work the splits of the work in `folder`, if new work would draw others."""
    return {"splits_of": folder} if data_version and data_version < DATA_VERSION else {}


@dataclass(frozen=True, kw_only=True)
class FrozenSettings:
    """All that a run's result depends on, apart from its architecture. None of it may change when the run resumes.

    `model` is the record of a network that has no architecture. `dataset` is a hash of the inputs, and `init_from` one
    of the initial weights, and `lesson` one of a teacher's targets. `code` names the user's loss and transform.
    """

    recipe: Recipe
    model: str | None = None
    seed: int
    split: str
    dataset: str
    data_version: int
    train_size: int
    val_size: int | None = None
    keep_best: bool | None = None
    tune_epochs: int | None = None
    init_from: str | None = None
    lesson: str | None = None
    fold: Fold | None = None
    code: Mapping[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Under the names that users know."""
        flat = {key: value for key, value in vars(self).items() if key not in ("recipe", "code")}
        return asdict(self.recipe) | flat | dict(self.code)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        rest = dict(record)
        recipe = Recipe(**{one.name: rest.pop(one.name) for one in Recipe.settings()})
        code = {key: rest.pop(key) for key in vars(CustomCode()) if key in rest}
        fold = rest.pop("fold", None)
        return cls(recipe=recipe, code=code, fold=fold and Fold(*fold), **rest)


@dataclass(frozen=True, kw_only=True)
class RunManifest:
    """The content of run.json. A run that is too old to have noted `input_shape`, `input_range` or `is_files` has None.

    `dataset` and `data_dir` are as `refer` gives them, and `reading` has the FileSettings that were given. `chosen` has
    the settings of the recipe that are the user's own. `initial_weights` is a hash of those of a user's module,
    and `library` the arguments by which timm builds it again, if it can.
    """

    settings: FrozenSettings
    dataset_name: str
    dataset: Mapping[str, str] | None
    data_dir: Mapping[str, str] | None
    reading: Mapping[str, Any]
    target: str
    units: Moments | None
    is_eight_bit: bool
    class_names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    input_shape: tuple[int, ...] | None
    centre_crop: float | None
    input_range: InputRange | None
    layout: str | None
    is_files: bool | None
    chosen: Mapping[str, Any]
    initial_weights: str | None
    pretrained: Weights | None
    cut: Trunk | None
    library: Mapping[str, Any] | None = None
    is_sound: bool = False
    is_stretched: bool = False

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"settings": self.settings.to_dict()}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        if record["centre_crop"] is not None:
            values.positive("centre_crop", record["centre_crop"])
        typed = {
            "settings": FrozenSettings.from_dict(record["settings"]),
            "units": record["units"] and tuple(map(tuple, record["units"])),
            "class_names": tuple(distinct(record["class_names"])),
            "mean": tuple(record["mean"]),
            "std": tuple(record["std"]),
            "input_shape": record["input_shape"] and tuple(record["input_shape"]),
            "pretrained": record["pretrained"] and Weights(**record["pretrained"]),
            "cut": record["cut"] and Trunk.of(record["cut"]),
            "input_range": record["input_range"] and InputRange(**record["input_range"]),
        }
        return cls(**{**record, **typed})


@dataclass(frozen=True)
class RunMetrics:
    """The content of metrics.json: a `history` with an entry an epoch, and once the run is done its `result`.

    `scored_on` is a hash of the inputs that the result was measured on. `steps` of the next epoch are checkpointed.
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    result: dict[str, Any] | None = None
    scored_on: str | None = None
    steps: int = 0


@dataclass(frozen=True)
class Run:
    """The files of one training run."""

    folder: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "Run":
        folder = values.path("run", path)
        if not (folder / RUN_FILE).is_file():
            raise ConfigError(f"{folder} is not a run: it has no {RUN_FILE}. Give the --output of nago train.")
        return cls(folder)

    @property
    def exists(self) -> bool:
        return (self.folder / RUN_FILE).is_file()

    @property
    def is_finished(self) -> bool:
        return (self.folder / WEIGHTS).is_file()

    def manifest(self) -> RunManifest:
        """What the run was started with."""
        path = self.folder / RUN_FILE
        with files.intact(path):
            return RunManifest.from_dict(migrations.run(files.unstamp(files.read_json(path), "run", VERSION, path)))

    def data_source(
        self, dataset: Any = None, data_dir: Source | None = None, split: str | None = None
    ) -> dict[str, Any]:
        """The arguments of `load_dataset`, by default for the run's own data. Arrays and trials name none."""
        manifest = self.manifest()
        with files.intact(self.folder / RUN_FILE):
            own, home = (follow(reference, self.folder) for reference in (manifest.dataset, manifest.data_dir))
        stored = StoredSource(own, home, manifest.dataset_name, manifest.settings.split, manifest.reading)
        return stored.settings(dataset, data_dir, split)

    def is_own(self, dataset: Any, data_dir: Source | None) -> bool:
        """Whether that is the path that it trained on, or the published set."""
        manifest = self.manifest()
        if isinstance(dataset, Dataset):
            return False
        if is_same_path(follow(manifest.dataset, self.folder), dataset):
            return True
        place = find_place(dataset, data_dir)
        return place.is_named and place.name == manifest.dataset_name

    def image_size(self) -> sizes.Size:
        shape = self.manifest().input_shape
        return sizes.of_shape(shape) if shape else self.architecture().image_size

    def tested_on(self) -> str | None:
        """The fingerprint of the test split that its result is of. A trial has none, nor has a run of version 1."""
        stored = self.metrics()
        is_tested = "test_images" in (stored.result or {})
        return next(iter((stored.scored_on or "").split()), None) if is_tested else None

    @classmethod
    def all_in(cls, given: object) -> list["Run"]:
        """The runs that a path or several name. The folder of several runs stands for those that have finished.

        That of `auto` stands for its best network so far.
        """
        runs = []
        for entry in [given] if isinstance(given, str | os.PathLike) else values.items(given):
            folder = values.path("run", entry)
            folder = folder / FINAL if (folder / files.AUTO).is_file() else folder
            inner = [cls(path.parent) for path in sorted(folder.glob(f"*/{WEIGHTS}"))]
            runs += inner if inner and (folder / SUMMARY).is_file() else [cls.existing(folder)]
        if not runs:
            raise ConfigError("Give at least one run.")
        return runs

    def splits(self) -> dict[str, Path]:
        return older_splits(self.folder, self.manifest().settings.data_version)

    def architecture(self) -> Architecture:
        return Architecture.load(self.folder / ARCHITECTURE)

    def model(self) -> ModelSpec:
        """What it has trained, unless that is a module of the user's."""
        if (self.folder / ARCHITECTURE).exists() or not self.manifest().settings.model:
            return SampledModel(self.architecture())
        if cut := self.manifest().cut:
            return CutModel(cut, is_frozen=str(self.manifest().settings.model).startswith(PROBE))
        if weights := self.manifest().pretrained:
            return PretrainedModel(weights, self.image_size())
        model = str(self.manifest().settings.model)
        if arguments := self.manifest().library:
            return TimmModule(model, arguments)
        if not model.startswith(BASELINE):
            raise ConfigError(
                f"{self.folder} trained a module of your own, {model.split()[0]}. In Python, build one like it and "
                "call nago.load_model(run, model=it)."
            )
        return find_model(model.removeprefix(BASELINE))

    def holds_other(self, arch: Architecture, settings: Mapping[str, Any]) -> bool:
        """Whether the folder has a run of another network, or with other values of these `settings`."""
        if not self.exists:
            return self.folder.exists() and any(self.folder.glob("[!.]*"))
        stored = self.manifest().settings.to_dict()
        if files.changes({key: stored.get(key) for key in settings}, settings):
            return True
        return not (self.folder / ARCHITECTURE).exists() or self.architecture() != arch

    def begin(self, arch: Architecture | None, manifest: RunManifest) -> None:
        """Set a new run up, or check that the stored one has the same settings, classes and network."""
        if self.exists:
            old, new = (
                one.settings.to_dict() | {"class_names": one.class_names} for one in (self.manifest(), manifest)
            )
            files.refuse_changes(self.folder, old, new)
        else:
            files.write_json(self.folder / RUN_FILE, files.stamp("run", VERSION) | manifest.to_dict())
        if arch is None:
            return
        if not (self.folder / ARCHITECTURE).exists() and not (self.folder / METRICS).exists():
            arch.save(self.folder / ARCHITECTURE)
        elif self.architecture() != arch:
            raise ConfigError(f"{self.folder} was started with another architecture. Choose another --output.")

    def metrics(self) -> RunMetrics:
        path = self.folder / METRICS
        if not path.exists():
            return RunMetrics()
        with files.intact(path):
            stored = migrations.metrics(files.unstamp(files.read_json(path), "metrics", VERSION, path))
            return RunMetrics(list(stored["history"]), stored["result"], stored["scored_on"], int(stored["steps"]))

    def write_metrics(self, metrics: RunMetrics) -> None:
        files.write_json(self.folder / METRICS, files.stamp("metrics", VERSION) | vars(metrics))

    def drop_weights(self) -> None:
        for name in CHECKPOINT, WEIGHTS, SEEN:
            (self.folder / name).unlink(missing_ok=True)


class InputForm(NamedTuple):
    """How a network's inputs came. `is_files` is None for a run that is too old to have noted it."""

    centre_crop: float | None
    is_files: bool | None
    layout: str | None
    is_sound: bool = False
    is_stretched: bool = False
    path_column: str | None = None


@dataclass(frozen=True, eq=False)
class Provenance:
    """`seen` is None for an older run, which did not note it. `tested_on` is the fingerprint of its test split."""

    seen: Seen | None
    tested_on: str | None
    data_version: int
    form: InputForm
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
            InputForm(data.centre_crop, data.is_files, data.layout, data.is_sound, data.is_stretched),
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
        with files.intact(run.folder / RUN_FILE):
            layout = manifest.layout or manifest.reading.get("layout")
            return cls(
                Seen.load(run.folder / SEEN),
                run.tested_on(),
                manifest.settings.data_version,
                InputForm(
                    manifest.centre_crop,
                    manifest.is_files,
                    layout,
                    manifest.is_sound,
                    manifest.is_stretched,
                    manifest.reading.get("path_column"),
                ),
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
            "form": tuple(self.form),
            "folder": self.folder and str(self.folder),
        }
        vars(model).update({_NOTE: record, _MARKS: _marks(model)})

    @classmethod
    def _of_note(cls, record: dict[str, Any]) -> Self:
        stored: dict[str, Any] = {
            "seen": record["seen"] and Seen(*(np.frombuffer(keys, np.uint64) for keys in record["seen"])),
            "input_range": InputRange(**record["input_range"]),
            "scaling": Scaling(*record["scaling"]),
            "form": InputForm(*record["form"]),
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
