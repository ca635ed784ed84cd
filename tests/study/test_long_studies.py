"""What keeps a long study quick gives the results of the plain way."""

import numpy as np
import pytest
from helpers import bowl, plane
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import ThreadpoolController

import nago
from nago.core.trial import config_identity, config_key
from nago.methods import proposers
from nago.study import journal

VALUES = st.sampled_from([0, 1, 1.0, True, False, None, "1", (1, 2), [1, 2], float("inf")])
CONFIGS = st.dictionaries(st.sampled_from("ab"), VALUES)


@given(CONFIGS, CONFIGS)
def test_the_quick_identity_of_a_config_agrees_with_its_key(one, other):
    assert (config_identity(one) == config_identity(other)) == (config_key(one) == config_key(other))


def test_bohbs_model_stops_growing_and_still_homes_in_and_resumes(monkeypatch):
    monkeypatch.setattr("nago.methods.base.MOST_RESULTS", 20)
    sizes = []
    log_density = proposers.Density.log_density
    monkeypatch.setattr(
        proposers.Density, "log_density", lambda self, x: sizes.append(len(self._points)) or log_density(self, x)
    )
    settings = {"space": plane(), "task": bowl, "budgets": [1], "method": "bohb"}
    trials = nago.search(trials=200, **settings).trials
    assert 15 < max(sizes) <= 25
    errors = {
        source: [t.metrics["error"] for t in trials[100:] if t.source == source] for source in ("model", "random")
    }
    assert np.median(errors["model"]) < np.median(errors["random"]) / 5
    nago.search(trials=90, output="s", **settings)
    assert [t.config for t in nago.search(trials=200, output="s", **settings).trials] == [t.config for t in trials]


def test_a_gaussian_process_keeps_the_best_and_the_latest_results(monkeypatch):
    monkeypatch.setattr("nago.methods.base.MOST_RESULTS", 20)
    with nago.create_study(space=plane(), method="bo", budgets=[1]) as study:
        for trial in [study.ask() for _ in range(100)]:
            study.tell(trial, trial.id)
        assert sorted(study._optimizer._proposer.ended) == [0, 1, 2, *range(83, 100)]
        assert study.ask().source == "model"


def test_ranking_takes_one_thread_and_so_waits_for_no_busy_core(monkeypatch):
    nago.search(space=plane(), task=bowl, budgets=[1], method="random", trials=40, output="s")
    blas, eigh, threads = ThreadpoolController().select(user_api="blas"), np.linalg.eigh, set()
    monkeypatch.setattr(
        np.linalg, "eigh", lambda x: threads.update(one["num_threads"] for one in blas.info()) or eigh(x)
    )
    with blas.limit(limits=2):
        nago.load_study("s").ranking()
    assert threads == {1}


def test_a_reader_that_skips_replaced_lines_sees_what_the_writer_does():
    limited = {"known": lambda config: {"size": config["x"]}, "limits": {"size": 0.5}}
    with nago.create_study(space=plane(), method="random", output="s", **limited) as study:
        for index, trial in enumerate([study.ask() for _ in range(30)][::-2]):
            study.tell(trial, index, error="failed" if index % 4 == 0 else None)
    read = nago.load_study("s")
    assert study.rejections
    assert (read.trials, read.rejections, read.epochs) == (study.trials, study.rejections, study.epochs)
    assert read.elapsed == pytest.approx(study.elapsed)
    assert len(journal.latest(read.folder / journal.JOURNAL)) == 30 + len(read.rejections)
