import json
from dataclasses import replace
from pathlib import Path

import ablations
import claims
import claims_lab
import networkx as nx
import numpy as np
import pytest
import resnet
import torch
from helpers import image_folder
from torch.utils.flop_counter import FlopCounterMode

import nago

TINY = replace(
    claims_lab.SCALES["small"],
    max_params=10_000,
    budgets=(1, 2, 3),
    search={"image_size": 8, "train_size": 64, "val_size": 200, "batch_size": 32},
    trials=1,
    generators=4,
    repeats=2,
    samples=2,
    final={"train_size": 64, "epochs": 1, "batch_size": 32},
    long_epochs=1,
)


@pytest.mark.parametrize("claim", claims.CLAIMS)
def test_the_paper_scale_passes_a_dry_run_and_writes_nothing(claim, capsys):
    claims.main([claim, "--scale", "paper", "--dry-run", "--output", "lab"])
    plans = json.loads(capsys.readouterr().out)
    assert all(plan["epochs"] == 8 * 600 for name, plan in plans.items() if name.startswith("final"))
    assert all(plan["trainings"] >= 50 for name, plan in plans.items() if name.startswith("search"))
    assert plans and not Path("lab").exists()


def test_a_difference_has_the_interval_of_the_textbook():
    found = claims.difference([2, 4, 6], [1, 2, 3], paired=True)  # Differences 1, 2, 3; t is 4.303 at 2 degrees.
    assert list(found.values()) == pytest.approx([2, 2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5], abs=1e-3)


@pytest.mark.slow
def test_the_spread_is_that_of_the_samples_of_each_generator(tmp_path):
    lab = claims_lab.Lab(TINY, tmp_path, {"dataset": "digits"})
    found = claims.run(claims.CLAIMS["alike"], lab)
    trials = nago.load_study(tmp_path / "search-long").to_dataframe()
    variances = trials.groupby("config.top_p")["metrics.val_error"].var()
    assert found["sd within"] == pytest.approx(100 * np.sqrt(variances.mean()))
    assert found["generators"] == len(variances) == 4


def test_the_regularisers_are_tried_on_the_same_networks_and_seeds(tmp_path):
    found = claims.run(claims.CLAIMS["regularisers"], claims_lab.Lab(TINY, tmp_path, {"dataset": "digits"}))
    winner = nago.load_study(tmp_path / "search-hnag").best().config
    assert found["in their ranges"]["hnag"]["top_n"] == {"value": winner["top_n"], "low": 3, "high": 5}
    plain, regularised = (tmp_path / f"final-{name}" / "sample-1" for name in ("plain", "regularised"))
    assert (plain / "architecture.json").read_text() == (regularised / "architecture.json").read_text()
    first, second = (json.loads((run / "run.json").read_text())["settings"] for run in (plain, regularised))
    assert {key for key in first if first[key] != second[key]} == {"drop_path", "aux_weight"}


@pytest.mark.parametrize("name", ["three levels", "ws", "ba, residual", "chain"])
def test_the_wirings_have_one_depth_and_one_cost(name):
    arch = ablations.network(ablations.wiring()[name], 1, {"image_size": 48, "classes": 102})
    graph = nx.DiGraph()
    for node in arch.nodes:
        graph.add_edges_from(((source, node.id) for source in node.inputs), weight=node in arch.operations)
    assert nx.dag_longest_path_length(graph) == 18
    assert 1.9e7 < nago.count_costs(arch).flops <= 2e7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all", "ResNet"])
def test_an_arm_trains_at_the_common_cost_whatever_the_size_of_the_files(name):
    data = image_folder(Path("colours"), count=20, size=(80, 80))
    arm = ablations.parts()[name]._replace(settings={"epochs": 1})
    assert 1.8e7 < ablations.run(arm, data, 48, seed=0)["flops"] <= 2e7


def test_the_resnet_is_the_widest_within_the_flops_by_pytorchs_count():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model.eval()(torch.zeros(1, 3, 16, 16))
        return counter.get_total_flops()

    widest = resnet.widest_resnet("2 a stage, from 1/4", 1e6, {"channels": 3, "image_size": 16, "classes": 5})
    assert flops(widest) <= 1e6 < flops(resnet.resnet(2, 4, widest[0].out_channels + 1, 3, 5))


@pytest.mark.slow
def test_all_finals_keep_the_scales_flops(tmp_path):
    lab = claims_lab.Lab(replace(TINY, flops=1e5), tmp_path, {"dataset": "digits"})
    for name in "hnag", "random", "resnet":
        assert all(5e4 < nago.count_costs(network).flops <= 1e5 for network in lab.networks(name))
