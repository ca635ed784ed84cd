"""Write the reference of the Python API from the signatures and docstrings in the source."""

import ast
import inspect
import re
import textwrap
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import nago

TOPICS = {
    "From data to a model": ("auto.md", ("pipeline.auto",)),
    "Searching": ("searching.md", ("study", "engines", "core.trial", "search_spaces.domain")),
    "Training": ("training.md", ("train", "pipeline.fit_many", "inference.evaluation", "settings")),
    "Using and measuring a network": ("exporting.md", ("inference",)),
    "Data": ("data.md", ("data",)),
    "Generators": ("generator.md", ("generators", "search_spaces.spaces")),
    "One network": ("generator.md", ("architecture", "models")),
    "Plug-ins": (
        "plugins.md",
        (
            "methods",
            "targets",
            "models.baselines",
            "models.spec",
            "data.formats",
            "pipeline.families",
            "pipeline.conditions",
        ),
    ),
    "Reports": ("reports.md", ("reporting",)),
    "Tabular benchmarks": ("cells.md", ("study.tables", "papers.cells")),
    "Refining and cells": ("refining.md", ("papers", "study.refining", "generators.edits", "models.proxies")),
    "Errors": (None, ("core.errors",)),
}
"""Each topic's page in the manual, and the packages whose public names it has."""
MEMBERS = {
    "Architecture": "save load to_networkx",
    "ArrayFormat": "read",
    "AutoResult": "test_accuracy model",
    "Dataset": "from_arrays from_torch describe identity",
    "Darts": "genotype model",
    "Encoder": "embed save load",
    "Generator": "sample",
    "GraphModel": "sample",
    "Family": "candidates search",
    "Format": "holds",
    "ModelSpec": "build recipe_defaults",
    "Target": "read loss scores decoded",
    "Optimizer": "ask tell loss",
    "PluggedGenerator": "sample",
    "PlusGenerator": "sample",
    "TrunkGenerator": "sample",
    "Result": "test_accuracy",
    "SearchSpace": "sample mutate",
    "Split": "fingerprint",
    "Study": "trials trial best ranking pareto_front best_generator generator best_architecture architecture sample "
    "training_settings baselines warnings edges to_dataframe summary ask tell end",
}
"""The methods and properties that are public. The others serve NAGO's own packages."""
CONSTANTS = {
    "BENCHMARK_GENERATORS": "The generators that `bench` times",
    "PRESETS": "Ready-made generators",
}
_WIDTH = 88


def _modules() -> dict[str, str]:
    """The module that each public name comes from."""
    stub = ast.parse(Path(nago.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    return {alias.name: node.module or "" for node in imports for alias in node.names}


def _topic(module: str) -> str:
    """That of the module, or else of the nearest package above it."""
    titles = {package: title for title, (_, packages) in TOPICS.items() for package in packages}
    if not (above := [package for package in titles if f"{module}.".startswith(f"{package}.")]):
        raise LookupError(f"nago.{module} has a public name. Give it a topic in TOPICS.")
    return titles[max(above, key=len)]


def _definition(thing: Any) -> Any:
    """As it is written, since `inspect.signature` spells types differently in each version of Python."""
    thing = getattr(thing, "fget", None) or getattr(thing, "func", thing)
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _default(value: object) -> str:
    value = value.value if isinstance(value, Enum) else value
    return repr(value) if isinstance(value, str | float | int | tuple | None) else "..."


def _parameters(thing: Any, annotations: Mapping[str, ast.expr | None]) -> list[str]:
    """Those that `annotations` names. The others are settings, which have a page of their own."""
    found = []
    for name, spec in inspect.signature(thing).parameters.items():
        if name not in annotations or name == "self":
            continue
        if spec.kind is spec.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        annotation = annotations[name]
        text = f"{name}: {ast.unparse(annotation)}" if annotation else name
        found.append(text if spec.default is spec.empty else f"{text} = {_default(spec.default)}")
    return found


def _arguments(function: Any) -> list[str]:
    declared = _definition(function).args
    named = [*declared.posonlyargs, *declared.args, *declared.kwonlyargs]
    found = _parameters(function, {one.arg: one.annotation for one in named})
    return [*found, f"**{declared.kwarg.arg}"] if declared.kwarg else found


def _fields(kind: type) -> list[str]:
    """The parameters of a dataclass."""
    declared = [node for base in reversed(kind.__mro__[:-1]) for node in _definition(base).body]
    fields = {ast.unparse(node.target): node.annotation for node in declared if isinstance(node, ast.AnnAssign)}
    return _parameters(kind, fields)


def _call(name: str, parameters: list[str], returns: ast.expr | None = None) -> str:
    result = f" -> {ast.unparse(returns)}" if returns else ""
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) <= _WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {one},\n" for one in parameters) + f"){result}"


def _prose(definition: Any) -> list[str]:
    """A docstring's paragraphs as Markdown."""
    paragraphs = []
    for text in filter(None, (ast.get_docstring(definition) or "").split("\n\n")):
        if text.startswith((">>>", " ")):
            paragraphs.append(f"```text\n{textwrap.dedent(text)}\n```")
        else:
            paragraphs.append(re.sub(r"(`[^`]*`)|([<*])", lambda match: match[1] or f"&#{ord(match[2])};", text))
    return paragraphs


def _function(name: str) -> list[str]:
    definition = _definition(getattr(nago, name))
    arguments = _arguments(getattr(nago, name))
    signature = _call(f"nago.{name}", arguments, definition.returns)
    note = ["[Settings](settings.md) lists the keywords."] if "**settings" in arguments else []
    return [f"### {name}", f"```text\n{signature}\n```", *_prose(definition), *note]


def _member(kind: type, name: str) -> str:
    member = getattr(kind, name)
    definition = _definition(member)
    head = f"{name}({', '.join(_arguments(member))})" if callable(member) else name
    result = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
    lines = " ".join(_prose(definition)).splitlines()
    return "\n  ".join([f"- `{head}{result}`{':' if lines else ''}", *lines])


def _class(name: str) -> list[str]:
    kind = getattr(nago, name)
    parts = [f"### class {name}"]
    if hasattr(kind, "__dataclass_fields__"):
        parts.append(f"```text\n{_call(f'nago.{name}', _fields(kind))}\n```")
    elif name != "Study" and getattr(kind.__init__, "__module__", "").startswith("nago"):
        parts.append(f"```text\n{_call(f'nago.{name}', _arguments(kind.__init__))}\n```")
    parts += _prose(_definition(kind))
    if issubclass(kind, Enum):
        parts.append(f"Its values are {', '.join(f'`{one.value}`' for one in kind)}.")
    if bases := [base.__name__ for base in kind.__bases__ if base.__name__ in nago.__all__]:
        parts.append(f"It is a subclass of `{bases[0]}`.")
    members = [_member(kind, member) for member in MEMBERS.get(name, "").split()]
    return [*parts, "\n".join(members)] if members else parts


def _entry(name: str) -> list[str]:
    if name in CONSTANTS:
        return [f"### {name}", f"{CONSTANTS[name]}, by name: {', '.join(f'`{key}`' for key in getattr(nago, name))}."]
    return _class(name) if inspect.isclass(getattr(nago, name)) else _function(name)


def page() -> str:
    modules = _modules()
    overview = ["| Topic | Names |", "| --- | --- |"]
    entries = []
    for title, (manual, _) in TOPICS.items():
        names = [name for name, module in modules.items() if _topic(module) == title]
        names.sort(key=lambda name: (name[0].isupper(), name))
        anchor = title.lower().replace(" ", "-")
        overview.append(f"| [{title}](#{anchor}) | {', '.join(f'`{name}`' for name in names)} |")
        entries += [f"## {title}", *([f"See also [the manual]({manual})."] if manual else [])]
        entries += [part for name in names for part in _entry(name)]
    opening = [
        "# Python API",
        "<!-- Written by `make reference` from the docstrings. Edit those, not this page. -->",
        "These are all the public names of `nago`, and later releases keep them working.",
    ]
    return "\n\n".join([*opening, "\n".join(overview), *entries]) + "\n"
