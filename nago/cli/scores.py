"""A run's figures on its test split, for people."""

from collections.abc import Mapping
from typing import Any

from rich.console import RenderableType

from nago import targets
from nago.cli import console
from nago.reporting import mistakes

_CLASSES_SHOWN, _MISTAKES_SHOWN = 20, 5


def sentence(metrics: Mapping[str, Any]) -> str:
    target = targets.of_metrics(metrics)
    where = f"on {metrics['test_images']:,} images of {metrics['dataset']} (split: {metrics['split']})"
    score = target.sentence(metrics, where)
    if seen := metrics.get("test_seen"):
        score += f" That leaves out {seen:,} which the network has seen."
    best = f" These are of epoch {metrics['best_epoch']}, which validated best." if "best_epoch" in metrics else ""
    return score + best


def _by_class(metrics: Mapping[str, Any]) -> list[RenderableType]:
    """The worst classes' figures, and the confusion matrix where it fits a screen."""
    target = targets.of_metrics(metrics)
    if not target.has_classes:
        outputs = [{target.noun: name} | row for name, row in metrics.get(f"test_per_{target.noun}", {}).items()]
        worst = sorted(outputs, key=lambda row: row[target.output_figure] or 0)[:_CLASSES_SHOWN]
        return [console.table(worst), ""] if worst else []
    figures = metrics.get("test_per_class", {})
    rows = sorted(({"class": name} | row for name, row in figures.items()), key=lambda row: row["f1"] or 0)
    shown: list[RenderableType] = [console.table(rows[:_CLASSES_SHOWN]), ""] if rows else []
    if 0 < len(figures) <= _CLASSES_SHOWN:
        matrix = zip(figures, metrics["test_confusion_matrix"], strict=True)
        cells = [{"true \\ predicted": name} | dict(zip(figures, row, strict=True)) for name, row in matrix]
        shown += [console.table(cells), ""]
    elif common := mistakes.confusions(list(figures), metrics.get("test_confusion_matrix", []), _MISTAKES_SHOWN):
        shown += ["The commonest mistakes:", *(f"  {one}" for one in common), ""]
    return shown


def details(metrics: Mapping[str, Any]) -> list[RenderableType]:
    """Class by class, and then the worst mistakes."""
    worst = metrics.get("test_mistakes", [])[:_MISTAKES_SHOWN]
    lines = [f"  row {mistake['row']}: {', '.join(mistakes.lines(mistake))}" for mistake in worst]
    return _by_class(metrics) + (
        ["The worst mistakes, which nago report --with-inputs shows:", *lines, ""] if lines else []
    )
