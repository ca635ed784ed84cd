"""Words for a network's mistakes, which the page and the terminal share."""

from collections.abc import Mapping, Sequence
from typing import Any

from nago import values


def lines(mistake: Mapping[str, Any]) -> list[str]:
    """What is true of an entry of `test_mistakes`, and what the network made of it."""
    if "number" in mistake:
        true, predicted = (values.text(mistake[key]) for key in ("true", "predicted"))
        return [f"{mistake['number']} is {true}", f"predicted {predicted}"]
    if "missed" in mistake:
        kinds = {"missed": mistake["missed"], "wrongly added": mistake["added"]}
        return [f"{kind} {', '.join(labels)}" for kind, labels in kinds.items() if labels]
    return [mistake["true"], f"taken for {mistake['predicted']} ({mistake['probability']:.0%})"]


def confusions(names: Sequence[str], matrix: Sequence[Sequence[int]], most: int) -> list[str]:
    """The commonest cells of a confusion matrix off its diagonal."""
    cells = [(count, true, taken) for true, row in enumerate(matrix) for taken, count in enumerate(row)]
    wrong = sorted((cell for cell in cells if cell[0] and cell[1] != cell[2]), key=lambda cell: -cell[0])
    return [
        f"{names[true]} taken for {names[taken]} ({count:,} of {sum(matrix[true]):,})"
        for count, true, taken in wrong[:most]
    ]
