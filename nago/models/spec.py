"""What a training knows of its model. PyTorch is imported only to build one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from nago.architecture.network import Architecture, architecture_costs
from nago.architecture.plan import OPERATIONS, plugged_in
from nago.architecture.trunk import Trunk, Weights
from nago.core import sizes
from nago.core.errors import ConfigError, message_of
from nago.core.sizes import Shape
from nago.data.dataset import DataInfo, Dataset
from nago.models.weights import check_file
from nago.settings import Execution, Recipe
from nago.settings.recipe import WITHOUT_REGULARIZERS, trunk_epochs
from nago.targets.base import Moments

if TYPE_CHECKING:
    from torch import Tensor, nn

BASELINE = "baseline "
"""What comes before the name in the record of a model that is known by name."""
COMPILE_FROM_MIB = 4_000
"""The activations, summed over a run, from which compiling on a CPU is the default. Two cores save the build's time."""

COMPILE_FROM_PIXELS = 10_000_000
"""The same for other models, in the pixels that a run sees."""


class ModelSpec(ABC):
    """A model that can be built again from its `name`, such as `mlp/64`. A subclass needs only `build`.

    If it has an `image_size`, images are resized to that. If it has a `normalisation`, a mean and a deviation for each
    channel, inputs are standardised by that and not by the training split.
    """

    image_size: sizes.Size | None = None
    normalisation: Moments | None = None
    architecture: Architecture | None = None
    """The network as data, if it is a sampled one."""
    module: "nn.Module | None" = None
    """The user's own, if that is what is trained."""
    pretrained: Weights | None = None
    trunk: Trunk | None = None
    """One that stays frozen while what stands on it trains."""
    cut: Trunk | None = None
    """What a run stores of a pretrained network that is cut, and has no architecture."""
    initial_weights: str | None = None
    """Words for those, where a user might expect others."""

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def named(cls, name: str) -> "ModelSpec":
        """The model that a source has under that name."""
        return cls(name)

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def build(self, shape: Shape, outputs: int) -> "nn.Module":
        """A new module for inputs of the `shape` (channels, height, width), or for signals (channels, length)."""

    def recipe_defaults(self, info: DataInfo) -> Mapping[str, Any]:
        """The settings of the recipe that it takes unless the user gives others."""
        return WITHOUT_REGULARIZERS

    def size_for(self, dataset: object) -> sizes.Size | None:
        """The size to load the data at. A Dataset is loaded already, and keeps its own."""
        return None if isinstance(dataset, Dataset) else self.image_size

    def normalisation_for(self, info: DataInfo) -> Moments | None:
        """Other values than 8-bit pixels have no scale in common with those that pretrained weights learnt from."""
        return self.pretrained.moments(info.channels) if self.pretrained and info.is_eight_bit else self.normalisation

    def initialise(self, module: "nn.Module", shape: Shape, outputs: int) -> None:  # noqa: B027
        """Load any pretrained weights into a new module."""

    @property
    def record(self) -> str | None:
        """What a run stores to tell it from other models, beside any architecture."""
        return f"{BASELINE}{self.name}"

    def library(self, shape: Shape) -> Mapping[str, Any] | None:
        """For a user's module, the arguments of a `TimmModule` that computes the same."""
        return None

    def check(self, info: DataInfo, dataset: str) -> None:
        """Raise ConfigError unless it fits these data."""
        from nago.models.modules import check_module

        try:
            module = self.untrained(info.input_shape, info.classes)
        except ConfigError:
            raise
        except Exception as error:  # A user's code raises what it likes.
            raise ConfigError(f"{self} cannot be built: {type(error).__name__}: {message_of(error)}") from error
        check_module(module, self.name, info, dataset)

    def check_weights(self) -> None:
        """Raise ConfigError unless any pretrained weights can be had, and are those of the record."""
        if self.pretrained:
            check_file(self.pretrained)

    def check_recipe(self, recipe: Recipe, shape: Shape) -> None:
        """Raise ConfigError if it lacks what the recipe asks for."""
        if recipe.drop_path or recipe.aux_weight:
            raise ConfigError(f"{self} has no DropPath and no auxiliary head. Set drop_path and aux_weight to 0.")

    def with_outputs(self, outputs: int) -> "ModelSpec":
        """The model to fine-tune on data with so many outputs."""
        return self

    def repays_compiling(self, data: Dataset, recipe: Recipe) -> bool:
        """Whether this training on a CPU is long enough to compile the fused steps."""
        pixels = len(data.train) * recipe.epochs * sizes.area(data.image_size)
        return pixels >= COMPILE_FROM_PIXELS

    def create(self, data: Dataset, recipe: Recipe, execution: Execution) -> "nn.Module":
        """The module to train."""
        return self.build(data.shape, len(data.class_names))

    def untrained(self, shape: Shape, outputs: int) -> "nn.Module":
        """Like `build`, but it leaves torch's generator as it was."""
        import torch

        with torch.random.fork_rng([]):
            return self.build(shape, outputs)

    def restored(self, state: Mapping[str, "Tensor"], shape: Shape, outputs: int, fused: bool) -> "nn.Module":
        """The module for inference, with the trained `state`."""
        model = self.untrained(shape, outputs)
        model.load_state_dict(state)
        return model


class SampledModel(ModelSpec):
    """An `Architecture`. It takes the plugged-in operations that it uses along to a worker."""

    architecture: Architecture

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(repr(architecture))
        self.architecture = architecture
        self.image_size = architecture.image_size
        self.trunk = architecture.trunk
        if self.trunk:
            self.pretrained = self.trunk.weights
            self.initial_weights = f"the pretrained {self.pretrained} up to cut {self.trunk.cut}, and random on top"

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _received, (self.architecture.to_dict(), plugged_in(self.architecture))

    def build(self, shape: Shape, outputs: int, **options: Any) -> "nn.Module":
        from nago.models.network import create_model

        return create_model(self.architecture, pretrained=False, **options)

    def recipe_defaults(self, info: DataInfo) -> Mapping[str, Any]:
        return {"epochs": trunk_epochs(info.train_images), **WITHOUT_REGULARIZERS} if self.trunk else {}

    def size_for(self, dataset: object) -> sizes.Size | None:
        """A trunk's size was chosen apart from the data's, so even a Dataset is resized for it."""
        return self.image_size if self.trunk else super().size_for(dataset)

    def initialise(self, module: "nn.Module", shape: Shape, outputs: int) -> None:
        if self.trunk:
            from nago.models.trunk import create_trunk

            module.get_submodule("trunk").load_state_dict(create_trunk(self.trunk, is_pretrained=True).state_dict())

    @property
    def record(self) -> None:
        return None

    def check(self, info: DataInfo, dataset: str) -> None:
        arch = self.architecture
        if (arch.channels, arch.classes) != (info.channels, info.classes):
            raise ConfigError(
                f"The network takes {arch.channels} channels and gives {arch.classes} classes, but {dataset} has "
                f"{info.channels} and {info.classes}. Choose another --dataset, or sample for this one with "
                "nago sample --dataset."
            )
        if arch.image_size != info.image_size:
            wanted, found = map(sizes.text, (arch.image_size, info.image_size))
            raise ConfigError(f"The network is for {wanted}, not {found}. Leave image_size out.")

    def check_recipe(self, recipe: Recipe, shape: Shape) -> None:
        """It is built with whatever the recipe asks for."""

    def with_outputs(self, outputs: int) -> Self:
        return type(self)(replace(self.architecture, classes=outputs))

    def repays_compiling(self, data: Dataset, recipe: Recipe) -> bool:
        return architecture_costs(self.architecture).memory * len(data.train) * recipe.epochs >= COMPILE_FROM_MIB

    def create(self, data: Dataset, recipe: Recipe, execution: Execution) -> "nn.Module":
        return self.build(
            data.shape,
            len(data.class_names),
            tuned=execution.fused,
            aux=recipe.aux_weight > 0,
            drop_path=recipe.drop_path,
            compile=bool(execution.compile),
            low_memory=execution.low_memory,
        )

    def restored(self, state: Mapping[str, "Tensor"], shape: Shape, outputs: int, fused: bool) -> "nn.Module":
        """Without the auxiliary head."""
        import torch

        with torch.random.fork_rng([]):
            model = self.build(shape, outputs, tuned=fused)
        model.load_state_dict({name: x for name, x in state.items() if not name.startswith("aux.")})
        return model


def _received(record: dict[str, Any], plugged_in: Mapping[str, type]) -> SampledModel:
    OPERATIONS.entries.update(plugged_in)
    return SampledModel(Architecture.from_dict(record))
