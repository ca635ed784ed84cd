"""Reports on maximised objectives, and on odd text and numbers."""

import html
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import plane, rewrite_journal

import nago

ODD = "caf\udce9\x1b[31m"
SHOWN = r"caf\udce9\x1b[31m"


def plots(report, section):
    [text] = re.findall(f'<section id="{section}">.*?</section>', report.files[0].read_text(), re.S)
    found = re.findall('data-figure="(.*?)"', text)
    return [json.loads(html.unescape(figure), parse_constant=pytest.fail) for figure in found]


def searched(output, signs):
    """One search, whose objectives are negated and maximised where `signs` is -1."""

    def task(config, budget, seed):
        error = config["x"] + np.random.default_rng(seed).normal(0, 0.02) + 50 * (config["x"] > 0.9)
        return {"a": signs[0] * error, "b": signs[1] * (config["y"] - config["x"])}

    settings = {
        "method": "random",
        "budgets": [1],
        "repeats": 2,
        "trials": 60,
        "objectives": ["a", "b"],
        "directions": "min,min",
    }
    nago.search(space=plane(), task=task, output=output, **settings)
    path = Path(output, "study.json")
    record = json.loads(path.read_text())
    record["settings"]["directions"] = ["minimize" if sign > 0 else "maximize" for sign in signs]
    path.write_text(json.dumps(record))
    return output


@pytest.fixture(scope="module", params=[(-1, 1), (-1, -1), (1, -1)])
def mirrored(request, tmp_path_factory):
    """The reports of one search and of its mirror image, and the signs of the latter."""
    folder = tmp_path_factory.mktemp("mirrored")
    plain = nago.report(searched(folder / "plain", (1, 1)), formats="hpbandster")
    return plain, nago.report(searched(folder / "mirror", request.param), formats="hpbandster"), request.param


def test_a_maximised_objective_gives_the_mirror_image_of_each_plot(mirrored):
    plain, mirror, signs = mirrored
    axes = {"a": signs[0], "b": signs[1]}
    for section in "progress", "front", "spread", "settings", "distribution":
        assert plots(plain, section)
        for ours, theirs in zip(plots(mirror, section), plots(plain, section), strict=True):
            for axis in "xy":
                layout = theirs["layout"][f"{axis}axis"]
                if "time" in layout["title"]["text"] or layout["type"] == "category":
                    continue
                sign = axes.get(layout["title"]["text"], 1)
                for trace, other in zip(ours["data"], theirs["data"], strict=True):
                    assert trace[axis] == pytest.approx([sign * value for value in other[axis]])
                zoom = sorted(sign * end for end in layout.get("range", []))
                assert ours["layout"][f"{axis}axis"].get("range", []) == pytest.approx(zoom)


def test_a_maximised_objective_gives_the_same_front_and_the_mirrored_best(mirrored):
    plain, mirror, signs = mirrored
    assert mirror.tables["front"].trial.tolist() == plain.tables["front"].trial.tolist()
    assert mirror.tables["studies"].directions.item().count("maximize") == signs.count(-1)
    best = mirror.tables["distribution"]["highest" if signs[0] < 0 else "lowest"].item()
    assert best == signs[0] * plain.tables["distribution"]["lowest"].item()
    assert ("Results below the bottom" if signs[0] < 0 else "Results above the top") in mirror.files[0].read_text()


def test_hpbandsters_losses_are_the_same_for_a_maximised_objective(mirrored):
    plain, mirror, _ = mirrored
    losses = [
        [json.loads(line)[3]["loss"] for line in one.files[-1].read_text().splitlines()] for one in (plain, mirror)
    ]
    assert losses[0] == losses[1]


def test_studies_of_other_directions_get_plots_of_their_own(mirrored):
    plain, mirror, signs = mirrored
    both = nago.report([one.files[0].parent for one in (plain, mirror)])
    assert len(plots(both, "front")) == 2
    assert len(plots(both, "progress")) == (4 if signs[0] < 0 else 2)


def test_undecodable_bytes_and_escapes_are_shown_as_text():
    with nago.create_study(
        space=plane(), objectives=[ODD], directions="min", method="random", trials=3, output=ODD
    ) as study:
        study.tell(study.ask(), {ODD: 1, "note": ODD})
        study.tell(study.ask(), error=ODD)
    report = nago.report(ODD, formats="csv,pdf,png,hpbandster")
    for path in report.files:
        if path.suffix in (".html", ".csv"):
            text = path.read_text().partition("<script>")[0]
            assert SHOWN in text and "\x1b" not in text
    assert all(note.isprintable() for note in report.notes)
    assert nago.import_hpbandster(report.files[-1].parent, "again").trials[1].error == SHOWN


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("choices", "results"),
    [
        ([1, 10**30, 5, 7], [1, 10**30, 3, 2 * 10**30]),
        ([-1e308, 0.5, 1e308, 2], [-1.7e308, 0.1, 1.7e308, 1e308]),
        ([False, 2, None, (1, 1)], [0.1, 0.2, 0.3, 1e308]),
        ([1.0, math.inf, -math.inf, 2.0], [0.1, 0.2, 0.3, 0.4]),
        ([ODD, "a", "b", "c"], [0.1, 0.2, 0.3, 0.4]),
    ],
    ids=range(5),
)
def test_odd_values_are_ranked_and_reported(choices, results):
    nago.search(space=plane(), task=lambda *_: 0, method="random", budgets=[1], repeats=2, trials=48, output="s")

    def odd(trial):
        kind = trial.id // 2 % 4
        result = results[kind] if isinstance(results[kind], int) else results[kind] * (1 - trial.id % 2 / 100)
        return replace(trial, config=trial.config | {ODD: choices[kind]}, metrics={"error": result})

    rewrite_journal("s", odd)
    report = nago.report("s", formats="csv,pdf,hpbandster")
    assert report.tables["settings"].setting[0] == ODD
    assert np.isfinite(report.tables["spread"][["sd within", "sd between", "share between"]]).all(axis=None)
    assert np.isfinite(report.tables["distribution"]["median"].item())
    assert len(set(plots(report, "settings")[1]["data"][0]["x"])) == 4
    assert nago.load_study("s").best().config[ODD] == choices[0]
