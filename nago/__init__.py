"""NAGO: search a generator of neural networks, then sample and train networks from it.

Names are imported on first use, so that `import nago` loads neither torch nor ConfigSpace.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nago.api import *  # noqa: F403

__version__ = "0.1.0"

_EXPORTS = {
    "nago.architecture": ["Architecture", "Costs", "Node", "count_costs", "stage_costs"],
    "nago.architecture.drawing": ["draw"],
    "nago.data": ["Dataset", "Split", "load_dataset"],
    "nago.errors": ["ConfigError", "NagoError", "PluginError", "SearchError", "TrainingError"],
    "nago.generators": [
        *("BA", "BENCHMARK_GENERATORS", "ER", "WS", "Chain", "Complete", "Generator", "GraphModel"),
        *("check_graph_model", "load_plugin", "register_graph_model", "tunable"),
    ],
    "nago.models": ["create_model"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nago' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
