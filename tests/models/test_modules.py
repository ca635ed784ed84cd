"""Any module is counted, timed and exported, and our own serve as backbones."""

import copy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TINY, VARIED, assert_same_weights
from properties import images_for
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

import nago

USES = [nago.count_costs, nago.measure_latency, lambda model, **shape: nago.export(model, "m.onnx", **shape)]


def small():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(120, 3)
    return nn.Sequential(*layers)


def test_a_module_costs_what_follows_from_its_layers():
    costs = nago.count_costs(small(), shape=(2, 5, 6))
    assert costs.params == 72 + 8 + 363
    assert costs.flops == 2 * (72 * 30 + 360)
    assert costs.memory * 2**18 == pytest.approx(60 + 120 + 120, abs=8)  # The input, and the maps around BatchNorm.
    assert costs.peak_memory * 2**18 == pytest.approx(60 + 120 + 120, abs=8)


def test_a_module_is_exported_for_any_batch():
    model = small()
    model.input_shape = (2, 5, 6)
    images = torch.randn(5, 2, 5, 6)
    [logits] = onnxruntime.InferenceSession(nago.export(model, "m.onnx")).run(["logits"], {"images": images.numpy()})
    np.testing.assert_allclose(logits, model.eval()(images).detach(), atol=1e-5)


def test_an_export_in_which_a_branch_became_a_constant_is_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x.flatten(1) if x.sum() > 0 else -x.flatten(1)

    class Careful(nn.Module):
        def forward(self, x):
            assert x.shape[1] == 2
            return x.flatten(1)

    nago.export(nago.create_model(VARIED.sample(image_size=8)), "m.onnx")
    nago.export(nn.Sequential(nn.InstanceNorm2d(2), nn.GroupNorm(1, 2), small()), "m.onnx", shape=(2, 5, 6))
    nago.export(Careful(), "m.onnx", shape=(2, 5, 6))
    with pytest.raises(nago.ConfigError, match=r"test_modules\.py reads a tensor as a Python value"):
        nago.export(Branching(), "wrong.onnx", shape=(2, 5, 6))
    assert not Path("wrong.onnx").exists()


@pytest.mark.parametrize("use", USES)
def test_a_module_and_the_random_state_are_left_as_they_were(use):
    model = small().double()
    model[2].eval()
    before = copy.deepcopy(model)
    state = torch.get_rng_state()
    use(model, shape=(2, 5, 6))
    assert_same_weights(model, before)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("use", USES)
def test_a_missing_or_wrong_shape_is_named(use):
    with pytest.raises(nago.ConfigError, match=r"Give shape=\(channels"):
        use(small())
    with pytest.raises(nago.ConfigError, match=r"shape \(3, 5, 6\).*channels"):
        use(small(), shape=(3, 5, 6))


def test_a_network_is_measured_as_it_is():
    arch = VARIED.sample(2, image_size=16)
    model = nago.create_model(arch, aux=True, drop_path=0.2, low_memory=True)
    counted = nago.count_costs(arch)
    measured = nago.count_costs(model)
    assert (measured.params, measured.flops) == (counted.params, counted.flops)
    assert measured.memory == pytest.approx(counted.memory, rel=0.05)
    model.classifier[1] = nn.Linear(arch.head_width, 3)
    assert nago.count_costs(model).params == counted.params - 7 * (arch.head_width + 1)
    assert nago.count_costs(model, shape=(3, 32, 32)).flops > 3.9 * counted.flops
    with pytest.raises(nago.ConfigError, match="architecture takes"):
        nago.count_costs(arch, shape=(3, 32, 32))


@pytest.mark.parametrize("training", [False, True])
def test_feature_maps_are_the_outputs_of_the_stages_on_either_path(training):
    arch = TINY.sample(0, image_size=12)
    images = images_for(arch, 4)
    plain = nago.create_model(arch, tuned=False).train(training)
    tuned = nago.create_model(arch, low_memory=True).train(training)
    tuned.load_state_dict(plain.state_dict())
    seen = {}
    for node in arch.nodes:
        plain.nodes[str(node.id)].register_forward_hook(lambda _, __, x, at=node.stage: seen.update({at: x}))
    plain.head.register_forward_hook(lambda _, __, x: seen.update(head=x))
    plain(images)
    maps = tuned.feature_maps(images)
    assert [x.shape[1:] for x in maps] == [(width, 12 >> stage, 12 >> stage) for stage, width in enumerate(arch.widths)]
    torch.testing.assert_close([*maps, tuned.forward_features(images)], list(seen.values()), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*nodes obtained by tracing")
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("merge", ["sum", "concat", "attention"])
def test_torch_fx_and_torchvision_trace_every_merge(merge, tuned):
    generator = nago.Generator("complete:n=3", None, "ba:n=3,m=2", 9000, top_merge=merge, bottom_merge=merge)
    arch = generator.sample(0, image_size=8)
    assert {"mean", merge} <= {node.merge for node in arch.nodes if len(node.inputs) > 1}
    model = nago.create_model(arch, tuned, aux=True, drop_path=0.2, low_memory=True).eval()
    images = images_for(arch, 3)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(images), model(images))
    assert all("head.3" in names for names in get_graph_node_names(model))
    extractor = create_feature_extractor(model.eval(), {"head": "last", f"nodes.{arch.output}": "stage"})
    expected = {"stage": model.eval().feature_maps(images)[-1], "last": model.forward_features(images)}
    torch.testing.assert_close(dict(extractor.eval()(images)), expected)
    assert not torch.equal(extractor.train()(images)["last"], extractor(images)["last"])  # DropPath still acts.
