"""The paper's whole experiment on one data set: its searches, their finals, and a table of our figures beside its own.

The settings are those of recipes/. The same command again resumes. For a cluster, add for instance
--set engine=slurm --set parallel=8 --set gpus=1 --set time=24h.
"""

import argparse
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from common import HERE

import nago

RECIPES = HERE / "recipes"
RANDOM = "Random HNAG"
SEARCHES: dict[str, dict[str, Any]] = {
    "HNAG by BOHB": {},
    "HNAG by MOBO": {"method": "mobo-bnn", "objectives": ["val_error", "memory"]},
    "RNAG by BOHB": {"space": "rnag"},
}
PUBLISHED = {
    "cifar10": (96.6, 96.6, 94.3, 95.7),
    "cifar100": (79.3, 77.6, 73.0, 77.1),
    "sport8": (94.9, 95.2, 93.6, 93.2),
    "mit67": (74.2, 73.5, 68.3, 72.5),
    "flowers102": (97.9, 98.1, 95.7, 95.3),
    "imagenet": (76.8, None, None, None),
}
"""Test accuracies, second-hand: of SEARCHES in their order, and then of random generators."""
EPOCH_SECONDS = {"cifar10": 54.9, "cifar100": 43.0, "sport8": 22.8, "mit67": 85.4, "flowers102": 45.4}
"""The mean in the paper's searches, on its GPU."""
FRESH = 1_000
"""The first seed of final networks."""
Settings = Mapping[str, Any]


class Experiment:
    """`search` and `train` change the recipes' settings."""

    def __init__(self, dataset: str, output: Path, samples: int, search: Settings, train: Settings) -> None:
        self._dataset, self._output, self._samples = dataset, output, samples
        self._search, self._train = (
            yaml.safe_load((RECIPES / f"{dataset}_{step}.yaml").read_text()) | dict(changes)
            for step, changes in (("search", search), ("train", train))
        )
        self.published = dict(zip([*SEARCHES, RANDOM], PUBLISHED[dataset], strict=True))
        self.arms = [arm for arm, accuracy in self.published.items() if accuracy]

    def _folder(self, step: str, arm: str) -> Path:
        return self._output / f"{step}-{arm.lower().replace(' ', '-')}"

    def _search_settings(self, arm: str) -> dict[str, Any]:
        """MOBO has one budget, which is the middle one of BOHB's."""
        settings = self._search | SEARCHES[arm] | {"output": self._folder("search", arm)}
        if "objectives" in settings:
            longest = int(settings.pop("max_epochs"))
            settings = {key: x for key, x in settings.items() if key not in ("min_epochs", "eta")}
            settings["budgets"] = [max(1, longest // 2)]
        return settings

    def _networks(self, arm: str) -> list[nago.Architecture]:
        study = nago.search(**self._search_settings(self.arms[0] if arm == RANDOM else arm))
        wanted = {key: self._train.get(key) for key in ("image_size", "data_dir", "split")}
        shape = nago.describe_dataset(self._dataset, **wanted).shape
        if arm != RANDOM:
            return study.sample(self._samples, seed=FRESH, max_params=self._train.get("max_params"), **shape)
        rng = np.random.default_rng(FRESH)
        generators = (study.space.generator(study.space.domain.sample(rng)) for _ in range(self._samples))
        return [generator.sample(FRESH + index, **shape) for index, generator in enumerate(generators)]

    def accuracies(self, arm: str) -> list[float]:
        settings = {key: x for key, x in self._train.items() if key != "max_params"}
        done = nago.fit_many(self._networks(arm), output=self._folder("final", arm), seed=FRESH, **settings)
        if done["failed"]:
            raise nago.TrainingError(f"These runs of {arm} failed: {done['failed']}")
        return [100 * run["test_accuracy"] for run in done["runs"]]

    def plan(self, estimate: bool) -> dict[str, Any]:
        """The epochs, and their hours: at the paper's speed, and with `estimate` at this machine's."""
        searched = [arm for arm in self.arms if arm != RANDOM]
        plans = [
            nago.plan_search(estimate=estimate and arm == searched[0], **self._search_settings(arm)) for arm in searched
        ]
        searching = sum(plan["total_epochs"] for plan in plans)
        finals = len(self.arms) * self._samples * int(self._train["epochs"])
        found: dict[str, Any] = {"search epochs": searching, "final epochs": finals}
        if self._dataset in EPOCH_SECONDS:
            found["GPU-hours at the paper's speed"] = round((searching + finals) * EPOCH_SECONDS[self._dataset] / 3600)
        if seconds := plans[0].get("epoch_seconds"):
            data = nago.describe_dataset(self._dataset, **{key: self._train.get(key) for key in ("data_dir", "split")})
            growth = int(self._train.get("train_size", data.train_images)) / plans[0]["train_size"]
            found[f"hours on {plans[0]['timed_on']}"] = round((searching + growth * finals) * seconds / 3600, 2)
        return found

    def table(self) -> str:
        rows = ["| Test accuracy | Ours, mean ± deviation | Samples | Published |", "| --- | --- | --- | --- |"]
        for arm in self.arms:
            found = self.accuracies(arm)
            ours = f"{statistics.fmean(found):.1f} ± {statistics.stdev(found):.1f}"
            rows.append(f"| {arm} | {ours} | {len(found)} | {self.published[arm]} |")
        return "\n".join(rows)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=list(PUBLISHED))
    for name, scope in ("set", "all steps"), ("search", "the searches"), ("train", "the finals"):
        parser.add_argument(f"--{name}", action="append", default=[], metavar="KEY=VALUE", help=f"For {scope}.")
    parser.add_argument("--samples", type=int, default=8, help="Of each kind, 2 or more.")
    parser.add_argument("--output", type=Path, help="Default: runs/paper-DATASET.")
    parser.add_argument("--dry-run", action="store_true", help="Check the searches' settings, and estimate the hours.")
    parser.add_argument("--estimate", action="store_true", help="In a dry run, also time this machine.")
    args = parser.parse_args(words)
    if args.samples < 2:
        parser.error("A deviation needs --samples of 2 or more.")
    search, train = (dict(pair.partition("=")[::2] for pair in args.set + own) for own in (args.search, args.train))
    output = args.output or Path(f"runs/paper-{args.dataset}")
    experiment = Experiment(args.dataset, output, args.samples, search, train)
    try:
        if args.dry_run:
            print(json.dumps(experiment.plan(args.estimate), indent=2))
            return
        text = experiment.table()
        if changed := args.set + args.search + args.train:
            text += f"\n\nChanged from the recipes: {', '.join(changed)}."
        (output / "table.md").write_text(f"{text}\n")
        print(text)
    except nago.NagoError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
