"""The searches and final trainings behind claims.py, at three scales. Claims share them, and all of them resume."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from resnet import FORMS, widest_resnet

import nago

FRESH = 1_000
"""The first seed of final networks."""


@dataclass(frozen=True)
class Scale:
    suffix: str
    max_params: int
    budgets: tuple[int, int, int]
    search: dict[str, Any]
    trials: int
    generators: int
    """Random ones, of which `repeats` samples each are trained."""
    repeats: int
    per_design: int
    nodes: dict[str, tuple[int, int]]
    """The sizes of the graphs of every three-level design."""
    samples: int
    final: dict[str, Any]
    long_epochs: int
    flops: float | None = None
    """If given, every network is narrowed to them."""


SCALES = {
    "small": Scale(
        suffix="-small",
        max_params=50_000,
        budgets=(2, 4, 8),
        search={"image_size": 16, "train_size": 3_000, "val_size": 2_000, "batch_size": 64},
        trials=44,
        generators=20,
        repeats=3,
        per_design=12,
        nodes={"top_n": (3, 5), "mid_n": (2, 3), "bottom_n": (3, 4)},
        samples=8,
        final={"train_size": 5_000, "epochs": 8, "batch_size": 64, "compile": True},
        long_epochs=25,
    ),
    "flowers": Scale(
        suffix="-small",
        max_params=600_000,
        budgets=(2, 4, 8),
        search={"image_size": 48, "train_size": 2_048, "val_size": 1_300, "augment": "flip", "compile": True},
        trials=33,
        generators=12,
        repeats=2,
        per_design=12,
        nodes={"top_n": (3, 5), "mid_n": (2, 3), "bottom_n": (3, 4)},
        samples=5,
        final={"image_size": 48, "epochs": 30, "augment": "light", "compile": True},
        long_epochs=100,
        flops=2e7,
    ),
    "paper": Scale(
        suffix="",
        max_params=4_000_000,
        budgets=(30, 60, 120),
        search={"image_size": 32, "batch_size": 96, "learning_rate": 0.025, "cutout": 16},
        trials=260,
        generators=50,
        repeats=4,
        per_design=50,
        nodes={"top_n": (3, 10), "mid_n": (2, 10), "bottom_n": (3, 10)},
        samples=8,
        final={"epochs": 600, "batch_size": 96, "learning_rate": 0.025, "cutout": 16},
        long_epochs=600,
    ),
}
PLAIN, REGULARISED = {"drop_path": 0, "aux_weight": 0}, {"drop_path": 0.2, "aux_weight": 0.4}
FAMILIES = ("hnag", "hnag-sc", "rnag")
MODELS = ["ws/er/ws", "ws/ws/ws", "er/er/er", "ba/ba/ba", "chain/chain/chain"]
DESIGNS = [*MODELS, "two levels", "two levels, as many nodes"]


@dataclass(frozen=True)
class Lab:
    """`shared` are settings for every search and training, such as the data set and the engine."""

    scale: Scale
    output: Path
    shared: dict[str, Any]

    def _space(self) -> nago.SearchSpace:
        return nago.SearchSpace.named(f"hnag{self.scale.suffix}", max_params=self.scale.max_params)

    def _limits(self) -> dict[str, float]:
        return {"flops": self.scale.flops} if self.scale.flops else {}

    def _random_configs(self, count: int, seed: int) -> list[dict[str, Any]]:
        space, rng = self._space(), np.random.default_rng(seed)
        return [space.sample(rng) for _ in range(count)]

    def searches(self) -> dict[str, dict[str, Any]]:
        scale, found = self.scale, {}
        for family in FAMILIES:
            found[family] = {"space": family + scale.suffix, "budgets": scale.budgets, "trials": scale.trials}
            found[family]["method"] = "bohb"
        found["mobo"] = found["hnag"] | {"method": "mobo-bnn", "objectives": ["val_error", "memory"]}
        found["mobo"] |= {"budgets": scale.budgets[1:2]}
        found["hnag-plus"] = found["hnag"] | {"space": f"hnag-plus{scale.suffix}", "method": "mf-bo"}
        found["hnag-plus"] |= {"trials": 3 * scale.trials}  # Most of its keys are choices, which must each be tried.
        chance = {"space": f"hnag{scale.suffix}", "method": "random"}
        surveyed = chance | {"start_from": self._random_configs(scale.generators, seed=0)}
        for seed, name in enumerate(["short", "middle", "long"]):  # Another seed draws other networks.
            repeats = scale.repeats if name == "long" else 1
            found[name] = surveyed | {"budgets": [scale.budgets[seed]], "seed": seed, "repeats": repeats}
            found[name]["trials"] = scale.generators * repeats
        designs = [dict(zip(("top", "mid", "bottom"), name.split("/"), strict=True)) for name in MODELS]
        top, mid, bottom = scale.nodes.values()
        flat = [{"top_n": top, "bottom_n": nodes} for nodes in (bottom, (mid[0] * bottom[0], mid[1] * bottom[1]))]
        designs = [design | {"ranges": scale.nodes} for design in designs]
        designs += [{"mid": "none", "ranges": ranges} for ranges in flat]
        for name, design in zip(DESIGNS, designs, strict=True):
            found[name] = chance | design | {"budgets": scale.budgets[-1:], "trials": scale.per_design}
        common = scale.search | {"max_params": scale.max_params, "limits": self._limits()} | self.shared
        return {name: common | settings | {"output": self._folder("search", name)} for name, settings in found.items()}

    def finals(self) -> dict[str, tuple[str | None, dict[str, Any]]]:
        """The search whose winner is sampled, or None for random generators and the ResNet; and the settings."""
        long = {"epochs": self.scale.long_epochs}
        found = {family: (family, PLAIN) for family in (*FAMILIES, "mobo", "hnag-plus")}
        found |= {"random": (None, PLAIN), "resnet": (None, PLAIN)}
        found |= {"plain": ("hnag", long | PLAIN), "regularised": ("hnag", long | REGULARISED)}
        return {name: (source, self.scale.final | self.shared | own) for name, (source, own) in found.items()}

    def _folder(self, kind: str, name: str) -> Path:
        return self.output / "-".join([kind, *name.replace("/", " ").replace(",", "").split()])

    def search(self, name: str) -> nago.Study:
        return nago.search(**self.searches()[name])

    def resnet_form(self) -> str:
        """The one that validates best after the longest budget of a search."""
        settings = self.scale.search | self.shared | {"epochs": self.scale.budgets[-1]}

        def error(form: str) -> float:
            run = nago.fit(self._resnet(form, seed=0), output=self._folder("resnet", form), **settings)
            return float(run.metrics["val_error"])

        return min(FORMS, key=error)

    def _resnet(self, form: str, seed: int) -> torch.nn.Module:
        """Without a limit on FLOPs, it has those of the winner of hnag."""
        flops = self.scale.flops or nago.count_costs(self.search("hnag").sample(seed=FRESH)[0]).flops
        torch.manual_seed(seed)
        return widest_resnet(form, flops, self._data().shape)

    def networks(self, name: str) -> list[Any]:
        source, seeds = self.finals()[name][0], range(FRESH, FRESH + self.scale.samples)
        if source:
            return self.search(source).sample(len(seeds), seed=FRESH)
        if name == "resnet":
            form = self.resnet_form()
            return [self._resnet(form, seed) for seed in seeds]
        generators = map(self._space().generator, self._random_configs(len(seeds), seed=1))
        wanted = self._data().shape | {"limits": self._limits()}
        return [generator.sample(seed, **wanted) for seed, generator in zip(seeds, generators, strict=True)]

    def final(self, name: str) -> list[float]:
        """Test accuracies in percent. All groups use the same training seeds, and so the same subsets."""
        settings = self.finals()[name][1]
        done = nago.fit_many(self.networks(name), output=self._folder("final", name), seed=FRESH, **settings)
        if done["failed"]:
            raise nago.TrainingError(f"These runs of {name} failed: {done['failed']}")
        return [100 * run["test_accuracy"] for run in done["runs"]]

    def _data(self) -> Any:
        size = self.scale.search["image_size"]
        return nago.describe_dataset(self.shared["dataset"], size, data_dir=self.shared.get("data_dir"))

    def plan(self, searches: list[str], finals: list[str]) -> dict[str, Any]:
        """Check the settings, and count the trainings and their epochs. Nothing is written."""
        found, data = {}, self._data()
        for name in searches:
            plan = nago.plan_search(**self.searches()[name])
            found[f"search {name}"] = {"trainings": plan["trials"], "epochs": plan["total_epochs"]}
        for name in finals:
            recipe = nago.Recipe.suited(self.finals()[name][1], data.augment, data.image_size, data.train_images)
            found[f"final {name}"] = {"trainings": self.scale.samples, "epochs": self.scale.samples * recipe.epochs}
        return found
