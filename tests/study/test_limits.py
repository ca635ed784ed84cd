"""Limits that narrow networks, size as a key, latency, and winners at the edge of a range."""

import time
from dataclasses import replace

import pytest
import torch
from helpers import SMALL_SEARCH, TINY, VARIED, bowl, create_baseline, plane
from hypothesis import given, settings
from hypothesis import strategies as st

import nago
from nago.inference.latency import steady_latency

PLUS = nago.PlusGenerator("ws:n=3,k=2,p=0.5", 3e6, residual=True)
BY_TASK = {"dataset": "cifar10", "task": lambda *_: {"error": 0.5}, "method": "random"}


@settings(max_examples=25)
@given(
    st.sampled_from([replace(VARIED, max_params=2e6), nago.PRESETS["cifar10"], PLUS]),
    st.sampled_from(["params", "flops", "memory", "peak_memory"]),
    st.floats(0.45, 0.99),
    st.integers(0, 99),
)
def test_a_sample_is_narrowed_to_use_most_of_a_limit(generator, cost, share, seed):
    full = generator.sample(seed)
    limit = share * getattr(nago.count_costs(full), cost)
    arch = generator.sample(seed, limits={cost: limit})
    assert 0.85 * limit <= getattr(nago.count_costs(arch), cost) <= limit
    assert all(narrow <= wide for narrow, wide in zip(arch.widths, full.widths, strict=True))
    assert [(node.op, node.inputs) for node in arch.nodes] == [(node.op, node.inputs) for node in full.nodes]


@pytest.mark.parametrize("generator", [TINY, PLUS])
def test_a_sample_within_its_limits_is_left_as_it_is(generator):
    arch = generator.sample(3)
    assert generator.sample(3, limits=vars(nago.count_costs(arch))) == arch


def test_the_example_of_the_help_trains_its_first_proposals():
    study = nago.search(**BY_TASK, space="hnag", limits="flops=1e9", trials=2)
    assert not study.rejections
    archs = [study.architecture(1), study.best_generator().sample(5), *study.sample(2)]
    assert all(0.85e9 <= nago.count_costs(arch).flops <= 1e9 for arch in archs)


def test_final_samples_take_other_limits(cli):
    study = nago.search(**BY_TASK, space="hnag-plus-small", limits={"flops": 1e7}, trials=1, output="s")
    for changes in {"max_params": 2.5e5}, {"image_size": 36}:
        assert 0.8e7 < nago.count_costs(study.sample(**changes)[0]).flops <= 1e7
    for lifted in {}, "flops=none":
        assert nago.count_costs(study.sample(max_params=2.5e5, limits=lifted)[0]).flops > 3e7
    cli("sample", "s", "--limit", "flops=2e7", "--output", "a.json")
    cli("sample", "--preset", "cifar10", "--limit", "flops=2e7", "--output", "b.json")
    for name in "a.json", "b.json":
        assert 1.7e7 <= nago.count_costs(nago.Architecture.load(name)).flops <= 2e7


@pytest.mark.parametrize("space", ["hnag-small", "hnag-plus-small"])
def test_an_impossible_limit_is_refused_by_the_dry_run(space):
    with pytest.raises(nago.ConfigError, match=r"narrowest.*flops .* over the limit of 100\."):
        nago.plan_search(space=space, limits={"flops": 100})


def test_a_limit_that_is_added_on_resuming_only_rejects():
    settings = {**BY_TASK, "space": "hnag-plus-small", "output": "s"}
    first = nago.search(**settings, limits={"flops": 3e7}, trials=1)
    arch = first.architecture(0)
    study = nago.search(**settings, limits={"flops": 1e7}, trials=3)
    assert study.architecture(0) == arch
    assert study.rejections
    assert all(trial.metrics["flops"] <= 1e7 for trial in study.trials[1:])


@pytest.mark.parametrize("space", ["hnag-small", "hnag-plus-small"])
def test_a_cost_as_objective_brings_size_into_the_search(space):
    settings = {**BY_TASK, "space": space, "objectives": ["error", "params"], "output": "s"}
    nago.search(**settings, trials=4)
    params = [trial.metrics["params"] for trial in nago.search(**settings, trials=10).trials]
    assert max(params) > 3 * min(params)
    assert "size" not in nago.plan_search(space=space)["ranges"]


def test_size_scales_a_binding_limit_too():
    study = nago.search(**BY_TASK, space="hnag-plus-small", limits={"flops": 3e7}, pins={"size": 0.5}, trials=1)
    assert 1.2e7 < study.trials[0].metrics["flops"] <= 1.5e7


def by_width(model):
    assert not model.training
    return sum(weight.numel() for weight in model.parameters()) / 1000


def test_a_limit_on_latency_by_a_function_holds_for_every_trial_and_steers_the_size():
    settings = {**BY_TASK, "space": "hnag-plus-small", "method": "bo", "latency": by_width, "output": "s"}
    study = nago.search(**settings, limits={"latency": 100}, trials=7)
    assert study.rejections
    assert [trial.metrics["latency"] for trial in study.trials] == [
        study.architecture(trial.id).params / 1000 for trial in study.trials
    ]
    assert max(trial.metrics["latency"] for trial in study.trials) <= 100
    with pytest.raises(nago.ConfigError, match="latency function"):
        nago.search(**settings | {"latency": None})


def test_one_network_has_one_latency_and_the_baseline_is_timed_alike():
    settings = SMALL_SEARCH | {"space": "hnag-plus-small", "pins": {"size": 1}, "method": "random", "max_epochs": 1}
    settings |= {"objectives": ["val_error", "latency"], "trials": 2}
    first, second = nago.search(**settings, repeats=2).trials
    assert first.metrics["latency"] == second.metrics["latency"] > 0
    study = nago.search(**settings | {"trials": 1}, latency="test_limits:by_width", baselines="speedrun", output="s")
    [baseline] = nago.resume("s").baselines()
    assert baseline["latency"] == by_width(create_baseline("speedrun", (1, 8, 8), 10).eval())
    assert study.trials[0].metrics["latency"] == study.architecture(0).params / 1000


def test_waiting_does_not_count_as_latency():
    class Waiting(torch.nn.Module):
        input_shape = (1, 2, 2)

        def forward(self, images):
            done = time.thread_time() + 0.003
            while time.thread_time() < done:
                pass
            time.sleep(0.02)
            return images

    assert 3 <= steady_latency(Waiting(), "cpu") < 20


@pytest.mark.parametrize("runtime", ["cpu", "onnx"])
def test_a_far_larger_network_takes_longer(runtime):
    small, large = (nago.create_model(nago.PlusGenerator(max_params=size).sample()) for size in (1e4, 3e6))
    threads = torch.get_num_threads()
    assert steady_latency(large, runtime) > 2 * steady_latency(small, runtime) > 0
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"latency": "tflite"}, "Choose from: cpu, onnx, cuda"),
        ({"latency": "no_such_module:f"}, "cannot be imported"),
        ({"limits": {"latency": 5}, "engine": "slurm"}, "needs --latency"),
        ({"latency": "cpu", "space": plane(), "task": bowl}, "this space has none"),
    ],
)
def test_latency_that_cannot_be_measured_is_refused(settings, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.plan_search(**settings)


def test_a_winner_at_the_edge_of_a_range_is_pointed_out(cli):
    def task(config, budget, seed):
        return -config["bottom_n"] + config["stem_halvings"]

    start = "bottom_n=4,stem_halvings=0,widening=3,stages=3"
    study = nago.search(space="hnag-plus-small", dataset="digits", task=task, start_from=start, trials=1, output="s")
    [edge] = study.edges()  # Fewer than no halvings cannot be had.
    assert "bottom_n of 4 is at the high end of its range 1..4" in edge
    assert edge in cli("status", "s").output
    assert any(edge in note for note in nago.report("s").notes)
    own = nago.search(space=plane(), task=bowl, start_from="x=0.01,y=0.5", trials=1)
    assert ["x of 0.01 is at the low end" in edge for edge in own.edges()] == [True]


@pytest.mark.parametrize("method", ["mf-bo", "bohb", "evolution", "random"])
def test_a_search_that_has_had_a_trial_goes_on_when_nearly_all_proposals_are_rejected(method):
    def known(config):
        return {"size": 1 if config == {"x": 0.5, "y": 0.5} else 2}

    settings = {"known": known, "limits": {"size": 1}, "start_from": "x=0.5,y=0.5", "budgets": [1]}
    study = nago.search(space=plane(), task=bowl, method=method, trials=2, **settings)
    assert [(trial.source, trial.config["x"]) for trial in study.trials] == [("given", 0.5), ("fallback", 0.5)]


def test_mf_bo_learns_to_avoid_configs_that_no_width_brings_within_the_limit():
    settings = {"dataset": "digits", "limits": {"params": 6_000}, "method": "mf-bo", "budgets": [1], "trials": 14}
    study = nago.search(
        space="hnag-plus-small", task=lambda config, *_: 1 / config["bottom_n"] / config["stages"], **settings
    )
    assert len(study.trials) == 14
    assert sum(trial.source == "model" for trial in study.rejections) < 20
