import itertools
import json
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import DIGITS_ARCH, ROOT, SMALL_SEARCH, bowl, plane
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import nago
from nago import State
from nago.methods.registry import KEYS, METHODS
from nago.papers import arch2vec, crossover
from nago.papers import encoder as papers_encoder
from nago.papers.arch2vec import bayesian_regression
from nago.papers.cells import EDGES_201
from nago.search_spaces.networks import GeneratedNetworks

REFINING = [name for name, method in METHODS.items() if KEYS not in method.searches and name != "morph"]
TRAINING = {"train_size": 100, "val_size": 50, "batch_size": 50, "epochs": 1, "device": "cpu", "compile": False}
FLAGS = ["--train-size", 100, "--val-size", 50, "--batch-size", 50, "--epochs", 1, "--no-compile"]


@pytest.fixture(autouse=True)
def _short_pretraining(monkeypatch):
    monkeypatch.setattr(papers_encoder, "FEWEST_STEPS", 5)


def error(cell):
    """Lowest at one cell. What the last edge should be depends on the first."""
    return 10 + sum(op != best for op, best in zip(cell, (3, 2, 1, 3, 1, cell[0]), strict=True)) + 0.3 * (cell[1] == 0)


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "cells.csv"
    rows = [(*cell, error(cell)) for cell in itertools.product(range(4), repeat=6)]
    path.write_text("\n".join(",".join(map(str, row)) for row in [(*EDGES_201, "error"), *rows]))
    likes_3 = dict.fromkeys(["zen", "naswot"], lambda config: sum(op == 3 for op in config.values()))
    return nago.NasBench201(path, lambda row, budget: row["error"], proxies=likes_3)


@pytest.fixture(scope="module")
def encoder(cells):
    return nago.pretrain_encoder(cells.space, steps=400)


def options(method, encoder):
    return {"encoder": encoder} if method.startswith("arch2vec") else {}


def test_an_encoder_reconstructs_cells_and_keeps_their_distances_through_its_file(cells, encoder):
    encoder.save("encoder.safetensors")
    loaded, space, rng = nago.Encoder.load("encoder.safetensors"), cells.space, np.random.default_rng(0)
    configs = [space.sample(rng) for _ in range(50)]
    graphs = list(map(space.graph, configs))
    assert [space.row_of(loaded.decode(means)) for means in loaded.node_means(graphs)] == list(map(space.row, configs))
    assert loaded.metrics == encoder.metrics and loaded.metrics["reconstruction"]["labels"] > 0.99
    own, near = loaded.embed(graphs), loaded.embed(space.graph(space.mutate(config, rng)) for config in configs)
    np.testing.assert_array_equal(own, encoder.embed(graphs))
    assert np.linalg.norm(own - near, axis=1).mean() < 0.7 * np.linalg.norm(own - own[::-1], axis=1).mean()


@pytest.mark.parametrize("method", ["arch2vec-bo", "arch2vec-gd", "supervised-bo", "delta-nas"])
@pytest.mark.slow
def test_later_trials_beat_chance_and_none_repeats(method, cells, encoder):
    trials = nago.search(task=cells, method=method, trials=60, **options(method, encoder)).trials
    assert len({json.dumps(trial.config) for trial in trials}) == 60
    assert {trial.source for trial in trials[5:]} == {"model"}
    assert np.mean([trial.metrics["error"] for trial in trials[30:]]) < 14.1  # Chance gives 14.6 ± 0.2.


@pytest.mark.parametrize("search", ["gd", "rl"])
def test_a_supervised_search_picks_among_embeddings_that_it_learns_anew_as_results_double(search, cells, monkeypatch):
    lessons = []
    learn = arch2vec.supervised_encoder
    monkeypatch.setattr(papers_encoder, "_SUPERVISED_STEPS", 5)

    def watched(space, graphs, scores, seed):
        lessons.append(len(graphs))
        return learn(space, graphs, scores, seed)

    def configs(encoder, output):
        monkeypatch.setattr(arch2vec, "supervised_encoder", encoder)
        trials = nago.search(task=cells, method=f"supervised-{search}", trials=12, output=output).trials
        assert {trial.source for trial in trials[5:]} == {"model"}
        return [trial.config for trial in trials]

    taught = configs(watched, "taught")
    assert lessons == [5, 10]
    assert not Path("taught/encoder.safetensors").exists()
    misled = configs(lambda space, graphs, scores, seed: learn(space, graphs, -scores, seed), "misled")
    assert taught[:5] == misled[:5] and taught[5:] != misled[5:]


@pytest.mark.slow
def test_a_policy_that_learns_beats_one_that_does_not(cells, encoder, monkeypatch):
    """REINFORCE is slow and noisy, so it takes many trials and several seeds to tell."""

    def late_error():
        studies = [nago.search(task=cells, method="arch2vec-rl", trials=180, seed=i, encoder=encoder) for i in range(4)]
        return np.mean([trial.metrics["error"] for study in studies for trial in study.trials[90:]])

    learning = late_error()
    monkeypatch.setattr(arch2vec, "RATE", 0)
    assert learning < late_error()


def test_results_correct_a_misleading_proxy_and_the_published_form_follows_it(cells):
    default, published = (nago.search(task=cells, method=m, trials=60) for m in ("delta-nas", "delta-nas-published"))
    assert default.best().metrics["error"] == 10
    assert set(published.trials[0].config.values()) == {3}
    assert all(18 < trial.predictions <= 5 * 2 * 19 for trial in default.trials)


def test_only_the_default_predictor_sees_the_parent(cells):
    space, rng = cells.space, np.random.default_rng(0)
    pairs = [(parent := space.sample(rng), space.mutate(parent, rng)) for _ in range(300)]
    pairs = [(*pair, *(float(config["e01"] == config["e23"]) for config in pair)) for pair in pairs]
    parents = [dict(zip(EDGES_201, (first, 1, 1, 1, 1, 0), strict=True)) for first in (0, 3)]
    published, default = (
        [predictor(space, pairs).gains(parent, [parent | {"e23": 3}])[0] for parent in parents]
        for predictor in (nago.DifferencePredictor, nago.ContextPredictor)
    )
    assert published[0] == pytest.approx(published[1])
    assert default[0] < -0.3 and default[1] > 0.3


@pytest.mark.parametrize("rows", [20, 150])
def test_the_bayesian_last_layer_agrees_with_a_gaussian_process(rows):
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(rows, 128)).astype(np.float32), rng.normal(size=(9, 128)).astype(np.float32)
    y = x[:, 0].astype(float) * 3 + rng.normal(size=rows)
    mean, deviation = bayesian_regression(x, y, new)
    dot = kernels.DotProduct(0, "fixed")
    fits = [GaussianProcessRegressor(dot, alpha=a).fit(x.astype(float), y) for a in np.geomspace(0.1, 1e3, 25)]
    theirs = min(
        (fit.predict(new.astype(float), return_std=True) for fit in fits), key=lambda p: abs(p[0] - mean).max()
    )
    np.testing.assert_allclose(mean, theirs[0], atol=1e-3)
    np.testing.assert_allclose(deviation / deviation[0], theirs[1] / theirs[1][0], rtol=1e-2)


@pytest.mark.parametrize("method", REFINING)
def test_stopped_and_resumed_a_method_makes_the_same_next_proposal(method, cells, encoder, monkeypatch):
    """Three trials run at once, and some fail."""
    monkeypatch.setattr(crossover, "POPULATION", 4)
    monkeypatch.setattr(papers_encoder, "_SUPERVISED_STEPS", 5)
    settings = {"space": cells.space, "method": method} | options(method, encoder)
    with nago.create_study(output="whole", **settings) as study:
        running = []
        for step in range(14):
            running.append(study.ask())
            if len(running) == 3:
                trial = running.pop(step % 2)
                study.tell(trial, cells(trial.config, 1, 0) if trial.id % 5 else float("nan"))
    assert study.trials[-1].source == "model"
    lines = Path("whole/trials.jsonl").read_text().splitlines(keepends=True)
    shutil.copytree("whole", "cut")
    for count in [count for count, line in enumerate(lines) if '"state": "running"' in line][1::3]:
        Path("cut/trials.jsonl").write_text("".join(lines[:count]))
        with nago.create_study(output="cut", **settings) as resumed:
            for _ in range(1 + sum(trial.state is State.RUNNING for trial in resumed.trials)):
                resumed.ask()
        assert Path("cut/trials.jsonl").read_text().splitlines(keepends=True)[count] == lines[count]


def labelled(edges, ops):
    graph = nx.DiGraph(edges)
    last = len(ops) + 1
    graph.add_nodes_from((v, {"op": op}) for v, op in enumerate(["in", *ops, "out"]))
    return graph.subgraph((nx.descendants(graph, 0) | {0}) & (nx.ancestors(graph, last) | {last}))


def alike(first, second):
    return nx.is_isomorphic(first, second, lambda a, b: a == b)


@pytest.fixture(scope="module")
def small_cells(tmp_path_factory):
    """Every cell of up to four vertices, once, as in NAS-Bench-101."""
    graphs, lines = [], ["adjacency,ops,error"]
    for size in 2, 3, 4:
        pairs = list(itertools.combinations(range(size), 2))
        for bits, ops in itertools.product(
            *(itertools.product(a, repeat=n) for a, n in (("01", len(pairs)), ("31m", size - 2)))
        ):
            graph = labelled([pair for pair, bit in zip(pairs, bits, strict=True) if bit == "1"], ops)
            if len(graph) == size and not any(alike(graph, other) for other in graphs):
                graphs.append(graph)
                lines.append(f"{''.join(bits)},{''.join(ops)},{20 - 2 * ops.count('3') - bits.count('1')}")
    path = tmp_path_factory.mktemp("tables") / "small.csv"
    path.write_text("\n".join(lines))
    return nago.NasBench101(path, lambda row, budget: row["error"]), graphs


def test_a_cell_is_found_whatever_its_numbering_and_its_dead_vertices(small_cells):
    (task, graphs), rng, found = small_cells, np.random.default_rng(0), 0
    assert len(graphs) == 91  # As published.
    assert [task.space.row(task.space.member(index)) for index in range(91)] == list(range(91))
    for _ in range(150):
        edges = [pair for pair in itertools.combinations(range(7), 2) if rng.random() < 0.3]
        ops = rng.choice(list("31m"), 5).tolist()
        config = {f"e{a}{b}": int((a, b) in edges) for a, b in itertools.combinations(range(7), 2)}
        row = task.space.row(config | {f"op{v}": op for v, op in enumerate(ops, 1)})
        assert row == next((index for index, graph in enumerate(graphs) if alike(graph, labelled(edges, ops))), None)
        found += row is not None
    assert found > 40


@pytest.mark.parametrize("method", ["delta-nas", "arch2vec-bo"])
@pytest.mark.slow
def test_both_methods_search_nas_bench_101_and_go_on_past_a_spent_pool(method, small_cells):
    study = nago.search(task=small_cells[0], method=method, trials=95, **({"pairs": 8} if "delta" in method else {}))
    assert min(trial.metrics["error"] for trial in study.trials[:30]) == 10
    assert len({small_cells[0].space.row(trial.config) for trial in study.trials[:91]}) == 91


@pytest.mark.parametrize(("text", "message"), [("11,3,1", "spreadsheet"), ("1,,1\n1,,2", "row 2.* twice")])
def test_a_damaged_table_of_cells_is_refused_at_its_row(text, message):
    Path("cells.csv").write_text(f"adjacency,ops,error\n{text}")
    with pytest.raises(nago.ConfigError, match=message):
        nago.NasBench101("cells.csv", lambda row, budget: row["error"])


@pytest.mark.parametrize(("method", "flags"), [("delta-nas", ["--pairs", 4]), ("arch2vec-rl", ["--pool", 12])])
@pytest.mark.slow
def test_an_architecture_is_refined_resumed_moved_and_trained(method, flags, cli):
    DIGITS_ARCH.save("arch.json")
    words = ["refine", "arch.json", "--method", method, *FLAGS, *flags, "--output", "first", "--json", "--trials"]
    assert json.loads(cli(*words, 5, "--dry-run", "--no-estimate").stdout)["budgets"] == [1]
    assert not Path("first").exists()
    before = json.loads(cli(*words, 5).stdout)["trials"]
    cli(*words, 6)
    assert "seed was 0" in cli(*words, 6, "--seed", 1, status=2).output
    Path("first").rename("moved")
    status = json.loads(cli("search", "moved", "--trials", 7, "--no-compile", "--json").stdout)
    assert (status["trials"][:5], status["done"], status["trials"][-1]["source"]) == (before, 7, "model")

    study, best = nago.load_study("moved"), nago.Architecture.load(status["architecture"])
    assert study.architecture(0) == DIGITS_ARCH
    assert best == nago.apply_edits(DIGITS_ARCH, status["best"]["config"]["edits"])
    assert status["best"]["metrics"]["val_error"] == min(trial.metrics["val_error"] for trial in study.trials)
    assert all(study.architecture(trial.id).params == trial.metrics["params"] <= 6000 for trial in study.trials)
    cli("train", "moved", "-n", 2, "--epochs", 1, "--train-size", 100, "--output", "final")
    assert nago.load_model("final/sample-1").arch == best


@pytest.mark.slow
def test_a_study_is_refined_from_samples_of_its_winner_with_its_plug_in_data_and_limits():
    settings = SMALL_SEARCH | {"bottom": "fading", "plugins": ROOT / "examples/fading.py", "compile": False}
    source = nago.search(max_epochs=1, trials=2, output="source", limits={"flops": 1e6}, **settings)
    study = nago.refine("source", method="arch2vec-bo", pool=12, trials=6, output="refined", compile=False)
    assert (study.budgets, study.manifest.settings.train_size, study.manifest.limits) == ([1], 200, {"flops": 1e6})
    archs = [study.architecture(trial.id) for trial in study.trials]
    assert all(arch.origin["generator"] == source.best_generator().to_dict() for arch in archs)
    assert len({arch.origin["seed"] for arch in archs}) == 6
    shutil.rmtree("source")
    assert len(nago.resume("refined", trials=7, compile=False).trials) == 7
    again = nago.refine("refined", method="arch2vec-gd", encoder="refined/encoder.safetensors", trials=1, compile=False)
    assert again.best_architecture() == nago.load_study("refined").best_architecture()


@pytest.mark.slow
def test_a_refinement_runs_on_the_local_engine_and_turns_away_networks_over_a_limit():
    limits = {"flops": nago.count_costs(DIGITS_ARCH).flops}
    study = nago.refine(DIGITS_ARCH, method="random", trials=3, limits=limits, engine="local", parallel=2, **TRAINING)
    assert [trial.state for trial in study.trials] == ["done"] * 3
    assert all(trial.metrics["flops"] <= limits["flops"] for trial in study.trials)


@pytest.mark.parametrize("method", ["delta-nas", "arch2vec-bo"])
@pytest.mark.slow
def test_a_network_of_a_thousand_operations_gets_proposals(method):
    arch = nago.Generator(nago.WS(10, 4, 0.5), nago.ER(10, 0.5), nago.WS(10, 4, 0.5), 400_000).sample(0, 8, 1)

    space = GeneratedNetworks({"architecture": arch.to_dict(), "pool": 8, "seed": 0, "max_params": None})
    space.proxy = lambda name, config: len(config["edits"])
    with nago.create_study(
        space=space, method=method, dataset="digits", **({"pairs": 4} if "delta" in method else {})
    ) as study:
        for index in range(6):
            study.tell(study.ask(), index % 3)
    assert study.trials[-1].source == "model"
    assert len(study.architecture(5).operations) == 1000 and study.architecture(5) != arch


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "bohb"}, "Choose from: .*delta-nas"),
        ({"proxy": "naswat"}, "Did you mean 'naswot'"),
        ({"method": "arch2vec-bo", "proxy": "zen"}, "no effect"),
        ({"method": "arch2vec-bo", "encoder": "cells.safetensors"}, "another kind of network"),
        ({"method": "arch2vec-bo", "encoder": "pickled.pt"}, "not an encoder"),
        ({"dataset": "cifar10"}, "'channels': 1.*'channels': 3"),
        ({"max_params": 50}, "max_params is 50. Raise"),
        ({"pool": 10**9}, "pool must be"),
        ({"objectives": ["val_error", "flops"]}, "one objective"),
        ({"trial": 0}, "give a study"),
        ({"max_epochs": 3}, "epochs sets the budget"),
        ({"ops": "conv1x1"}, "no effect"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message, encoder):
    encoder.save("cells.safetensors")
    torch.save({"weight": torch.zeros(1)}, "pickled.pt")
    with pytest.raises(nago.ConfigError, match=message):
        nago.refine(DIGITS_ARCH, output="out", **TRAINING | settings)
    assert not Path("out").exists()


def test_a_search_of_generators_points_to_refine():
    with pytest.raises(nago.ConfigError, match="nago refine"):
        nago.search(space=plane(), task=bowl, method="delta-nas")
