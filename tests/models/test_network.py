import copy
from dataclasses import replace

import pytest
import torch
from agreement import distances, step
from helpers import TINY, VARIED
from properties import cost_errors, draw, faults, images_for
from speed import peak_mib
from torch import nn

import nago
from nago.models.blocks import drop_path_scales


@pytest.mark.parametrize(
    ("space", "seed"), [*(("hnag-full", seed) for seed in range(4)), *(("hnag-full-small", seed) for seed in range(24))]
)
def test_any_sample_builds_trains_and_costs_what_was_counted(space, seed):
    arch, limit = draw(seed, space)
    assert faults(arch, limit, compile=False) == []
    errors = cost_errors(arch)
    assert errors["flops"] < 0.01
    assert errors["memory"] < 0.05


@pytest.mark.parametrize("seed", range(4))
def test_peak_memory_is_near_what_inference_holds(seed):
    from speed import PeakMemory

    arch, _ = draw(seed, "hnag-full-small", largest=39)
    model = nago.create_model(arch, tuned=False).eval()
    with torch.no_grad(), PeakMemory() as memory:
        model(images_for(arch, 4))
    assert nago.count_costs(arch).peak_memory == pytest.approx(memory.peak / 4 / 2**20, rel=0.3)


@pytest.mark.parametrize("seed", range(10))
def test_tuned_and_low_memory_steps_equal_the_plain_one(seed):
    """In float64, where rounding cannot tip a ReLU and so move the gradient."""
    arch, _ = draw(seed, "hnag-full-small", largest=48)
    options = {"aux": seed % 2 == 1, "drop_path": 0.3 * (seed % 3 > 0)}
    plain = step(arch, torch.float64, tuned=False, **options)
    for low_memory in False, True:
        assert max(distances(step(arch, torch.float64, low_memory=low_memory, **options), plain).values()) < 1e-9


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiler)])
def test_tuned_steps_in_float32_differ_from_exact_ones_by_rounding(compile):
    found = []
    for seed in range(7):
        arch = (VARIED if seed % 2 else TINY).sample(seed, image_size=13 + seed)
        exact = step(arch, torch.float64, tuned=False, drop_path=0.2)
        found.append(distances(step(arch, torch.float32, compile=compile, drop_path=0.2), exact))
    assert max(max(row["logits"], row["statistics"]) for row in found) < 1e-4
    assert sorted(row["gradients"] for row in found)[-3] < 1e-4  # Rounding may tip a ReLU in a few.


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiler)])
def test_mixed_precision_gives_float32_logits_near_the_exact_ones(compile):
    arch = TINY.sample(image_size=12)
    exact = step(arch, torch.float32, tuned=False)
    with torch.autocast("cpu", torch.bfloat16):
        found = distances(step(arch, torch.float32, compile=compile), exact)
        assert nago.create_model(arch)(images_for(arch)).dtype == torch.float32
    assert 1e-4 < found["logits"] < 0.05
    assert found["gradients"] < 0.4


def test_in_bfloat16_the_stem_for_photographs_has_its_slow_gradients_in_float32():
    arch = replace(TINY, max_params=30_000).sample(image_size=48)
    exact = step(arch, torch.float32, tuned=False)
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu", torch.bfloat16):
        found = distances(step(arch, torch.float32), exact)
    gradients = [event for event in profile.events() if event.name == "aten::convolution_backward"]
    types = {(one.input_shapes[2][1] == 1, one.input_dtypes[1]) for one in gradients if one.input_shapes[1][1] > 3}
    assert types == {(True, "float"), (False, "c10::BFloat16")}  # By whether it is depthwise.
    assert found["logits"] < 0.05


def test_weights_load_across_paths_and_copies():
    arch = VARIED.sample()
    plain, tuned = nago.create_model(arch, tuned=False).eval(), nago.create_model(arch).eval()
    tuned.load_state_dict(plain.state_dict())
    torch.testing.assert_close(copy.deepcopy(tuned)(images_for(arch)), plain(images_for(arch)))


@pytest.mark.parametrize("size", [1, 8, 32, 64, 224, 256])
@pytest.mark.parametrize("generator", [TINY, nago.Generator("chain:n=1", max_params=3000)])
def test_the_tower_works_at_any_size_and_only_in_training(generator, size):
    arch = generator.sample(image_size=size, classes=2)
    model = nago.create_model(arch, aux=True)
    logits, tower = model(images_for(arch))
    (logits + tower).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert logits.shape == tower.shape == model.eval()(images_for(arch)).shape == (2, 2)


@pytest.mark.parametrize("tuned", [False, True])
def test_drop_path_acts_in_training_alone_and_leaves_shared_inputs_as_they_are(tuned):
    arch = nago.Generator("complete:n=5", max_params=5000).sample(image_size=8)
    model, images = nago.create_model(arch, tuned, drop_path=0.5), images_for(arch, 8)
    model.classifier[0].p = 0
    assert not torch.equal(model(images), model(images))
    model(images).sum().backward()  # Autograd refuses this if a saved tensor was changed.
    dropping = model.eval()(images)
    model.set_drop_path(0)
    assert torch.equal(model(images), dropping)
    with pytest.raises(nago.ConfigError, match="drop_path must be below 1"):
        nago.create_model(arch, tuned, drop_path=1)


@pytest.mark.parametrize("inputs", [2, 3, 6])
def test_drop_path_keeps_one_input_and_the_expectation(inputs):
    torch.manual_seed(0)
    scales = drop_path_scales(inputs, 100_000, torch.tensor(0.6))
    assert (scales > 0).any(0).all()
    assert scales.mean(1).tolist() == pytest.approx([1] * inputs, abs=0.02)


@pytest.mark.parametrize("merge", ["sum", "concat", "attention"])
def test_merges_follow_their_formulas(merge):
    arch = nago.Generator("complete:n=3", stage_ratios=[1], top_merge=merge, max_params=5000).sample()
    [node] = [node for node in arch.nodes if len(node.inputs) == 2]
    a, b = torch.randn(2, 3, arch.widths[0], 4, 4)
    gate, mask = torch.tensor(1.0).sigmoid(), torch.stack([(x - x.min()) / (x.max() - x.min()) for x in a])
    expected = {"sum": gate * (a + b), "concat": torch.cat([a, b], 1), "attention": (gate + mask) * gate * b}
    found = nago.create_model(arch, tuned=False).nodes[str(node.id)]([a, b])
    torch.testing.assert_close(found, expected[merge], atol=1e-3, rtol=1e-3)


def test_frozen_norms_stay_frozen_on_the_tuned_path():
    model = nago.create_model(TINY.sample())
    norms = [module.eval() for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    model(images_for(model.arch))
    assert all(not norm.running_mean.any() for norm in norms)


def test_low_memory_takes_under_half_the_plain_activations():
    arch = nago.Generator("ws:n=6,k=4,p=0.5", "er:n=2,p=0.5", "ws:n=5,k=4,p=0.5", max_params=1e5).sample()
    plain, low = (nago.create_model(arch, tuned, low_memory=tuned) for tuned in (False, True))
    assert peak_mib(low, images_for(arch, 4)) < 0.5 * peak_mib(plain, images_for(arch, 4))
