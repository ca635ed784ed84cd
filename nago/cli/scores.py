"""A run's figures on its test split, for people."""

from collections.abc import Mapping
from typing import Any

from rich.console import RenderableType

from nago import targets
from nago.cli import console
from nago.reporting import mistakes
from nago.targets import LABELS, NUMBER

_CLASSES_SHOWN, _MISTAKES_SHOWN = 20, 5


def sentence(metrics: Mapping[str, Any]) -> str:
    target = targets.of_metrics(metrics)
    where = f"on {metrics['test_images']:,} images of {metrics['dataset']} (split: {metrics['split']})"
    if target == NUMBER:
        score = (
            f"Test RMSE {metrics['test_rmse']:.4g} {where}. MAE {metrics['test_mae']:.4g}, R² {metrics['test_r2']:.3f}."
        )
    elif target == LABELS:
        score = f"Test mean average precision {metrics['test_mean_ap']:.2%} {where}. F1 {metrics['test_f1']:.2%}."
    else:
        score = f"Test accuracy {metrics['test_accuracy']:.2%} (top-5 {metrics['test_top5_accuracy']:.2%}) {where}."
        if "test_balanced_accuracy" in metrics:  # NAGO 0.1 stored none.
            score += f" Balanced accuracy {metrics['test_balanced_accuracy']:.2%}."
    best = f" These are of epoch {metrics['best_epoch']}, which validated best." if "best_epoch" in metrics else ""
    return score + best


def _by_class(metrics: Mapping[str, Any]) -> list[RenderableType]:
    """The worst classes' figures, and the confusion matrix where it fits a screen."""
    for kind, key in ("label", "average_precision"), ("number", "r2"):
        if outputs := [{kind: name} | row for name, row in metrics.get(f"test_per_{kind}", {}).items()]:
            return [console.table(sorted(outputs, key=lambda row: row[key] or 0)[:_CLASSES_SHOWN]), ""]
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
    return _by_class(metrics) + (["The worst mistakes, which nago report shows:", *lines, ""] if lines else [])
