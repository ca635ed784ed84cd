"""A whole network of timm's: pretrained, as the model to fine-tune, or one that a user has built."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nago.architecture.trunk import Weights
from nago.core import sizes
from nago.core.errors import ConfigError, need, show
from nago.core.sizes import Shape
from nago.data.dataset import DataInfo
from nago.models.spec import ModelSpec
from nago.models.weights import network, pretrained_network
from nago.settings.recipe import FINETUNE

if TYPE_CHECKING:
    from torch import nn

PRETRAINED = "pretrained "
"""What comes before the name in a run's record of its model."""


def _with_probe_head(model: Any) -> "nn.Module":
    from nago.models.heads import with_probe_head

    return with_probe_head(model, model.get_classifier())


class PretrainedModel(ModelSpec):
    """Its stem is never altered. That of a stored run has the run's size."""

    pretrained: Weights

    def __init__(self, weights: Weights, stored_size: sizes.Size | None = None) -> None:
        super().__init__(weights.name)
        self.pretrained = weights
        self.image_size = stored_size or sizes.of_shape(tuple(weights.config["input_size"]))
        self.initial_weights = f"the pretrained {weights}, with a linear probe as the head"

    @property
    def record(self) -> str:
        return f"{PRETRAINED}{self.pretrained.architecture} {self.pretrained.sha256[:16]}"

    def recipe_defaults(self, info: DataInfo) -> Mapping[str, Any]:
        return {**super().recipe_defaults(info), "recipe": FINETUNE, "learning_rate": self.pretrained.learning_rate}

    def build(self, shape: Shape, outputs: int) -> "nn.Module":
        return _with_probe_head(network(self.pretrained, shape, outputs))

    def initialise(self, module: "nn.Module", shape: Shape, outputs: int) -> None:
        state = _with_probe_head(pretrained_network(self.pretrained, shape, outputs)).state_dict()
        module.load_state_dict(state)


class TimmModule(ModelSpec):
    """What `timm.create_model` builds from these `arguments`. `name` is the record of the user's module."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__(name)
        self.arguments = arguments

    def build(self, shape: Shape, outputs: int) -> "nn.Module":
        need("timm", "A model of timm's", extra="pretrained")
        import timm

        options = {key: self.arguments[key] for key in ("num_classes", "img_size") if key in self.arguments}
        if (name := self.arguments["architecture"]) not in timm.list_models():
            raise ConfigError(f"timm {timm.__version__} has no architecture {show(name)}. Upgrade it.")
        return timm.create_model(name, in_chans=shape[0], **options)
