"""How large is an edit's effect beside the noise, and does a short training from the parent's weights see it?

Real training on CIFAR-10, at a scale that suits a CPU. Figures are points of validation accuracy. The same command
again resumes.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from claims import correlation
from common import published, record, spread
from refine_cifar10 import GENERATOR, TRAINING, VALIDATION

import nago
from nago.generators.edits import KINDS, RESHAPING, Draft, offered_operations, with_separable_forms
from nago.methods.morph import fitted, random_edit
from nago.models.inheriting import inherit_weights

PARENTS, EDITS = 1, 8
"""Each parent gets this many edits that keep its nodes, and as many that reshape it."""
SEEDS = (1, 2)


class Lab:
    def __init__(self, dataset: str, output: Path) -> None:
        self.data = nago.load_dataset(**published(dataset), image_size=TRAINING["image_size"], test=False)
        self.data = self.data.for_search(TRAINING["train_size"], VALIDATION, 0)
        self.output = output
        output.mkdir(parents=True, exist_ok=True)

    def _kept(self, name: str, measure: Callable[[], nago.Result]) -> float:
        if not (path := self.output / f"{name}.json").exists():
            path.write_text(json.dumps(100 * measure().test_accuracy))
        return float(json.loads(path.read_text()))

    def _fit(self, model: Any, **settings: Any) -> nago.Result:
        """The data's last split holds the validation images."""
        return nago.fit(model, self.data, **{"epochs": TRAINING["epochs"], "compile": True} | settings)

    def from_scratch(self, name: str, arch: nago.Architecture) -> list[float]:
        return [self._kept(f"{name}-{seed}", lambda seed=seed: self._fit(arch, seed=seed)) for seed in SEEDS]

    def inherited(self, name: str, arch: nago.Architecture, parent: nago.Architecture, parent_name: str) -> float:
        def train() -> nago.Result:
            self._fit(parent, output=self.output / parent_name)
            model = nago.create_model(arch, compile=True)
            inherit_weights(model, nago.load_model(self.output / parent_name))
            return self._fit(model, epochs=1, compile=None)

        return self._kept(f"{name}-inherited", train)


def children(parent: nago.Architecture, kinds: Sequence[str], rng: np.random.Generator) -> dict[str, nago.Architecture]:
    """Edited networks with at most the parent's parameters and FLOPs."""
    limits = {"params": GENERATOR["max_params"], "flops": nago.count_costs(parent).flops}
    ops = with_separable_forms(offered_operations([]))
    found: dict[str, nago.Architecture] = {}
    while len(found) < EDITS:
        edit = random_edit(Draft(parent), ops, rng)
        if edit.kind in kinds and (edits := fitted(parent, [edit], limits)):
            found[str(edit)] = nago.apply_edits(parent, edits)
    return found


def measure(lab: Lab) -> dict[str, Any]:
    rows = []
    for index in range(PARENTS):
        parent = nago.Generator(**GENERATOR).sample(index, image_size=TRAINING["image_size"], channels=3, classes=10)
        name = f"parent{index}"
        own = statistics.fmean(lab.from_scratch(name, parent))
        control = lab.inherited(name, parent, parent, name)
        for group, kinds in ("keeping", KINDS), ("reshaping", RESHAPING):
            for edit, child in children(parent, kinds, np.random.default_rng(index)).items():
                gains = [found - own for found in lab.from_scratch(f"{name} {edit}", child)]
                inherited = lab.inherited(f"{name} {edit}", child, parent, name) - control
                rows.append({"parent": index, "group": group, "edit": edit, "gains": gains, "inherited": inherited})
                print(rows[-1], own, control, child.widths, flush=True)
    noise = math.sqrt(statistics.fmean(statistics.variance(row["gains"]) for row in rows))
    result: dict[str, Any] = {"noise": noise}
    for group in "keeping", "reshaping":
        gains = spread([statistics.fmean(row["gains"]) for row in rows if row["group"] == group])
        result[group] = gains | {"without noise": math.sqrt(max(0, gains["std"] ** 2 - noise**2 / len(SEEDS)))}
    first, second = zip(*(row["gains"] for row in rows), strict=True)
    result["a second training"] = correlation(first, second)
    result["one inherited epoch"] = correlation([row["inherited"] for row in rows], second)
    return result | {"edits": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--output", type=Path, default=Path("runs/refine-noise"))
    args = parser.parse_args()
    record("refine_noise", measure(Lab(args.dataset, args.output)))
