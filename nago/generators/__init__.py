"""Graph models, the three-level generator, and generators from plug-ins. No torch."""

from nago.generators.generator import Generator
from nago.generators.graphs import BA, ER, WS, Chain, Complete
from nago.generators.plugged import (
    PluggedGenerator,
    generator_from_dict,
    generator_names,
    generator_ranges,
    register_generator,
)
from nago.generators.plugins import check_generator, check_graph_model, load_plugin
from nago.generators.plus import PlusGenerator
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
    "PluggedGenerator",
    "PlusGenerator",
    "check_generator",
    "check_graph_model",
    "generator_from_dict",
    "generator_names",
    "generator_ranges",
    "load_plugin",
    "register_generator",
    "register_graph_model",
    "tunable",
]
