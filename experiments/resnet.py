"""A ResNet of torchvision's basic blocks, as wide as a number of FLOPs allows."""

import bisect
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchvision.models.resnet import BasicBlock

import nago

FORMS = {f"{blocks} a stage, from 1/{stride}": (blocks, stride) for blocks in (1, 2) for stride in (2, 4)}
"""The blocks in each of three stages, and by how much the stem shrinks the image."""


def resnet(blocks: int, stride: int, width: int, channels: int, classes: int) -> nn.Sequential:
    layers = [nn.Conv2d(channels, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    if stride == 4:
        layers.append(nn.MaxPool2d(3, 2, 1))
    layers += [BasicBlock(width, width) for _ in range(blocks)]
    for inputs in width, 2 * width:
        shortcut = nn.Sequential(nn.Conv2d(inputs, 2 * inputs, 1, 2, bias=False), nn.BatchNorm2d(2 * inputs))
        layers.append(BasicBlock(inputs, 2 * inputs, 2, shortcut))
        layers += [BasicBlock(2 * inputs, 2 * inputs) for _ in range(blocks - 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, classes))


def widest_resnet(form: str, flops: float, shape: Mapping[str, Any]) -> nn.Sequential:
    """With weights from torch's generator. `shape` is that of the data."""
    channels, side = shape["channels"], shape["image_size"]

    def build(width: int) -> nn.Sequential:
        model = resnet(*FORMS[form], width, channels, shape["classes"])
        model.input_shape = channels, side, side
        return model

    return build(bisect.bisect_right(range(1, 257), flops, key=lambda width: nago.count_costs(build(width)).flops))
