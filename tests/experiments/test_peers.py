"""The accounts on which the comparison with other libraries rests, and that each library is driven as it expects."""

import contextlib
import itertools

import methods
import numpy as np
import pytest
from methods_peers import PEERS, largest_first
from methods_tables import Account, Benchmark, Spent

PACKAGES = {"optuna": "optuna", "syne-tune": "syne_tune", "smac": "smac"}


def grid(epochs=100, continues=False):
    """125 rows. The loss falls with the sum of the keys, which is also the signal; the score is the row's number."""
    places = np.array(list(itertools.product(range(5), repeat=3)), float)
    losses = 13 - places.sum(1, keepdims=True)
    return Benchmark(
        keys=dict.fromkeys("abc", 5),
        places=places,
        losses={1: losses + 1, 4: losses},
        scores=np.arange(125.0),
        epochs=epochs,
        signals={"size": places.sum(1)},
        continues=continues,
    )


@pytest.mark.parametrize(
    ("continues", "continued", "spent"), [(False, True, 5), (True, False, 5), (True, True, 4)], ids=str
)
def test_only_a_run_that_can_be_continued_and_is_pays_less(continues, continued, spent):
    account = Account(grid(continues=continues), seed=0)
    for budget in 1, 4, 4:
        account.train({"a": 0, "b": 0, "c": 1}, budget, continued)
    assert account.curve == [(spent, 1)]


def test_the_winner_is_chosen_by_its_loss_among_full_trainings_within_the_epochs():
    benchmark = grid(epochs=12)
    account = Account(benchmark, seed=0)
    for row, budget in (24, 4), (124, 1), (25, 4):
        account.train(benchmark.config(row), budget)
    with pytest.raises(Spent):
        account.train(benchmark.config(124), 4)
    assert account.curve == [(4, 24), (9, 24)]
    assert [methods.score_at(account.curve, epochs) for epochs in (3, 4)] == [None, 24]


def test_the_standard_error_of_pooled_tasks_leaves_out_their_differences():
    tasks = [[[(1, score)] for score in scores] for scores in ([1, 3], [101, 103])]
    assert methods.pooled(tasks, 1) == pytest.approx({"mean": 52, "sem": 0.5**0.5, "count": 4})


def test_the_verdict_is_against_the_best_library_and_counts_only_a_lasting_level():
    def method(*means):
        return {"full": {"mean": means[-1], "sem": 3}, "curve": [*means[:-1], *[means[-1]] * (21 - len(means))]}

    found = {"mf-bo": method(None, 4, 9, 2), "a": method(5), "b": method(7), "largest first": method(0)}
    verdict = methods.verdict(methods.GROUPS["taskset"], found)
    assert verdict == {"best_peer": "a", "lead": pytest.approx({"mean": 3, "sem": 18**0.5}), "level_after": 0.2}


def test_the_rule_trains_the_best_four_of_the_32_largest():
    account = Account(grid(epochs=48), seed=0)
    with pytest.raises(Spent):
        largest_first(grid(), account, seed=0)
    assert account.curve == [(36, 124), (40, 124), (44, 124), (48, 124)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PEERS if name != "optuna gp"])
def test_each_peer_tries_its_starts_first_and_stops_some_trials_early(name, monkeypatch):
    pytest.importorskip(PACKAGES[name.split()[0]], reason="see experiments/requirements.txt")
    benchmark, asked = grid(epochs=30), []
    account, starts = Account(benchmark, seed=0), benchmark.starts(seed=0)
    train = account.train

    def noting(config, budget, continued):
        asked.append((benchmark.row(config), budget))
        return train(config, budget, continued)

    monkeypatch.setattr(account, "train", noting)
    with contextlib.suppress(Spent):
        PEERS[name](benchmark, account, 0, starts)
    rows = list(dict.fromkeys(row for row, _ in asked))
    assert rows[: len(starts)] == list(map(benchmark.row, starts))
    assert 0 < len({row for row, budget in asked if budget == 4}) < len(rows)
