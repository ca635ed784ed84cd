"""The space hnag-plus, and the layers that it adds."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import scipy.fft
import torch
from agreement import distances, step
from helpers import ROOT, TINY, create_baseline
from properties import cost_errors, images_for
from sklearn.datasets import load_sample_image
from torch import nn
from torch.nn import functional as F
from torchvision.ops import SqueezeExcitation

import nago
from nago.architecture.modules import CosineFilters, SqueezeExcite
from nago.models import blocks

EVERY_OPERATION = "conv3x3,conv7x7,dilated3x3,max3x3,double3x3,inverted3x3,excited3x3,depthwise3x3"
RICH = nago.PlusGenerator("ws:n=5,k=2,p=0.5", 1e5, ops=EVERY_OPERATION, residual=True)
SMOOTH = replace(RICH, downsample="blur", activation="silu")
SMALL = {"space": "hnag-plus-small", "max_params": 2e4, "train_size": 200, "val_size": 50, "device": "cpu"}


def drawn(seed):
    rng = np.random.default_rng(seed)
    space = nago.SearchSpace.named("hnag-plus", max_params=6e4, ranges={"bottom_n": "1..5"})
    size = int(rng.choice([1, 2, 5, 8, 17, 28, 32, 70]))
    return space.generator(space.sample(rng)).sample(seed, size, int(rng.integers(1, 5)), 3)


def convolutions(model):
    found = [module for module in model.modules() if isinstance(module, nn.Conv2d) and module.weight.requires_grad]
    return [tuple(module.weight.shape) for module in found]


def test_speedrun_is_a_point_of_the_space():
    ours = nago.create_model(nago.PlusGenerator(max_params=2.12e5).sample())
    theirs = create_baseline("speedrun", (3, 32, 32), 10)
    assert convolutions(ours) == convolutions(theirs)
    assert nago.count_costs(ours.arch).flops == nago.count_costs(theirs).flops


def test_a_search_starts_from_the_given_configs_and_then_from_speedrun_and_a_resnet():
    def run(trials):
        settings = {"start_from": "bottom_n=3", "trials": trials, "output": "s", "method": "random"}
        return nago.search(space="hnag-plus-small", dataset="cifar10", task=lambda *_: 0.5, **settings)

    run(2)
    study = run(5)
    assert [trial.source for trial in study.trials] == ["given"] * 4 + ["random"]
    assert study.trials[0].config["bottom_n"] == 3
    speedrun, resnet = study.architecture(1), study.architecture(2)
    assert (len(speedrun.operations), speedrun.stem, speedrun.downsample, speedrun.head) == (3, "whiten", "max", "max")
    assert {(node.op, node.residual, len(node.inputs)) for node in resnet.operations} == {("double3x3", True, 1)}
    assert [resnet.frame.stage_size(stage) for stage in range(3)] == [32, 16, 8]


def test_pins_hold_in_the_starts_too():
    pins = {"op": "inverted3x3", "head": "wide", "bottom_k": 4}
    study = nago.search(space="hnag-plus-small", dataset="digits", task=lambda *_: 0.5, pins=pins, trials=3)
    assert all(trial.config.items() >= pins.items() for trial in study.trials)
    assert {node.op for node in study.architecture(0).operations} == {"inverted3x3"}


def test_every_key_changes_the_network():
    space = nago.SearchSpace.named("hnag-plus", max_params=2e5)
    config = {"bottom_n": 6, "bottom_k": 2, "bottom_p": 0.1, "op": "conv3x3", "residual": False, "stages": 3}
    config |= {"widening": 3.0, "stem": "whiten", "stem_halvings": 1, "downsample": "max", "head": "max"}
    others = {"bottom_n": 2, "bottom_k": 4, "bottom_p": 0.9, "op": "sep_conv7x7", "residual": True, "stages": 2}
    others |= {"widening": 1.0, "stem": "conv", "stem_halvings": 0, "downsample": "stride", "head": "average"}
    config["activation"], others["activation"] = "relu", "silu"
    assert others.keys() == space.keys.keys()
    archs = [space.generator(config | change).sample() for change in [{}, *({k: v} for k, v in others.items())]]
    assert len(set(archs)) == len(archs)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top": "ws"}, "top has no effect"),
        ({"separable": 1}, "separable needs ops"),
        ({"downsample": "pool"}, "Choose from: max, blur, stride"),
        ({"stages": 2, "channel_ratios": "1,2,3"}, "stages is 2"),
        ({"pins": {"top_n": 3}}, "Unknown key"),
        ({"pins": {"stages": 0}}, "stages must be"),
    ],
)
def test_settings_that_do_not_suit_it_are_refused(settings, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.plan_search(space="hnag-plus", **settings)


@pytest.mark.parametrize("seed", range(16))
def test_any_sample_keeps_its_limits_and_costs_what_was_counted(seed):
    arch = drawn(seed)
    assert all(width % 8 == 0 for width in (*arch.widths, arch.head_width))
    assert sum(weight.numel() for weight in nago.create_model(arch).parameters()) == arch.params <= 6e4
    errors = cost_errors(arch)
    assert errors["flops"] < 0.01
    assert errors["memory"] < 0.05 or arch.image_size < 17  # In tiny maps, the statistics of BatchNorm count.
    arch.save("arch.json")
    assert nago.Architecture.load("arch.json") == arch


@pytest.mark.parametrize("seed", range(6))
def test_fused_and_low_memory_steps_equal_the_plain_one(seed):
    arch = RICH.sample(seed, image_size=18) if seed % 2 else drawn(seed)
    options = {"aux": seed % 3 == 1, "drop_path": 0.3 * (seed % 3 > 0)}
    plain = step(arch, torch.float64, tuned=False, **options)
    for low_memory in False, True:
        assert max(distances(step(arch, torch.float64, low_memory=low_memory, **options), plain).values()) < 1e-8


@pytest.mark.compiler
@pytest.mark.parametrize("generator", [RICH, SMOOTH])
def test_the_new_layers_train_on_the_native_kernels(generator):
    arch = generator.sample(1, image_size=18)
    model = nago.create_model(arch, compile=True)
    assert model.is_compiled()
    assert isinstance(model.execution(images_for(arch)), blocks.Fused)
    found = distances(step(arch, torch.float32, compile=True), step(arch, torch.float64, tuned=False))
    assert max(found["logits"], found["statistics"]) < 1e-3
    assert found["gradients"] < 0.02


def test_silu_takes_the_place_of_every_relu_and_is_stored():
    arch = SMOOTH.sample(1, image_size=18)
    kinds = [type(module) for module in nago.create_model(arch).modules()]
    plain = [type(module) for module in nago.create_model(replace(arch, activation="relu")).modules()]
    assert kinds == [nn.SiLU if kind is nn.ReLU else kind for kind in plain] != plain
    papers = replace(TINY.sample(), activation="silu")
    assert nago.Architecture.from_dict(papers.to_dict()) == papers != TINY.sample()


@pytest.mark.parametrize("tuned", [False, True])
def test_a_residual_node_whose_operation_gives_zero_passes_its_input_on(tuned):
    arch = nago.PlusGenerator("chain:n=3", 1e4, [1], residual=True).sample(image_size=8)
    model, images = nago.create_model(arch, tuned), images_for(arch)
    for node in model.nodes.values():
        nn.init.zeros_(node.body[-1].weight)
    torch.testing.assert_close(model.feature_maps(images)[0], model.stem(images))


def test_the_whitening_filters_are_the_cosine_transform_and_decorrelate_a_photograph():
    patch = torch.randn(1, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    layer = CosineFilters(3, 12, (2, 2), 1)
    transform = torch.from_numpy(scipy.fft.dctn(patch.numpy(), norm="ortho")).flatten()
    torch.testing.assert_close(layer(patch).flatten().sort()[0], torch.cat([transform, -transform]).sort()[0])

    def correlation(maps):
        return (maps.flatten(1).corrcoef() - torch.eye(12)).abs().mean()

    photograph = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None].float()
    assert correlation(layer(photograph)[0, :12]) < 0.1 < 0.7 < correlation(F.unfold(photograph, 2)[0])


@pytest.mark.parametrize(("head", "pooled"), [("max", 2), ("average", 3), ("both", 1.75)])
def test_heads_pool_as_their_names_say(head, pooled):
    model = nago.create_model(nago.PlusGenerator(max_params=1e4, head=head).sample())
    assert model.pooled(torch.tensor([[[[0.0, 1], [3, 8]]]])).item() == pooled


def test_squeeze_and_excite_equals_torchvisions():
    ours, theirs = SqueezeExcite(16, 8), SqueezeExcitation(16, 8)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    x = torch.randn(2, 16, 5, 5)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("generator", [RICH, SMOOTH])
def test_a_sample_is_exported_traced_drawn_and_edited(generator):
    arch = generator.sample(1, image_size=18)
    model, images = nago.create_model(arch).eval(), images_for(arch, 3)
    session = onnxruntime.InferenceSession(nago.export(model, "model.onnx"))
    expected = model(images).detach()
    torch.testing.assert_close(
        torch.tensor(session.run(None, {"images": images.numpy()})[0]), expected, atol=1e-3, rtol=1e-3
    )
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(images), expected)
    assert "<svg" in arch._repr_svg_()
    for kind in "op", "merge", "add":
        edited = nago.apply_edits(arch, [edit for edit in nago.list_edits(arch) if edit.kind == kind][-1])
        assert (edited.stem, edited.activation) == ("whiten", generator.activation)
        assert all(width % 8 == 0 for width in edited.widths)
        assert nago.create_model(edited)(images).shape == (3, 10)


def test_an_architecture_of_version_1_has_the_papers_frame():
    old = ROOT / "tests" / "fixtures" / "version-1" / "architecture.json"
    arch = nago.Architecture.load(old)
    assert (arch.stem, arch.head, arch.activation, arch.to_dict()["version"]) == ("paper", "wide", "relu", 3)
    assert nago.Architecture.from_dict(arch.to_dict()) == arch


def test_a_stored_run_of_version_2_gives_the_logits_that_it_gave():
    folder = ROOT / "tests" / "fixtures" / "version-2" / "plus-run"
    images = torch.linspace(-2, 2, 64).view(1, 1, 8, 8)
    expected = json.loads((folder / "logits.json").read_text())
    assert nago.load_model(folder)(images)[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"image_size": 6}, "leave no pixel"), ({"head_width": 7}, "head_width is 7"), ({"stem": "paper"}, "stem_halv")],
)
def test_an_architecture_that_cannot_run_is_refused(change, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        replace(RICH.sample(), **change)


def test_a_search_its_refinement_and_its_final_training_learn():
    study = nago.search(
        **SMALL, max_epochs=2, trials=3, method="random", ranges={"learning_rate": "0.05..0.2"}, output="s"
    )
    refined = nago.refine("s", trials=2, pool=4, method="random", device="cpu")
    assert refined.best_architecture().stem != "paper"
    final = nago.fit(study.sample()[0], **study.training_settings(epochs=2, device="cpu"), output="final")
    assert final.test_accuracy > 0.8
    rate = json.loads((final.output / "run.json").read_text())["settings"]["learning_rate"]
    assert rate == study.best().config["learning_rate"]


def test_mf_bo_trains_its_unbeaten_starts_for_the_full_budget_first_also_after_a_resume():
    def task(config, budget, seed):
        is_start = config["widening"] in (3, 4) and config["op"] == "conv3x3"
        return 1 / config["widening"] if is_start else 0.9 if config["op"] == "double3x3" else 0.8

    settings = {"space": "hnag-plus-small", "dataset": "digits", "task": task, "method": "mf-bo", "budgets": [1, 2]}
    nago.search(trials=6, output="s", **settings)
    full = [trial for trial in nago.search(trials=11, output="s", **settings).trials if trial.budget == 2]
    assert [trial.parent for trial in full[:3]] == [2, 0, None]
