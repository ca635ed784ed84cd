"""The paper's whole experiment, in miniature."""

import json
from pathlib import Path

import paper
import pytest
from helpers import image_folder

import nago

MINIATURE = [
    *("flowers102", "--samples=2", "--set=data_dir=flowers", "--set=image_size=8", "--set=cutout=2"),
    *("--set=batch_size=8", "--set=compile=false", "--set=split=official", "--train=epochs=1"),
    *("--search=min_epochs=1", "--search=max_epochs=2", "--search=trials=3", "--search=max_params=60k"),
]


@pytest.mark.parametrize("dataset", [name for name in paper.PUBLISHED if name != "imagenet"])
def test_a_dry_run_estimates_the_gpu_hours_and_writes_nothing(dataset, capsys):
    paper.main([dataset, "--dry-run"])
    found = json.loads(capsys.readouterr().out)
    assert found["final epochs"] == 4 * 8 * 600
    epochs = found["search epochs"] + found["final epochs"]
    assert found["GPU-hours at the paper's speed"] == pytest.approx(epochs * paper.EPOCH_SECONDS[dataset] / 3600, abs=1)
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.slurm
def test_on_slurm_it_ends_in_a_table_beside_the_papers_and_resumes_without_training(capsys, monkeypatch):
    for split, count in ("train", 12), ("test", 3):
        image_folder(Path("flowers", split), ("blue", "red"), count, (8 + count, 12))
    words = [*MINIATURE, "--set=engine=slurm", "--set=parallel=3", "--set=poll_interval=1"]
    paper.main(words)
    table = capsys.readouterr().out
    rows = {cells[1].strip(): cells[3:5] for cells in (line.split("|") for line in table.splitlines()[2:6])}
    assert rows["HNAG by MOBO"] == [" 2 ", " 98.1 "] and rows["Random HNAG"] == [" 2 ", " 95.3 "]
    methods = {path.name: nago.load_study(path).summary()["method"] for path in Path("runs").glob("*/search-*")}
    assert sorted(methods.values()) == ["bohb", "bohb", "mobo-bnn"]
    weights = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("weights.safetensors")}
    paper.main(words)
    assert capsys.readouterr().out == table == Path("runs/paper-flowers102/table.md").read_text()
    assert len(weights) == 8 and weights == {path: path.stat().st_mtime_ns for path in weights}
