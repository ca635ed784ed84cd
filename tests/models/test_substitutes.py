"""timm's networks on the native kernels give PyTorch's results and gradients."""

import copy
from pathlib import Path

import pytest
import timm
import torch
from helpers import image_folder, saved_weights
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn

import nago
from nago.models.kernels import native
from nago.models.kernels.substitutes import Substitutes

pytestmark = pytest.mark.compiler


def outcome(model, x, kernels=None):
    """The output, the gradients and the statistics after one pass; and the names of the steps in its graph."""
    model = copy.deepcopy(model).to(x.dtype).train()
    x = x.clone(memory_format=torch.channels_last).requires_grad_()
    if kernels:
        with Substitutes(model, kernels):
            y = model(x)
    else:
        y = model(x)
    steps, waiting = set(), [y.grad_fn]
    while waiting:
        steps.add(step := waiting.pop())
        waiting += [before for before, _ in step.next_functions if before and before not in steps]
    y.backward(torch.linspace(-1, 2, y.numel(), dtype=x.dtype).cos().view(y.shape))
    found = [y, x.grad, *(weight.grad for weight in model.parameters()), *model.buffers()]
    return [one.detach().double() for one in found], {step.name() for step in steps}


def assert_agrees(model, x, step, tolerance=1e-4):
    found, steps = outcome(model, x, native.load())
    assert step in steps
    for ours, exact in zip(found, outcome(model, x.double())[0], strict=True):
        assert (ours - exact).abs().max() <= tolerance * max(1, exact.abs().max())


@given(*(st.integers(1, most) for most in (6, 20, 9, 9, 7, 3)), st.booleans(), st.booleans())
def test_a_depthwise_convolution_of_any_shape(images, channels, height, width, kernel, stride, is_padded, bias):
    margin = kernel // 2 if is_padded else 0
    layer = nn.Conv2d(channels + 1, channels + 1, kernel, stride, margin, groups=channels + 1, bias=bias)
    x = torch.randn(images, channels + 1, max(height, kernel), max(width, kernel))
    assert_agrees(layer, x, "_DepthwiseBackward")


@pytest.mark.parametrize("activation", native.ACTIVATIONS)
@pytest.mark.parametrize("shape", [(3, 5, 7, 4), (2, 300, 3, 3), (4, 16, 40, 40)])
def test_a_batch_norm_with_its_activation(activation, shape):
    layer = BatchNormAct2d(shape[1], act_layer=activation)
    nn.init.uniform_(layer.weight, 1, 4)
    assert_agrees(layer, 3 + torch.randn(shape), "_NormalizedBackward")


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet", "mobilenetv3_small_050"])
def test_a_whole_network(name):
    assert_agrees(timm.create_model(name, num_classes=5), torch.randn(8, 3, 64, 64), "_NormalizedBackward", 2e-2)


def test_layers_that_the_kernels_lack_stay_pytorchs():
    layers = (
        BatchNormAct2d(4, act_layer=nn.GELU),
        nn.Conv2d(4, 4, 3, dilation=2, groups=4),
        nn.Conv2d(4, 8, 3, groups=4),
    )
    assert_agrees(nn.Sequential(*layers), torch.randn(2, 4, 9, 9), "ConvolutionBackward0")


@pytest.mark.parametrize("compile", [True, False])
def test_fine_tuning_takes_the_kernels_if_it_compiles(compile):
    steps = set()

    def loss(logits, targets):
        waiting = [logits.grad_fn]
        while waiting:
            steps.add(step := waiting.pop())
            waiting += [before for before, _ in step.next_functions if before and before not in steps]
        return nn.functional.cross_entropy(logits, targets)

    settings = {"epochs": 1, "image_size": 32, "device": "cpu", "loss": loss, "compile": compile}
    nago.fit(saved_weights("test_efficientnet"), image_folder(Path("colours")), **settings)
    assert ("_DepthwiseBackward" in {step.name() for step in steps}) == compile
