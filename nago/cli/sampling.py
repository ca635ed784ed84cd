"""nago sample."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nago
from nago.cli.command import Report, as_table, load_plugins
from nago.core import values
from nago.core.errors import ConfigError
from nago.settings import CommonSettings, DataSettings, FileSettings, GeneratorSettings
from nago.settings.schema import Group, key_values, setting, unchecked, whole

if TYPE_CHECKING:
    from nago.architecture.network import Architecture


@dataclass(frozen=True)
class SampleChoice(Group):
    title = "Samples"

    n: int = setting(whole(1, 100_000), "N", "How many networks to draw.", 1)
    trial: int | None = setting(whole(0), "ID", "Take this trial of the study, not the best.")


@dataclass(frozen=True)
class SampleSettings(Group):
    title = "Samples"

    preset: str | None = setting(unchecked, "NAME", "A published generator; see nago list presets.")
    channels: int | None = setting(whole(1), "N", "The channels of the images.")
    classes: int | None = setting(whole(1), "N", "The number of classes, labels or numbers.")
    limits: Mapping[str, Any] | None = setting(
        key_values,
        "COST=N",
        "Narrow each sample to keep a counted cost, such as flops=1e9. "
        "A study's limits hold unless you lift them, as with flops=none.",
        singular="limit",
        repeats=True,
    )


SAMPLE = [
    *SampleChoice.settings(),
    *CommonSettings.settings("seed"),
    *DataSettings.settings("dataset", "data_dir", "split", "image_size"),
    *FileSettings.settings(),
    *SampleSettings.settings(),
    *GeneratorSettings.settings(),
]


def sample(
    study: Annotated[str | None, typer.Argument(help="A study. Without one, the flags describe a generator.")] = None,
    output: Annotated[str, typer.Option(metavar="DIR", help="A folder, or a .json file for one network.")] = "archs",
    trained: Annotated[
        bool, typer.Option("--trained", help="Take the very network that the trial trained, not a fresh sample.")
    ] = False,
    **settings: Any,
) -> Report:
    """Draw networks from a study or from a generator, for its data set or else for CIFAR-10, and save them as JSON."""
    plugins = load_plugins(settings)
    if trained and (not study or settings.keys() - {"trial"}):
        raise ConfigError("--trained takes one network of a study as it is. Give a study, and at most --trial.")
    choice = SampleChoice.among(settings)
    seed = CommonSettings.among(settings).seed
    given = DataSettings.checked(settings) | SampleSettings.checked(settings)
    shape: dict[str, Any] = {key: given[key] for key in ("image_size", "channels", "classes") if key in given}
    generator = GeneratorSettings.checked(settings)
    limits = given.get("limits")
    source: dict[str, Any] = {key: settings.get(key) for key in ("dataset", "data_dir", "split")}
    if found := nago.load_study(study) if study else None:
        found.load_plugins()
        source = found.data_source(**source)
        shape = found.trunk_size(choice.trial) | shape
    source |= FileSettings.checked(source | settings)
    if "dataset" in settings:
        shape = nago.describe_dataset(image_size=shape.get("image_size"), **source).shape | shape

    if found:
        if decided := (generator.keys() | settings.keys() & {"preset"}) - {"max_params"}:
            raise ConfigError(f"The study decides {min(decided)}. Leave that flag out, or leave out the study.")
        if trained:
            archs = [found.architecture(choice.trial)]
        else:
            archs = found.sample(choice.n, seed=seed, trial=choice.trial, limits=limits, **generator, **shape)
        plugins = [*found.manifest.plugin_paths(found.path), *plugins]
        if source["dataset"]:
            source = found.with_recipe(
                choice.trial, found.data_settings(False, **source, image_size=archs[0].image_size)
            )
            del source["image_size"]
    elif not {"top", "preset"} & settings.keys() or choice.trial is not None:
        raise ConfigError(
            "Give a study, as --trial needs, or --preset cifar10, or a generator: "
            "--top ws:n=8,k=5,p=0.6 --mid er:n=1,p=0.7 --bottom ws:n=5,k=4,p=0.2."
        )
    else:
        if "preset" in settings:
            preset = nago.PRESETS[values.choice("preset", settings["preset"], nago.PRESETS)]
            generator = {"top": preset.top, "mid": preset.mid, "bottom": preset.bottom} | generator
        source["dataset"] = source["dataset"] or "cifar10"
        archs = [nago.Generator(**generator, limits=limits).sample(seed + index, **shape) for index in range(choice.n)]

    paths = [values.as_typed(path, output) for path in _save(archs, values.path("output", output), seed)]
    rows = [
        {"path": str(path), "nodes": len(arch.operations), **asdict(nago.count_costs(arch))}
        for path, arch in zip(paths, archs, strict=True)
    ]
    final = Path("runs") / (f"{found.folder.resolve().name}-final" if found else "final")
    following = values.command_line("train", *paths[:8], **source, plugin=plugins, output=final)
    return Report({"architectures": rows}, [as_table(rows)], following)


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
