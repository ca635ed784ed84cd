"""The name, unit and spelling of each figure, gap and mistake, so that sentences, tables and plots agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from nago.core import values
from nago.targets import Target

if TYPE_CHECKING:
    from nago.study.statistics import Gap

ABOUT_COSTS = (
    "Costs are for one input. FLOPs count two for each multiply-add, and k, M and G are thousands, millions and "
    "billions. Memory is the activations kept for a backward pass, and peak memory the most alive in inference."
)
_PREFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def _time_unit(seconds: float) -> tuple[str, int]:
    if seconds < 120:
        return "s", 1
    return ("min", 60) if seconds < 7200 else ("h", 3600)


def duration(seconds: float) -> str:
    symbol, size = _time_unit(seconds)
    return f"{values.text(float(f'{seconds / size:.3g}'))} {symbol}"


def count(value: float) -> str:
    """With four digits and an SI prefix, as 36.75M."""
    rounded = float(f"{value:.4g}")
    prefix, size = next((entry for entry in _PREFIXES if abs(rounded) >= entry[1]), ("", 1))
    return f"{rounded / size:.4g}{prefix}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass(frozen=True)
class Unit:
    """How a metric is shown. A "share" is a fraction that is shown in percent, and a "time" is in seconds."""

    name: str
    kind: Literal["plain", "share", "count", "time"] = "plain"
    symbol: str = ""

    def text(self, value: float) -> str:
        if self.kind == "share":
            return f"{value:.2%}"
        if self.kind == "count":
            return count(value)
        if self.kind == "time":
            return duration(value)
        return f"{values.text(value)} {self.symbol}".strip()

    def gap(self, value: float) -> str:
        """A difference between two values, or their deviation."""
        return f"{100 * value:.2f} points" if self.kind == "share" else self.text(value)

    def named(self, name: str) -> "Unit":
        return replace(self, name=name)

    def axis(self, largest: float) -> tuple[str, float]:
        """The title of an axis whose values reach `largest`, and what they are divided by."""
        symbol, size = _time_unit(largest) if self.kind == "time" else (self.symbol, 1)
        return (f"{self.name} ({symbol})" if symbol else self.name), size


COSTS = {
    "params": Unit("parameters", "count"),
    "flops": Unit("FLOPs", "count"),
    "memory": Unit("memory", symbol="MiB"),
    "peak_memory": Unit("peak memory", symbol="MiB"),
    "bytes": Unit("bytes of its file", "count"),
    "int8_bytes": Unit("bytes of its int8 file", "count"),
    "latency": Unit("latency", symbol="ms"),
    "train_seconds": Unit("training time", "time"),
}


_SPLITS = {"train": "training", "val": "validation", "test": "test"}


_FIGURES = {
    "accuracy": Unit("accuracy", "share"),
    "top5_accuracy": Unit("top-5 accuracy", "share"),
    "balanced_accuracy": Unit("balanced accuracy", "share"),
    "balanced_error": Unit("balanced error", "share"),
    "mean_ap": Unit("mean average precision", "share"),
    "f1": Unit("F1", "share"),
    "rmse": Unit("RMSE"),
    "mae": Unit("MAE"),
    "r2": Unit("R²"),
    "loss": Unit("loss"),
}


def _error(target: Target) -> Unit:
    meaning = f" ({target.error_meaning})" if target.error_meaning else ""
    return Unit(f"error{meaning}", "share" if target.has_rates else "plain")


def of_training(metric: str, target: Target) -> Unit:
    """The unit of a metric that NAGO's own training gives. Any other keeps its name, and has none."""
    split, _, figure = metric.partition("_")
    unit = _error(target) if figure == "error" else _FIGURES.get(figure)
    if unit and split in _SPLITS:
        return unit.named(f"{_SPLITS[split]} {unit.name}")
    return COSTS.get(metric, Unit(metric))


def gap_words(gap: "Gap", unit: Unit) -> str:
    """What follows "The winner is"."""
    if not gap.size:
        return "no different"
    size = f"{unit.gap(abs(gap.size))} {'better' if gap.size > 0 else 'worse'}"
    if not gap.margin:
        return size if gap.noise else f"{size}, though the noise is unknown"
    return f"{size}, {'within' if gap.outcome == 'level' else 'beyond'} the noise of {unit.gap(gap.margin)}"


def gap_verdict(gap: "Gap", other: str) -> str:
    """What follows "It"."""
    verbs = {"better": "beats", "worse": "loses to", "level": "is not shown to differ from"}
    return f"{verbs.get(gap.outcome, 'is ahead of' if gap.size > 0 else 'is behind')} {other}"


def uncertainty(unit: Unit, ends: tuple[float, float] | None, groups: int | None) -> str:
    """What the inputs that a figure rests on leave open. They may come in so many `groups`."""
    if not ends:
        return f"They come from {counted(groups, 'group')}, too few for an interval." if groups else ""
    cause = f"They come from {counted(groups, 'group')}, which" if groups else "Their number alone"
    return f"{cause} leaves a 95% interval of {unit.text(ends[0])} to {unit.text(ends[1])}."


def mistake_lines(mistake: Mapping[str, Any]) -> list[str]:
    """What is true of an entry of `test_mistakes`, and what the network made of it."""
    if "number" in mistake:
        true, predicted = (values.text(mistake[key]) for key in ("true", "predicted"))
        return [f"{mistake['number']} is {true}", f"predicted {predicted}"]
    if "missed" in mistake:
        kinds = {"missed": mistake["missed"], "wrongly added": mistake["added"]}
        return [f"{kind} {', '.join(labels)}" for kind, labels in kinds.items() if labels]
    return [mistake["true"], f"taken for {mistake['predicted']} ({mistake['probability']:.0%})"]


def confusions(names: Sequence[str], matrix: Sequence[Sequence[int]], most: int) -> list[str]:
    """The commonest cells of a confusion matrix off its diagonal. None is named that ties with one left out."""
    cells = [(count, true, taken) for true, row in enumerate(matrix) for taken, count in enumerate(row)]
    wrong = sorted((cell for cell in cells if cell[0] and cell[1] != cell[2]), key=lambda cell: -cell[0])
    return [
        f"{names[true]} taken for {names[taken]} ({count:,} of {sum(matrix[true]):,})"
        for count, true, taken in wrong[:most]
        if not wrong[most:] or count > wrong[most][0]
    ]
