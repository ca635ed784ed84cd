"""nago predict and nago export."""

import itertools
from typing import Annotated, Any

import typer

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report, load_plugins

RunFolder = Annotated[str, typer.Argument(help="The --output of nago train.")]


def predict(
    run: RunFolder,
    images: Annotated[list[str], typer.Argument(help="Further runs for an ensemble, and then image files or folders.")],
    top: Annotated[str, typer.Option(metavar="N", help="How many classes to give for each image.")] = "5",
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")] = "auto",
    **settings: Any,
) -> Report:
    """Classify image files with a trained run, or with an ensemble of several."""
    from nago.train.run import Run

    plugins = load_plugins(settings)
    runs = [run, *itertools.takewhile(lambda name: Run(values.path("image", name)).exists, images[:-1])]
    results = nago.predict(runs, images[len(runs) - 1 :], top=values.integer("top", top, 1), device=device)
    rows = [
        {key: result[key] for key in ("image", "class", "probability")}
        | {"then": dict(list(result["top"].items())[1:])}
        for result in results
    ]
    return Report(results, [console.table(rows)], console.call("export", run, plugin=plugins))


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
