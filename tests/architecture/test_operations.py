"""Operations from plug-ins."""

import json
import os
import shutil
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import onnxruntime
import pytest
import torch
from agreement import distances, step
from helpers import ROOT, TINY, python, standardised
from properties import cost_errors, images_for
from torch import nn

import nago
from nago.architecture import plan
from nago.generators.plugins import check_loaded
from nago.models.spec import SampledModel
from nago.search_spaces.networks import GeneratedNetworks

EXAMPLE = ROOT / "examples" / "squeeze.py"


class Gated(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.value = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.gate = nn.Conv2d(inputs, outputs, 1)
        self.norm = nn.BatchNorm2d(outputs)
        self.dropout = nn.Dropout2d(0.2)
        nn.init.constant_(self.gate.weight, 0.125)

    def forward(self, x):
        return self.dropout(self.norm(self.value(x) * self.gate(x).sigmoid()))


def sample(ops, seed=0, max_params=20_000):
    levels = "ws:n=3,k=2,p=0.5", None, "ws:n=4,k=2,p=0.5"
    generator = nago.Generator(*levels, ops=ops, separable=0.5, bottom_merge="sum,concat", max_params=max_params)
    return generator.sample(seed, image_size=8, channels=1)


@pytest.fixture
def arch():
    nago.register_operation("gated")(Gated)
    nago.load_plugin(EXAMPLE)
    return sample("gated=1,squeeze=1,conv3x3=1")


def test_it_is_sampled_within_the_limit_and_costs_what_pytorch_measures(arch):
    assert {node.op for node in arch.operations} == {"gated", "squeeze", "conv3x3"}
    assert (
        0.85 * 20_000 < sum(weight.numel() for weight in nago.create_model(arch).parameters()) == arch.params <= 20_000
    )
    errors = cost_errors(arch)
    assert errors["flops"] == 0
    assert errors["memory"] < 0.03
    measured = nago.count_costs(nago.create_model(arch))
    assert nago.count_costs(arch).peak_memory == pytest.approx(measured.peak_memory, rel=0.3)


def test_the_order_of_registering_changes_no_network_and_probing_moves_no_random_state():
    found = []
    state = torch.get_rng_state()
    for names in ["a", "b"], ["b", "a"]:
        for name in names:
            plan.OPERATIONS.entries.pop(name, None)
            nago.register_operation(name)(Gated)
        found.append(sample(names))
    assert found[0] == found[1]
    assert torch.equal(torch.get_rng_state(), state)


def test_it_keeps_its_own_initial_weights(arch):
    gates = [module.gate.weight for module in nago.create_model(arch).modules() if isinstance(module, Gated)]
    assert torch.cat([weight.flatten() for weight in gates]).unique().tolist() == [0.125]


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_fused_step_equals_the_plain_one(arch, low_memory):
    plain = step(arch, torch.float64, tuned=False, drop_path=0.3, aux=True)
    found = step(arch, torch.float64, low_memory=low_memory, drop_path=0.3, aux=True)
    assert max(distances(found, plain).values()) < 1e-9


def test_it_trains_in_bfloat16_and_its_run_is_exported(arch):
    settings = {"epochs": 4, "train_size": 480, "precision": "bfloat16", "device": "cpu", "compile": False}
    assert nago.fit(arch, output="run", **settings).test_accuracy > 0.4
    images = images_for(arch, 3)
    [logits] = onnxruntime.InferenceSession(nago.export("run", "m.onnx")).run(None, {"images": images.numpy()})
    model = nago.load_model("run")
    np.testing.assert_allclose(logits, model(standardised(model, images)).detach(), atol=1e-3)


def test_it_is_drawn_in_a_colour_of_its_own(arch):
    svg = arch._repr_svg_()
    assert "<!-- gated -->" in svg
    assert svg.count("fill: #b5d33d") == sum(node.op == "gated" for node in arch.nodes) + 1  # And the legend's.


def test_an_edit_may_name_it_but_none_is_offered_unasked(arch):
    plain = TINY.sample(0)
    edited = nago.apply_edits(plain, "op 1 gated")
    assert edited.nodes[0].op == "gated"
    assert edited.params <= TINY.max_params
    assert "gated" not in {edit.value for edit in nago.list_edits(plain)}


def test_a_refinement_keeps_its_list_of_operations(arch):
    plain = TINY.sample(0)
    edited = nago.apply_edits(plain, "op 1 gated")
    record = {"architecture": edited.to_dict(), "pool": 8, "seed": 0, "max_params": None}
    stored = json.loads(json.dumps(GeneratedNetworks.new(record).record))
    assert stored["operations"] == [*plan.PAPER_OPERATIONS, "gated"]
    space = GeneratedNetworks(stored)
    configs = [config for index in range(8) for config in space.neighbours(space.member(index))]
    offered = {edit.split()[2] for config in configs for edit in config["edits"]}
    assert "gated" in offered
    assert "squeeze" not in offered
    assert space.fields["op"][space.graph(space.member(0)).labels[1, 0]] == "gated"
    assert GeneratedNetworks(record | {"architecture": plain.to_dict()}).operations == plan.PAPER_OPERATIONS


@pytest.mark.parametrize(("method", "options"), [("delta-nas", {"pairs": 8}), ("arch2vec-bo", {})])
@pytest.mark.slow
def test_a_network_that_has_it_is_refined(arch, method, options):
    space = GeneratedNetworks.new({"architecture": arch.to_dict(), "pool": 12, "seed": 0, "max_params": 20_000})
    if method == "arch2vec-bo":
        options = {"encoder": nago.pretrain_encoder(space, steps=5)}
    settings = {"train_size": 100, "val_size": 50, "batch_size": 50, "device": "cpu", "compile": False}
    study = nago.search(space=space, method=method, max_epochs=1, trials=6, **settings, **options)
    assert [trial.state for trial in study.trials] == ["done"] * 6
    assert study.trials[-1].source == "model"
    assert "gated" in {node.op for node in study.best_architecture().nodes}


def test_a_class_that_is_registered_again_is_counted_anew():
    for kernel in 1, 3:

        @nago.register_operation("mine")
        class Mine(nn.Conv2d):
            def __init__(self, inputs, outputs, kernel=kernel):
                super().__init__(inputs, outputs, kernel, padding="same")

        arch = sample("mine")
        assert arch.params == sum(weight.numel() for weight in nago.create_model(arch).parameters())


@pytest.mark.parametrize(
    ("layers", "fault"),
    [
        (lambda a, b: [nn.Conv2d(a, b, 1, stride=2)], "The shape must be"),
        (lambda a, b: [nn.Conv2d(a, b + 1, 1)], "The shape must be"),
        (lambda a, b: [nn.Conv2d(a + 1, b, 1)], "failed on.*RuntimeError"),
        (lambda a, b: [nn.Conv2d(a, b, 1), nn.GroupNorm(8, b)], "cannot be built.*divisible"),
        (lambda a, b: [nn.ReLU(inplace=True), nn.Conv2d(a, b, 1)], "in place"),
        (lambda a, b: [nn.Conv2d(a, b, 1), nn.Sigmoid(), nn.ReLU(inplace=True)], "failed on.*inplace"),
        (lambda a, b: [nn.LazyConv2d(b, 1)], "lazy"),
    ],
)
def test_a_faulty_operation_is_named_before_any_training(layers, fault):
    @nago.register_operation("odd")
    class Odd(nn.Sequential):
        def __init__(self, inputs, outputs):
            super().__init__(*layers(inputs, outputs))

    for attempt in lambda: sample("odd"), lambda: nago.apply_edits(TINY.sample(0), "op 1 odd"):
        with pytest.raises(nago.PluginError, match=f"'odd'.*{fault}"):
            attempt()
    with pytest.raises(nago.PluginError, match="'odd'"):
        check_loaded()


@pytest.mark.parametrize(
    ("name", "entry", "fault"),
    [
        ("conv3x3", Gated, "built-in"),
        ("junction", Gated, "another name"),
        ("A b", Gated, "lower"),
        ("a", dict, "nn.Mod"),
    ],
)
def test_a_bad_registration_is_refused(name, entry, fault):
    with pytest.raises(nago.PluginError, match=fault):
        nago.register_operation(name)(entry)


def test_a_file_that_needs_an_unloaded_operation_names_it(arch):
    arch.save("a.json")
    del plan.OPERATIONS.entries["squeeze"]
    with pytest.raises(nago.ConfigError, match=r"a\.json.*'squeeze'.*--plugin"):
        nago.Architecture.load("a.json")


@pytest.mark.slow
def test_a_worker_without_the_file_builds_the_network(monkeypatch):
    shutil.copy(EXAMPLE, "mine.py")
    nago.load_plugin("mine.py")
    Path("mine.py").unlink()
    notebook = {"__name__": "__main__", "nn": nn}
    exec("class Cell(nn.Conv2d):\n    def __init__(self, a, b):\n        super().__init__(a, b, 1)", notebook)
    monkeypatch.setattr(sys.modules["__main__"], "Cell", notebook["Cell"], raising=False)
    nago.register_operation("cell")(notebook["Cell"])
    arch = sample("squeeze,cell,conv3x3")
    assert plan.plugged_in(arch).keys() == {"squeeze", "cell"}
    Path("job").write_bytes(cloudpickle.dumps(SampledModel(arch)))
    code = """import pickle, torch
print(*pickle.load(open("job", "rb")).build((1, 8, 8), 10)(torch.ones(2, 1, 8, 8)).shape)"""
    assert python(code) == "2 10\n"


def test_entry_points_load_on_demand_and_built_in_operations_need_no_torch(tmp_path):
    shutil.copy(EXAMPLE, "theirs.py")
    shutil.copy(ROOT / "examples" / "ladder.py", "rails.py")
    Path("theirs-1.dist-info").mkdir()
    Path("theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    offers = "[nago.operations]\nsqueeze = theirs:SqueezeExcite\n[nago.generators]\nladder = rails:Ladder\n"
    Path("theirs-1.dist-info/entry_points.txt").write_text(offers)
    code = """import sys, nago
nago.count_costs(nago.Generator("chain:n=3", ops="conv3x3,pool3x3").sample())
nago.count_costs(nago.PluggedGenerator("ladder", {"depth": 3, "p": 0.5}).sample())
print("torch" in sys.modules, nago.Generator("chain:n=3", ops="squeeze", max_params=1e4).sample().nodes[0].op)"""
    assert python(code, env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}) == "False squeeze\n"
