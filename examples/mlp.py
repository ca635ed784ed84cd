"""A source of models: nago train mlp/256 --plugin examples/mlp.py"""

import math

from torch import nn

import nago


@nago.register_model_source("mlp")
class Mlp(nago.ModelSpec):
    """A perceptron with one hidden layer, as mlp/WIDTH."""

    def build(self, shape, outputs):
        width = int(self.name.removeprefix("mlp/"))
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), width), nn.ReLU(), nn.Linear(width, outputs))

    def recipe_defaults(self, info):
        return super().recipe_defaults(info) | {"optimizer": "adamw"}
