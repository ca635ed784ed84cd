"""Searches with a plugged-in method or generator, as the manual describes them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import NAGO, OF_GENERATORS, ROOT, TINY, bowl, plane, wait_until
from probes import TINY_FLAGS, TINY_SPACE, plain_folder

import nago
from nago.methods.registry import REGISTRY

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("name", ["squeeze.py", "ladder.py", "climb.py"])
def test_an_example_is_short_stands_in_the_manual_and_passes_the_check(name, cli):
    text = (EXAMPLES / name).read_text()
    assert len(text.splitlines()) < 30
    assert text in (ROOT / "docs" / "plugins.md").read_text()
    assert Path(name).stem in cli("check-plugin", EXAMPLES / name).stdout


def test_a_study_of_a_plugged_in_method_resumes_from_its_folder_alone(cli):
    shutil.copy(EXAMPLES / "climb.py", ".")
    flags = ["--plugin", "climb.py", "--method", "climb", "--dataset", plain_folder(), "--max-epochs", 1, *TINY_FLAGS]
    assert "neighbour" in cli("list", "methods", "--plugin", "climb.py").stdout
    cli("search", *flags, "--trials", 2, "--output", "whole")
    cli("search", *flags, "--trials", 1, "--output", "study")
    Path("climb.py").unlink()
    del REGISTRY.entries["climb"]
    assert "climb" in cli("status", "study").stdout
    assert "climb" not in REGISTRY.entries
    cli("search", "study", "--trials", 2)
    whole, resumed = ([trial.config for trial in nago.load_study(name).trials] for name in ("whole", "study"))
    assert whole == resumed


def test_a_plugged_in_method_maximises_and_refines():
    nago.load_plugin(EXAMPLES / "climb.py")
    study = nago.search(space=plane(), task=bowl, method="climb", direction="maximize", trials=40)
    assert study.best().metrics["error"] > 0.6
    arch = nago.Generator(nago.Chain(3), max_params=1000).sample(0, image_size=8, classes=2)
    refined = nago.refine(arch, dataset=plain_folder(), method="climb", epochs=1, trials=2, pool=4, compile=False)
    assert [trial.state for trial in refined.trials] == ["done", "done"]


def test_a_study_of_a_method_class_says_how_to_resume(cli):
    class Mine(nago.Optimizer):
        def ask(self, rng):
            return nago.Proposal(self.space.sample(rng), self.max_budget)

    nago.search(plain_folder(), method=Mine, max_epochs=1, trials=1, output="study", **TINY_SPACE)
    assert "pass that class" in cli("search", "study", status=2).stderr
    assert len(nago.resume("study", method=Mine, trials=2).trials) == 2


@pytest.mark.parametrize(
    ("proposal", "named"),
    [
        ("self.space.sample(rng)", "Proposal"),
        ("nago.Proposal({}, 1)", "bottom_k"),
        ("nago.Proposal(self.space.sample(rng), 0.5)", "budget"),
        ("nago.Proposal(self.space.sample(rng) | {'top_m': 3}, 1)", "top_m"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_faulty_method_is_named_before_any_training(proposal, named, cli):
    lines = ["import nago", "@nago.register_method('faulty')", "class Faulty(nago.Optimizer):"]
    Path("faulty.py").write_text("\n".join([*lines, f"    def ask(self, rng): return {proposal}"]))
    search = ["search", "--plugin", "faulty.py", "--method", "faulty", "--dataset", plain_folder(), *TINY_FLAGS]
    for words in ["check-plugin", "faulty.py"], [*search, "--max-epochs", 1, "--trials", 1]:
        error = cli(*words, status=2).stderr
        assert "method faulty" in error and named in error
    assert not Path("runs/search/trials").exists()


@pytest.mark.parametrize("method", OF_GENERATORS)
def test_every_method_searches_a_plugged_in_generator(method):
    settings = {"plugins": EXAMPLES / "ladder.py", "space": "ladder", "dataset": "digits", "ranges": {"depth": "3..4"}}
    settings |= {"max_params": TINY.max_params, "objectives": "error", "budgets": [1], "output": "study"}
    trials = {"evolution": 12, "bo": 7, "mobo": 7, "mf-bo": 7}.get(method, 9)
    study = nago.search(task=lambda config, budget, seed: config["p"], method=method, trials=trials, **settings)
    assert all(trial.config.keys() == {"depth", "p"} and trial.state == "done" for trial in study.trials)
    assert ("model" in study.summary()["sources"]) == (method not in ("random", "hyperband"))
    assert len(study.sample()[0].operations) == 2 * study.best().config["depth"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"conv1x1"', '"conv9"', "conv9"),
        ("        return graph", "        graph.add_edge((0, 0), (0, 0))\n        return graph", "cycle"),
        ('"conv1x1"', '"squeeze"', "squeeze"),
    ],
    ids=["unknown operation", "cycle", "wrong shape"],
)
def test_a_faulty_generator_or_operation_is_named_before_any_training(old, new, named, cli):
    Path("ladder.py").write_text((EXAMPLES / "ladder.py").read_text().replace(old, new))
    Path("squeeze.py").write_text((EXAMPLES / "squeeze.py").read_text().replace("padding=1", "padding=2"))
    plugins = ["--plugin", "squeeze.py"] * (named == "squeeze") + ["--plugin", "ladder.py"]
    error = cli("search", *plugins, "--space", "ladder", "--max-epochs", 1, "--trials", 1, status=2).stderr
    assert named in error and ("ladder" in error or named == "squeeze")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_search_with_three_plugins_is_killed_and_resumed_and_its_winner_is_trained_and_exported():
    def run(*words):
        done = subprocess.run([*NAGO, *words, "--json"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr.rpartition("Next: nago ")[2].split()

    names = "squeeze.py", "ladder.py", "climb.py"
    for name in names:
        Path(name).write_text((EXAMPLES / name).read_text().replace('"conv1x1"', '"squeeze"'))
    flags = [f"--plugin={name}" for name in names] + ["--space=ladder", "--range=depth=3..4", "--method=climb"]
    flags += ["--engine=local", "--parallel=1", "--max-params=5k", "--max-epochs=4", "--trials=2", "--batch-size=4"]
    flags += [f"--dataset={plain_folder()}", "--device=cpu", "--no-compile", "--output=study"]
    with subprocess.Popen([*NAGO, "search", *flags], stderr=subprocess.DEVNULL) as driver:
        try:
            wait_until(lambda: Path("study/trials/0001/checkpoint.pt").exists() or driver.poll() is not None)
        finally:
            driver.kill()
    assert [trial.state for trial in nago.load_study("study").trials] == ["done", "running"]
    for name in names:
        Path(name).unlink()

    summary, _ = run("search", "study")
    assert (summary["method"], summary["done"], summary["failed"]) == ("climb", 2, 0)
    assert nago.load_study("study").manifest.engine["engine"] == "local"
    _, (_, *run_with_plugins) = run("train", "study", "--epochs=1", "--no-compile", "--output=final")
    assert "squeeze" in Path("final/architecture.json").read_text()
    run("export", *run_with_plugins, "--output=final.onnx")
    assert Path("final.onnx").stat().st_size
