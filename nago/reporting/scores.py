"""How sure a test figure is, in words. Where its inputs come in groups, those count."""

from collections.abc import Mapping
from typing import Any

from nago import targets
from nago.core.errors import printable
from nago.reporting import units
from nago.study.statistics import Figure, interval
from nago.targets.groups import inputs_counted

_NAMED = 8


def tested_figure(metrics: Mapping[str, Any]) -> Figure:
    target = targets.of_metrics(metrics)
    counted = inputs_counted(metrics, "test", metrics["test_images"])
    return Figure(target.headline, metrics[target.headline], counted, target)


def worst_first(metrics: Mapping[str, Any]) -> list[tuple[str, Mapping[str, float]]]:
    """Each held-out group with its figures."""
    if not (groups := metrics.get("test_per_group")):
        return []
    target = targets.of_metrics(metrics)
    return sorted(groups.items(), key=lambda one: one[1][target.figures[0]], reverse=not target.has_rates)


def test_doubt(metrics: Mapping[str, Any]) -> str:
    """It follows a sentence on the test inputs."""
    figure = tested_figure(metrics)
    unit = units.of_training(figure.metric, figure.target)
    doubt = units.uncertainty(unit, interval(*figure), metrics.get("test_group_count"))
    each = [f"{printable(name)} {unit.text(found[figure.target.figures[0]])}" for name, found in worst_first(metrics)]
    title = "The worst held-out groups" if each[_NAMED:] else "Held out"
    return f"{doubt} {title}: {', '.join(each[:_NAMED])}." if each else doubt
