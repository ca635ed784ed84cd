"""The `nago` command. It parses, calls the API and prints; the work is imported only once a command runs."""

from typing import Annotated

import typer

import nago
from nago.cli import (
    data,
    flags,
    inspecting,
    listing,
    refining,
    reporting,
    sampling,
    searching,
    training,
    using,
    watching,
)
from nago.cli.command import command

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

    Start with: nago search --dataset digits --space hnag-small --max-epochs 4 --trials 12
    """


app.command("search")(
    command(searching.search, flags.DATA, flags.SEARCH, flags.GENERATOR, flags.RECIPE, flags.EXECUTION, flags.ENGINE)
)
app.command("refine")(command(refining.refine, flags.DATA, flags.REFINE, flags.RECIPE, flags.EXECUTION, flags.ENGINE))
app.command("status")(command(watching.status))
app.command("report")(command(reporting.report))
app.command("cancel")(command(watching.cancel))
app.command("sample")(command(sampling.sample, flags.SHAPE, flags.GENERATOR))
app.command("train")(command(training.train, flags.DATA, flags.TRAIN, flags.RECIPE, flags.EXECUTION, flags.ENGINE))
app.command("eval")(command(training.evaluate, flags.EVAL))
app.command("predict")(command(using.predict))
app.command("export")(command(using.export))
app.command("info")(command(inspecting.info))
app.command("draw")(command(inspecting.draw))
app.command("bench")(command(training.bench, flags.BENCH))
app.command("list")(command(listing.listing))
app.command("check-plugin")(command(listing.check_plugin))
app.command("import-hpbandster")(command(reporting.import_hpbandster))
_data = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at a data set.")
_data.command("check")(command(data.check, flags.CHECK))
app.add_typer(_data, name="data")


def main() -> None:
    app(prog_name="nago")
