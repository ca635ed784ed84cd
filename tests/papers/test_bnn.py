import math
import statistics
from pathlib import Path

import ConfigSpace as CS
import moocore
import noise as experiment
import numpy as np
import pytest
import torch
from helpers import SMALL_FLAGS, bowl, plane

import nago
from nago.methods.surrogate import Surrogate
from nago.papers import bnn
from nago.papers.bnn import exclusion_radii, log_penalty

ONE_KEY = np.array([0])
CALM, NOISY = np.array([[0.15]]), np.array([[0.85]])


def noisy_above_half(count):
    rng = np.random.default_rng(0)
    x = rng.random((count, 1))
    return x, 1 + x[:, 0] + np.where(x[:, 0] > 0.5, 0.3, 0.02) * rng.standard_normal(count)


def batch_after(results, size, task=bowl, **settings):
    with nago.create_study(**{"space": plane(), "method": "mobo-bnn", "objectives": "error"} | settings) as study:
        for trial in [study.ask() for _ in range(results)]:
            study.tell(trial, task(trial.config, trial.budget, trial.seed))
        batch = [study.ask() for _ in range(size)]
    assert {trial.source for trial in batch} == {"model"}
    return batch


def gaps(batch):
    return torch.pdist(torch.tensor([[trial.config["x"], trial.config["y"]] for trial in batch]))


def test_the_gradient_equals_that_of_autograd():
    rng = np.random.default_rng(0)
    model = bnn.Network(np.array([0, 1, 1]))
    weights = rng.standard_normal((2, model.size))
    x = rng.standard_normal((7, 3))
    y = rng.standard_normal(7)
    leaf = torch.tensor(weights, requires_grad=True)
    priors = model.layers(np.ones((1, model.size)))
    assert [prior.shape[2] for prior in priors] == [10, 10, 10, 2]

    out = torch.tensor(x)
    for prior, part in zip(priors, leaf.split([prior.size for prior in priors], dim=1), strict=True):
        layer = part.reshape(2, *prior.shape[1:]) * torch.tensor(prior)
        heads = out @ layer[:, :-1] + layer[:, -1:]
        out = heads.tanh()
    variance = bnn.LEAST_NOISE + bnn.USUAL_NOISE * heads[..., 1].exp()
    likelihood = torch.distributions.Normal(heads[..., 0], variance.sqrt()).log_prob(torch.tensor(y))
    (leaf.square().sum() / 2 - 3 * likelihood.sum()).backward()

    np.testing.assert_allclose(model.gradient(weights, x, y, row_weight=3), leaf.grad, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(model.predict(weights, x), [heads[..., 0].detach(), variance.detach()])


def test_the_sampler_finds_a_known_posterior_whose_scales_differ_a_hundredfold():
    deviations = np.geomspace(0.01, 1, 60)
    samples = bnn.sample_posterior(lambda at: (at - 0.5) / deviations**2, 60, np.random.default_rng(0))
    for third in np.split((samples - 0.5) / deviations, 3, axis=1):
        assert third.mean() == pytest.approx(0, abs=0.15)
        assert third.std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("count", [100, 600])
def test_the_noise_head_finds_the_noisy_configs_and_the_mean_is_right(count):
    posterior = bnn.BnnPosterior(ONE_KEY, *noisy_above_half(count))
    places = np.vstack([CALM, NOISY])
    belief = posterior.belief(places)
    deviations = np.sqrt(posterior.samples(places)[1].mean(0)) * (belief.median - belief.floor)
    np.testing.assert_allclose(belief.median, [1.15, 1.85], atol=0.1)
    np.testing.assert_allclose(deviations, [0.02, 0.3], rtol=0.5)


def test_uncertainty_grows_away_from_the_results():
    x = np.linspace(0, 0.4, 20)[:, None]
    near, far = bnn.BnnPosterior(ONE_KEY, x, np.sin(8 * x[:, 0])).belief(np.array([[0.2], [1.0]])).deviation
    assert far > 5 * near


def test_a_fit_to_many_results_takes_minibatches_that_stand_for_all(monkeypatch):
    calls = set()

    def gradient(self, weights, x, y, row_weight=1.0):
        calls.add((len(y), round(len(y) * row_weight)))
        return weights

    monkeypatch.setattr(bnn.Network, "gradient", gradient)
    bnn.BnnPosterior(ONE_KEY, *noisy_above_half(2_000))
    assert calls == {(bnn.MINIBATCH, 2_000)}


def test_the_radius_is_the_possible_change_over_the_slope():
    class Lines:
        """The slope is 2, and the deviation 0.1."""

        features = np.array([[0.0], [0.5], [1.0]])

        def samples(self, features):
            return 2 * features.T + np.array([[-0.1], [0.1]]), None

    running = np.array([[0.2], [0.5]])
    np.testing.assert_allclose(exclusion_radii(Lines(), running, seeks_minimum=False), [0.05, 0.05])
    np.testing.assert_allclose(exclusion_radii(Lines(), running, seeks_minimum=True), [0.25, 0.55])
    factors = np.exp(log_penalty(np.array([[0.2], [0.25], [0.45], [0.9]]), running, np.array([0.1, 0.2])))
    np.testing.assert_allclose(factors, [0, 0.5, 0.25, 1], atol=1e-6)


def test_a_batch_shares_one_fit_and_the_penalty_spreads_it(monkeypatch):
    fits = []
    sample = bnn.sample_posterior
    monkeypatch.setattr(bnn, "sample_posterior", lambda *args: fits.append(1) or sample(*args))
    penalised = batch_after(10, 8)
    assert len(fits) == 1
    monkeypatch.setattr(bnn, "log_penalty", lambda points, *_: np.zeros(len(points)))
    crowded = batch_after(10, 8)
    assert penalised[0].config == crowded[0].config
    assert gaps(penalised).min() > 0.02 > 10 * gaps(crowded).min()


def test_a_search_in_batches_beats_random_search():
    def lowest(method, seed):
        with nago.create_study(space=plane(), method=method, objectives="error", seed=seed) as study:
            for _ in range(3):
                for trial in [study.ask() for _ in range(8)]:
                    study.tell(trial, bowl(trial.config, trial.budget, trial.seed))
        return min(trial.metrics["error"] for trial in study.trials)

    ours, random = ([lowest(method, seed) for seed in range(3)] for method in ("mobo-bnn", "random"))
    assert statistics.geometric_mean(ours) < 0.2 * statistics.geometric_mean(random)


def test_a_batch_keeps_to_a_limit_and_covers_a_known_front():
    def task(config, budget, seed):
        return 1 - math.sqrt(config["x"]) + 3 * (config["y"] - 0.6) ** 2

    settings = {
        "known": lambda config: {"size": config["x"]},
        "objectives": "error,size",
        "directions": "min,min",
        "limits": "size=0.81",
    }
    batch = batch_after(24, 8, task, **settings)
    assert max(trial.config["x"] for trial in batch) <= 0.81
    points = [[task(trial.config, 0, 0), trial.config["x"]] for trial in batch]
    assert moocore.hypervolume(points, [1, 0.81]) > 0.8 * 2 / 3 * 0.81**1.5  # The area under the square root.


def test_three_objectives_give_a_spread_batch():
    def task(config, budget, seed):
        return {"a": config["x"], "b": config["y"], "c": 2 - config["x"] - config["y"]}

    assert gaps(batch_after(6, 4, task, objectives="a,b,c", directions="min,min,min")).min() > 0.05


def test_proposals_avoid_where_trials_fail():
    batch = batch_after(30, 4, lambda config, *_: math.nan if config["x"] < 0.4 else config["x"])
    assert all(0.3 < trial.config["x"] < 0.6 for trial in batch)


@pytest.mark.parametrize("errors", [[0.5], [1e9, 0.05], [0.1, math.nan], [-3, 0, 1e-300]])
def test_degenerate_results_and_repeated_configs_need_no_fallback(errors):
    space = CS.ConfigurationSpace({"k": 3, "n": (1, 2), "kind": ["a", "b"]})
    assert len(batch_after(10, 3, lambda config, budget, seed: errors[seed % len(errors)], space=space)) == 3


def test_every_repeat_of_a_listed_config_is_a_result_of_its_own(tmp_path, monkeypatch):
    rows = [f"{kind},{n},{n + run / 10}" for kind, most in (("a", 9), ("b", 5)) for n in range(most) for run in (0, 1)]
    (tmp_path / "runs.csv").write_text("\n".join(["kind,n,error", *rows]))
    table = nago.Table("runs.csv", ["kind"], ["n"])
    sizes = []
    fit = bnn.BnnPosterior
    monkeypatch.setattr(bnn, "BnnPosterior", lambda keys, x, y: sizes.append(len(y)) or fit(keys, x, y))
    batch = batch_after(12, 4, table, space=table.space, repeats=2)
    assert sizes == [12]
    assert all(trial.config in table.configs() for trial in batch)


def test_a_sampler_that_overflows_costs_only_its_proposals(monkeypatch):
    monkeypatch.setattr(bnn, "STEP", 1e6)
    study = nago.search(space=plane(), task=bowl, method="mobo-bnn", objectives="error", trials=7)
    assert [trial.source for trial in study.trials] == 5 * ["random"] + 2 * ["fallback"]


@pytest.mark.slow
def test_real_networks_are_searched_in_parallel_within_a_limit_and_resumed(cli):
    flags = "--method", "mobo-bnn", "--engine", "local", "--parallel", 2, "--limit", "memory=0.017"
    cli("search", *SMALL_FLAGS, *flags, "--max-epochs", 1, "--no-compile", "--trials", 7, "--output", "s")
    before = nago.load_study("s").trials
    cli("search", "s", "--no-compile", "--trials", 9)
    study = nago.load_study("s")
    done = [trial for trial in study.trials if trial.state is nago.State.DONE]
    assert study.trials[: len(before)] == before
    assert study.objectives == ["val_error", "memory"]
    assert [trial.source for trial in done[6:]] == 3 * ["model"]
    assert max(trial.metrics["memory"] for trial in done) <= 0.017


@pytest.mark.parametrize("model", ["bnn", "gp"])
def test_the_experiment_sees_the_gain_of_a_noise_model_where_the_noise_varies(model):
    x, y = noisy_above_half(300)
    scores = []
    for one_noise in False, True:
        belief, noise = experiment.predict(model, one_noise, ONE_KEY, x[:100], y[:100], x[100:])
        assert (np.ptp(noise) == 0) == one_noise
        scores.append(experiment.negative_log_likelihood(belief, noise, y[100:]))
    truth = np.mean(np.log(np.where(x[100:] > 0.5, 0.3, 0.02))) + math.log(2 * math.pi * math.e) / 2
    assert truth - 0.1 < scores[0] < scores[1] - 0.1


def test_the_experiment_gives_the_gp_the_noise_that_a_search_does():
    x, y = noisy_above_half(40)
    levels = np.zeros(40, int)
    posterior = Surrogate(ONE_KEY, [1]).posterior(x, levels, y, (x[:0], levels[:0]))
    np.testing.assert_allclose(experiment.gp_noise_at(posterior, x), posterior.noises, rtol=1e-4)


def small_table():
    """Three runs of each config, 0.5 apart."""
    rows = [f"{n},{90 + n / 10 + run}" for n in range(41) for run in (-0.5, 0, 0.5)]
    Path("runs.csv").write_text("\n".join(["n,c10_test", *rows]))
    return nago.Table("runs.csv", numbers=["n"])


def test_the_experiments_control_keeps_the_means_and_makes_poor_configs_noisy():
    runs = experiment.StretchedRuns(small_table(), "graphs")
    found = [runs.errors({"n": n}) for n in (40, 20, 0)]
    np.testing.assert_allclose(found, [[6.125, 6, 5.875], [8.5, 8, 7.5], [12, 10, 8]])
    deviations = experiment.run_deviations(runs)
    assert deviations["best"]["mean"] < 0.25 < 1 < deviations["worst"]["mean"]


def test_the_experiments_search_returns_the_mean_of_the_winners_runs():
    found = experiment.search(experiment.Runs(small_table(), "graphs"), "mobo-bnn, one noise", 16, seed=0)
    assert found["fallbacks"] == 0
    assert 93.5 <= found["score"] <= 94


def test_the_experiment_pairs_each_switched_off_part_with_its_own_method():
    found = experiment.compared({"a": [1, 5, 9], "b": [0, 0, 1], "a, less": [2, 7, 6]})
    assert found["a, less"]["change"] == pytest.approx(
        {"mean": 0, "std": math.sqrt(7), "sem": math.sqrt(7 / 3), "count": 3, "lower": 2}
    )
