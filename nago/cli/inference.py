"""nago predict and nago export."""

import itertools
from typing import Annotated, Any

import typer

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report, load_plugins
from nago.errors import printable

_ROWS_SHOWN = 20
RunFolder = Annotated[str, typer.Argument(help="The --output of nago train.")]


def predict(
    run: RunFolder,
    images: Annotated[
        list[str], typer.Argument(help="Further runs for an ensemble, and then images, folders, tables or arrays.")
    ],
    top: Annotated[str, typer.Option(metavar="N", help="How many classes to give for each image.")] = "5",
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")] = "auto",
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Write all predictions to this .csv file.")] = None,
    **settings: Any,
) -> Report:
    """Predict for images or arrays with a trained run, or with an ensemble of several."""
    from nago.inference.prediction import flat_row
    from nago.train.run import Run

    plugins = load_plugins(settings)
    runs = [run, *itertools.takewhile(lambda name: Run(values.path("image", name)).exists, images[:-1])]
    count = values.integer("top", top, 1)
    results = nago.predict(runs, images[len(runs) - 1 :], top=count, device=device, output=output, **settings)
    shown = results[:_ROWS_SHOWN] if output or "row" in results[0] else results
    rows = [
        flat_row(result | {"top": {}, "probabilities": {}})
        | ({"then": dict(list(result["top"].items())[1:])} if "top" in result else {})
        for result in shown
    ]
    notes = [f"Wrote {len(results):,} rows to {printable(output)}."] if output else []
    if len(shown) < len(results) and not output:
        notes = [f"These are the first of {len(results):,} rows. --output FILE.csv writes them all."]
    return Report(results, [console.table(rows), *notes], console.call("export", run, plugin=plugins))


def export(
    run: RunFolder,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Default: model.onnx in the run.")] = None,
    **settings: Any,
) -> Report:
    """Write a trained run as ONNX, with BatchNorm folded and a free batch size."""
    plugins = load_plugins(settings)
    path = values.as_typed(nago.export(run, output or values.path("run", run) / "model.onnx"), output or run)
    note = f"Wrote {path}. Its metadata hold the class names, and the mean and deviation that normalise its input."
    return Report({"output": str(path)}, [note], console.call("info", run, "--latency", plugin=plugins))
