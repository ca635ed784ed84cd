"""The `nago` command. It parses, calls the API and prints; the work is imported only once a command runs."""

from collections.abc import Callable, Iterable
from typing import Annotated

import typer

import nago
from nago.cli import (
    automatic,
    data,
    diagnosing,
    inference,
    inspecting,
    listing,
    reporting,
    sampling,
    searching,
    training,
    watching,
)
from nago.cli.command import Report, command
from nago.cli.examples import EXAMPLES
from nago.cli.helping import Command, Commands
from nago.settings import AUTO, REFINE, SEARCH, CommonSettings, DataSettings, Execution, FileSettings, MethodSettings
from nago.settings.schema import Setting

app = typer.Typer(
    cls=Commands,
    epilog=EXAMPLES["auto"][0],
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _version(asked: bool) -> None:
    if asked:
        print(f"nago {nago.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Search a generator of neural networks, then sample and train networks from it.

    Start with auto. Each command's --help has its flags and an example.
    """


def _add(heading: str, name: str, function: Callable[..., Report], *groups: Iterable[Setting]) -> None:
    register = app.command(name, cls=Command, epilog="\n".join(EXAMPLES[name]), rich_help_panel=heading)
    register(command(function, *groups))


_MAKE, _FOLLOW, _USE, _CHECK = "Make a model", "Follow a search or a training", "Use a model", "Look and check"
_PLUGINS = CommonSettings.settings("plugins")
_SEARCH = [one for one in SEARCH.settings.values() if one.group != MethodSettings.title]
_add(_MAKE, "auto", automatic.auto, AUTO.settings.values())
_add(_MAKE, "search", searching.search, _SEARCH)
_add(_MAKE, "refine", searching.refine, REFINE.settings.values())
_add(_MAKE, "sample", sampling.sample, sampling.SAMPLE, _PLUGINS)
_add(_MAKE, "train", training.train, training.TRAIN.settings.values())
_add(_FOLLOW, "status", watching.status, _PLUGINS)
_add(_FOLLOW, "report", reporting.report, _PLUGINS)
_add(_FOLLOW, "cancel", watching.cancel)
_add(_FOLLOW, "import-hpbandster", reporting.import_hpbandster)
_add(_USE, "eval", training.evaluate, training.EVAL, _PLUGINS)
_add(_USE, "predict", inference.predict, FileSettings.settings("layout", "path_column"), _PLUGINS)
_add(_USE, "export", inference.export, _PLUGINS)
_add(_USE, "info", inspecting.info, _PLUGINS)
_add(_USE, "draw", inspecting.draw, _PLUGINS)
_add(_CHECK, "list", listing.listing, _PLUGINS)
_add(_CHECK, "check-plugin", listing.check_plugin)
_add(_CHECK, "bench", training.bench, training.BENCH)
_add(_CHECK, "doctor", diagnosing.doctor, Execution.settings("device"))
_data = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at a data set.")
_data.command("check", cls=Command, epilog=EXAMPLES["check"][0], rich_help_panel="Commands")(
    command(data.check, DataSettings.settings("data_dir", "split", "splits_of"), FileSettings.settings())
)
app.add_typer(_data, name="data", cls=Commands, epilog=EXAMPLES["check"][0], rich_help_panel=_CHECK)


def main() -> None:
    app(prog_name="nago")
