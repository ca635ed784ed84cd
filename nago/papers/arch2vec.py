"""Search a pool by the embeddings of its networks (Yan et al., 2020): by Bayesian optimisation, ascent or REINFORCE.

A variational autoencoder with four GIN layers learns from the structure of a *pool* of networks alone, and is then
frozen. A benchmark's pool is all its cells. A network's embedding is the mean of its nodes' 16 numbers. We depart from
the authors' code in these ways:

- The decoder has a softmax for labels, a bias for edges and no dropout. Above 16 nodes its loss samples the pairs.
- A node's own weight in a layer starts at 3, not 1, and edges count eight times in the loss. Without that, many
  NAS-Bench-101 cells do not come back whole.
- Pre-training ends after at most 50,000 steps.
- Searches start after five results, whiten the embeddings, and use the textbook expected improvement.
- Of a pool above 4,096, DNGO scores that many: half near a good result, and half by chance.
- REINFORCE learns every eight results, from their ranks.
- The three supervised forms share one encoder design. It is narrower, and learns to predict the results, from scratch
  each time that their number has doubled. The authors' supervised RL trains its encoder by the policy's loss instead.
"""

import logging
import warnings
from functools import cached_property

import numpy as np
import torch
from scipy import special
from sklearn.neural_network import MLPRegressor
from torch import Tensor, nn

from nago.core import seeds
from nago.core.trial import Config, Trial
from nago.methods.base import ENCODER, Problem
from nago.methods.refiner import Refiner, fit_noise, normal_scores
from nago.methods.schedules import HANDFUL
from nago.papers.encoder import LATENT, Encoder, pretrain_encoder, seeded, supervised_encoder

HIDDEN, FIT_STEPS, DECAY = 128, 20, 0.3
CANDIDATES, PARENTS = 4_096, 4
"""Of a larger pool, a proposal scores this many: half near the best results, and half by chance."""
ASCENT_STEPS, ASCENT_RATE = 8, 0.25
log = logging.getLogger(__name__)
EPISODE, UPDATES, RATE, SPREAD = 8, 4, 0.01, 0.5


def whitened(embeddings: np.ndarray) -> np.ndarray:
    """Along their principal axes, each of variance 1. The smaller axes say where an operation stands."""
    centred = embeddings - embeddings.mean(0, dtype=float)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return np.asarray(centred @ axes / np.sqrt(variances.clip(1e-4 * variances.max() + 1e-30)), np.float32)


class PoolSearch(Refiner):
    @cached_property
    def _pretrained(self) -> np.ndarray:
        if not (path := self.problem.folder / ENCODER).exists():
            log.info("Pre-training an encoder on %s networks.", f"{self.space.size:,}")
            pretrain_encoder(self.space, seed=self.problem.seed).save(path)
        encoder, known = Encoder.load(path), self.space.embeddings
        if (fingerprint := encoder.fingerprint) not in known:
            known[fingerprint] = whitened(encoder.embed(self.space.batches))
        return known[fingerprint]

    def embeddings(self) -> np.ndarray:
        return self._pretrained

    def rows(self, trials: list[Trial]) -> list[int]:
        return [row for trial in trials if isinstance(row := self.space.identity(trial.config), int)]

    @property
    def unseen(self) -> np.ndarray:
        found = self.space.distinct.copy()
        found[[row for row in self.seen if isinstance(row, int)]] = False
        return found

    def distances(self, points: np.ndarray) -> np.ndarray:
        """(points, pool): the squared distance to each unseen network, less a constant for each point."""
        x = self.embeddings()
        return np.asarray(np.where(self.unseen, np.einsum("ij,ij->i", x, x), np.inf) - np.float32(2 * points) @ x.T)

    def choose(self, rng: np.random.Generator) -> tuple[Config, int] | None:
        if not self.has_evidence or not self.unseen.any():
            return None
        row, predictions = self.pick(rng)
        return self.space.member(row), predictions

    def pick(self, rng: np.random.Generator) -> tuple[int, int]:
        """An unseen row of the pool, and how many predictions that took."""
        raise NotImplementedError

    def fitted(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, MLPRegressor]:
        """The results' embeddings and scores, the best first, and a network with one hidden layer between them."""
        trials, y = self.scored(self.ended)
        x, seed = self.embeddings()[self.rows(trials)], int(rng.integers(2**31))
        network = MLPRegressor(
            hidden_layer_sizes=HIDDEN,
            activation="tanh",
            solver="lbfgs",
            alpha=DECAY,
            max_iter=FIT_STEPS,
            random_state=seed,
        )
        with warnings.catch_warnings(action="ignore"):  # It is meant to stop early.
            return x, y, network.fit(x.astype(float), y)


def _hidden(network: MLPRegressor, x: np.ndarray) -> np.ndarray:
    weights, bias = (torch.from_numpy(part[0]).float() for part in (network.coefs_, network.intercepts_))
    return torch.addmm(bias, torch.as_tensor(x, dtype=torch.float32), weights).tanh_().numpy()


def bayesian_regression(features: np.ndarray, y: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation at the features `new`. The weights' and the noise's precisions maximise the evidence."""
    left, singular, axes = np.linalg.svd(features.astype(float), full_matrices=len(features) > HIDDEN)
    along, spectrum = left.T @ y, np.pad(singular**2, (0, len(y) - len(singular)))
    _, scale, noise = fit_noise(spectrum, along, np.geomspace(0.1, 1e3, 25), 1e-12)
    shrink, projected = singular / (singular**2 + noise), new @ np.float32(axes.T)
    mean = projected @ np.float32(shrink * along[: len(singular)])
    variance = np.einsum("ij,ij->i", new, new) - np.square(projected, projected) @ np.float32(shrink * singular)
    return mean, np.sqrt(scale * variance.clip(1e-9))


class Dngo(PoolSearch):
    """Expected improvement, by Bayesian linear regression on the last layer of a network (Snoek et al., 2015)."""

    def pick(self, rng: np.random.Generator) -> tuple[int, int]:
        (x, y, network), rows = self.fitted(rng), np.flatnonzero(self.unseen)
        if len(rows) > CANDIDATES:
            near = np.argpartition(self.distances(x[rng.integers(min(len(x), PARENTS))][None])[0], CANDIDATES // 2)
            rows = np.union1d(near[: CANDIDATES // 2], rng.choice(rows, CANDIDATES // 2))
        mean, deviation = bayesian_regression(_hidden(network, x), y, _hidden(network, self.embeddings()[rows]))
        u = (mean - y[0]) / deviation
        improvement = deviation * (np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi) + u * special.ndtr(u))
        return int(rows[improvement.argmax()]), len(rows)


class Ascent(PoolSearch):
    """From one of the best results, steps up a predictor's gradient, and then to the nearest unseen network."""

    def pick(self, rng: np.random.Generator) -> tuple[int, int]:
        x, _, network = self.fitted(rng)
        point, steps = x[rng.integers(min(len(x), PARENTS))][None], int(rng.integers(ASCENT_STEPS)) + 1
        for _ in range(steps):
            gradient = (1 - _hidden(network, point) ** 2) * network.coefs_[1].T @ network.coefs_[0].T
            point = point + ASCENT_RATE * gradient / (np.linalg.norm(gradient) + 1e-12)
        return int(self.distances(point).argmin()), steps


class Supervised(PoolSearch):
    """arch2vec's baselines: the encoder learns from the results, anew each time that their number has doubled."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._supervised = 0, np.empty(0)

    def embeddings(self) -> np.ndarray:
        count = HANDFUL << (len(self.ended) // HANDFUL).bit_length() - 1
        if self._supervised[0] != count:
            trials, scores = self.scored(self.ended[:count])
            graphs = [self.space.graph(trial.config) for trial in trials]
            encoder = supervised_encoder(self.space, graphs, scores, seeds.derive(self.problem.seed, count))
            self._supervised = count, whitened(encoder.embed(self.space.batches))
        return self._supervised[1]


class SupervisedDngo(Supervised, Dngo):
    """DNGO on embeddings that are learned from the results."""


class SupervisedAscent(Supervised, Ascent):
    """Gradient ascent on embeddings that are learned from the results."""


class _Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(LATENT, HIDDEN), nn.Linear(HIDDEN, LATENT)

    def forward(self, visited: Tensor) -> Tensor:
        """The mean of the next point at the start of an episode, and after each of its `visited` embeddings."""
        means: Tensor = self.head(self.lstm(torch.cat([torch.zeros(1, LATENT), visited]))[0])
        return means


class Reinforce(PoolSearch):
    """An LSTM gives the mean of a normal distribution, and the unseen network nearest to a draw is trained.

    That network's embedding counts as the action, so the policy follows from the journal alone.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._trained_on: np.ndarray | None = None

    def _restart(self, embeddings: np.ndarray) -> None:
        """A policy's points mean nothing among other embeddings, so a new one learns from all episodes again."""
        with seeded(seeds.derive(self.problem.seed, "policy")):
            self._policy = _Policy()
        self._optimizer = torch.optim.Adam(self._policy.parameters(), RATE)
        self._learned = 0
        self._trained_on = embeddings

    def _learn(self, end: int) -> None:
        """From the episode that ends there. An advantage is a result's rank among the latest four episodes'."""
        recent = self.ended[max(0, end - 4 * EPISODE) : end]
        advantages = -torch.from_numpy(normal_scores(np.array(list(map(self.loss, recent))))[-EPISODE:]).float()
        actions = torch.from_numpy(self.embeddings()[self.rows(recent[-EPISODE:])])
        for _ in range(UPDATES):
            self._optimizer.zero_grad()
            surprise = (actions - self._policy(actions[:-1])).square().sum(1) / 2
            (surprise * (advantages - advantages.mean())).mean().backward()
            self._optimizer.step()

    def pick(self, rng: np.random.Generator) -> tuple[int, int]:
        embeddings = self.embeddings()
        if embeddings is not self._trained_on:
            self._restart(embeddings)
        with seeded(0):
            while self._learned + EPISODE <= len(self.ended):
                self._learned += EPISODE
                self._learn(self._learned)
            mean = self._policy(torch.from_numpy(embeddings[self.rows(self.ended[self._learned :])]))[-1:].detach()
        return int(self.distances(mean.numpy() + SPREAD * rng.standard_normal(LATENT)).argmin()), 1


class SupervisedReinforce(Supervised, Reinforce):
    """REINFORCE on embeddings that are learned from the results."""
