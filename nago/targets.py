"""What a network learns to give: one class, several labels, or numbers."""

from typing import Any

from nago.errors import ConfigError

CLASS, LABELS, NUMBER = "class", "labels", "number"
TARGETS = (CLASS, LABELS, NUMBER)
FIGURES = {
    CLASS: ("accuracy", "top5_accuracy", "balanced_accuracy"),
    LABELS: ("mean_ap", "f1"),
    NUMBER: ("rmse", "mae", "r2"),
}
"""The figures of a test split, each stored as test_NAME. The first is the headline."""
VALIDATION_METRICS = {
    CLASS: ("val_error", "val_accuracy", "val_balanced_error", "val_loss"),
    LABELS: ("val_error", "val_mean_ap", "val_f1", "val_loss"),
    NUMBER: ("val_error", "val_rmse", "val_mae", "val_r2", "val_loss"),
}
MAXIMIZED = ("val_accuracy", "val_mean_ap", "val_f1", "val_r2")
PLURALS = {CLASS: "classes", LABELS: "labels", NUMBER: "numbers"}


def of_labels(labels: Any) -> str:
    """Classes are (count,) indices, labels (count, outputs) booleans, and numbers (count, outputs) floats."""
    if labels.ndim == 1:
        return CLASS
    return LABELS if labels.dtype == bool else NUMBER


def of_metrics(metrics: Any) -> str:
    """The target that a run's test figures belong to."""
    return next(target for target, names in FIGURES.items() if f"test_{names[0]}" in metrics)


def counted(target: str, outputs: int) -> str:
    return f"{outputs:,} {target.removesuffix('s') if outputs == 1 and target != CLASS else PLURALS[target]}"


def default_objective(target: str, outputs: int) -> str:
    """Several numbers may have several units. `val_error` divides each one's RMSE by its deviation."""
    if target == LABELS:
        return "val_mean_ap"
    return "val_rmse" if target == NUMBER and outputs == 1 else "val_error"


def accuracy_in(metrics: Any) -> float:
    if (target := of_metrics(metrics)) != CLASS:
        raise ConfigError(f"The target {target} has no accuracy. See metrics['test_{FIGURES[target][0]}'].")
    return float(metrics["test_accuracy"])


def headline(metrics: Any) -> str:
    """The main figure of a run's result, in words."""
    target = of_metrics(metrics)
    if target == NUMBER:
        return f"RMSE is {metrics['test_rmse']:.4g} (R\N{SUPERSCRIPT TWO} {metrics['test_r2']:.3f})"
    if target == LABELS:
        return f"mean average precision is {metrics['test_mean_ap']:.2%}"
    return f"accuracy is {metrics['test_accuracy']:.2%}"
