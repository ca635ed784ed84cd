"""A kind of target: nago train speedrun --dataset dials.csv --target angle --plugin examples/angles.py"""

import numpy as np

import nago


@nago.register_target("angle")
class Angle(nago.Numbers):
    """An angle in degrees, learned as a point on a circle, so that 359 lies next to 0."""

    def read(self, parts, rules):
        degrees = super().read(parts, rules)
        radians = {split: np.radians(column) for split, column in degrees.labels.items()}
        points = {split: np.hstack([np.cos(angle), np.sin(angle)]) for split, angle in radians.items()}
        return degrees._replace(labels=points, names=["cos", "sin"])

    def decoded(self, outputs, names, top):
        for degrees in outputs[:, 1].atan2(outputs[:, 0]).rad2deg().remainder(360).tolist():
            yield {"numbers": {"degrees": degrees}}
