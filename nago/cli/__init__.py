"""The `nago` command. It parses, calls the API and prints; the work is imported only once a command runs."""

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
from nago.cli.command import command
from nago.settings import AUTO, REFINE, SEARCH, CommonSettings, DataSettings, Execution, FileSettings, MethodSettings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _version(asked: bool) -> None:
    if asked:
        print(f"nago {nago.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Search a generator of neural networks, then sample and train networks from it.

    Start with: nago auto --dataset digits --max-hours 0.02
    """


_PLUGINS = CommonSettings.settings("plugins")
_SEARCH = [one for one in SEARCH.settings.values() if one.group != MethodSettings.title]
app.command("auto")(command(automatic.auto, AUTO.settings.values()))
app.command("search")(command(searching.search, _SEARCH))
app.command("refine")(command(searching.refine, REFINE.settings.values()))
app.command("status")(command(watching.status))
app.command("report")(command(reporting.report, _PLUGINS))
app.command("cancel")(command(watching.cancel))
app.command("sample")(command(sampling.sample, sampling.SAMPLE, _PLUGINS))
app.command("train")(command(training.train, training.TRAIN.settings.values()))
app.command("eval")(command(training.evaluate, training.EVAL, _PLUGINS))
app.command("predict")(command(inference.predict, FileSettings.settings("layout", "path_column"), _PLUGINS))
app.command("export")(command(inference.export, _PLUGINS))
app.command("info")(command(inspecting.info, _PLUGINS))
app.command("draw")(command(inspecting.draw, _PLUGINS))
app.command("bench")(command(training.bench, training.BENCH))
app.command("doctor")(command(diagnosing.doctor, Execution.settings("device")))
app.command("list")(command(listing.listing, _PLUGINS))
app.command("check-plugin")(command(listing.check_plugin))
app.command("import-hpbandster")(command(reporting.import_hpbandster))
_data = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at a data set.")
_data.command("check")(
    command(data.check, DataSettings.settings("data_dir", "split", "data_version"), FileSettings.settings())
)
app.add_typer(_data, name="data")


def main() -> None:
    app(prog_name="nago")
