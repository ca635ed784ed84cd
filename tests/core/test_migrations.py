"""Records that only a running search of an earlier release held, and which no fixture has."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES

import nago
from nago.engines.base import Ticket


def test_an_outcome_of_version_1_keeps_its_curve():
    value = {"$pruned": True, "$curve": [0.5, None], "error": 0.5}
    Path("outcome.json").write_text(json.dumps({"format": "nago-outcome", "version": 1, "value": value}))
    outcome = Ticket(Path()).outcome()
    assert (outcome.value, outcome.curve, outcome.pruned) == ({"error": 0.5}, [0.5, None], True)


@pytest.mark.parametrize(("tuned", "backend"), [(False, "plain"), (True, "auto")])
def test_a_study_that_was_not_tuned_goes_on_with_the_plain_back_end(tuned, backend):
    shutil.copytree(FIXTURES / "version-2" / "study", "study")
    record = json.loads(Path("study/study.json").read_text())
    record["execution"] = {"tuned": tuned, "backend": "auto", "compile": False}
    Path("study/study.json").write_text(json.dumps(record))
    assert nago.resume("study").manifest.execution["backend"] == backend
