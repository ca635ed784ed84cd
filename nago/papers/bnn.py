"""Proposals from a Bayesian neural network with a noise head, as in the MOBO of Ru, Esperança and Carlucci (2020).

Each objective that needs training has three layers of 10 tanh units, with one head for the mean and one for the
variance. Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin, 2014) draws 80 sets of weights from 8
chains. Candidates are scored by expected hypervolume improvement, times a hard local penalty around each running trial
(González et al., 2016; Alvi et al., 2019). A failed or pruned trial counts as the worst result.

The network's size, the noise head and local penalisation follow a second-hand account of the paper. We had no
implementation of its MOBO to compare with, so these choices are ours:

- The activation, the priors, the sampler's settings and the penalty's radius.
- The acquisition function, and the pool of candidates that it scores. Running trials join the Pareto front at their
  predicted results, which spreads a batch too.
- The network models the logarithm of a result's distance from a floor, as our Gaussian processes do. That alone gives
  poor generators more noise than good ones.
- Memory and the other costs that need no training are counted, and get no network.
- There are no fixed batches: a free worker gets its next trial at once. For strict batches, call `study.ask()` eight
  times before `study.tell()`. Those proposals share one fit.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from nago.core import seeds
from nago.methods.base import Problem
from nago.methods.gp import GpProposer
from nago.methods.surrogate import Belief, Scale

HIDDEN = (10, 10, 10)
INPUT_GAIN, HIDDEN_GAIN, MEAN_GAIN, NOISE_GAIN = 3.0, 1.5, 2.0, 2.0
"""The prior deviation of each layer's weights, times the root of its number of inputs."""
HIDDEN_BIAS, MEAN_BIAS, NOISE_BIAS = 0.5, 1.0, 2.0
"""The prior deviations of the biases."""
USUAL_NOISE, LEAST_NOISE = 0.1, 1e-3
"""Variances, for standardised results: the prior's median, and a floor that keeps exact results from collapsing it."""
CHAINS = 8
DESCENT, BURN_IN, DRAWS, THINNING = 100, 100, 10, 20
"""Steps of descent, steps whose samples are dropped, samples from each chain, and steps between them."""
RATE, STEP, FRICTION = 0.05, 0.15, 0.03
_FORGETTING = 0.05
_START = 0.5
"""Chains start at this share of the prior's spread, where no unit is saturated."""
Gradient = Callable[[np.ndarray], np.ndarray]
MINIBATCH = 128
"""The most results in one gradient. So a fit costs no more in a long search."""
_TINY = 1e-9


# A small network that gives the mean and the noise of a result, and the gradient of its posterior.
#
# It is written in NumPy, since autograd's overhead would exceed the arithmetic. Many sets of weights run at once.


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


# Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin, 2014), on several chains at once.


def _descend(gradient: Gradient, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights after RMSProp with momentum and a falling rate, and the mean square of their recent gradients."""
    squares = gradient(weights) ** 2
    velocity = np.zeros_like(weights)
    for count in range(DESCENT):
        slope = gradient(weights)
        squares += _FORGETTING * (slope**2 - squares)
        velocity += 0.2 * (slope / np.sqrt(np.maximum(squares, 1)) - velocity)
        weights = weights - RATE * (1 - count / DESCENT) * velocity
    return weights, squares


def sample_posterior(gradient: Gradient, size: int, rng: np.random.Generator) -> np.ndarray:
    """(CHAINS * DRAWS, size) samples. `gradient` is that of the negative log posterior, for (CHAINS, size) weights.

    The prior is taken to be standard normal. Each weight's step is divided by the root mean square of its recent
    gradients. Near a mode that estimates the root of the curvature, so one step size suits any data. Far from one it
    makes the steps too short, so the chains descend first. There is no Metropolis test: the samples are approximate.
    """
    shape = CHAINS, size
    weights, squares = _descend(gradient, _START * rng.standard_normal(shape, np.float32))
    momentum = rng.standard_normal(shape, np.float32)
    kick = math.sqrt(FRICTION * (2 - FRICTION))
    samples = []
    for count in range(1, BURN_IN + DRAWS * THINNING + 1):
        slope = gradient(weights)
        squares += _FORGETTING * (slope**2 - squares)
        step = STEP / np.sqrt(np.maximum(squares, 1))
        momentum = (1 - FRICTION) * momentum - step * slope + kick * rng.standard_normal(shape, np.float32)
        weights = weights + step * momentum
        if count > BURN_IN and count % THINNING == 0:
            samples.append(weights)
    return np.vstack(samples)


class BnnPosterior:
    """Samples of a network's weights, given results at one budget. A NaN among the `values` counts as the worst."""

    def __init__(self, keys: np.ndarray, features: np.ndarray, values: np.ndarray) -> None:
        self.features = features
        self.values = values
        self._network = Network(keys)
        self._scale = Scale(values, np.zeros(len(values), int))
        self._centre = features.mean(0)
        x = features - self._centre
        y = self._scale.standardised.numpy().astype(np.float32)
        rng = seeds.stream(len(values), "weights")

        def gradient(weights: np.ndarray) -> np.ndarray:
            if len(y) <= MINIBATCH:
                return self._network.gradient(weights, x, y)
            rows = rng.choice(len(y), MINIBATCH, replace=False)
            return self._network.gradient(weights, x[rows], y[rows], len(y) / MINIBATCH)

        with np.errstate(over="raise", invalid="raise"):
            self._weights = sample_posterior(gradient, self._network.size, rng)

    def samples(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the noise's variance on the logarithmic scale, each (samples, rows of `features`)."""
        means, noises = self._network.predict(self._weights, features - self._centre)
        unit = self._scale.unit
        return self._scale.centres[0] + unit * means.astype(float), unit**2 * noises.astype(float)

    def belief(self, features: np.ndarray, level: int = 0, trained_at: int | None = None) -> Belief:
        """Of the noise-free metric. There is one budget, so `level` and `trained_at` change nothing."""
        means = self.samples(features)[0]
        return Belief(self._scale.floors[0], means.mean(0), means.std(0))


class BnnSurrogate:
    """The weights are sampled anew whenever the results have changed, so all of a batch shares one fit.

    The samples depend on the results alone, so a resumed study finds the same.
    """

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = keys
        self.fitted: BnnPosterior | None = None

    def posterior(
        self, features: np.ndarray, levels: np.ndarray, values: np.ndarray, pending: tuple[np.ndarray, np.ndarray]
    ) -> BnnPosterior:
        """As `Surrogate.posterior`, for one budget. Running trials are left to the local penalty."""
        if not (
            self.fitted
            and np.array_equal(self.fitted.features, features)
            and np.array_equal(self.fitted.values, values, equal_nan=True)
        ):
            self.fitted = BnnPosterior(self._keys, features, values)
        return self.fitted


# Local penalisation (González et al., 2016), with the hard penaliser and local slopes of Alvi et al. (2019).


def exclusion_radii(posterior: BnnPosterior, running: np.ndarray, seeks_minimum: bool) -> np.ndarray:
    """For the features of each running config, the distance within which another trial would add little.

    Over it, the metric can change by the posterior's deviation. If only the minimum is sought, it can also fall to the
    best result's level. A config's Lipschitz constant is its steepest slope to a result, as a root mean square over
    the posterior's samples.
    """
    at_running = posterior.samples(running)[0]
    at_results = posterior.samples(posterior.features)[0]
    rises = cdist(at_running.T, at_results.T) / math.sqrt(len(at_running))
    distances = cdist(running, posterior.features)
    slopes = np.divide(rises, distances, out=np.zeros_like(rises), where=distances > _TINY)
    change = at_running.std(0)
    if seeks_minimum:
        change += abs(at_running.mean(0) - at_results.mean(0).min())
    return np.asarray(change / slopes.max(1).clip(min=_TINY))


def log_penalty(candidates: np.ndarray, running: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """For each candidate, the logarithm of a factor that rises from nearly 0 at a running config to 1 at its radius."""
    shares = cdist(candidates, running) / radii.clip(min=_TINY)
    return np.asarray(np.log(shares.clip(_TINY, 1)).sum(1))


class BnnProposer(GpProposer):
    """Each objective that needs training gets a network. Costs that need none are counted, as for `mobo`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._networks = {name: BnnSurrogate(self.space.feature_keys) for name in problem.objectives}
        self.surrogates = self._networks  # type: ignore[assignment]  # They answer the same calls.

    def discount(self, points: np.ndarray) -> np.ndarray:
        """The local penalty, once this proposal's networks are fitted. The smallest radius of any counts."""
        learned = [network for name, network in self._networks.items() if name not in self.known.names]
        posteriors = [network.fitted for network in learned if network.fitted]
        if not self.running or not posteriors:
            return np.ones(len(points))
        running = self.space.features(np.array([self.points[id] for id in self.running]))
        seeks_minimum = len(self.problem.objectives) == 1
        radii = np.min([exclusion_radii(posterior, running, seeks_minimum) for posterior in posteriors], axis=0)
        return np.asarray(np.exp(log_penalty(self.space.features(points), running, radii)))
