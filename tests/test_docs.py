import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT
from typer.main import get_command

import nago
from nago.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:Save this as\s`([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
def test_the_examples_run(page, cli):
    """`console` blocks need a cluster or outside data, so only their flags are checked."""
    for name, kind, text in BLOCK.findall(page.read_text()):
        if name:
            Path(name).write_text(text)
        elif kind == "python":
            exec(text, {})
        for words in map(shlex.split, re.findall(r"(?:^|\$ |-m )nago (.*)", text.replace("\\\n", ""), re.M)):
            if kind == "sh":
                cli(*words)
            else:
                known = {flag for option in get_command(app).commands[words[0]].params for flag in option.opts}
                assert {word for word in words if word.startswith("-")} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / file).exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", (page.parent / file).read_text().lower(), re.M)
            assert heading in [title.replace(" ", "-") for title in titles]


def test_the_api_page_lists_the_public_names():
    names, members = (ROOT / "docs" / "api.md").read_text().split("## A study")
    assert sorted(re.findall(r"`(\w+)`", names)) == sorted(["nago", *nago.__all__])
    assert set(re.findall(r"`study\.(\w+)", members)) <= set(dir(nago.Study))
