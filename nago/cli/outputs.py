"""nago predict, export, info, draw, report and import-hpbandster."""

import itertools
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import nago
from nago.cli import studies
from nago.cli.command import Report, as_table, load_plugins
from nago.core import values
from nago.core.errors import printable

_ROWS_SHOWN = 20
RunFolder = Annotated[str, typer.Argument(help="The --output of nago train.")]
File = Annotated[str, typer.Argument(help="An architecture's JSON file, or a run.")]


def predict(
    run: Annotated[str, typer.Argument(help="The --output of nago train, or an .onnx file of nago export.")],
    images: Annotated[
        list[str], typer.Argument(help="Further runs for an ensemble, and then images, folders, tables or arrays.")
    ],
    top: Annotated[str, typer.Option(metavar="N", help="How many classes to give for each image.")] = "5",
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")] = "auto",
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Write all predictions to this .csv file.")] = None,
    **settings: Any,
) -> Report:
    """Predict for images or arrays with a trained run, its ONNX file, or an ensemble of several runs."""
    from nago.inference.onnx_file import is_onnx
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
    following = values.command_line("eval" if is_onnx(run) else "export", run, plugin=plugins)
    return Report(results, [as_table(rows), *notes], following)


def export(
    run: RunFolder,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Default: model.onnx in the run.")] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise it, as far as that loses under a point.")] = False,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="COST=N", help="Write no file over bytes=N, or latency=N in ms. May be repeated."),
    ] = None,
    **settings: Any,
) -> Report:
    """Write a trained run as an ONNX file that stands alone. It is checked and scored in ONNX Runtime."""
    from nago.inference.export import described, exported, script_of

    plugins = load_plugins(settings)
    path = values.path("output", output or values.path("run", run) / "model.onnx")
    found = exported(run, path, int8=int8, limits=limit, **settings)
    path, script = (values.as_typed(one, output or run) for one in (path, script_of(path)))
    return Report(
        {"output": str(path), "script": str(script)} | found,
        [*described(found), f"Wrote {path}, and {script}, which runs it without NAGO."],
        values.command_line("eval", path, dataset=settings.get("dataset"), plugin=plugins),
    )


def _file(name: str) -> Path:
    from nago.train.run import ARCHITECTURE

    path = values.path("architecture", name)
    return path / ARCHITECTURE if (path / ARCHITECTURE).is_file() else path


def info(
    architecture: File,
    latency: Annotated[bool, typer.Option("--latency", help="Also time one image's forward pass.")] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to time it: auto, cpu, cuda or cuda:N.")] = "auto",
    **settings: Any,
) -> Report:
    """Show a network's costs, in all and by stage."""
    from nago.train.run import Run

    plugins = load_plugins(settings)
    if (path := _file(architecture)).is_dir() and Run(path).exists:
        return _baseline_info(architecture, latency, device)
    arch = nago.Architecture.load(path)
    costs, stages = nago.count_costs(arch), nago.stage_costs(arch)
    data: dict[str, Any] = asdict(costs) | {"nodes": len(arch.operations), "stages": stages, "origin": arch.origin}
    data |= {"image_size": arch.image_size, "channels": arch.channels, "classes": arch.classes}
    total = data | {"stage": "all", "cells": sum(stage["cells"] for stage in stages)}
    notes = [f"For one image: memory is the MiB kept for training; inference peaks at {costs.peak_memory:.3g} MiB."]
    if latency:
        data["latency"] = nago.measure_latency(arch, device)
        notes.append(f"Latency: {data['latency']:.3g} ms.")
    return Report(
        data,
        [repr(arch), "", as_table([*stages, total]), "", *notes],
        values.command_line("draw", architecture, plugin=plugins),
    )


def _baseline_info(run: str, latency: bool, device: str) -> Report:
    """A baseline has no stages, so its costs are measured as a whole."""
    model = nago.load_model(run)
    data = asdict(nago.count_costs(model)) | ({"latency": nago.measure_latency(model, device)} if latency else {})
    return Report(data, [as_table([data])], values.command_line("export", run))


def draw(
    architecture: File,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="An .svg, .png or .pdf file.")] = None,
    **settings: Any,
) -> Report:
    """Draw a network's three levels. The picture goes beside the JSON file unless --output is given."""
    plugins = load_plugins(settings)
    path = _file(architecture)
    arch = nago.Architecture.load(path)
    picture = values.as_typed(values.path("output", output or path.with_suffix(".svg")), output or architecture)
    nago.draw(arch, picture)
    return Report(
        {"output": str(picture)}, [f"Wrote {picture}."], values.command_line("info", architecture, plugin=plugins)
    )


def report(
    studies: Annotated[list[str], typer.Argument(help="The --output of nago search, train or auto, or several.")],
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: report.html in that folder, or for several here.")
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also write pdf, png, csv, latex, markdown or hpbandster. May be repeated."),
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
    tables = [file.read_text().rstrip() for file in others if file.name in ("table.tex", "table.md")]
    data = {"output": str(page), "files": list(map(str, [page, *others])), "notes": written.notes}
    return Report(data, [*tables, f"{line} Open the page in a browser."], values.command_line("status", studies[0]))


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
    status = studies.report(study, every=False)
    return Report(status.data, status.shown, values.command_line("report", output))
