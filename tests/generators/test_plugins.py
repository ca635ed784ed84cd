import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import pytest
from helpers import NAGO, OF_GENERATORS, ROOT, SMALL_FLAGS, python

import nago
from nago.search_spaces.blueprints import SPACES

EXAMPLE = ROOT / "examples" / "fading.py"


def test_the_manual_shows_the_example_and_it_passes_the_check(cli):
    assert EXAMPLE.read_text() in (ROOT / "docs" / "plugins.md").read_text()
    assert len(EXAMPLE.read_text().splitlines()) < 20
    assert [row["name"] for row in json.loads(cli("check-plugin", EXAMPLE, "--json").stdout)] == ["fading"]


@pytest.mark.slow
def test_a_study_remembers_its_plugin_after_the_file_is_gone(cli):
    shutil.copy(EXAMPLE, "mine.py")
    flags = "--plugin", "mine.py", "--bottom", "fading", "--budgets", "1", "--no-compile"
    cli("search", *SMALL_FLAGS, *flags, "--trials", "1", "--output", "s")
    Path("mine.py").unlink()
    shutil.move("s", "moved")
    subprocess.run([*NAGO, "search", "moved", "--trials", "2", "--no-compile"], check=True)
    subprocess.run([*NAGO, "sample", "moved", "--trial", "1", "--output", "a.json"], check=True)
    assert nago.Architecture.load("a.json").origin["generator"]["bottom"]["model"] == "fading"


@pytest.mark.parametrize(
    ("space", "method"), [*((space, "bohb") for space in SPACES), *(("hnag-small", method) for method in OF_GENERATORS)]
)
def test_a_plugin_works_in_every_space_and_with_every_method(space, method):
    study = nago.search(task=lambda *_: 0.5, space=space, method=method, plugins=[EXAMPLE], bottom="fading", trials=2)
    assert "Fading" in repr(study.best_generator().bottom)


def test_hnag_full_offers_a_loaded_plugin_as_a_choice():
    assert "fading" in nago.plan_search(space="hnag-full", plugins=[EXAMPLE])["ranges"]["mid_model"]


def test_an_installed_package_offers_its_model_by_an_entry_point(tmp_path):
    shutil.copy(EXAMPLE, "theirs.py")
    Path("theirs-1.dist-info").mkdir()
    Path("theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    Path("theirs-1.dist-info/entry_points.txt").write_text("[nago.graph_models]\nfading = theirs:Fading\n")
    code = "import nago; print(len(nago.Generator('fading:n=5,p=0.5').sample().operations))"
    assert python(code, env=os.environ | {"PYTHONPATH": str(tmp_path)}) == "5\n"


@pytest.mark.parametrize(
    ("draw", "fault"),
    [
        (lambda: None, "must return a networkx graph"),
        (nx.Graph, "0 nodes"),
        (lambda: nx.Graph([(0, 0)]), "self-loop"),
        (lambda: nx.cycle_graph(3, nx.DiGraph), "cycle"),
        (lambda: nx.path_graph(5000), "5,000 nodes"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: nx.gnp_random_graph(20, 0.5), "two different graphs"),
    ],
)
def test_an_unusable_model_is_named_before_the_search(draw, fault):
    @nago.register_graph_model("odd")
    @dataclass(frozen=True)
    class Odd:
        n: int = nago.tunable(2, 4)

        def sample(self, rng):
            return draw()

    with pytest.raises(nago.PluginError, match=f"'odd'.*{fault}"):
        nago.check_graph_model(Odd)
    with pytest.raises(nago.PluginError, match=f"'odd'.*{fault}"):
        nago.search(task=lambda *_: 0.5, bottom="odd", output="s")
    assert not Path("s").exists()


def test_a_name_takes_the_same_class_again_but_no_other():
    nago.load_plugin(EXAMPLE)
    nago.load_plugin(EXAMPLE)
    for name in "fading", "ws":
        with pytest.raises(nago.PluginError, match="that name is taken"):
            nago.register_graph_model(name)(nago.ER)


def test_a_plugin_that_does_not_load_is_named(cli):
    Path("broken.py").write_text("def (")
    assert "broken.py failed to load: SyntaxError" in cli("list", "graphs", "--plugin", "broken.py", status=2).stderr
