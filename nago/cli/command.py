"""What every command shares: its flags, `--json`, and how it ends."""

import contextlib
import functools
import inspect
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.console import RenderableType

import nago
from nago import ranks
from nago.cli import console
from nago.errors import ConfigError, NagoError, printable
from nago.settings import CommonSettings
from nago.settings.schema import PYTHON_ONLY, SWITCH, Setting

_INDENTED_UP_TO = 2**20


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
    def emit(self, record: logging.LogRecord) -> None:
        console.say(f"{'Warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


@contextlib.contextmanager
def _running() -> Iterator[None]:
    """Keep standard output for the result, and turn the errors that are meant for users into a message and a status."""
    log, handler = logging.getLogger("nago"), _Handler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (NagoError, OSError) as error:
        print(f"Error: {printable(error)}", file=sys.stderr)  # Under torchrun, any rank may be the one that fails.
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None
    except KeyboardInterrupt:
        console.say("Stopped. Run the same command again to go on.")
        raise typer.Exit(130) from None
    finally:
        log.removeHandler(handler)


def _json(data: object) -> str:
    """JSON has no infinity, which becomes text. A large result is not indented, which takes far longer."""
    text = json.dumps(data)
    if len(text) > _INDENTED_UP_TO and "Infinity" not in text and "NaN" not in text:
        return text
    return json.dumps(json.loads(text, parse_constant=str), indent=2)


def command(function: Callable[..., Report], *groups: Iterable[Setting]) -> Callable[..., None]:
    """`function` as a command for Typer. The flags of `groups` that are given reach it as its `**settings`."""

    @functools.wraps(function)
    def run(as_json: bool, **given: Any) -> None:
        with _running():
            report = function(**{key: value for key, value in given.items() if value not in (None, [])})
        if ranks.rank():
            return
        if as_json:
            print(_json(report.data))
        else:
            console.show(report.shown)
        print(f"Next: {report.next}", file=sys.stderr if as_json else sys.stdout)
        if report.status:
            raise typer.Exit(report.status)

    own = [spec for spec in inspect.signature(function).parameters.values() if spec.kind is not spec.VAR_KEYWORD]
    as_json = _parameter("as_json", bool, typer.Option("--json", help="Print the result as one JSON value."), False)
    flags = [_option(one) for group in groups for one in group if one.metavar != PYTHON_ONLY]
    parameters = [*own, *flags, as_json]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {spec.name: spec.annotation for spec in parameters}
    return run
