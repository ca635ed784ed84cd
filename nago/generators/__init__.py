"""Graph models and the three-level generator. No torch."""

from nago.generators.generator import Generator
from nago.generators.graphs import BA, ER, WS, Chain, Complete
from nago.generators.plugins import check_graph_model, load_plugin
from nago.generators.presets import BENCHMARK_GENERATORS, PRESETS
from nago.generators.registry import GraphModel, register_graph_model, tunable

__all__ = [
    "BA",
    "BENCHMARK_GENERATORS",
    "ER",
    "PRESETS",
    "WS",
    "Chain",
    "Complete",
    "Generator",
    "GraphModel",
    "check_graph_model",
    "load_plugin",
    "register_graph_model",
    "tunable",
]
