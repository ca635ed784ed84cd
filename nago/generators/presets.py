"""Generators that are known by name."""

from nago.generators.generator import Generator
from nago.generators.graphs import ER, WS

PRESETS = {"cifar10": Generator(WS(8, 5, 0.6), ER(1, 0.7), WS(5, 4, 0.2))}
"""The best generators of Ru, Esperança and Carlucci (2020), by the data set that they were found on."""

BENCHMARK_GENERATORS = {
    "paper": PRESETS["cifar10"],  # 40 operations.
    "median": Generator(WS(6, 4, 0.5), ER(5, 0.5), WS(6, 4, 0.5)),  # 180: typical of a search.
    "large": Generator(WS(8, 4, 0.5), ER(8, 0.4), WS(8, 4, 0.5)),  # 512.
}
