"""Write the reference: the settings' page, the keywords that editors show, and the pages on commands and the API."""

from pathlib import Path

import make_api
import make_commands

from nago.settings import AUTO, FIT, FIT_MANY, REFINE, SEARCH
from nago.settings.schema import PYTHON_ONLY, SWITCH, Setting

ROOT = Path(__file__).parent.parent
NOTE = "Written by `make reference` from the declarations in nago/settings."
FUNCTIONS = {"search": SEARCH, "refine": REFINE, "fit": FIT, "fit_many": FIT_MANY}
SCHEMAS = {"auto": AUTO} | FUNCTIONS


def _row(setting: Setting) -> str:
    flag = {SWITCH: f"`{setting.flag}`", PYTHON_ONLY: ""}.get(setting.metavar, f"`{setting.flag} {setting.metavar}`")
    users = [name for name, schema in SCHEMAS.items() if schema.settings.get(setting.name) == setting]
    cells = f"`{setting.name}`", flag, setting.description, ", ".join(users), "yes" if setting.may_change else ""
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    lines = [
        "# Settings",
        "",
        f"<!-- {NOTE} -->",
        "",
        "A setting has one name as a keyword in Python and as a key in a YAML file. `nago train` takes those of",
        "`fit_many`, and `create_study` and `plan_search` those of `search`. A switch also has a `--no-` form.",
    ]
    groups: dict[str, dict[str, Setting]] = {}
    for schema in SCHEMAS.values():
        for setting in schema.settings.values():
            groups.setdefault(setting.group, {})[setting.name] = setting
    for title, settings in groups.items():
        heading, _, remark = title.partition(" (")
        lines += ["", f"## {heading}", ""]
        lines += [f"{remark[0].upper()}{remark[1:-1]}.", ""] if remark else []
        lines += ["| Setting | Flag | Meaning | Of | May change on resuming |", "| --- | --- | --- | --- | --- |"]
        lines += map(_row, settings.values())
    return "\n".join(lines) + "\n"


def _accepted(setting: Setting) -> str:
    """Any number or switch may also be given as text, such as "4M"."""
    declared = getattr(setting.type, "__name__", str(setting.type)).removesuffix(" | None")
    kinds = {"int": "float | str", "float": "float | str", "bool": "bool | str", "str": "str"}
    kinds["pathlib.Path"] = "str | os.PathLike[str]"
    return f"{kinds[declared]} | None" if declared in kinds else "Any"


def keywords() -> str:
    """A TypedDict for the `**settings` of each function, on top of the settings that all of them share."""
    shared = {
        name: setting
        for name, setting in SEARCH.settings.items()
        if all(name in schema.settings for schema in FUNCTIONS.values())
    }
    classes = {"SharedKeywords(TypedDict": shared.values()}
    for name, schema, base, known in [
        ("Fit", FIT, "Shared", shared),
        ("FitMany", FIT_MANY, "Fit", FIT.settings),
        ("Search", SEARCH, "Shared", shared),
        ("Refine", REFINE, "Shared", shared),
    ]:
        own = [one for key, one in schema.settings.items() if key not in known]
        classes[f"{name}Keywords({base}Keywords"] = own + ([shared["dataset"]] if name == "Refine" else [])
    classes["AutoKeywords(TypedDict"] = AUTO.settings.values()
    lines = [f'"""{NOTE}"""', "", "import os", "from typing import Any, TypedDict"]
    for head, settings in classes.items():
        lines += ["", f"class {head}, total=False):"]
        is_argument = not head.startswith("Refine")
        lines += [f"    {one.name}: {_accepted(one)}" for one in settings if one.name != "dataset" or not is_argument]
    return "\n".join(lines) + "\n"


FILES = {
    ROOT / "docs" / "settings.md": page,
    ROOT / "nago" / "settings" / "keywords.pyi": keywords,
    ROOT / "docs" / "commands.md": make_commands.page,
    ROOT / "docs" / "api.md": make_api.page,
}

if __name__ == "__main__":
    for path, content in FILES.items():
        path.write_text(content())
