"""The settings are spelled out for `help()`, for editors and in the reference page."""

import inspect
import pydoc
from pathlib import Path

import pytest
from helpers import ROOT
from make_reference import FILES

import nago
from nago.settings import FIT, FIT_MANY, REFINE, SEARCH

SCHEMAS = {"fit": FIT, "fit_many": FIT_MANY, "refine": REFINE}
SCHEMAS |= dict.fromkeys(["search", "plan_search", "create_study"], SEARCH)


@pytest.mark.parametrize("name", SCHEMAS)
def test_help_and_the_signature_show_every_setting(name):
    function = getattr(nago, name)
    parameters = inspect.signature(function).parameters
    assert SCHEMAS[name].settings.keys() <= parameters.keys()
    assert parameters["seed"].default == 0
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    shown = " ".join(pydoc.render_doc(function, renderer=pydoc.plaintext).replace("-\n", "-").split()).replace(
        "- ", "-"
    )
    for setting in SCHEMAS[name].settings.values():
        assert f"{setting.name}: {setting.help}".replace("- ", "-") in shown


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_reference_is_up_to_date(path):
    assert path.read_text() == FILES[path](), "Run make reference."


@pytest.mark.slow
def test_mypy_knows_the_keywords(monkeypatch):
    api = pytest.importorskip("mypy.api")
    lines = [
        "import nago",
        "nago.search('digits', max_epochs=4, max_params='4M', directions=['maximize'], pins={'mid_n': 1})",
        "nago.fit('arch.json', 'digits', epochs=2, output='run', compile=False)",
        "nago.refine('study', dataset='digits', pool=8)",
        "nago.create_study(dataset='digits', trials=3)",
        "nago.search(max_epocs=4)",
        "nago.fit('arch.json', epochs=[2])",
    ]
    Path("user.py").write_text("\n".join(lines))
    Path("mypy.ini").write_text("[mypy]\nfollow_imports = silent\nignore_missing_imports = true\n")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    found = api.run(["user.py", "--no-site-packages"])[0]
    assert {line.split(":")[1] for line in found.splitlines() if ": error:" in line} == {"6", "7"}, found
