"""A pretrained network up to one cut, with a linear layer on its pooled maps: tuned whole, or as a probe."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nago.architecture.trunk import Trunk, Weights
from nago.core import sizes
from nago.core.errors import ConfigError
from nago.core.sizes import Shape
from nago.data.dataset import DataInfo
from nago.models.spec import ModelSpec
from nago.settings.recipe import FINETUNE

if TYPE_CHECKING:
    from torch import nn

CUT, PROBE = "cut ", "probe "
"""What comes first in a run's record of its model."""
PROBE_EPOCHS = 4
_PROBE_RATE = 1e-3


class CutModel(ModelSpec):
    """If it `is_frozen`, only the linear layer learns, from the trunk's cached maps."""

    pretrained: Weights
    cut: Trunk

    def __init__(self, cut: Trunk, is_frozen: bool) -> None:
        super().__init__(f"a linear probe on {cut}" if is_frozen else f"{cut}, tuned")
        self.cut = cut
        self.pretrained = cut.weights
        self.image_size = cut.image_size
        self.trunk = cut if is_frozen else None
        self.initial_weights = f"the pretrained {cut.weights}, with a linear probe as the head"

    @property
    def record(self) -> str:
        weights = self.pretrained
        return f"{PROBE if self.trunk else CUT}{weights.architecture} {weights.sha256[:16]} {self.cut.cut}"

    def recipe_defaults(self, info: DataInfo) -> Mapping[str, Any]:
        defaults = {**super().recipe_defaults(info), "recipe": FINETUNE}
        if self.trunk:
            return defaults | {"epochs": PROBE_EPOCHS, "learning_rate": _PROBE_RATE, "augment": "none"}
        return defaults | {"learning_rate": self.pretrained.learning_rate}

    def size_for(self, dataset: object) -> sizes.Size:
        return self.cut.image_size

    def check(self, info: DataInfo, dataset: str) -> None:
        if info.input_shape != self.cut.input_shape:
            raise ConfigError(
                f"The network takes inputs of {self.cut.input_shape}, not {info.input_shape}. Leave image_size out, "
                "and give data with as many channels."
            )

    def build(self, shape: Shape, outputs: int) -> "nn.Module":
        from nago.models.trunk import PooledTrunk, create_trunk

        trunk = create_trunk(self.cut, is_pretrained=False)
        return PooledTrunk(trunk if self.trunk else trunk.requires_grad_().train(), self.cut, outputs)

    def initialise(self, module: "nn.Module", shape: Shape, outputs: int) -> None:
        from nago.models.trunk import create_trunk

        module.get_submodule("trunk").load_state_dict(create_trunk(self.cut, is_pretrained=True).state_dict())
