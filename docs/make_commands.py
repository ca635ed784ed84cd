"""Write the reference of the commands from their help.

Typer's versions draw on different copies of Click, so a command has no type here.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from typer.main import get_command

from nago.cli import app
from nago.settings import AUTO, FIT_MANY, REFINE, SEARCH

_SETTINGS = {
    (setting.flag, setting.description)
    for schema in (AUTO, FIT_MANY, REFINE, SEARCH)
    for setting in schema.settings.values()
}
_OPENING = """# Commands

<!-- Written by `make reference` from the commands' help. Edit that, not this page. -->

Every command takes `--help`, and `--json` to print its result as one JSON value. It exits with 2 if a setting or a file
cannot be used, and with 1 after any other failure. [Settings](settings.md) describes the flags that commands share."""


def _commands(group: Any, heading: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each command, after its heading and its name."""
    for name, command in group.commands.items():
        own = heading or command.rich_help_panel
        if hasattr(command, "commands"):
            yield from ((own, f"{name} {inner}", one) for _, inner, one in _commands(command, own))
        else:
            yield own, name, command


def _is_setting(parameter: Any) -> bool:
    return (parameter.opts[0], (parameter.help or "").removesuffix(" May be repeated.")) in _SETTINGS


def _row(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        spelling = parameter.name.upper() + ("..." if parameter.nargs < 0 else "")
    else:
        spelling = " / ".join(sorted([*parameter.opts, *parameter.secondary_opts], key=len))
        spelling += "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    has_default = isinstance(parameter.default, str | int | float) and not isinstance(parameter.default, bool)
    meaning = (parameter.help or "") + (f" Default: {parameter.default}." if has_default else "")
    return "| " + " | ".join(cell.strip().replace("|", "\\|") for cell in (f"`{spelling}`", meaning)) + " |"


def _entry(name: str, command: Any) -> list[str]:
    examples = "".join(f"$ {line}\n" for line in command.epilog.splitlines())
    parts = [f"### nago {name}", inspect.cleandoc(command.help), f"```console\n{examples}```"]
    parameters = [one for one in command.params if one.name != "as_json"]
    if own := [one for one in parameters if not _is_setting(one)]:
        parts.append("\n".join(["| Argument or flag | Meaning |", "| --- | --- |", *map(_row, own)]))
    if shared := [f"`{one.opts[0]}`" for one in parameters if _is_setting(one)]:
        parts.append(f"Its [settings](settings.md): {', '.join(shared)}.")
    return parts


def page() -> str:
    groups: dict[str, list[str]] = {}
    for heading, name, command in _commands(get_command(app)):
        groups.setdefault(heading, [f"## {heading}"]).extend(_entry(name, command))
    return "\n\n".join([_OPENING, *(part for parts in groups.values() for part in parts)]) + "\n"
