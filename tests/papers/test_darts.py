import itertools
import json
import pickle
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch

import nago
from nago.papers import darts, encoder
from nago.papers.darts import DartsCells
from nago.search_spaces.networks import Graph

SEPARABLE, SKIP, POOL = "sep_conv_3x3", "skip_connect", "max_pool_3x3"
V2_NORMAL = list(zip([*[SEPARABLE] * 5, SKIP, SKIP, "dil_conv_3x3"], [0, 1, 0, 1, 1, 0, 0, 2], strict=True))
V2_REDUCTION = list(zip([POOL, POOL, SKIP, POOL, POOL, SKIP, SKIP, POOL], [0, 1, 2, 1, 0, 2, 2, 1], strict=True))
EVERY_OP = list(zip(darts.OPS, [0, 1, 0, 1, 0, 1, 0, 1], strict=True))
SMALL = {"width": 2, "cells": 3, "pool": 20, "train_size": 40, "val_size": 20, "batch_size": 20, "device": "cpu"}


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def test_the_network_of_darts_v2_has_its_published_size():
    """The paper says 3.3 M, and its code prints 3.349342."""
    with torch.device("meta"):
        assert count(nago.DartsNetwork(V2_NORMAL, V2_REDUCTION)) == 3_349_342


@pytest.mark.parametrize("size", [(8, 8), (7, 5)])
def test_every_operation_runs_in_both_cells_at_any_size(size):
    model = nago.DartsNetwork(EVERY_OP, width=3, cells=4, channels=1, classes=5, aux=True)
    logits, aux_logits = model(torch.randn(2, 1, *size))
    (logits.sum() + aux_logits.sum()).backward()
    assert logits.shape == aux_logits.shape == (2, 5)
    assert all(weight.grad is not None for weight in model.parameters())


def test_drop_path_acts_in_training_only():
    model = nago.DartsNetwork(V2_NORMAL, width=2, cells=3)
    images = torch.randn(8, 3, 8, 8)
    plain = model(images)
    model.set_drop_path(0.5)
    assert not torch.allclose(model(images), plain)
    assert torch.equal(model.eval()(images), model(images))


def computation(config):
    """A cell as a graph of nodes and of the edges that do something."""
    graph = nx.DiGraph()
    graph.add_nodes_from((node, {"label": min(node, 2)}) for node in range(6))
    for edge, (op, source) in enumerate(darts.genotype(config)):
        if op != "none":
            graph.add_node(f"edge {edge}", label=op)
            nx.add_path(graph, [source, f"edge {edge}", 2 + edge // 2])
    return graph


def test_cells_have_one_identity_if_and_only_if_they_are_isomorphic():
    space = DartsCells(30)
    configs = [space.member(index) for index in range(30)]
    assert list(map(space.identity, configs)) == list(range(30))
    configs = [config | {f"op{edge}": "none" if edge > 4 else SKIP for edge in range(8)} for config in configs]
    configs += [darts.renumberings(config)[-1] for config in configs[:8]]
    same = 0
    for first, second in itertools.combinations(configs, 2):
        is_isomorphic = nx.is_isomorphic(computation(first), computation(second), lambda a, b: a == b)
        assert (space.identity(first) == space.identity(second)) == is_isomorphic
        same += is_isomorphic and first != second
    assert same > 8


def test_a_neighbour_is_another_cell_one_key_away():
    space = DartsCells(2)
    config = darts.config_of(V2_NORMAL)
    found = space.neighbours(config)
    assert len(found) == 8 * 7 + 2 * (1 + 2 + 3) - 1  # Nodes 2 and 3 are alike, so the last edge may read either.
    assert all(sum(other[key] != config[key] for key in config) == 1 for other in found)


def test_only_a_whole_cell_is_read_from_a_graph():
    space = DartsCells(20)
    assert [space.row_of(space.member_graph(index)) for index in range(20)] == list(range(20))
    labels, edges = space.graph(darts.config_of(V2_NORMAL))
    assert {(2, 9), (3, 9)} == {tuple(edge) for edge in edges.tolist() if edge[1] == 9}
    assert all(space.row_of(Graph(labels, np.delete(edges, row, 0))) is None for row in range(len(edges)))
    assert space.row_of(Graph(labels[::-1], edges)) is None


def test_arch2vec_pretrains_on_the_pool_and_picks_new_cells_from_it(monkeypatch):
    monkeypatch.setattr(encoder, "FEWEST_STEPS", 5)
    space = DartsCells(20)
    with nago.create_study(space=space, method="arch2vec-bo", output="study") as study:
        for _ in range(8):
            trial = study.ask()
            study.tell(trial, list(trial.config.values()).count("none"))
    assert [trial.source for trial in study.trials[5:]] == ["model"] * 3
    assert len({space.identity(trial.config) for trial in study.trials} & set(range(20))) == 8
    assert nago.Encoder.load("study/encoder.safetensors").fields == space.fields


@pytest.mark.slow
@pytest.mark.parametrize("method", ["arch2vec-bo", "delta-nas"])
def test_cells_are_searched_without_the_test_split_and_the_winner_is_trained(method, monkeypatch):
    monkeypatch.setattr(encoder, "FEWEST_STEPS", 5)
    splits = []
    train = darts.run_training
    monkeypatch.setattr(darts, "run_training", lambda spec: splits.append(spec.data.chosen.test) or train(spec))
    settings = {"method": method, "max_epochs": 1, "output": "study"} | ({"pairs": 4} if "delta" in method else {})
    nago.search(task=nago.Darts("digits", **SMALL), trials=5, **settings)
    task = nago.Darts("digits", **SMALL)
    study = nago.search(task=task, trials=6, **settings)
    assert splits == [None] * 6
    assert study.trials[-1].source == "model"
    assert all(trial.metrics["params"] == count(task.model(trial.config)) for trial in study.trials)
    assert all(trial.metrics["error"] == trial.metrics["val_error"] for trial in study.trials)

    winner = task.model(study.best().config, width=3, aux=True)
    result = nago.fit(winner, "digits", epochs=1, train_size=40, drop_path=0.2, aux_weight=0.4, device="cpu")
    assert result.test_images > 300


@pytest.mark.slow
def test_a_cell_learns_digits():
    task = nago.Darts("digits", width=8, cells=3, pool=2, train_size=600, device="cpu")
    assert task(darts.config_of(V2_NORMAL), 4, 0)["error"] < 0.2


@pytest.mark.slow
def test_workers_train_cells_as_the_driver_does():
    settings = {"task": nago.Darts("digits", **SMALL), "method": "random", "max_epochs": 1, "trials": 2}
    inline = nago.search(output="inline", **settings)
    local = nago.search(output="local", engine="local", parallel=1, **settings)
    assert [trial.metrics["val_loss"] for trial in local.trials] == pytest.approx(
        [trial.metrics["val_loss"] for trial in inline.trials], rel=1e-2
    )


def test_a_stopped_trial_goes_on_from_its_last_epoch_with_the_same_result(monkeypatch):
    config = darts.config_of(V2_NORMAL)
    whole = nago.Darts("digits", **SMALL)(config, 2, 7)
    task = pickle.loads(pickle.dumps(nago.Darts("digits", checkpoints="kept", **SMALL)))
    train = darts.run_training
    epochs = []

    def stop_once(metrics):
        epochs.append(metrics["epoch"])
        if len(epochs) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(darts, "run_training", lambda spec: train(spec, stop_once))
    with pytest.raises(KeyboardInterrupt):
        task(config, 2, 7)
    assert task(config, 2, 7)["val_loss"] == task(config, 2, 7)["val_loss"] == pytest.approx(whole["val_loss"])
    assert epochs == [1, 2]
    assert not list(Path("kept").glob("*/*.pt"))


def test_a_study_resumes_only_with_the_same_networks_and_data_and_keeps_its_limits():
    settings = {"method": "random", "max_epochs": 1, "trials": 1, "output": "study", "limits": {"params": 3_000}}
    study = nago.search(task=nago.Darts("digits", **SMALL), **settings)
    assert study.rejections and study.best().metrics["params"] <= 3_000
    stored = json.loads(Path("study/study.json").read_text())
    for key, value in {"width": 4, "pool": 21, "train_size": 60, "batch_size": 10, "seed": 1}.items():
        with pytest.raises(nago.ConfigError, match=f"{key} was"):
            nago.search(task=nago.Darts("digits", **SMALL | {key: value}), **settings)
    assert json.loads(Path("study/study.json").read_text()) == stored


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cells": 2}, "cells must be"),
        ({"pool": 10**9}, "pool must be"),
        ({"epochs": 3}, "max_epochs"),
        ({"widht": 3}, "widht"),
        ({"warmup_epochs": 5}, "warmup_epochs"),
        ({"class_weights": [1, 2]}, "each of the 10 classes"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message):
    with pytest.raises(nago.ConfigError, match=message):
        nago.search(task=nago.Darts("digits", **SMALL | settings), max_epochs=1, output="study")
    assert not Path("study").exists()


def test_signals_and_damaged_cells_are_refused():
    signals = nago.Dataset.from_arrays(np.random.default_rng(0).random((40, 2, 16)), np.arange(40) % 2, layout="ncl")
    with pytest.raises(nago.ConfigError, match="take images"):
        nago.Darts(signals)
    with pytest.raises(nago.ConfigError, match="source of edge 0"):
        nago.DartsNetwork([(SKIP, 2), *V2_NORMAL[1:]])
    with pytest.raises(nago.ConfigError, match="8 pairs"):
        nago.DartsNetwork(V2_NORMAL[1:])
