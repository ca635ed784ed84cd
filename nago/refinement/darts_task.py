"""Real training of DARTS cells as the task of a search."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from nago import seeds, sizes, values
from nago.data import Dataset
from nago.data.formats import Source
from nago.errors import ConfigError, announce
from nago.models.costs import measure_costs
from nago.models.custom import GivenModel
from nago.refinement.darts import DartsCells, Genotype, genotype
from nago.refinement.darts_network import CELLS, WIDTH, DartsNetwork, checked_size
from nago.refinement.pretraining import seeded
from nago.settings import SEARCHABLE, DataSettings, Execution, FileSettings, Recipe
from nago.settings.recipe import FAST, WITHOUT_REGULARIZERS
from nago.settings.schema import Schema
from nago.train.fitting import run_training
from nago.train.run import Run
from nago.train.spec import DataSpec, TrainingSpec
from nago.train.suiting import RecipeChoices, resolve_recipe
from nago.trial import Config, config_key

POOL = 600_000
MAX_POOL = 5_000_000
_SETTINGS = Schema(
    "setting of Darts", DataSettings.settings(), FileSettings.settings(), SEARCHABLE.values(), Execution.settings()
)


class Darts:
    """DARTS cells as the `task` of `search`. A trial trains a cell's network, and gives its validation `error`.

    The test split is never loaded. The network has `cells` cells of `width`. arch2vec picks from a `pool` of that many
    random cells; `seed` fixes them and the subsets of the data. With `checkpoints`, a folder, a trial that was stopped
    goes on from its last epoch. `settings` are those of `fit` for the data, the recipe and the device. The search
    sets the epochs.

    >>> darts = nago.Darts("cifar10")
    >>> study = nago.search(task=darts, method="arch2vec-bo", max_epochs=50, trials=100)
    >>> nago.fit(darts.model(study.best().config), "cifar10").test_accuracy
    """

    def __init__(
        self,
        dataset: Source | Dataset,
        *,
        width: int = WIDTH,
        cells: int = CELLS,
        pool: int = POOL,
        seed: int = 0,
        checkpoints: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if "epochs" in settings:
            raise ConfigError("epochs has no effect on Darts. Give max_epochs to nago.search.")
        given = _SETTINGS.read({**settings, "dataset": dataset})
        self.width, self.cells = checked_size(width, cells)
        self._pool = values.integer("pool", pool, 2, MAX_POOL)
        self._seed = values.seed(seed)
        self._checkpoints = None if checkpoints is None else values.path("checkpoints", checkpoints)
        if self._checkpoints and self._checkpoints.is_file():
            raise ConfigError(f"checkpoints is the file {self._checkpoints}. Name a folder.")
        self._given_recipe = WITHOUT_REGULARIZERS | {"recipe": FAST} | Recipe.checked(given)
        self._execution = Execution.among(given)
        self._data = DataSpec.of(given, self._seed, for_search=True)
        self._info = self._data.chosen.info
        if sizes.is_signal(self._info.image_size):
            raise ConfigError(f"DARTS cells take images, and {self._data.chosen.name} holds signals. Use nago.search.")

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs neither the pool nor its embeddings."""
        return {key: value for key, value in vars(self).items() if key != "space"}

    @cached_property
    def _about(self) -> dict[str, Any]:
        """All that a trial's result depends on, apart from its config, budget and seed."""
        data = self._data.chosen
        assert data.validation
        images = {"dataset": self._data.identity, "train_size": len(data.train), "val_size": len(data.validation)}
        return {"width": self.width, "cells": self.cells, "seed": self._seed} | images | self._given_recipe

    @cached_property
    def space(self) -> DartsCells:
        return DartsCells(self._pool, self._seed, self._about)

    def genotype(self, config: Config) -> Genotype:
        """The cell as DARTS writes it, and as `DartsNetwork` takes it."""
        if not isinstance(config, dict) or not config.keys() >= DartsCells.choices.keys():
            raise ConfigError("A cell's config has op0 to op7 and source0 to source7. Give study.best().config.")
        return genotype(config)

    def model(
        self, config: Config, *, width: int | None = None, cells: int | None = None, aux: bool = False, seed: int = 0
    ) -> DartsNetwork:
        """The untrained network of a cell, for `fit`. By default it has the size of the search's networks."""
        with seeded(seeds.derive(values.seed(seed), "weights")):
            return DartsNetwork(
                self.genotype(config),
                width=self.width if width is None else width,
                cells=self.cells if cells is None else cells,
                channels=self._info.channels,
                classes=self._info.classes,
                aux=aux,
            )

    def known(self, config: Config) -> dict[str, Any]:
        """The costs of a cell's network, which `limits` can bound."""
        return asdict(measure_costs(self.model(config), self._info.input_shape))

    def _recipe(self, epochs: int) -> Recipe:
        return resolve_recipe(RecipeChoices(self._given_recipe | {"epochs": epochs}), self._info)

    def check(self, budgets: Sequence[int]) -> None:
        """Refuse, before a search starts, a recipe that does not suit the data or the budgets."""
        recipes = list(map(self._recipe, budgets))
        announce([*self._data.chosen.describe(), f"Recipe: {values.text(asdict(recipes[-1]))}."])

    def __call__(self, config: Config, budget: int, seed: int) -> dict[str, Any]:
        recipe = self._recipe(budget)
        model = GivenModel(self.model(config, aux=recipe.aux_weight > 0, seed=seed))
        spec = TrainingSpec(model, self._data, recipe, self._execution, seed)
        result = self._stored_result(spec, config) if self._checkpoints else run_training(spec).metrics
        scores = {key: value for key, value in result.items() if key.startswith("val_") or key == "train_seconds"}
        return {"error": result["val_error"]} | scores

    def _stored_result(self, spec: TrainingSpec, config: Config) -> dict[str, Any]:
        """Train in a run of its own, or go on there. A finished run keeps its metrics, and not its weights."""
        assert self._checkpoints
        key = config_key({"cell": config, "trial_seed": spec.seed} | self._about | asdict(spec.recipe))
        run = Run(self._checkpoints / hashlib.sha256(key.encode()).hexdigest()[:16])
        result: dict[str, Any] = run.metrics().result or run_training(replace(spec, folder=run.folder)).metrics
        run.drop_weights()
        return result
