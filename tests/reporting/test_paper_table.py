"""The table for a paper."""

import statistics
from pathlib import Path

from helpers import DIGITS_ARCH, bowl, plane

import nago


def cells(path):
    return [line.strip("| ").split(" | ") for line in Path(path).read_text().splitlines()[2:]]


def test_runs_of_one_network_share_a_row_with_their_mean_and_deviation(cli):
    short = {"epochs": 1, "train_size": 100}
    several = nago.fit_many(["speedrun"] * 3, output="seeds", **short)
    nago.fit(DIGITS_ARCH, output=r"a_b & 50% <i>|\x", **short)
    shown = cli("report", "seeds", r"a_b & 50% <i>|\x", "--format=latex", "--format=markdown").stdout
    first, second = cells("report/table.md")
    deviation = statistics.stdev(run["test_accuracy"] for run in several["runs"])
    assert first[:4] == ["speedrun", "digits", "test accuracy", f"{several['test_accuracy']:.2%}"]
    assert first[4].startswith(f"{100 * deviation:.2f}") and first[5] == "3"
    assert (second[0], second[4], second[5]) == (r"a\_b \& 50% \<i\>\|\\x", "", "1")
    latex = Path("report/table.tex").read_text()
    assert r"a\_b \& 50\% \textless{}i\textgreater{}\textbar{}\textbackslash{}x & digits" in latex and latex in shown


def test_studies_of_one_method_share_a_row():
    best = {}
    for method in "random", "bohb":
        for seed in 0, 1:
            study = nago.search(space=plane(), task=bowl, method=method, trials=5, seed=seed, output=f"{method}{seed}")
            best.setdefault(method, []).append(study.best().metrics["error"])
    nago.report(["random0", "bohb0", "random1", "bohb1"], formats="markdown")
    rows = cells("report/table.md")
    assert [(row[0], row[5]) for row in rows] == [("random", "2"), ("bohb", "2")]
    assert all(abs(float(row[3]) / statistics.mean(best[row[0]]) - 1) < 1e-2 for row in rows)
