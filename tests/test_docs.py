"""The manual's examples run, its links lead somewhere, and its generated pages are up to date."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import make_benchmarks
import numpy as np
import pytest
import soundfile
import yaml
from helpers import ROOT
from PIL import Image
from sklearn.datasets import load_digits

import nago

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"(?:Save this as\s`([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.S)
QUICK = {"data.md", "generator.md"}
"""The pages whose examples run without the slow tests."""
NEEDS = {"clusters.md": "slurm", "training.md": "pretrained", "trunks.md": "pretrained"}
GENERATED = {"api.md", "commands.md", "settings.md"}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def lay_out_data():
    """What the pages take the reader to have."""
    digits = load_digits()
    for index in range(200):
        (folder := Path(f"my-images/{digits.target[index]}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * digits.images[index]).astype(np.uint8)).save(folder / f"{index}.png")
    Path("calls").mkdir()
    for index in range(48):
        pitches = np.linspace(400, 1200, 2000 + index)[:: 1 - 2 * (index % 2)]
        name = f"calls/{['up', 'down'][index % 2]}_speaker{index // 8}_{index}.wav"
        soundfile.write(name, np.sin(2 * np.pi * pitches.cumsum() / 8000), 8000)
    for name in "examples", "experiments":
        Path(name).symlink_to(ROOT / name)


def marks_of(page):
    names = [*["slow"] * (page.name not in QUICK), *filter(None, [NEEDS.get(page.name)])]
    return [getattr(pytest.mark, name) for name in names]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=marks_of(page))
        for page in PAGES
        if re.search("```(sh|python|console)", page.read_text()) and page.name not in {"tutorial.md", *GENERATED}
    ],
)
def test_the_examples_run(page, cli):
    lay_out_data()
    for name, kind, text in BLOCK.findall(re.sub(r"--max-hours [\d.]+", "--max-hours 0.003", page.read_text())):
        if name:
            Path(name).write_text(text)
        elif kind == "python":
            exec(text, {})
        else:
            for program, *words in (shlex.split(line.removeprefix("$ ")) for line in text.splitlines()):
                if program == "nago":
                    cli(*words)
                elif program == "python":
                    subprocess.run([sys.executable, *words], check=True)
                else:
                    assert "pip" in program or "venv" in words


def test_the_manual_stays_short():
    words = {page.name: len(page.read_text().split()) for page in DOCS.glob("*.md") if page.name not in GENERATED}
    assert sum(words.values()) < 16_000 and words["benchmarks.md"] < 2_800


def test_a_page_cites_every_result_and_every_experiment(monkeypatch):
    read, result = set(), make_benchmarks.result
    monkeypatch.setattr(make_benchmarks, "result", lambda name: read.add(name) or result(name))
    text = make_benchmarks.page() + make_benchmarks.claims()
    text += "".join(page.read_text() for page in [*PAGES, ROOT / "experiments" / "README.md"])
    assert {path.stem for path in make_benchmarks.RESULTS.iterdir()} - read <= {"on_gpu", "ranking_table"}
    scripts = {path.stem: path.read_text() for path in (ROOT / "experiments").glob("*.py")}
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", "".join(scripts.values()), re.M))
    assert [name for name in scripts if name not in imported and f"{name}.py" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose_of(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], file


@pytest.mark.parametrize("listing", ["docs/index.md", "mkdocs.yml"])
def test_every_page_is_listed(listing):
    assert set(re.findall(r"[\w-]+\.md", (ROOT / listing).read_text())) | {"index.md"} >= {
        page.name for page in DOCS.glob("*.md")
    }


def test_the_api_page_has_an_entry_for_each_public_name():
    entries = re.findall(r"^### (?:class )?(\w+)", (DOCS / "api.md").read_text(), re.M)
    assert sorted(entries) == sorted(nago.__all__)


@pytest.mark.parametrize("path", make_benchmarks.FILES, ids=lambda path: path.name)
def test_the_figures_are_those_of_the_recorded_results(path):
    assert path.read_text() == make_benchmarks.FILES[path](), "Run make reference."


def test_a_changed_result_changes_the_benchmarks_and_the_readme(monkeypatch, tmp_path):
    results = shutil.copytree(make_benchmarks.RESULTS, tmp_path / "results")
    race = results / "race_eurosat.json"
    race.write_text(re.sub(r'"test_accuracy": [\d.]+', '"test_accuracy": 0.777', race.read_text()))
    monkeypatch.setattr(make_benchmarks, "RESULTS", results)
    assert "77.7 ± 0.0" in make_benchmarks.page() and "77.7 ± 0.0" in make_benchmarks.readme()


def test_only_the_generated_pages_give_means_and_spreads():
    with_figures = {page.name for page in PAGES if re.search(r"\d ± \d", prose_of(page))}
    assert with_figures == {path.name for path in make_benchmarks.FILES}


def test_the_citation_and_the_upgrade_notes_name_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == nago.__version__
    assert f" {nago.__version__.rpartition('.')[0]}\n" in (DOCS / "upgrading.md").read_text()


@pytest.mark.slow
def test_the_site_builds_without_a_warning(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path / "site"]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert {path.stem for path in tmp_path.glob("site/*.html")} >= {page.stem for page in DOCS.glob("*.md")}
    assert "<code>--image-size N|HxW</code>" in (tmp_path / "site" / "settings.html").read_text()


@pytest.mark.slow
def test_the_notebook_runs_and_its_onnx_file_scores_as_its_run(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    check = "assert result.test_accuracy > 0.8\nassert abs(onnx_accuracy - result.test_accuracy) < 0.01"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    nbclient.execute(notebook, cwd=tmp_path)
    assert (tmp_path / "runs" / "tour" / "search" / "report.html").exists()


@pytest.mark.slow
def test_the_tutorial_runs_and_its_script_agrees_with_predict(tmp_path):
    import make_tutorial

    digits = load_digits()
    names = ["airplane", "automobile", "bird", "cat"]
    for index in np.flatnonzero(digits.target < len(names)):
        path = tmp_path / "images" / names[digits.target[index]] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * digits.images[index]).astype(np.uint8)).resize((16, 16)).save(path)
    make_tutorial.lay_out(tmp_path / "images", tmp_path)
    Image.open("new/cat.jpg").resize((30, 24)).save("new/cat.jpg")

    page = re.sub(r"--max-hours [\d.]+", "--max-hours 0.005", make_tutorial.PAGE.read_text())
    output = make_tutorial.followed(page, tmp_path)

    [(name, percent)] = re.findall(r"\$ python classify.py .*\n(\w+) ([\d.]+)%", output)
    [predicted] = nago.predict("runs/auto/final", "new/cat.jpg")
    assert (tmp_path / make_tutorial.REPORT).exists()
    assert name == predicted["class"]
    assert float(percent) / 100 == pytest.approx(max(predicted["top"].values()), abs=0.01)
