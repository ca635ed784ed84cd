"""The classifiers of torchvision and timm, untrained, with their first layers fitted to a data set's images."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from nago.core import sizes
from nago.core.errors import ConfigError, message_of
from nago.core.sizes import Shape
from nago.data.dataset import SMALL_IMAGE

_DEEPEST_STEM = 3
_PATCHES_ACROSS = 8
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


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


def torchvision_model(name: str, shape: Shape, classes: int) -> nn.Module:
    return _first_that_runs(name, [partial(_torchvision_model, name, shape, classes)], shape)


def timm_model(name: str, shape: Shape, classes: int) -> nn.Module:
    return _first_that_runs(f"timm/{name}", _timm_builders(name, shape, classes), shape)


def _first_that_runs(name: str, builders: list[Callable[[], nn.Module]], shape: Shape) -> nn.Module:
    """The model, built in the first way that runs in training on images of `shape`."""
    for build in builders:
        try:
            model = build()
            _try_forward(model, shape)
            return model
        except MemoryError:
            raise
        except Exception as error:  # The libraries refuse a size or a keyword with many kinds.
            failure = error
    raise ConfigError(
        f"The baseline {name} cannot be trained on images of {shape[1]}x{shape[2]} px. Choose another baseline, or an "
        f"image_size nearer to what it was made for. {type(failure).__name__}: {message_of(failure)[:300]}"
    ) from failure


def _try_forward(model: nn.Module, shape: Shape) -> None:
    """Run two images in training mode, and leave the model's statistics and torch's generator as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.random.fork_rng([]), torch.no_grad():
        model.train()(torch.randn(2, *shape))
        for buffer, before in buffers:
            buffer.copy_(before)


def _is_small(shape: Shape) -> bool:
    return max(shape[1:]) <= SMALL_IMAGE


def _small_patch(shape: Shape) -> int:
    return max(1, round(shape[1] / _PATCHES_ACROSS))


def _torchvision_model(name: str, shape: Shape, classes: int) -> nn.Module:
    from torchvision import models

    options = {"aux_logits": False, "init_weights": True} if name in _WITH_AUXILIARY_HEADS else {}
    model: nn.Module = models.get_model(name, weights=None, num_classes=classes, **options)
    first = first_convolution(model)
    resize_filters(first, shape[0], first.kernel_size)
    if isinstance(model, models.VisionTransformer):
        _resize_transformer(model, shape)
    elif _is_small(shape):
        refine_stem(model)
    return model


def _resize_transformer(model: Any, shape: Shape) -> None:
    """Set the image and patch size of torchvision's ViT, whose builders fix the patch."""
    patch = _small_patch(shape) if _is_small(shape) else model.patch_size
    resize_filters(model.conv_proj, shape[0], (patch, patch))
    model.conv_proj.stride = (patch, patch)
    model.patch_size = patch
    model.image_size = shape[1]
    model.seq_length = (shape[1] // patch) ** 2 + 1
    model.encoder.pos_embedding = nn.Parameter(0.02 * torch.randn(1, model.seq_length, model.hidden_dim))


def _timm_builders(name: str, shape: Shape, classes: int) -> list[Callable[[], nn.Module]]:
    """Ways to build one of timm's models, the most suitable first. Constructors differ in the keywords they take."""
    import timm

    def build(refined: bool, **options: Any) -> nn.Module:
        model: nn.Module = timm.create_model(name, pretrained=False, in_chans=shape[0], num_classes=classes, **options)
        if refined:
            refine_stem(model)
        return model

    side = sizes.of_shape(shape)
    if not _is_small(shape):
        return [partial(build, False, img_size=side), partial(build, False)]
    patched = partial(build, False, img_size=side, patch_size=_small_patch(shape))
    if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        # Hierarchical transformers halve their map three times, and so may need the finest patch.
        finest = partial(build, False, img_size=side, patch_size=1)
        return [patched, finest, partial(build, True, img_size=side), partial(build, False, img_size=side)]
    return [partial(build, True), patched]
