"""A small network that gives the mean and the noise of a result, and the gradient of its posterior.

It is written in NumPy, since autograd's overhead would exceed the arithmetic. Many sets of weights run at once.
"""

import itertools
import math

import numpy as np

HIDDEN = (10, 10, 10)
INPUT_GAIN, HIDDEN_GAIN, MEAN_GAIN, NOISE_GAIN = 3.0, 1.5, 2.0, 2.0
"""The prior deviation of each layer's weights, times the root of its number of inputs."""
HIDDEN_BIAS, MEAN_BIAS, NOISE_BIAS = 0.5, 1.0, 2.0
"""The prior deviations of the biases."""
USUAL_NOISE, LEAST_NOISE = 0.1, 1e-3
"""Variances, for standardised results: the prior's median, and a floor that keeps exact results from collapsing it."""


class Network:
    """Layers of tanh units, and then two linear heads: the mean, and the logarithm of the noise's variance.

    `keys` gives the key of each feature. `weights` are (samples, `size`), in units of their prior deviation, so that
    their prior is standard normal. A layer's last row is its bias.
    """

    def __init__(self, keys: np.ndarray) -> None:
        widths = len(keys), *HIDDEN
        gains = [INPUT_GAIN / math.sqrt(len(set(keys))), *(HIDDEN_GAIN / math.sqrt(width) for width in HIDDEN[:-1])]
        priors = [
            np.vstack([np.full(shape, gain), np.full(shape[1], HIDDEN_BIAS)])
            for shape, gain in zip(itertools.pairwise(widths), gains, strict=True)
        ]
        heads = np.tile([MEAN_GAIN, NOISE_GAIN], (HIDDEN[-1], 1)) / math.sqrt(HIDDEN[-1])
        priors.append(np.vstack([heads, [MEAN_BIAS, NOISE_BIAS]]))
        self._shapes = [prior.shape for prior in priors]
        self._prior = np.concatenate([prior.ravel() for prior in priors], dtype=np.float32)
        self.size = len(self._prior)

    def layers(self, weights: np.ndarray) -> list[np.ndarray]:
        """For each layer, (samples, inputs + 1, outputs)."""
        scaled = weights * self._prior
        layers = []
        start = 0
        for rows, columns in self._shapes:
            layers.append(scaled[:, start : start + rows * columns].reshape(-1, rows, columns))
            start += rows * columns
        return layers

    def predict(self, weights: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the noise's variance, each (samples, rows of `x`)."""
        heads = _forward(self.layers(weights), x)[1]
        return heads[:, 0], _noise(heads[:, 1])

    def gradient(self, weights: np.ndarray, x: np.ndarray, y: np.ndarray, row_weight: float = 1.0) -> np.ndarray:
        """Of the negative log posterior. Each row counts `row_weight` times, so a minibatch can stand for all."""
        layers = self.layers(weights)
        inputs, heads = _forward(layers, x)
        noise = _noise(heads[:, 1])
        residual = heads[:, 0] - y
        by_mean = residual / noise
        by_log_noise = 0.5 * (1 - residual * by_mean) * (1 - LEAST_NOISE / noise)
        upstream = np.stack([by_mean, by_log_noise], axis=1)
        parts = []
        for layer, seen in zip(layers[::-1], inputs[::-1], strict=True):
            parts.append((seen @ upstream.swapaxes(1, 2)).reshape(len(weights), -1))
            if seen is not inputs[0]:
                upstream = (layer[:, :-1] @ upstream) * (1 - seen[:, :-1] ** 2)
        return np.asarray(weights + row_weight * self._prior * np.hstack(parts[::-1]))


def _noise(head: np.ndarray) -> np.ndarray:
    return np.asarray(LEAST_NOISE + USUAL_NOISE * np.exp(head))


def _forward(layers: list[np.ndarray], x: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Each layer's input, with ones for its bias as the last unit, and the heads. All end in (units, rows of `x`)."""
    inputs = [np.vstack([x.T, np.ones(len(x))], dtype=layers[0].dtype)]
    for layer in layers[:-1]:
        hidden = np.ones((len(layer), layer.shape[2] + 1, len(x)), layer.dtype)
        np.tanh(layer.swapaxes(1, 2) @ inputs[-1], out=hidden[:, :-1])
        inputs.append(hidden)
    return inputs, layers[-1].swapaxes(1, 2) @ inputs[-1]
