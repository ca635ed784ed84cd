"""Help pages: commands and flags under headings, whole summaries, and examples.

From top to bottom the examples work, given a folder my-images and a file my_plugin.py.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup

from nago.settings import CommonSettings

EXAMPLES = {
    "auto": ["nago auto --dataset digits --max-hours 0.02 --output runs/auto"],
    "search": [
        "nago search --dataset digits --space hnag-small --max-epochs 2 --trials 6 --output runs/s1",
        "nago search runs/s1 --trials 7 --baseline speedrun",
    ],
    "refine": ["nago refine runs/s1 --method random --pool 8 --trials 2 --output runs/refined"],
    "sample": ["nago sample runs/s1 -n 2 --output archs", "nago sample --preset cifar10 --output paper.json"],
    "train": [
        "nago train runs/s1 --epochs 5 --output runs/final",
        "nago train speedrun --dataset digits --epochs 5 --output runs/baseline",
    ],
    "status": ["nago status runs/s1 --watch", "nago status runs/final"],
    "report": ["nago report runs/s1 --format hpbandster", "nago report runs/final runs/baseline --output both.html"],
    "cancel": ["nago cancel runs/s1"],
    "import-hpbandster": ["nago import-hpbandster runs/s1/report/hpbandster --output runs/old"],
    "eval": ["nago eval runs/final"],
    "predict": ["nago predict runs/final my-images --output predictions.csv"],
    "export": ["nago export runs/final --output model.onnx"],
    "info": ["nago info runs/final --latency"],
    "draw": ["nago draw runs/final --output network.png"],
    "check": ["nago data check my-images"],
    "list": ["nago list methods"],
    "check-plugin": ["nago check-plugin my_plugin.py"],
    "bench": ["nago bench --generator paper --path plain --max-params 100k --steps 1"],
    "doctor": ["nago doctor"],
}
Rows = list[tuple[str, str]]
_WIDEST_NAME = 26


# Typer's versions draw on different copies of Click, so its context and formatter have no type here.


def _write(formatter: Any, groups: Mapping[str, Rows]) -> None:
    for heading, rows in groups.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=_WIDEST_NAME)


def _flags(command: Any, context: Any) -> dict[str, Rows]:
    """A flag without a group of its own is a general one."""
    groups: dict[str, Rows] = defaultdict(list, {"Arguments": [], CommonSettings.title: []})
    for parameter in command.get_params(context):
        if record := parameter.get_help_record(context):
            usual = "Arguments" if parameter.param_type_name == "argument" else CommonSettings.title
            groups[getattr(parameter, "rich_help_panel", None) or usual].append(record)
    return groups


def _write_about(command: Any, formatter: Any) -> None:
    """The examples are the lines of the epilog. They come before the flags, and are never wrapped."""
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text(inspect.cleandoc(command.help))
    if examples := (command.epilog or "").splitlines():
        with formatter.section("Examples" if examples[1:] else "Example"):
            formatter.write("".join(f"  {example}\n" for example in examples))


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        _write_about(self, formatter)
        _write(formatter, _flags(self, ctx))


class Commands(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        _write_about(self, formatter)
        groups: dict[str, Rows] = defaultdict(list)
        for name, command in self.commands.items():
            summary = " ".join((command.help or "").split()).partition(". ")[0].removesuffix(".")
            groups[getattr(command, "rich_help_panel", None) or "Commands"].append((name, f"{summary}."))
        _write(formatter, groups | _flags(self, ctx))
