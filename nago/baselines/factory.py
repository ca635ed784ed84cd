"""A baseline's name becomes an nn.Module."""

from typing import TYPE_CHECKING

from nago.baselines.names import INCEPTION_TIME, RESNET_DEPTHS, SPEEDRUN, find_baseline
from nago.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor, nn


def create_baseline(
    name: str, shape: tuple[int, ...], classes: int, images: "Tensor | None" = None, compile: bool = False
) -> "nn.Module":
    """The baseline `name` for inputs of `shape` (channels, height, width), with new weights from torch's generator.

    For signals, `shape` is (channels, length).
    `speedrun` computes its whitening layer from `images`, which are normalised NCHW training images. Leave them out
    only if weights will be loaded. `compile` compiles the fused steps of `speedrun` and of CIFAR's ResNets.
    Neither changes the module's structure. A model that cannot run at this size is a ConfigError.
    """
    from nago.baselines.inception_time import InceptionTime
    from nago.baselines.libraries import library_model
    from nago.baselines.resnet import CifarResNet
    from nago.baselines.speedrun import SignalSpeedrun, Speedrun

    name = find_baseline(name)
    if len(shape) == 2:
        if name not in (SPEEDRUN, INCEPTION_TIME):
            raise ConfigError(f"The baseline {name} takes images. For signals, use {INCEPTION_TIME} or {SPEEDRUN}.")
        return SignalSpeedrun(shape, classes, compile) if name == SPEEDRUN else InceptionTime(shape, classes)
    if name == INCEPTION_TIME:
        raise ConfigError(f"The baseline {name} takes signals. For images, use {SPEEDRUN} or a ResNet.")
    if name == SPEEDRUN:
        return Speedrun(shape, classes, images, compile)
    if name in RESNET_DEPTHS:
        return CifarResNet(RESNET_DEPTHS[name], shape, classes, compile)
    return library_model(name, shape, classes)
