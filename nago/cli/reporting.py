"""nago report and nago import-hpbandster."""

from typing import Annotated, Any

import typer

import nago
from nago import values
from nago.cli import console, watching
from nago.cli.command import Report, load_plugins


def report(
    studies: Annotated[list[str], typer.Argument(help="The --output of nago search, train or auto, or several.")],
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: report.html in that folder, or for several here.")
    ] = None,
    format: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also write pdf, png, csv or hpbandster. May be repeated.")
    ] = None,
    with_inputs: Annotated[
        bool,
        typer.Option(
            "--with-inputs", help="Show the test inputs of the worst mistakes. The page then holds your data."
        ),
    ] = False,
    **settings: Any,
) -> Report:
    """Write a page on searches or trained runs, finished or not. It works offline."""
    load_plugins(settings)
    written = nago.report(studies, output, formats=format or (), with_inputs=with_inputs)
    page, *others = (values.as_typed(file, output or studies[0]) for file in written.files)
    line = f"Wrote {page}, and {len(others)} files in {page.with_suffix('')}." if others else f"Wrote {page}."
    data = {"output": str(page), "files": list(map(str, [page, *others])), "notes": written.notes}
    return Report(data, [f"{line} Open the page in a browser."], console.call("status", studies[0]))


def import_hpbandster(
    logs: Annotated[str, typer.Argument(help="The folder with configs.json and results.json.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The study to make.")],
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Give a key of the configs our name. May be repeated.")
    ] = None,
    budget_scale: Annotated[str, typer.Option(metavar="X", help="Multiplies the budgets, to give epochs.")] = "1",
) -> Report:
    """Make a study of HpBandSter's logs, to view it and to start a search from it."""
    study = nago.import_hpbandster(logs, output, rename=rename or (), budget_scale=budget_scale)
    status = watching.report(study, every=False)
    return Report(status.data, status.shown, console.call("report", output))
