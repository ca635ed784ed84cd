"""What every command shares: its flags, `--json`, how it prints for people, and how it ends.

Users' text is never read as markup, and is quoted in commands.
"""

import contextlib
import datetime
import functools
import inspect
import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column, Table

import nago
from nago.core import machine, values
from nago.core.errors import ConfigError, NagoError, printable
from nago.settings import CommonSettings
from nago.settings.schema import PYTHON_ONLY, SWITCH, Setting

_LOG_WIDTH = 200
_errors = Console(stderr=True, markup=False, emoji=False, highlight=False, quiet=machine.rank() > 0)
_INDENTED_UP_TO = 2**20
_PIPED_LINES = 5
_NUMBERS = re.compile(r"(?<![\w/.-])\d[\d,.]*(?![\w/])")
_VERBOSE_HELP = "Also print each trial, epoch and step of the set-up."
log = logging.getLogger(__name__)


def say(text: str) -> None:
    """A line of progress, on standard error and above any bars."""
    _errors.print(printable(text), soft_wrap=True)


def _print(console: Console, part: RenderableType) -> None:
    if isinstance(part, str):
        console.print(printable(part), soft_wrap=True)
    else:
        console.print(part)


def display(parts: Iterable[RenderableType]) -> None:
    out = Console(markup=False, emoji=False, highlight=False)
    if not out.is_terminal:
        out.width = _LOG_WIDTH
    for part in parts:
        _print(out, part)


def redraw(parts: Iterable[RenderableType]) -> None:
    """On standard error: in place of the screen's content, or in a log below it."""
    _errors.clear()
    for part in parts:
        _print(_errors, part)


def progress_bars() -> Progress:
    """Progress bars, each with a `note` beside it. A log file gets none."""
    return Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(20), TaskProgressColumn()),
        TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis")),
        console=_errors,
        transient=True,
        refresh_per_second=2,
        disable=not _errors.is_terminal,
    )


class Bar:
    """How far the work has come: a bar on a terminal, and elsewhere a plain line for each fifth."""

    def __init__(self, bars: Progress, name: str) -> None:
        self._bars, self._task = bars, bars.add_task(name, total=None, note="")
        self._fifths = 0

    def update(self, done: float, total: float | None, note: str, may_print: bool = True) -> None:
        self._bars.update(self._task, completed=done, total=total, note=printable(note))
        if total and may_print and not _errors.is_terminal and not log.isEnabledFor(logging.DEBUG):
            share = min(1, done / total)
            if int(_PIPED_LINES * share) > self._fifths:
                self._fifths = int(_PIPED_LINES * share)
                say(f"{share:.0%}. {note[:1].upper()}{note[1:]}")


def clock_time(seconds: float | None) -> str:
    return "unknown" if seconds is None else str(datetime.timedelta(seconds=round(min(seconds, 1e12))))


def as_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """A column for each key of the first row."""
    columns = [
        Column(printable(name), justify="right" if isinstance(value, int | float) else "left", overflow="fold")
        for name, value in rows[0].items()
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        result.add_row(*(values.text(row.get(name)) for name in rows[0]))
    return result


@dataclass(frozen=True)
class Report:
    """A command's result, as JSON and for people, and the command to run next. `status` is its exit status."""

    data: object
    shown: Sequence[RenderableType]
    next: str
    status: int = 0


def _parameter(name: str, kind: Any, option: Any, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _option(setting: Setting) -> inspect.Parameter:
    """A setting's flag. Its value stays text, so that flags, YAML and Python pass the same check."""
    if setting.metavar == SWITCH:
        both = f"{setting.flag}/--no-{setting.flag[2:]}"
        option = typer.Option(both, help=setting.description, rich_help_panel=setting.group)
        return _parameter(setting.name, bool | None, option)
    text = f"{setting.description} May be repeated." if setting.repeats else setting.description
    flags = [setting.flag, *(["-n"] if setting.name == "n" else [])]
    kind = list[str] | None if setting.repeats else str | None
    option = typer.Option(*flags, metavar=setting.metavar, help=text, rich_help_panel=setting.group)
    return _parameter(setting.name, kind, option)


def load_plugins(settings: dict[str, Any]) -> list[str]:
    """Take those of --plugin out of `settings`, and load them."""
    plugins = list(CommonSettings.among({"plugins": settings.pop("plugins", None)}).plugins)
    for plugin in plugins:
        nago.load_plugin(plugin)
    return plugins


class _Handler(logging.Handler):
    """Says each warning once. Those that differ only in their numbers are one."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def has_warned(self, message: object) -> bool:
        return isinstance(message, str) and _NUMBERS.sub("", message) in self._warned

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            say(message)
        elif log.isEnabledFor(logging.DEBUG) or not self.has_warned(message):
            self._warned.add(_NUMBERS.sub("", message))
            say(f"Warning: {message}")


@contextlib.contextmanager
def _running(verbose: bool) -> Iterator[_Handler]:
    """Keep standard output for the result, and turn the errors that are meant for users into a message and a status."""
    root, handler = logging.getLogger("nago"), _Handler()
    root.setLevel(logging.DEBUG if verbose else logging.INFO)
    root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield handler
    except (NagoError, OSError) as error:
        print(f"Error: {printable(error)}", file=sys.stderr)  # Under torchrun, any rank may be the one that fails.
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to go on.")
        raise typer.Exit(130) from None
    finally:
        root.removeHandler(handler)
        root.setLevel(logging.INFO)


def _json(data: object) -> str:
    """JSON has no infinity, which becomes text. A large result is not indented, which takes far longer."""
    text = json.dumps(data, check_circular=False)
    if len(text) > _INDENTED_UP_TO and "Infinity" not in text and "NaN" not in text:
        return text
    return json.dumps(json.loads(text, parse_constant=str), indent=2)


def command(function: Callable[..., Report], *groups: Iterable[Setting]) -> Callable[..., None]:
    """`function` as a command for Typer. The flags of `groups` that are given reach it as its `**settings`."""

    @functools.wraps(function)
    def run(as_json: bool, verbose: bool, **given: Any) -> None:
        with _running(verbose) as handler:
            report = function(**{key: value for key, value in given.items() if value not in (None, [])})
        if machine.rank():
            return
        if as_json:
            print(_json(report.data))
        else:
            display(part for part in report.shown if not handler.has_warned(part))
        print(f"Next: {report.next}", file=sys.stderr if as_json else sys.stdout)
        if report.status:
            raise typer.Exit(report.status)

    own = [spec for spec in inspect.signature(function).parameters.values() if spec.kind is not spec.VAR_KEYWORD]
    as_json = _parameter("as_json", bool, typer.Option("--json", help="Print the result as one JSON value."), False)
    flags = [_option(one) for group in groups for one in group if one.metavar != PYTHON_ONLY]
    parameters = [
        *own,
        *flags,
        as_json,
        _parameter("verbose", bool, typer.Option("--verbose", help=_VERBOSE_HELP), False),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {spec.name: spec.annotation for spec in parameters}
    return run


def _version(asked: bool) -> None:
    if asked:
        print(f"nago {nago.__version__}")
        raise typer.Exit


def about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Search a generator of neural networks, then sample and train networks from it.

    Start with auto. Each command's --help has its flags and an example.
    """
