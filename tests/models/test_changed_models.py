"""Models that users have changed: the fused path gives the plain path's result, and export takes them as they are."""

import json
import warnings

import onnx
import onnxruntime
import pytest
import torch
from helpers import TINY, VARIED
from torch import nn
from torch.nn.utils import parametrizations, prune

import nago
from nago.models.blocks import Fused

ARCH = VARIED.sample(1, image_size=12)


def images(count=4):
    return torch.randn(count, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def each(kind, change):
    def apply(model):
        for module in [module for module in model.modules() if type(module) is kind]:
            change(module)

    return apply


def swap(kind, make):
    def change(layers):
        for index, layer in enumerate(layers):
            if type(layer) is kind:
                layers[index] = make(layer)

    return each(nn.Sequential, change)


def double_the_output(module):
    module.register_forward_hook(lambda _, inputs, output: 2 * output)


def strided_weight(norm):
    norm.weight = nn.Parameter(torch.rand(norm.num_features, 2)[:, 0])


CHANGES = {
    "no affine": swap(nn.BatchNorm2d, lambda norm: nn.BatchNorm2d(norm.num_features, affine=False)),
    "no statistics": swap(nn.BatchNorm2d, lambda norm: nn.BatchNorm2d(norm.num_features, track_running_stats=False)),
    "no bias": each(nn.BatchNorm2d, lambda norm: setattr(norm, "bias", None)),
    "strided weight": each(nn.BatchNorm2d, strided_weight),
    "group norm": swap(nn.BatchNorm2d, lambda norm: nn.GroupNorm(1, norm.num_features)),
    "silu": swap(nn.ReLU, lambda _: nn.SiLU()),
    "pruned": each(nn.Conv2d, lambda conv: prune.ln_structured(conv, "weight", 0.3, n=1, dim=0)),
    "weight norm": each(nn.Conv2d, parametrizations.weight_norm),
    "hook on relu": each(nn.ReLU, double_the_output),
    "hook on norm": each(nn.BatchNorm2d, double_the_output),
    "hook on node": lambda model: double_the_output(model.nodes[str(ARCH.aux_input)]),
    "hook on head": lambda model: double_the_output(model.head),
    "backward hook": each(nn.ReLU, lambda relu: relu.register_full_backward_hook(lambda _, a, b: (a[0] / 2,))),
    "patched forward": each(nn.ReLU, lambda relu: setattr(relu, "forward", torch.tanh)),
    "one layer as stem": lambda model: setattr(model, "stem", nn.Conv2d(3, ARCH.widths[0], 1)),
}


def step(change, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nago.create_model(ARCH, **options)
    model.classifier[0].p = 0
    change(model)
    logits = model(images().to(dtype))
    logits.square().sum().backward()
    return logits.detach(), torch.cat([weight.grad.flatten().double() for weight in model.parameters()])


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.compiler
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_trains_as_the_plain_one_does(name):
    logits, grads = step(CHANGES[name], compile=True)
    plain_logits, plain_grads = step(CHANGES[name], tuned=False)
    assert distance(logits, plain_logits) < 1e-4
    assert distance(grads, plain_grads) < 2e-2  # Rounding may tip a ReLU.


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_parts_of_another_type_give_the_plain_result(dtype):
    def change(model):
        for part in model.children():
            part.to(dtype, memory_format=torch.channels_last)

    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        logits, _ = step(change, dtype, compile=True)
        plain_logits, _ = step(change, dtype, tuned=False)
    assert distance(logits, plain_logits) < (0.05 if dtype == torch.bfloat16 else 1e-9)


def test_low_memory_repeats_the_dropout_that_a_user_added():
    change = swap(nn.ReLU, lambda _: nn.Dropout2d(0.3))
    torch.testing.assert_close(step(change, tuned=False, low_memory=True), step(change, tuned=False))


def test_an_unchanged_model_is_fused_until_a_hook_comes():
    model = nago.create_model(ARCH)
    with model.stem[0].register_forward_hook(lambda *_: None):
        assert not isinstance(model.execution(images()), Fused)
    assert isinstance(model.execution(images()), Fused)


def exported(model, **options):
    with warnings.catch_warnings(action="error"):
        session = onnxruntime.InferenceSession(nago.export(model, "m.onnx", **options))
    [logits] = session.run(["logits"], {"images": images(3).numpy()})
    notes = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    return torch.from_numpy(logits), notes


def test_a_swapped_head_is_exported_as_it_is(capfd):
    model = nago.create_model(TINY.sample(0, 12, classes=4)).eval()
    model.class_names = tuple("abcd")
    assert exported(model)[1]["class_names"] == list("abcd")
    model.classifier[1] = nn.Linear(model.arch.head_width, 3)
    logits, notes = exported(model)
    torch.testing.assert_close(logits, model(images(3)))
    assert notes["class_names"] == []
    dimensions = onnx.load("m.onnx").graph.output[0].type.tensor_type.shape.dim
    assert [size.dim_param or size.dim_value for size in dimensions] == ["batch", 3]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["no affine", "group norm", "pruned", "hook on head", "one layer as stem"])
def test_a_changed_model_is_exported_and_left_as_it_was(name):
    torch.manual_seed(0)
    model = nago.create_model(ARCH, aux=True, drop_path=0.2)
    CHANGES[name](model)
    logits, _ = exported(model.double())
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(logits.double(), model.eval()(images(3).double()), atol=1e-4, rtol=1e-4)
