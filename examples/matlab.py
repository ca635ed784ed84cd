"""A file format: nago train speedrun --dataset signals.mat --plugin examples/matlab.py"""

import scipy.io

import nago


@nago.register_format("matlab")
class Matlab(nago.ArrayFormat):
    """A .mat file with the variables x and y, or x_train, y_train, x_test and y_test."""

    suffixes = (".mat",)

    def read(self, path):
        variables = scipy.io.loadmat(path, squeeze_me=True)
        return {name: array for name, array in variables.items() if not name.startswith("__")}
