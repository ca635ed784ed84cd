"""One training as a frozen value, with all that a worker needs; and the one function that resolves its recipe."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nago.architecture.network import Architecture
from nago.architecture.trunk import Weights
from nago.core import sizes, values
from nago.core.errors import ConfigError
from nago.data.dataset import DataInfo, Dataset, Scaling
from nago.data.folds import Fold, fold_numbers, folded, pooled, validated_by
from nago.data.formats.published import DOWNLOADED
from nago.data.loader import FORMATS, describe_as, load_as, locate, version_of
from nago.models.baselines import MODEL_SOURCES, find_model
from nago.models.spec import ModelSpec, SampledModel
from nago.models.weights import holds_weights
from nago.settings import CustomCode, DataSettings, Execution, FileSettings, Recipe
from nago.settings.recipe import (
    FINETUNE,
    MIRRORING_AUGMENTS,
    OF_THE_OPTIMIZER,
    WITHOUT_REGULARIZERS,
    mirroring,
    optimizer_of,
)
from nago.targets import TARGETS
from nago.train.run import ARCHITECTURE, Run, Seen

if TYPE_CHECKING:
    from torch import nn

    from nago.train.inheritance import WarmStart
    from nago.train.lesson import Lesson

FINE_TUNING_RATE = 0.25
"""The share of the default learning rate that fine-tuning takes."""
_OF_DATA_AND_LOSS = ("augment", "cutout", "label_smoothing", "mixup", "cutmix", "class_weights")
_KEPT_ON_RESUMING = ("recipe", "augment", "drop_path")
_SHARE_TO_VALIDATE, _MOST_TO_VALIDATE = 0.04, 1_000
_OF_COLOURS = ("photo", "strong")


@dataclass(frozen=True)
class RecipeChoices:
    """The settings that were `given` for this training, and those `inherited` from its parent run.

    Work that goes on keeps the name, augmentation and DropPath of its `stored` recipe, whatever the defaults are now.
    """

    given: Mapping[str, Any]
    inherited: Mapping[str, Any] = field(default_factory=dict)
    stored: Recipe | None = None
    has_custom_loss: bool = False
    is_fine_tuning: bool = False

    def giving(self, **settings: Any) -> "RecipeChoices":
        return replace(self, given={**self.given, **settings})


def resolve_recipe(
    choices: RecipeChoices, info: DataInfo, model_defaults: Mapping[str, Any] = WITHOUT_REGULARIZERS
) -> Recipe:
    """The one place where a recipe is decided. Raises ConfigError for a setting that these data cannot take."""
    given = Recipe.checked(choices.given)
    if optimizer_of({**model_defaults, **given}) != optimizer_of(model_defaults):
        model_defaults = {key: value for key, value in model_defaults.items() if key not in OF_THE_OPTIMIZER}
    chosen = {  # Each line overrules those above it.
        **model_defaults,
        **choices.inherited,
        **({key: getattr(choices.stored, key) for key in _KEPT_ON_RESUMING} if choices.stored else {}),
        **{key: model_defaults[key] for key in WITHOUT_REGULARIZERS if key in model_defaults},  # It lacks the parts.
        **({"label_smoothing": 0.0} if choices.has_custom_loss else {}),
        **given,
    }
    target_defaults = info.kind.recipe_defaults(chosen.get("augment"))
    recipe = Recipe.suited(target_defaults | chosen, info.augment, info.image_size, info.train_images)
    if choices.is_fine_tuning and "learning_rate" not in given:
        recipe = replace(recipe, learning_rate=FINE_TUNING_RATE * recipe.learning_rate)
    _check_fit(recipe, info)
    recipe.check_loss(info.classes, choices.has_custom_loss)
    return recipe


def tuning_recipe(first: Recipe, epochs: int, info: DataInfo, weights: Weights) -> Recipe:
    """That of fine-tuning, for a trunk whose stages have trained by `first`. It keeps the augmentation and the loss."""
    kept = {key: getattr(first, key) for key in _OF_DATA_AND_LOSS}
    defaults = {**WITHOUT_REGULARIZERS, "recipe": FINETUNE, "learning_rate": weights.learning_rate}
    return resolve_recipe(RecipeChoices(kept | {"epochs": epochs}), info, defaults)


def _check_fit(recipe: Recipe, info: DataInfo) -> None:
    is_signal = sizes.is_signal(info.image_size)
    if recipe.augment in ("mask", "warp") and not is_signal:
        raise ConfigError(f"augment is {recipe.augment}, which is for signals. For images, use shift or crop.")
    if recipe.augment == "turn" and not isinstance(info.image_size, int):
        raise ConfigError("augment is turn, which needs square images. Use light, or give a square --image-size.")
    if recipe.augment in _OF_COLOURS and (is_signal or not info.is_eight_bit):
        raise ConfigError(f"augment is {recipe.augment}, which changes the colours of 8-bit images. Use shift or crop.")
    if (recipe.augment == "sound") != info.is_sound and recipe.augment in ("sound", *MIRRORING_AUGMENTS):
        fault = "would reverse recordings in time. Use sound" if info.is_sound else "is for recordings. Use shift"
        raise ConfigError(f"augment is {recipe.augment}, which {fault}.")
    for name in info.kind.idle_settings:
        if getattr(recipe, name) not in (0, "none"):
            raise ConfigError(f"{name} has no effect on the target {info.target}. Leave it out.")


def augments_to_try(info: DataInfo) -> list[str]:
    """Those that may or may not suit data of an unknown kind, the mildest first. None of them mirrors."""
    if info.is_known or (info.is_files and info.kind.has_classes):
        return []
    if sizes.is_signal(info.image_size):
        return [*([] if info.kind.has_classes else ["none"]), "mask", "shift", "warp"]
    return ["none", "sound" if info.is_sound else "shift"]


@dataclass(frozen=True)
class DataSpec:
    """Which images a training uses. `seed` picks the subsets, and a search leaves the test split out.

    It loads them once. A copy that is sent to a worker loads them again, and checks them against `expected`.
    Weights from an earlier training bring their `scaling`, and what they have `seen`, which is then not scored.
    `version` is the data version of the stored work whose splits it keeps. A `fold` takes the place of the test
    split; in a search, it is of the inputs that `avoid_seed` leaves, and validates.
    """

    settings: DataSettings
    seed: int
    for_search: bool = False
    validates: bool = False
    expected: str | None = None
    reading: FileSettings = field(default_factory=FileSettings)
    seen: Seen | None = None
    scaling: Scaling | None = None
    version: int | None = None
    fold: Fold | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], seed: int, for_search: bool = False) -> Self:
        spec = cls.among(DataSettings.among(given), FileSettings.among(given), seed, for_search)
        return replace(spec, validates=True) if given.get("keep_best") else spec

    @classmethod
    def among(cls, settings: DataSettings, reading: FileSettings, seed: int, for_search: bool = False) -> Self:
        dataset = "digits" if settings.dataset is None else settings.dataset
        return cls(
            replace(settings, dataset=dataset if isinstance(dataset, Dataset) else locate(dataset), splits_of=None),
            seed,
            for_search,
            validates=for_search or bool(settings.val_size),
            reading=reading,
            version=version_of(settings.splits_of),
        )

    def changed(self, **changes: Any) -> Self:
        """Other subsets of the same images, which are not loaded again."""
        other = replace(self, **changes)
        values.settle(other, whole=self.whole, **{key: x for key, x in vars(self).items() if key == "_pool"})
        return other

    def in_fold(self, fold: Fold) -> Self:
        other = replace(self, fold=fold)
        if (pool := vars(self).get("_pool")) and pool[1].max() == fold.folds:
            values.settle(other, _pool=pool)
        return other

    def validating(self) -> Self:
        """With validation images, even if nobody asked: those of a val/ folder, or else a few of the training split."""
        if self.validates:
            return self
        info, settings = self.whole.info, self.settings
        if not info.val_images:
            count = max(1, min(_MOST_TO_VALIDATE, round(_SHARE_TO_VALIDATE * info.train_images)))
            is_all = info.train_images - count < (settings.train_size or 0) <= info.train_images
            settings = replace(settings, val_size=count, train_size=None if is_all else settings.train_size)
        return self.changed(validates=True, settings=settings)

    def for_model(self, model: ModelSpec) -> Self:
        """At the model's size and with its scaling."""
        size = model.size_for(self.settings.dataset)
        is_same = size in (None, self.whole.image_size)
        return (self if is_same else replace(self, settings=replace(self.settings, image_size=size))).scaled_for(model)

    def has_inputs_of(self, other: Self) -> bool:
        return (self.settings, self.reading, self.version) == (other.settings, other.reading, other.version)

    def scaled_for(self, model: ModelSpec) -> Self:
        """Standardised as the model asks, unless earlier weights have decided that."""
        if self.scaling or not (moments := model.normalisation_for(self.whole.info)):
            return self
        return self.changed(scaling=Scaling(moments, None))

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        sent = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return _received, (sent | {"expected": self.expected or self.identity}, FORMATS.custom(), TARGETS.custom())

    @property
    def source(self) -> str | Path | None:
        """The data set's name or path. Arrays have none."""
        return None if isinstance(self.settings.dataset, Dataset) else self.settings.dataset

    @property
    def is_downloaded(self) -> bool:
        """Whether loading may start a download, before which all else should be checked."""
        return self.source in DOWNLOADED

    def _where(self) -> dict[str, Any]:
        keys = "data_dir", "split", "image_size"
        return {key: getattr(self.settings, key) for key in keys} | self.reading.given()

    def describe(self) -> DataInfo:
        return describe_as(self.version, self.settings.dataset, **self._where())

    def _load(self) -> Dataset:
        return load_as(self.version, self.settings.dataset, test=not self.for_search, **self._where())

    @cached_property
    def _pool(self) -> tuple[Dataset, np.ndarray]:
        """The inputs that folds divide, and the fold of each."""
        assert self.fold
        pool = pooled(self._load())
        return pool, fold_numbers(pool.train, self.fold.folds, pool.name)

    @cached_property
    def whole(self) -> Dataset:
        return folded(*self._pool, self.fold) if self.fold and not self.for_search else self._load()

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
        if self.fold and self.for_search:
            whole = validated_by(whole, self.fold, avoided)
            counts = counts[0] and min(counts[0], len(whole.train)), len(whole.validation or ())
        divided = whole.for_search(*counts, self.seed, avoided)
        split = divided.split if self.for_search else whole.split
        return replace(divided, validation=divided.test, test=whole.test, split=split)

    @cached_property
    def seen_after(self) -> Seen | None:
        """What a network has seen once it has trained on them."""
        own = Seen.of(self.chosen)
        return own | self.seen if own and self.seen else own


def _received(sent: dict[str, Any], formats: Mapping[str, type], targets: Mapping[str, type]) -> DataSpec:
    """In a worker, which has not loaded the driver's plug-ins."""
    FORMATS.entries.update(formats)
    TARGETS.entries.update(targets)
    return DataSpec(**sent)


def is_name(model: object) -> bool:
    """Whether `model` is meant as a model's name, and not as a path."""
    if not isinstance(model, str) or os.path.exists(model) or model.lower().endswith(".json"):
        return False
    return "/" not in model or model.partition("/")[0] in MODEL_SOURCES.names()


def model_spec(model: object) -> ModelSpec:
    """For an Architecture, its file, a run, a model's name, a folder of weights, or an nn.Module.

    A path that exists beats a name.
    """
    if isinstance(model, Architecture):
        return SampledModel(model)
    if isinstance(model, str | os.PathLike):
        path = values.path("architecture", model)
        if (path / ARCHITECTURE).is_file():
            return SampledModel(Architecture.load(path / ARCHITECTURE))
        if Run(path).exists:
            return Run(path).model()
        if is_name(model) or holds_weights(path):
            return find_model(str(model))
        return SampledModel(Architecture.load(path))
    from nago.models.custom import CustomModule

    return CustomModule(model)


@dataclass(frozen=True)
class TrainingSpec:
    """One training. With a `folder`, it is stored there as a run, and resumes from it.

    A trial of a search validates after its last epoch, and if it `has_curve` after each. `chosen` has the
    settings of the recipe that are the user's own. `tuning` is the recipe by which a trunk is tuned afterwards.
    A training that would take more than its `seconds` leaves batches out, evenly over its schedule.
    """

    model: ModelSpec
    data: DataSpec
    recipe: Recipe
    execution: Execution
    seed: int
    folder: Path | None = None
    tensorboard: bool = False
    keep_best: bool = False
    warm_start: "WarmStart | None" = None
    code: CustomCode = field(default_factory=CustomCode)
    has_curve: bool = False
    chosen: Mapping[str, Any] = field(default_factory=dict)
    tuning: Recipe | None = None
    lesson: "Lesson | None" = None
    seconds: float | None = None

    @property
    def seen_after(self) -> Seen | None:
        seen = self.data.seen_after
        return seen | Seen(self.lesson.unlabelled.keys) if seen and self.lesson and self.lesson.unlabelled else seen

    @property
    def compiles(self) -> bool:
        """One build of the fused steps serves every trial of a search, so even short ones repay compiling."""
        from nago.train.device import pick_device

        if self.execution.compile is not None:
            return self.execution.compile
        is_long = self.data.for_search or self.model.repays_compiling(self.data.chosen, self.recipe)
        return is_long and pick_device(self.execution.device).type == "cpu"

    def create_model(self) -> "nn.Module":
        return self.model.create(self.data.chosen, self.recipe, replace(self.execution, compile=self.compiles))

    def describe(self, device: str) -> list[str]:
        """What was understood, for the user to see before any training."""
        weights = self.warm_start or self.model.initial_weights
        start = [f"Initial weights: {weights}."] if weights else []
        recipe = values.text(asdict(self.recipe) | self.code.record())
        mirrored = mirroring(self.recipe.augment, self.data.chosen.image_size)
        tuning = [f"Then the trunk is tuned too: {values.text(asdict(self.tuning))}."] if self.tuning else []
        return [*self.data.chosen.describe(), *mirrored, *start, f"Device: {device}.", f"Recipe: {recipe}.", *tuning]
