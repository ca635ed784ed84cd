"""The help of each command."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, image_folder
from typer.main import get_command

from nago.cli import app
from nago.cli.help import EXAMPLES

COMMANDS = {(name,): command for name, command in get_command(app).commands.items()}
COMMANDS |= {("data", name): command for name, command in COMMANDS.pop(("data",)).commands.items()}


def sections(text):
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.M))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_has_a_whole_summary_an_example_and_its_flags_in_groups(cli, words):
    command = COMMANDS[words]
    summary = inspect.cleandoc(command.help).partition(". ")[0]
    assert "".join(summary.split()) in "".join(cli(*words[:-1], "--help").stdout.split())

    groups = sections(cli(*words, "--help").stdout)
    examples = (groups.pop("Example", None) or groups.pop("Examples")).splitlines()
    for example in map(shlex.split, examples):
        assert example[: 1 + len(words)] == ["nago", *words]
        command.make_context("nago", example[1 + len(words) :])
    listed = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M) for text in groups.values()]
    flags = [next(flag for flag in one.opts if flag[:2] == "--") for one in command.params if one.opts[0][0] == "-"]
    assert sorted(flag for group in listed for flag in group) == sorted([*flags, "--help"])
    assert max(map(len, listed)) <= 20


@pytest.mark.slow
def test_the_examples_run(cli):
    image_folder(Path("my-images"))
    shutil.copy(ROOT / "examples/fading.py", "my_plugin.py")
    for name, examples in EXAMPLES.items():
        for example in examples if name not in ("auto", "doctor") else []:  # These take minutes, and have their tests.
            cli(*shlex.split(example)[1:])
