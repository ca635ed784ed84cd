"""A Bayesian neural network of one metric, on the same logarithmic scale as the Gaussian processes."""

import numpy as np

from nago import seeds
from nago.optimizers.bnn.network import Network
from nago.optimizers.bnn.sampler import sample_posterior
from nago.optimizers.gp.surrogate import Belief, _Scale

MINIBATCH = 128
"""The most results in one gradient. So a fit costs no more in a long search."""


class BnnPosterior:
    """Samples of a network's weights, given results at one budget. A NaN among the `values` counts as the worst."""

    def __init__(self, keys: np.ndarray, features: np.ndarray, values: np.ndarray) -> None:
        self.features = features
        self.values = values
        self._network = Network(keys)
        self._scale = _Scale(values, np.zeros(len(values), int))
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
