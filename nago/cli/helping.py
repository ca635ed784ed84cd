"""Help pages: commands and flags under headings, whole summaries, and examples that can be pasted.

Typer's versions draw on different copies of Click, so its context and formatter have no type here.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup

from nago.settings import CommonSettings

Rows = list[tuple[str, str]]
_WIDEST_NAME = 26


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
