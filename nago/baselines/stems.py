"""Fit the first layers of a network that was made for ImageNet to other images, in place."""

import math

import torch
from torch import nn

_DEEPEST_STEM = 3


def first_convolution(model: nn.Module) -> nn.Conv2d:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            return module
    raise ValueError("The model has no convolution.")


def resize_filters(layer: nn.Conv2d, channels: int, kernel: tuple[int, ...]) -> None:
    """Give `layer` new filters of another shape, which keep the variance of its output."""
    if (channels, kernel) == (layer.in_channels, layer.kernel_size):
        return
    weight = torch.randn(layer.out_channels, channels // layer.groups, *kernel)
    std = layer.weight.detach().std() * math.sqrt(layer.weight.numel() / weight.numel())
    layer.weight = nn.Parameter(weight * std)
    layer.in_channels = channels
    layer.kernel_size = kernel


def refine_stem(model: nn.Module) -> None:
    """Keep the resolution of small images: a first convolution of stride 1 and at most 3x3, and no max-pool after it.

    Max-pools whose windows do not overlap round up, so that a map of 1 px passes them.
    """
    first = first_convolution(model)
    if max(first.stride) > 1:
        first.stride = (1, 1)
        if max(first.kernel_size) > 3:
            resize_filters(first, first.in_channels, (3, 3))
            pads_itself = type(first).__name__.endswith("Same") or getattr(first, "same_pad", False)
            first.padding = (0, 0) if pads_itself else (1, 1)
        _remove_stem_pool(model)
    for module in model.modules():
        if isinstance(module, nn.MaxPool2d) and module.kernel_size == module.stride:
            module.ceil_mode = True


def _remove_stem_pool(model: nn.Module) -> None:
    convolutions = 0
    for name, module in model.named_modules():
        if isinstance(module, nn.MaxPool2d):
            model.set_submodule(name, nn.Identity())
            return
        if isinstance(module, nn.Conv2d):
            convolutions += 1
            if convolutions > _DEEPEST_STEM or max(module.stride) > 1:
                return
