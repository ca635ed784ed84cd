"""nago train, eval and bench."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType

import nago
from nago import targets
from nago.cli.command import Bar, Report, as_table, clock_time, load_plugins, progress_bars, say
from nago.cli.sampling import SampleChoice, SampleSettings
from nago.cli.settings_file import read_settings
from nago.core import files, values
from nago.core.errors import ConfigError
from nago.reporting import units
from nago.settings import FIT_MANY, DataSettings, Execution, FileSettings, GeneratorSettings
from nago.settings.schema import Group, Schema, setting, unchecked

_CLASSES_SHOWN, _MISTAKES_SHOWN = 20, 5
_CHOICE = [*SampleChoice.settings(), *GeneratorSettings.settings("max_params"), *SampleSettings.settings("limits")]
TRAIN = Schema("training setting", _CHOICE, FIT_MANY.settings.values())
EVAL = [
    *DataSettings.settings("dataset", "data_dir", "split"),
    *FileSettings.settings(),
    *Execution.settings("device", "precision"),
]
log = logging.getLogger(__name__)


def score_sentence(metrics: Mapping[str, Any]) -> str:
    from nago.reporting.scores import test_doubt

    target = targets.of_metrics(metrics)
    where = f"on {metrics['test_images']:,} inputs of {metrics['dataset']} (split: {metrics['split']})"
    score = target.sentence(metrics, where)
    if "test_per_group" in metrics:
        score += f" {test_doubt(metrics)}"
    if seen := metrics.get("test_seen"):
        score += f" That leaves out {seen:,} which the network has seen."
    best = f" These are of epoch {metrics['best_epoch']}, which validated best." if "best_epoch" in metrics else ""
    weights = f" It began with the pretrained {metrics['pretrained']}." if "pretrained" in metrics else ""
    if "trunk_tuned" in metrics:
        weights += f" Its trunk is {'tuned' if metrics['trunk_tuned'] else 'as it was'}."
    return score + best + weights


def _by_class(metrics: Mapping[str, Any]) -> list[RenderableType]:
    """The worst classes' figures, and the confusion matrix where it fits a screen."""
    target = targets.of_metrics(metrics)
    if not target.has_classes:
        outputs = [{target.noun: name} | row for name, row in metrics.get(f"test_per_{target.noun}", {}).items()]
        worst = sorted(outputs, key=lambda row: row[target.output_figure] or 0)[:_CLASSES_SHOWN]
        return [as_table(worst), ""] if worst else []
    figures = metrics.get("test_per_class", {})
    rows = sorted(({"class": name} | row for name, row in figures.items()), key=lambda row: row["f1"] or 0)
    shown: list[RenderableType] = [as_table(rows[:_CLASSES_SHOWN]), ""] if rows else []
    if 0 < len(figures) <= _CLASSES_SHOWN:
        matrix = zip(figures, metrics["test_confusion_matrix"], strict=True)
        cells = [{"true \\ predicted": name} | dict(zip(figures, row, strict=True)) for name, row in matrix]
        shown += [as_table(cells), ""]
    elif common := units.confusions(list(figures), metrics.get("test_confusion_matrix", []), _MISTAKES_SHOWN):
        shown += ["The commonest mistakes:", *(f"  {one}" for one in common), ""]
    return shown


def score_details(metrics: Mapping[str, Any]) -> list[RenderableType]:
    """Class by class, and then the worst mistakes."""
    worst = metrics.get("test_mistakes", [])[:_MISTAKES_SHOWN]
    lines = [f"  row {mistake['row']}: {', '.join(units.mistake_lines(mistake))}" for mistake in worst]
    return _by_class(metrics) + (
        ["The worst mistakes, which nago report --with-inputs shows:", *lines, ""] if lines else []
    )


def train(
    sources: Annotated[
        list[str] | None, typer.Argument(help="Architecture files, their folder, a run, a study, or baselines' names.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="A YAML file of settings. Flags override it.")
    ] = None,
    **flags: Any,
) -> Report:
    """Train networks, by default into runs/final, and score them on the test split. The command resumes."""
    from nago.reporting.scores import test_doubt
    from nago.study.manifest import STUDY_FILE
    from nago.train.spec import is_name

    settings = {"output": "runs/final"} | (read_settings(config, TRAIN) if config else {}) | flags
    plugins = load_plugins(settings)
    choice = {one.name: settings.pop(one.name) for one in _CHOICE if one.name in settings}
    if not (sources := sources or ([settings["init_from"]] if "init_from" in settings else [])):
        raise ConfigError("Name what to train: an architecture's file, a study, or a baseline such as resnet18.")
    if len(sources) == 1 and (values.path("architecture", sources[0]) / STUDY_FILE).is_file():
        study = nago.load_study(sources[0])
        plugins += study.manifest.plugin_paths(study.path)
        archs, settings = _samples(study, choice, settings)
        if "folds" in settings:
            log.warning("The folds hold inputs that steered the search, so their figures may flatter its winner.")
    elif choice.keys() - ({"n"} if all(map(is_name, sources)) else set()):
        raise ConfigError(f"{', '.join(choice)} can only choose samples of a study. Leave that out, or give one study.")
    else:
        archs = _load(sources, SampleChoice.among(choice).n, settings)
    with progress_bars() as bars:
        display = _Display(Bar(bars, "train"), len(archs))
        summary = nago.fit_many(archs, on_epoch=display.on_epoch, on_step=display.on_step, **settings)
    runs = summary["runs"]
    following = values.command_line("eval", runs[0]["output"], plugin=plugins)
    if len(archs) == 1 and "folds" not in summary:
        return Report(runs[0], [score_sentence(runs[0]), f"The run is in {runs[0]['output']}."], following)
    target = targets.of_metrics(summary)
    first, second, *_ = (f"test_{name}" for name in target.figures)
    rows = [{key: run[key] for key in ("output", first, second, "train_seconds")} for run in runs]
    spread = "" if len(runs) == 1 else f" ± {target.text(summary[f'{first}_std'])}"
    line = (
        f"Test {target.title} {target.text(summary[first])}{spread} (mean and standard deviation of {len(runs)} runs; "
        f"split: {summary['split']})."
    )
    if "test_per_group" in summary:
        line += f" The figure rests on {summary['test_images']:,} inputs. {test_doubt(summary)}"
    failed = [f"{name} failed: {error}" for name, error in summary["failed"].items()]
    return Report(summary, [as_table(rows), *failed, line], following)


def _samples(
    study: "nago.Study", choice: dict[str, Any], given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Networks from a study, each under a name for its run, and the settings to train them with."""
    from nago.train.spec import DataSpec

    picked = SampleChoice.among(choice)
    settings = study.training_settings(picked.trial, **given)
    if study.manifest.trains and study.manifest.chosen is None:
        log.info("NAGO 0.1 began this study, and did not note what was set of its recipe. Give such flags again.")
    seed = values.seed(settings.get("seed", 0))
    shape = DataSpec.of(settings, seed).describe().shape
    size = {key: choice.get(key) for key in ("max_params", "limits")}
    drawn = study.sample(picked.n, seed=seed, trial=picked.trial, **size, **shape)
    return {f"sample-{seed + index}": arch for index, arch in enumerate(drawn)}, settings


def _load(sources: list[str], count: int, settings: dict[str, Any]) -> dict[str, Any]:
    """The networks as `fit` takes them, each under a name for its run. A baseline is trained `count` times."""
    from nago.models.weights import holds_weights
    from nago.train.run import ARCHITECTURE, Run
    from nago.train.spec import is_name

    found: list[tuple[str, Any]] = []
    for source in sources:
        path = values.path("architecture", source)
        if is_name(source):
            found += [(source.replace("/", "-"), source)] * count
        elif holds_weights(path):
            found += [(path.resolve().name, path)] * count
        elif Run(path).exists:
            if "init_from" not in settings and path != values.path("output", settings["output"]):
                log.warning(
                    "Only the architecture of %s is taken, and training starts from scratch. To fine-tune its weights, "
                    "add --init-from %s.",
                    source,
                    source,
                )
            found.append((Path(ARCHITECTURE).stem, path))
        else:
            inside = sorted(path.glob(ARCHITECTURE)) or sorted(path.glob("[!.]*.json"))
            if path.is_dir() and not inside:
                raise ConfigError(f"{path} is neither a study nor a folder of .json architectures. Run nago sample.")
            found += [(file.stem, file) for file in inside or [path]]
    names = Counter(name for name, _ in found)
    are_distinct = max(names.values()) == 1 and files.JOBS not in names
    return {name if are_distinct else f"{index}-{name}": model for index, (name, model) in enumerate(found)}


class _Display:
    """The bar is that of the network in training. Of several `networks`, piped output has only the results."""

    def __init__(self, bar: Bar, networks: int) -> None:
        self._bar, self._networks = bar, networks
        self._first: tuple[int, float] | None = None
        self._steps = 0, 1
        self._epoch = self._left = ""

    def on_step(self, done: int, total: int) -> None:
        now = time.monotonic()
        first, since = self._first or (done, now)
        self._left = (
            f"time left {clock_time((total - done) * (now - since) / (done - first) if done > first else None)}"
        )
        self._steps = done, total
        self._bar.update(done, total, self._epoch + self._left, may_print=False)
        self._first = (first, since) if first <= done < total else None  # The next network starts anew.

    def on_epoch(self, epoch: dict[str, Any]) -> None:
        figure = f"loss {epoch['train_loss']:.4f}"
        if "val_rmse" in epoch:
            figure += f", validation RMSE {epoch['val_rmse']:.4g}"
        elif "val_error" in epoch:
            figure += f", validation error {epoch['val_error']:.2%}"
        self._epoch = f"Epoch {epoch['epoch']}: {figure}, "
        log.debug("%s%s images/s.", self._epoch, f"{epoch['images_per_second']:,.0f}")
        self._bar.update(*self._steps, self._epoch + self._left, may_print=self._networks == 1)


def evaluate(
    runs: Annotated[list[str], typer.Argument(help="The --output of nago train, or an .onnx file of nago export.")],
    **settings: Any,
) -> Report:
    """Score a trained run on inputs that it never saw, class by class. Several runs are scored as an ensemble."""
    from nago.inference.onnx_file import is_onnx
    from nago.train.run import Run

    plugins = load_plugins(settings)
    metrics = nago.evaluate(runs, **settings)
    if is_onnx(runs[0]):
        following = values.command_line("predict", runs[0], "--help")
    else:
        first = values.as_typed(Run.all_in(runs)[0].folder, runs[0])
        following = values.command_line("info", first, "--latency", plugin=plugins)
    return Report(metrics, [*score_details(metrics), score_sentence(metrics)], following)


@dataclass(frozen=True)
class BenchSettings(Group):
    title = "Benchmark"

    generator: Any = setting(unchecked, "NAME", "paper, median or large. Default: all three.", repeats=True)
    path: Any = setting(
        unchecked,
        "NAME",
        "plain, uncompiled, compiled, graph, tuned, low_memory or convolutions. Default: all that differ.",
        repeats=True,
    )
    batch_size: int | None = setting(unchecked, "N", "Default: 32 on a CPU, 96 on a GPU.")
    steps: int | None = setting(unchecked, "N", "The steps to time. Default: 3 on a CPU, 20 on a GPU.")
    max_params: float | None = setting(unchecked, "N", "Default: 4M.")


BENCH = [*BenchSettings.settings(), *Execution.settings("device", "precision", "backend")]


def bench(**settings: Any) -> Report:
    """Time training on this device: plain, tuned, and the convolutions alone as the practical limit."""

    def on_row(row: dict[str, Any]) -> None:
        say(f"{row['generator']}, {row['path']}: {row['images_per_second']:.1f} images/s")

    generators, paths = settings.pop("generator", None), settings.pop("path", None)
    result = nago.bench(generators, paths, on_row=on_row, **settings)
    headings = {"images_per_second": "images/s", "peak_memory": "peak MiB", "setup_seconds": "set-up s"}
    rows = [{headings.get(key, key): value for key, value in row.items()} for row in result["rows"]]
    heading = f"{result['device']}, torch {result['torch']}, batch {result['batch_size']}"
    ratios = ", ".join(f"{name} {ratio:.2f}" for name, ratio in result["speedups"].items())
    means = f"Times the plain speed, as geometric means: {ratios}." if ratios else ""
    return Report(
        result, [heading, as_table(rows), means], values.command_line("search", "--dry-run", dataset="cifar10")
    )
