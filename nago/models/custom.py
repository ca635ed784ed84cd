"""A module of the user's own as the model to train."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nago.core.errors import ConfigError, show
from nago.core.sizes import Shape
from nago.models.modules import outputs_of, try_step, working_copy
from nago.models.network import Network, create_model
from nago.models.pretrained import TimmModule
from nago.models.spec import ModelSpec
from nago.settings import Recipe


def _layers(model: nn.Module) -> list[str]:
    shapes = [f"{name} {tuple(x.shape)}" for name, x in model.state_dict().items() if isinstance(x, Tensor)]
    return [*(f"{type(module).__name__}({module.extra_repr()})" for module in model.modules()), *shapes]


class CustomModule(ModelSpec):
    """It is trained in place. It has an `architecture` if it is an unchanged network of ours."""

    module: nn.Module

    def __init__(self, module: object) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"arch must be an Architecture, its file or an nn.Module, but is {show(module)}.")
        super().__init__(type(module).__name__)
        self.module = module
        if isinstance(module, Network):
            with torch.random.fork_rng([]):
                if _layers(module) == _layers(create_model(module.arch, aux=module.aux is not None, pretrained=False)):
                    self.architecture = module.arch
                    self.image_size = module.arch.image_size

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return self.module

    @property
    def record(self) -> str:
        frozen = [name for name, weight in self.module.named_parameters() if not weight.requires_grad]
        return f"{self} {hashlib.sha256(repr((_layers(self.module), frozen)).encode()).hexdigest()[:12]}"

    def library(self, shape: Shape) -> Mapping[str, Any] | None:
        """A module that the user has changed in more than its number of outputs has none."""
        config = getattr(self.module, "pretrained_cfg", None)
        if not isinstance(config, dict) or "architecture" not in config:
            return None
        with working_copy(self.module, shape, "run") as own, torch.no_grad():
            expected = outputs_of(own(inputs := torch.randn(2, *shape)))[0]
            for size in {}, {"img_size": list(shape[1:])}:
                arguments = {"architecture": config["architecture"], "num_classes": expected.shape[1], **size}
                with contextlib.suppress(Exception):  # It is another network, and timm says so in many ways.
                    rebuilt = TimmModule(self.name, arguments).restored(own.state_dict(), shape, 0, fused=False)
                    if torch.allclose(
                        rebuilt.eval()(inputs), expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max())
                    ):
                        return arguments
        return None

    def check_recipe(self, recipe: Recipe, shape: Shape) -> None:
        if recipe.aux_weight and len(try_step(self.module, shape, torch.contiguous_format)) < 2:
            raise ConfigError(f"aux_weight needs a second set of logits in training, which {self} does not give.")
        if recipe.drop_path and not hasattr(self.module, "set_drop_path"):
            raise ConfigError(f"drop_path needs a method set_drop_path(rate), which {self} lacks. Leave it out.")

    def restored(self, state: Mapping[str, Tensor], shape: Shape, outputs: int, fused: bool) -> nn.Module:
        self.module.load_state_dict(self.module.state_dict() | dict(state))
        self.module.zero_grad()
        return (
            self.module if isinstance(self.module, Network) else self.module.to(memory_format=torch.contiguous_format)
        )
