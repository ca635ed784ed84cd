"""docs/code.md tells the truth about the code."""

import re
import sys
from pathlib import Path

from helpers import ROOT

PACKAGE = ROOT / "nago"
MAP = (ROOT / "docs" / "code.md").read_text()
STOPS = re.findall(r"^\| \d+\. `(.*?)`, `(.*?)`", MAP, re.M)


def test_a_trial_calls_into_the_ten_places_on_the_map_and_at_most_sixty_files(cli):
    search = "search", "--dataset", "digits", "--space", "hnag-small", "--trials", 1, "--max-epochs", 1
    cli(*search, "--train-size", 100, "--output", "first")  # What runs on importing is not counted.
    called = set()

    def note(frame, event, _):
        if event == "call":
            called.add((frame.f_code.co_filename, frame.f_code.co_qualname))

    sys.setprofile(note)
    try:
        cli(*search, "--train-size", 100, "--output", "second")
    finally:
        sys.setprofile(None)
    ours = {(Path(file), part) for file, name in called if file.startswith(str(PACKAGE)) for part in name.split(".")}
    assert [(file, name) for file, name in STOPS if (PACKAGE / file, name) not in ours] == []
    assert len(STOPS) == 10 and len({file for file, _ in ours}) <= 60


def test_the_map_names_every_package_and_each_has_its_tests():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert set(re.findall(r"^\| `([a-z_]+)` \|", MAP, re.M)) == packages
    assert packages <= {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}


def test_the_files_on_the_map_exist():
    assert [file for file in re.findall(r"`(\w+/[\w/]+\.py)`", MAP) if not (PACKAGE / file).exists()] == []
