"""What nago status says of limits, and of drivers that are gone."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from helpers import plane, wait_until

import nago
from nago.cli import studies
from nago.core import files
from nago.engines import driver as engines_driver
from nago.engines.base import Ticket
from nago.engines.driver import is_in_use
from nago.engines.slurm_commands import Entry, Unavailable


@pytest.fixture
def impatient(monkeypatch):
    """A watch that waits fails, in place of hanging."""

    class Clock:
        monotonic = time.monotonic

        def sleep(_):
            raise TimeoutError("It still watches.")

    monkeypatch.setattr(studies, "time", Clock)


def test_status_shows_the_costs_under_a_limit_and_why_proposals_were_turned_away(cli):
    def known(config):
        return {"size": 1000 * config["x"], "power": config["y"]}

    settings = {"method": "random", "budgets": [1], "trials": 8, "limits": {"size": 500, "power": 0.5}}
    study = nago.search(space=plane(), task=lambda config, *_: config["x"], known=known, output="s", **settings)
    shown = cli("status", "s").stdout
    best = study.best()
    assert "Limits: size 500, power 0.5." in shown
    assert re.search(rf"{best.id} +1 +\S+ +{best.metrics['size']:.4g} +{best.metrics['power']:.4g} ", shown)
    too_large = sum(one.config["x"] > 0.5 for one in study.rejections)
    assert re.search(rf" {too_large} like this: size \S+ is over the limit of 500", shown)
    assert re.search(rf" {len(study.rejections) - too_large} like this: power", shown)
    reasons = json.loads(cli("status", "s", "--json").stdout)["rejections"]
    assert sum(one["count"] for one in reasons) == len(study.rejections)


@pytest.mark.slow
def test_watching_ends_once_a_detached_driver_is_killed(cli, impatient):
    nago.search(space=plane(), task=lambda *_: time.sleep(120), trials=1, output="s", detach=True)
    driver = int(re.search(r"process (\d+)", engines_driver.read_board(Path("s"))["driver"])[1])
    try:
        assert "still watches" in cli("status", "s", "--watch", status=1).stderr
    finally:
        os.kill(driver, signal.SIGKILL)
    wait_until(lambda: not is_in_use(Path("s")))
    shown = cli("status", "s", "--watch").stdout
    assert "It was killed" in shown and shown.endswith("Next: nago search s --detach\n")
    assert nago.report("s").tables["studies"].state.item() == "stopped"


@pytest.mark.parametrize("queued", [True, False, None], ids=["waits", "gone", "no answer"])
def test_watching_a_driver_on_slurm_ends_only_once_slurm_has_none(cli, impatient, monkeypatch, queued):
    def entries(queue):
        if queued is None:
            raise Unavailable("Slurm is down.")
        return [Entry("7", engines_driver.DRIVER, "PENDING", "1:00", "Priority", "")] * queued

    monkeypatch.setattr(engines_driver.Queue, "entries", entries)
    nago.create_study(space=plane(), output="s").close()
    files.write_bytes(Ticket(Path("s/jobs/driver")).job_file, b"")
    engines_driver.note_driver(Path("s/jobs"), "It waits as Slurm job 7.")
    result = cli("status", "s", "--watch", status=int(queued is not False))
    assert ("It was killed" in result.output) == (queued is False)


def test_a_job_that_slurm_has_not_looked_at_has_no_reason(cli):
    nago.create_study(space=plane(), output="s").close()
    with files.writing_to(Path("s/jobs")):
        engines_driver.Board(Path("s/jobs")).set_waiting({"Slurm says None.": 2})
        assert "Waiting jobs: 2. Slurm has given no reason yet." in cli("status", "s").stdout
