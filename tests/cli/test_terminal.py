"""What the commands print: little, and each thing once."""

import logging
import os
import pty
import subprocess
from pathlib import Path

import pytest
from clocks import counted_time
from helpers import DIGITS_ARCH, NAGO, SMALL_FLAGS, image_folder

import nago
from nago.train import fit


@pytest.mark.slow
def test_auto_prints_a_few_lines_and_each_warning_once(cli, monkeypatch):
    counted_time(monkeypatch)
    train, log = fit.train, logging.getLogger("nago.train")
    counts = iter(range(10**6))
    monkeypatch.setattr(fit, "train", lambda *given: log.warning("Fault %d here.", next(counts)) or train(*given))
    colours = image_folder(Path("colours"), count=40, size=(8, 8))
    printed = cli("auto", "--dataset", colours, "--max-hours", 0.04, "--limit", "params=20k", "--no-compile")
    lines = (printed.stderr + printed.stdout).splitlines()
    assert next(counts) > 5
    assert sum(-(-len(line) // 100) for line in lines) <= 40
    assert len(set(lines)) == len(lines)
    assert sum(line.startswith("Warning: Fault") for line in lines) == 1
    assert any("Best validation error" in line and "time left" in line for line in lines)
    summary = dict(line.split(":", 1) for line in printed.stdout.splitlines())
    assert list(summary) == ["Model", "Score", "Rivals", "Cost", "Use", "Report", "Next"]
    assert "speedrun" in summary["Rivals"] and "20k parameters" in summary["Cost"] and "mirrored" in summary["Model"]
    assert Path(summary["Use"].split()[1]).is_file() and Path(summary["Report"].strip()).is_file()


@pytest.mark.parametrize(("flags", "most", "least"), [([], 5, 2), (["--verbose"], 20, 20)])
def test_piped_a_training_has_a_few_lines_unless_it_is_verbose(cli, flags, most, least):
    DIGITS_ARCH.save("a.json")
    said = cli("train", "a.json", "--epochs", 20, "--train-size", 32, "--no-compile", *flags).stderr
    assert least <= said.count("Epoch ") <= most
    assert "\x1b" not in said


def test_a_search_that_cannot_reach_its_largest_budget_says_so_before_it_starts(cli):
    printed = cli("search", *SMALL_FLAGS, "--max-epochs", 4, "--trials", 2, "--no-compile", "--verbose")
    assert "no trial of this search will get beyond a budget of 1, of the 4" in printed.stderr.partition("Trial 0")[0]
    assert "at a budget of only 1 of 4" in printed.stdout
    assert "Warning" not in cli("search", "runs/search", "--trials", 12, "--dry-run", "--no-estimate").stderr


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda: nago.fit("timm/mobilnetv3_smal_100.lamb_in1k"), "mobilenetv3_small_100.lamb_in1k"),
        (lambda: nago.fit("timm/resnet18x"), "resnet18"),
        (lambda: nago.search(learning=0.1), "learning_rate"),
    ],
)
def test_an_unknown_name_among_many_gets_the_nearest_few(call, meant):
    with pytest.raises(nago.ConfigError, match=meant) as caught:
        call()
    assert len(str(caught.value)) < 450


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_best_so_far_and_the_time_left():
    ours, theirs = pty.openpty()
    command = [*NAGO, "search", *SMALL_FLAGS, "--budgets=8", "--trials=4", "--no-compile"]
    shown = b""
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ):
        os.close(theirs)
        with pytest.raises(OSError):  # That is how a terminal ends.
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert all(words in shown.decode() for words in ("━", "Best val_error", "time left"))
    assert b"%. " not in shown
