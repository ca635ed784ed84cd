"""nago info and nago draw."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report, load_plugins

File = Annotated[str, typer.Argument(help="An architecture's JSON file, or a run.")]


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
        [repr(arch), "", console.table([*stages, total]), "", *notes],
        console.call("draw", architecture, plugin=plugins),
    )


def _baseline_info(run: str, latency: bool, device: str) -> Report:
    """A baseline has no stages, so its costs are measured as a whole."""
    model = nago.load_model(run)
    data = asdict(nago.count_costs(model)) | ({"latency": nago.measure_latency(model, device)} if latency else {})
    return Report(data, [console.table([data])], console.call("export", run))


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
    return Report({"output": str(picture)}, [f"Wrote {picture}."], console.call("info", architecture, plugin=plugins))
