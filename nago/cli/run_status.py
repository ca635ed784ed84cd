"""What nago status shows of trained runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from nago.cli import training
from nago.cli.command import Report, as_table, clock_time
from nago.core import values
from nago.reporting.subjects import Trained
from nago.reporting.units import counted

_EPOCHS_SHOWN = 10
_CURVES = ("train_loss", "train_accuracy", "val_loss", "val_accuracy", "val_mean_ap", "val_rmse")


def _seconds_left(trained: Trained) -> float | None:
    done = len(trained.history)
    return (trained.settings.recipe.epochs - done) * trained.seconds / done if done else None


def _summary(trained: Trained, path: Path) -> dict[str, Any]:
    return {
        "output": str(path),
        "state": trained.state,
        "dataset": trained.manifest.dataset_name,
        "epochs": trained.settings.recipe.epochs,
        "epochs_done": len(trained.history),
        "seconds": trained.seconds,
        "seconds_left": _seconds_left(trained),
        "history": trained.history,
        "result": trained.result or None,
    }


def _curves(trained: Trained, every: bool) -> list[RenderableType]:
    """Epochs at even steps back from the last."""
    history = trained.history
    step = 1 if every else max(1, -(-len(history) // _EPOCHS_SHOWN))
    rows = [
        {"epoch": epoch["epoch"]}
        | {trained.unit(name).name: trained.unit(name).text(epoch[name]) for name in _CURVES if name in epoch}
        for epoch in history[::-step][::-1]
    ]
    return ["", as_table(rows), ""] if rows else []


def _one(trained: Trained, path: Path, every: bool) -> list[RenderableType]:
    done = f"{len(trained.history):,} of {counted(trained.settings.recipe.epochs, 'epoch')}"
    left = "" if trained.result else f"; time left {clock_time(_seconds_left(trained))}"
    shown: list[RenderableType] = [
        f"{path}: {trained.network.removesuffix(',')} on {trained.manifest.dataset_name}, {trained.state}.",
        f"{done} took {clock_time(trained.seconds)}{left}.{f' It has {trained.size}.' if trained.costs else ''}",
        *_curves(trained, every),
    ]
    if trained.is_tested:
        shown += [*training.score_details(trained.result), training.score_sentence(trained.result)]
        if "test_mistakes" not in trained.result:
            shown.append("The release that trained it stored no mistakes. nago eval and nago report find them.")
    return shown + (["Run its training command again to go on."] if trained.state == "stopped" else [])


def _row(trained: Trained, path: Path) -> dict[str, Any]:
    unit = trained.unit(trained.headline)
    result = f"{unit.name} {unit.text(trained.result[trained.headline])}" if trained.result else None
    epochs = f"{len(trained.history):,} of {trained.settings.recipe.epochs:,}"
    return {"run": str(path), "state": trained.state, "epochs": epochs, "result": result}


def report(folder: Path, runs: Sequence[Trained], typed: str, every: bool) -> Report:
    """`folder` is that of one run, or that which holds several."""
    paths = [values.as_typed(one.run.folder, typed) for one in runs]
    here = values.as_typed(folder, typed)
    is_running = any(one.state == "running" for one in runs)
    following = values.command_line("status", here, "--watch") if is_running else values.command_line("report", here)
    if runs[0].run.folder == folder:
        return Report(_summary(runs[0], here), _one(runs[0], here, every), following)
    data = {"output": str(here), "runs": list(map(_summary, runs, paths))}
    return Report(data, [as_table(list(map(_row, runs, paths)))], following)
