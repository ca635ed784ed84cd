"""One training as a frozen value: all that a worker needs."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from nago import operations, sizes, values
from nago.architecture import Architecture, count_costs
from nago.baselines import create_baseline, find_baseline
from nago.data import DataInfo, Dataset, describe_dataset, load_dataset, locate
from nago.data.dataset import Scaling
from nago.data.published import DOWNLOADED
from nago.errors import ConfigError
from nago.settings import DataSettings, Execution, FileSettings, OwnCode, Recipe
from nago.settings.recipe import mirroring
from nago.train.run import ARCHITECTURE, BASELINE, Run
from nago.train.seen import Seen
from nago.train.warm_start import WarmStart

if TYPE_CHECKING:
    from torch import Tensor, nn

COMPILE_FROM_MIB = 4_000
"""The activations, summed over a run, from which compiling on a CPU is the default. Two cores save the build's time."""
COMPILE_FROM_PIXELS = 10_000_000
"""The same for a baseline, in the pixels that a run sees."""
_SAMPLE_PIXELS = 2**20


@dataclass(frozen=True)
class DataSpec:
    """Which images a training uses. `seed` picks the subsets, and a search leaves the test split out.

    It loads them once. A copy that is sent to a worker loads them again, and checks them against `expected`.
    Weights from an earlier training bring their `scaling`, and what they have `seen`, which is then not scored.
    """

    settings: DataSettings
    seed: int
    for_search: bool = False
    validates: bool = False
    expected: str | None = None
    reading: FileSettings = field(default_factory=FileSettings)
    seen: Seen | None = None
    scaling: Scaling | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], seed: int, for_search: bool = False) -> Self:
        dataset = given.get("dataset", "digits")
        source = dataset if isinstance(dataset, Dataset) else locate(dataset)
        settings = replace(DataSettings.among(given), dataset=source)
        validates = for_search or bool(settings.val_size or given.get("keep_best"))
        return cls(settings, seed, for_search, validates, reading=FileSettings.among(given))

    def changed(self, **changes: Any) -> Self:
        """Other subsets of the same images, which are not loaded again."""
        other = replace(self, **changes)
        values.settle(other, whole=self.whole)
        return other

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        sent = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return DataSpec, tuple((sent | {"expected": self.expected or self.identity}).values())

    @property
    def source(self) -> str | Path | None:
        """The data set's name or path. Arrays have none."""
        return None if isinstance(self.settings.dataset, Dataset) else self.settings.dataset

    @property
    def is_downloaded(self) -> bool:
        """Whether loading may start a download, before which all else should be checked."""
        return self.source in DOWNLOADED

    def _where(self) -> dict[str, Any]:
        keys = "data_dir", "split", "image_size", "data_version"
        return {key: getattr(self.settings, key) for key in keys} | self.reading.given()

    def describe(self) -> DataInfo:
        return describe_dataset(self.settings.dataset, **self._where())

    @cached_property
    def whole(self) -> Dataset:
        return load_dataset(self.settings.dataset, test=not self.for_search, **self._where())

    @cached_property
    def identity(self) -> str:
        return self.whole.identity(validation=self.validates)

    @cached_property
    def chosen(self) -> Dataset:
        """The images in use. In a search they have a `validation` split and no `test` split."""
        if self.expected and self.expected != self.identity:
            raise ConfigError(f"{self.whole.name} differs from the data that this work began with. Restore it.")
        whole = replace(self.whole, scaling=self.scaling)
        if self.seen and whole.test:
            test = self.seen.unseen(whole.test, whole.name)
            seen = len(whole.test) - len(test)
            note = (f"{seen:,} test inputs that the initial weights have seen",) if seen else ()
            whole = replace(whole, test=test, left_out=whole.left_out + note)
        if not self.validates:
            unused = ("the validation images, which val_size would use",) if whole.validation else ()
            whole = replace(whole, validation=None, left_out=whole.left_out + unused)
            return whole.subset(self.settings.train_size, self.seed)
        counts = self.settings.train_size, self.settings.val_size
        avoided = (self.seen or Seen()).trained
        if self.settings.avoid_seed is not None and (other := whole.for_search(*counts, self.settings.avoid_seed).test):
            avoided = np.union1d(avoided, other.keys)
        divided = whole.for_search(*counts, self.seed, avoided)
        split = divided.split if self.for_search else whole.split
        return replace(divided, validation=divided.test, test=whole.test, split=split)

    @cached_property
    def seen_after(self) -> Seen | None:
        """What a network has seen once it has trained on them."""
        own = Seen.of(self.chosen)
        return own | self.seen if own and self.seen else own


class ModelSpec(Protocol):
    """What is trained: a sampled network, a baseline, or a module of the user's."""

    @property
    def architecture(self) -> Architecture | None:
        """The network as data, if it is one of ours."""

    @property
    def record(self) -> str | None:
        """Text that tells it from other models, where there is no architecture to do so."""

    def check(self, info: DataInfo, name: str) -> None:
        """Raise ConfigError unless it fits the data set `name`."""

    def check_recipe(self, recipe: Recipe, shape: tuple[int, ...]) -> None:
        """Raise ConfigError if it lacks what the recipe asks for: DropPath, or an auxiliary head."""

    def create(self, spec: "TrainingSpec") -> "nn.Module":
        """The module to train. New weights come from torch's generator."""

    def restored(self, state: Mapping[str, "Tensor"], spec: "TrainingSpec") -> "nn.Module":
        """The module for inference, with the trained `state`."""


@dataclass(frozen=True)
class SampledModel:
    """An `Architecture` to train. It takes the plugged-in operations that it uses along to a worker."""

    architecture: Architecture
    record = None

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _received, (self.architecture.to_dict(), operations.plugged_in(self.architecture))

    def __str__(self) -> str:
        return repr(self.architecture)

    def check(self, info: DataInfo, name: str) -> None:
        arch = self.architecture
        if (arch.channels, arch.classes) != (info.channels, info.classes):
            raise ConfigError(
                f"The network takes {arch.channels} channels and gives {arch.classes} classes, but {name} has "
                f"{info.channels} and {info.classes}. Choose another --dataset, or sample for this one with "
                "nago sample --dataset."
            )
        if arch.image_size != info.image_size:
            wanted, found = map(sizes.text, (arch.image_size, info.image_size))
            raise ConfigError(f"The network is for {wanted}, not {found}. Leave image_size out.")

    def check_recipe(self, recipe: Recipe, shape: tuple[int, ...]) -> None:
        """It is built with whatever the recipe asks for."""

    def create(self, spec: "TrainingSpec") -> "nn.Module":
        from nago.models import create_model

        recipe = spec.recipe
        execution = spec.execution
        activations = count_costs(self.architecture).memory * len(spec.data.chosen.train) * recipe.epochs
        return create_model(
            self.architecture,
            tuned=execution.tuned,
            aux=recipe.aux_weight > 0,
            drop_path=recipe.drop_path,
            compile=spec.compiles(is_long=activations >= COMPILE_FROM_MIB),
            low_memory=execution.low_memory,
        )

    def restored(self, state: Mapping[str, "Tensor"], spec: "TrainingSpec") -> "nn.Module":
        from nago.train.weights import network_with

        return network_with(state, self.architecture, spec.execution.tuned)


def _received(record: dict[str, Any], plugged_in: Mapping[str, type]) -> SampledModel:
    operations.install(plugged_in)
    return SampledModel(Architecture.from_dict(record))


@dataclass(frozen=True)
class BaselineModel:
    """A network made by hand, known by its name."""

    name: str
    architecture = None

    def __str__(self) -> str:
        return self.name

    @property
    def record(self) -> str:
        return f"{BASELINE}{self.name}"

    def check(self, info: DataInfo, name: str) -> None:
        import torch

        with torch.random.fork_rng([]):
            create_baseline(self.name, info.input_shape, info.classes)

    def check_recipe(self, recipe: Recipe, shape: tuple[int, ...]) -> None:
        if recipe.drop_path or recipe.aux_weight:
            raise ConfigError(f"{self} has no DropPath and no auxiliary head. Set drop_path and aux_weight to 0.")

    def create(self, spec: "TrainingSpec") -> "nn.Module":
        import torch

        from nago.data.batches import Batches

        data = spec.data.chosen
        count = max(2, _SAMPLE_PIXELS // sizes.area(data.image_size))
        sample = replace(data.train, rows=data.train.rows[:: -(-len(data.train) // count)])
        images, _ = next(Batches(sample, data.image_size, *data.normalisation, torch.device("cpu")).in_order(count))
        is_long = len(data.train) * spec.recipe.epochs * sizes.area(data.image_size) >= COMPILE_FROM_PIXELS
        compile = spec.execution.tuned and spec.compiles(is_long)
        return create_baseline(self.name, data.shape, len(data.class_names), images, compile)

    def restored(self, state: Mapping[str, "Tensor"], spec: "TrainingSpec") -> "nn.Module":
        from nago.train.weights import baseline_with

        return baseline_with(state, self.name, spec.data.chosen.shape, len(spec.data.chosen.class_names))


def is_name(model: object) -> bool:
    """Whether `model` is meant as a baseline's name, and not as a path."""
    if not isinstance(model, str) or os.path.exists(model) or model.lower().endswith(".json"):
        return False
    return "/" not in model.removeprefix("timm/")


def model_spec(model: object) -> ModelSpec:
    """For an Architecture, its file, a run, a baseline's name, or an nn.Module. A path that exists beats a name."""
    if isinstance(model, Architecture):
        return SampledModel(model)
    if isinstance(model, str | os.PathLike):
        path = values.path("architecture", model)
        if (path / ARCHITECTURE).is_file():
            return SampledModel(Architecture.load(path / ARCHITECTURE))
        if Run(path).exists:
            return BaselineModel(Run(path).baseline())
        if is_name(model):
            return BaselineModel(find_baseline(str(model)))
        return SampledModel(Architecture.load(path))
    from nago.train.modules import GivenModel

    return GivenModel.of(model)


@dataclass(frozen=True)
class TrainingSpec:
    """One training. With a `folder`, it is stored there as a run, and resumes from it.

    A trial of a search validates after its last epoch, and if it `has_curve` after each. `chosen` has the
    settings of the recipe that are the user's own.
    """

    model: ModelSpec
    data: DataSpec
    recipe: Recipe
    execution: Execution
    seed: int
    folder: Path | None = None
    tensorboard: bool = False
    keep_best: bool = False
    warm_start: WarmStart | None = None
    own: OwnCode = field(default_factory=OwnCode)
    has_curve: bool = False
    chosen: Mapping[str, Any] = field(default_factory=dict)

    def compiles(self, is_long: bool) -> bool:
        """Whether to compile the fused steps. One build serves every trial of a search, so even short ones repay it."""
        from nago.train.device import pick_device

        if self.execution.compile is not None:
            return self.execution.compile
        return (is_long or self.data.for_search) and pick_device(self.execution.device).type == "cpu"

    def describe(self, device: str) -> list[str]:
        """What was understood, for the user to see before any training."""
        start = [f"Initial weights: {self.warm_start}."] if self.warm_start else []
        recipe = values.text(asdict(self.recipe) | self.own.record())
        mirrored = mirroring(self.recipe.augment, self.data.chosen.image_size)
        return [*self.data.chosen.describe(), *mirrored, *start, f"Device: {device}.", f"Recipe: {recipe}."]
