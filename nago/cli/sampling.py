"""nago sample."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report
from nago.errors import ConfigError

if TYPE_CHECKING:
    from nago.architecture import Architecture

Trial = Annotated[str | None, typer.Option("--trial", metavar="ID", help="Use this trial's generator, not the best.")]


def sample(
    study: Annotated[str | None, typer.Argument(help="A study. Without one, the flags describe a generator.")] = None,
    trial: Trial = None,
    n: Annotated[str, typer.Option("-n", "--n", metavar="N", help="How many networks.")] = "1",
    output: Annotated[str, typer.Option(metavar="DIR", help="A folder, or a .json file for one network.")] = "archs",
    **settings: Any,
) -> Report:
    """Draw networks from a study's best generator, or from one given by flags, and save them as JSON."""
    from nago.study.results import MAX_SAMPLES

    count, seed = values.integer("n", n, 1, MAX_SAMPLES), values.seed(settings.pop("seed", 0))
    source = {key: settings.pop(key, None) for key in ("dataset", "data_dir", "split")}
    given = {
        key: values.integer(key, settings.pop(key), 1)
        for key in ("image_size", "channels", "classes")
        if key in settings
    }
    described = source["dataset"] is not None
    if found := nago.load_study(study) if study else None:
        source = found.data_source(**source)
    shape = (nago.describe_dataset(image_size=given.get("image_size"), **source).shape if described else {}) | given
    for plugin in settings.pop("plugin", []):
        nago.load_plugin(plugin)

    if found:
        changes = {key: settings.pop(key) for key in ["max_params"] if key in settings}
        if settings:
            raise ConfigError(f"The study decides {min(settings)}. Leave that flag out, or leave out the study.")
        archs = found.sample(count, seed=seed, trial=trial_id(trial), **changes, **shape)
    elif not {"top", "preset"} & settings.keys() or trial:
        raise ConfigError(
            "Give a study, as --trial needs, or --preset cifar10, or a generator: "
            "--top ws:n=8,k=5,p=0.6 --mid er:n=1,p=0.7 "
            "--bottom ws:n=5,k=4,p=0.2."
        )
    else:
        if "preset" in settings:
            preset = nago.PRESETS[values.choice("preset", settings.pop("preset"), nago.PRESETS)]
            settings = {"top": preset.top, "mid": preset.mid, "bottom": preset.bottom} | settings
        generator, source["dataset"] = nago.Generator(**settings), source["dataset"] or "cifar10"
        archs = [generator.sample(seed + index, **shape) for index in range(count)]

    paths = _save(archs, values.path("output", output), seed)
    rows = [
        {"path": str(path), "nodes": len(arch.operations), **asdict(nago.count_costs(arch))}
        for path, arch in zip(paths, archs, strict=True)
    ]
    final = f"{Path(study).resolve().name}-final" if study else "final"
    following = console.call("train", *paths[:8], **source, output=Path("runs") / final)
    return Report({"architectures": rows}, [console.table(rows)], following)


def trial_id(trial: str | None) -> int | None:
    return None if trial is None else values.integer("trial", trial, 0)


def _save(archs: list["Architecture"], output: Path, seed: int) -> list[Path]:
    """Nothing is written if that would replace another network."""
    to_file = output.suffix.lower() == ".json" and not output.is_dir()
    if to_file and len(archs) > 1:
        raise ConfigError(f"{output} can hold one network, but -n is {len(archs)}. Give a folder as --output.")
    if not to_file and output.is_file():
        raise ConfigError(f"The output {output} is a file. Name a folder.")
    paths = [output] if to_file else [output / f"sample-{seed + index}.json" for index in range(len(archs))]
    for path, arch in zip(paths, archs, strict=True):
        if path.exists() and nago.Architecture.load(path) != arch:
            raise ConfigError(f"{path} holds another network. Delete it, or choose another --output or --seed.")
    for path, arch in zip(paths, archs, strict=True):
        arch.save(path)
    return paths
