"""Generators that are known by name."""

from nago.generators.generator import Generator
from nago.generators.graphs import ER, WS

BENCHMARK_GENERATORS = {
    "paper": Generator(WS(8, 5, 0.6), ER(1, 0.7), WS(5, 4, 0.2)),  # 40 operations: the published CIFAR-10 optimum.
    "median": Generator(WS(6, 4, 0.5), ER(5, 0.5), WS(6, 4, 0.5)),  # 180: typical of a search.
    "large": Generator(WS(8, 4, 0.5), ER(8, 0.4), WS(8, 4, 0.5)),  # 512.
}
