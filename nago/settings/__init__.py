"""Every setting, declared once, and the settings that each function takes. Nothing here loads PyTorch."""

from nago.settings.recipe import SEARCHABLE, Recipe
from nago.settings.schema import Schema
from nago.settings.search import (
    AutoSettings,
    BudgetSettings,
    GeneratorSettings,
    MethodSettings,
    RefineSettings,
    SearchOptions,
    SearchSettings,
    SpaceSettings,
    StopSettings,
)
from nago.settings.training import (
    CommonSettings,
    CustomCode,
    DataSettings,
    EngineSettings,
    Execution,
    FileSettings,
    FoldSettings,
    RunSettings,
)

__all__ = [
    "AUTO",
    "FIT",
    "FIT_MANY",
    "REFINE",
    "SEARCH",
    "SEARCHABLE",
    "SPACE",
    "AutoSettings",
    "BudgetSettings",
    "CommonSettings",
    "CustomCode",
    "DataSettings",
    "EngineSettings",
    "Execution",
    "FileSettings",
    "FoldSettings",
    "GeneratorSettings",
    "MethodSettings",
    "Recipe",
    "RefineSettings",
    "RunSettings",
    "SearchOptions",
    "SearchSettings",
    "SpaceSettings",
    "StopSettings",
]
FIT = Schema(
    "training setting",
    CommonSettings.settings(),
    DataSettings.settings(),
    FileSettings.settings(),
    Recipe.settings(),
    RunSettings.settings(),
    CustomCode.settings(),
    Execution.settings(),
)
FIT_MANY = Schema("training setting", FIT.settings.values(), FoldSettings.settings(), EngineSettings.settings())
SPACE = Schema("setting", SpaceSettings.settings(), GeneratorSettings.settings(), without=["space"])
SEARCH = Schema(
    "search setting",
    CommonSettings.settings(),
    DataSettings.settings(),
    FileSettings.settings(),
    SpaceSettings.settings(),
    GeneratorSettings.settings(),
    SearchSettings.settings(),
    BudgetSettings.settings(),
    StopSettings.settings(),
    MethodSettings.settings(),
    SEARCHABLE.values(),
    CustomCode.settings(),
    Execution.settings(),
    EngineSettings.settings(),
)
AUTO = Schema(
    "setting of auto",
    AutoSettings.settings(),
    SearchSettings.settings("limits", "latency", "detach"),
    CommonSettings.settings(),
    DataSettings.settings("dataset", "data_dir", "split", "image_size"),
    FileSettings.settings(),
    Execution.settings(),
    EngineSettings.settings(),
)
REFINE = Schema(
    "setting of a refinement",
    RefineSettings.settings(),
    SEARCH.settings.values(),
    without=["space", "trunks", "start_from", *BudgetSettings.__annotations__, *SPACE.settings.keys() - {"max_params"}],
)
