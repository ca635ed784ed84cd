"""nago train, nago eval and nago bench."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress

import nago
from nago import files, values
from nago.cli import console, flags
from nago.cli.command import Report
from nago.cli.sampling import Trial, trial_id
from nago.cli.settings_file import read_settings
from nago.errors import ConfigError

if TYPE_CHECKING:
    from nago.architecture import Architecture
    from nago.study import Study


def train(
    sources: Annotated[list[str], typer.Argument(help="Architecture files, a folder of them, or a study.")],
    n: Annotated[
        str | None, typer.Option("-n", "--n", metavar="N", help="How many samples of a study. Default: 1.")
    ] = None,
    trial: Trial = None,
    **given: Any,
) -> Report:
    """Train networks and score their last epoch on the test split. The same command again resumes."""
    from nago.study.manifest import MANIFEST

    settings = _settings(given | {key: value for key, value in (("n", n), ("trial", trial)) if value})
    paths = [values.path("architecture", source) for source in sources]
    folder, seed = values.path("output", settings.pop("output", "runs/final")), values.seed(settings.pop("seed", 0))
    choice: dict[str, Any] = {
        key: settings.pop(key) for key in ("n", "trial", "max_params", "image_size") if key in settings
    }
    if len(paths) == 1 and (paths[0] / MANIFEST).is_file():
        study = nago.load_study(paths[0])
        source = study.data_source(*map(settings.get, ("dataset", "data_dir", "split")))
        archs, settings = _samples(study, source, seed, choice), settings | source
    elif choice:
        raise ConfigError(f"{', '.join(choice)} can only choose samples of a study. Leave that out, or give one study.")
    else:
        archs = _load(paths)
    with console.bars() as bars:
        display = _Display(bars)
        summary = nago.fit_many(
            archs, output=folder, seed=seed, on_epoch=display.on_epoch, on_step=display.on_step, **settings
        )
    runs = summary["runs"]
    following = console.call("eval", runs[0]["output"])
    if len(archs) == 1:
        return Report(runs[0], [_score(runs[0]), f"The run is in {folder}."], following)
    rows = [
        {key: run[key] for key in ("output", "test_accuracy", "test_top5_accuracy", "train_seconds")} for run in runs
    ]
    spread = "" if len(runs) == 1 else f" ± {summary['test_accuracy_std']:.2%}"
    line = (
        f"Test accuracy {summary['test_accuracy']:.2%}{spread} (mean and standard deviation of {len(runs)} runs; "
        f"split: {summary['split']})."
    )
    failed = [f"{name} failed: {error}" for name, error in summary["failed"].items()]
    return Report(summary, [console.table(rows), *failed, line], following)


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    if "config" not in given:
        return given
    path, groups = (
        values.path("config", given.pop("config")),
        (flags.DATA, flags.TRAIN, flags.RECIPE, flags.EXECUTION, flags.ENGINE),
    )
    keys, written = ["n", "trial", *(flag.key for group in groups for flag in group)], read_settings(path)
    try:
        written = values.keywords("training setting", written, set(keys) - {"config"})
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return {key: value for key, value in written.items() if value is not None} | given


def _samples(study: "Study", source: dict[str, Any], seed: int, choice: dict[str, Any]) -> dict[str, "Architecture"]:
    if source["dataset"] is None:
        raise ConfigError(f"{study.folder} does not name a data set. Give --dataset.")
    own = study.is_own_data(source) or study.manifest.refines
    size = choice.get("image_size", study.manifest.settings["shape"]["image_size"] if own else None)
    shape = nago.describe_dataset(image_size=size, **source).shape
    options: dict[str, Any] = {
        "seed": seed,
        "trial": trial_id(choice.get("trial")),
        "max_params": choice.get("max_params"),
    }
    drawn = study.sample(values.integer("n", choice.get("n", 1)), **options | shape)
    return {f"sample-{seed + index}": arch for index, arch in enumerate(drawn)}


def _load(paths: list[Path]) -> dict[str, "Architecture"]:
    """The networks, each under a name for its run."""
    from nago.train.run import ARCHITECTURE

    found: list[Path] = []
    for path in paths:
        inside = sorted(path.glob(ARCHITECTURE)) or sorted(path.glob("[!.]*.json"))
        if path.is_dir() and not inside:
            raise ConfigError(f"{path} is neither a study nor a folder of .json architectures. Run nago sample first.")
        found += inside or [path]
    names = Counter(path.stem for path in found)
    return {
        path.stem
        if max(names.values()) == 1 and files.JOBS not in names
        else f"{index}-{path.stem}": nago.Architecture.load(path)
        for index, path in enumerate(found)
    }


class _Display:
    def __init__(self, bars: Progress) -> None:
        self._bars, self._bar = bars, bars.add_task("train", total=None, note="")
        self._first: tuple[int, float] | None = None

    def on_step(self, done: int, total: int) -> None:
        now = time.monotonic()
        first, since = self._first or (done, now)
        left = console.duration((total - done) * (now - since) / (done - first) if done > first else None)
        self._bars.update(self._bar, completed=done, total=total, note=f"time left {left}")
        self._first = (first, since) if first <= done < total else None  # The next network starts afresh.

    def on_epoch(self, epoch: dict[str, Any]) -> None:
        console.say(
            f"Epoch {epoch['epoch']}: loss {epoch['train_loss']:.4f}, accuracy {epoch['train_accuracy']:.2%}, "
            f"{epoch['images_per_second']:,.0f} images/s, {self._bars.tasks[0].fields['note']}"
        )


def _score(metrics: dict[str, Any]) -> str:
    return (
        f"Test accuracy {metrics['test_accuracy']:.2%} (top-5 {metrics['test_top5_accuracy']:.2%}) on "
        f"{metrics['test_images']:,} images of {metrics['dataset']} (split: {metrics['split']})."
    )


def evaluate(run: Annotated[str, typer.Argument(help="The --output of nago train.")], **settings: Any) -> Report:
    """Score a trained run on a test split."""
    metrics = nago.evaluate(run, **settings)
    return Report(metrics, [_score(metrics)], console.call("info", run, "--latency"))


def bench(**settings: Any) -> Report:
    """Time training on this device: plain, tuned, and the convolutions alone as the practical limit."""

    def on_row(row: dict[str, Any]) -> None:
        console.say(f"{row['generator']}, {row['path']}: {row['images_per_second']:.1f} images/s")

    generators, paths = settings.pop("generator", None), settings.pop("path", None)
    result = nago.bench(generators, paths, on_row=on_row, **settings)
    headings = {"images_per_second": "images/s", "peak_memory": "peak MiB", "setup_seconds": "set-up s"}
    rows = [{headings.get(key, key): value for key, value in row.items()} for row in result["rows"]]
    heading = f"{result['device']}, torch {result['torch']}, batch {result['batch_size']}"
    ratios = ", ".join(f"{name} {ratio:.2f}" for name, ratio in result["speedups"].items())
    means = f"Times the plain speed, as geometric means: {ratios}." if ratios else ""
    return Report(result, [heading, console.table(rows), means], console.call("search", "--dry-run", dataset="cifar10"))
